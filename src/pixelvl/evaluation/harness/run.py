"""One evaluation on lmms-eval's tasks."""

import json
import os
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import chdir
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from lmms_eval.evaluator import simple_evaluate
from loguru import logger

from pixelvl.evaluation.answer_log import RESULTS_FILE, Answer, AnswerLog
from pixelvl.evaluation.harness.plugin import PixelVL
from pixelvl.evaluation.harness.task_catalog import LISA_FILE, LISA_TASK, TaskCatalog
from pixelvl.evaluation.scorers.answer_cleanup import CLEANUP_DESCRIPTION
from pixelvl.models.image_options import count_views_and_tokens, summarize_views
from pixelvl_core.errors import InputError, require_positive_integers
from pixelvl_core.pretrained.loading import Location

_LISA_REQUIREMENT = f"needs --local-data with {LISA_FILE} and its images, from the dataset omlab/VLM-R1"
_SUBMISSIONS_DIRECTORY = "submissions"  # where some tasks write files for their benchmark's server


def evaluate_tasks(
    model: Location,
    tasks: Sequence[str],
    out: str | os.PathLike[str],
    *,
    limit: int | None = None,
    include_path: str | None = None,
    local_data: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on lmms-eval's tasks, and write `results.json` and `samples.jsonl`.

    Args:
        model: A model's or an adapter's location.
        tasks: Names of tasks, or the groups `uvu` and `haplovl`.
        out: A new directory. If it holds this run unfinished, the run resumes.
        limit: The most rows of each task.
        include_path: A directory of the user's task files.
        local_data: A directory that has copies of datasets under their Hub ids.
        **options: Arguments for `PixelVL`.

    Returns:
        The content of `results.json`. Of several processes, only the main one gets the scores.
    """
    require_positive_integers(limit=limit, **{name: options.get(name) for name in ("batch_size", "max_new_tokens")})
    log = AnswerLog(Path(out).absolute())
    logger.disable("lmms_eval")
    catalog = TaskCatalog(include_path, local_data)
    task_names, not_run = _select_tasks(catalog, [tasks] if isinstance(tasks, str) else tasks)
    if "mme" in task_names and limit and limit % 2:
        raise InputError(f"MME scores its questions in pairs, and --limit is {limit}. Use an even number.")
    plugin = PixelVL(model, **options)
    plugin.log = log
    settings = {"max_new_tokens": plugin.max_new_tokens, "limit": limit, "tasks": task_names}
    settings = plugin.evaluated.settings | settings
    results: dict[str, Any] = {"tasks": {}, "not_run": not_run}
    logged_samples, failures = list[tuple[str, Any]](), list[str]()
    with log.lock_run(settings):
        for name in task_names:
            try:
                outcome = _run_task(name, plugin, catalog, limit, log.work_directory)
            except InputError as error:
                if log.processes.num_processes > 1:  # the others would wait for this one
                    raise
                failures.append(str(error))
                continue
            if outcome:
                results["tasks"] |= _extract_scores(outcome)
                for task_name, task_samples in outcome.get("samples", {}).items():
                    logged_samples += [(task_name, sample) for sample in task_samples]
        answers = dict(gather_object(list(plugin.answers.items())))
        results["unanswered"] = [
            f"{task_name}, row {row_index + 1}: {answer['error']}"
            for (task_name, row_index), answer in sorted(answers.items())
            if "error" in answer
        ]
        results["cut_short"] = sum(bool(answer.get("cut_short")) for answer in answers.values())
        results["images"] = summarize_views(count_views_and_tokens(plugin.evaluated.processor, plugin.image_sizes))
        cleanup = CLEANUP_DESCRIPTION if plugin.clean_answers else None
        results["settings"] = settings | {"lmms-eval": version("lmms-eval"), "clean_up": cleanup}
        if failures and results["tasks"]:
            partial_results_file = log.work_directory / RESULTS_FILE
            partial_results_file.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
            failures.append(f"The scores of the other tasks are in {partial_results_file}.")
        if failures:
            raise InputError("\n".join(failures))

        def copy_submissions(directory: Path) -> None:
            if (submissions := log.work_directory / _SUBMISSIONS_DIRECTORY).is_dir():
                shutil.copytree(submissions, directory / _SUBMISSIONS_DIRECTORY)

        samples = [_build_sample(task_name, sample, answers) for task_name, sample in logged_samples]
        log.save_results(results, samples, copy_submissions)
    return results


def _select_tasks(catalog: TaskCatalog, requested_names: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the tasks to run, and the reason for each member of a group that cannot run."""
    task_names = catalog.expand_names(requested_names)
    if LISA_TASK not in task_names or catalog.lisa_file:
        return task_names, {}
    if LISA_TASK in ",".join(requested_names).split(","):
        raise InputError(f"{LISA_TASK} {_LISA_REQUIREMENT}.")
    task_names.remove(LISA_TASK)
    return task_names, {LISA_TASK: _LISA_REQUIREMENT}


def _run_task(
    name: str, plugin: PixelVL, catalog: TaskCatalog, limit: int | None, work_directory: Path
) -> dict[str, Any] | None:
    arguments = Namespace(output_path=str(work_directory), process_with_media=True)
    try:
        # `datasets` prefers a directory with a Hub id's name to that dataset, also where a task loads one itself.
        with chdir(catalog.local_data or "."):
            return simple_evaluate(
                model=plugin, tasks=[name], task_manager=catalog, limit=limit, bootstrap_iters=0, cli_args=arguments
            )
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a task's own code may raise anything
        last_attempt = getattr(error, "last_attempt", None)  # lmms-eval retries a download
        cause = last_attempt.exception() if last_attempt else error
        first_line = str(cause).strip().partition("\n")[0][:200]
        raise InputError(
            f"The task {name} failed ({type(cause).__name__}: {first_line}). "
            "Check the network and `hf auth login`, or give --local-data. Answers so far are kept for the same command."
        ) from error


def _extract_scores(outcome: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each task's row count and metrics, on the task's own scale."""
    row_counts = {task_name: counts["effective"] for task_name, counts in outcome["n-samples"].items()}
    return {
        task_name: {
            "rows": row_counts.get(task_name, sum(row_counts.values())),
            "metrics": dict(_flatten_metrics(metrics)),
        }
        for task_name, metrics in outcome["results"].items()
    }


def _flatten_metrics(metrics: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield each numeric metric except standard errors. Those in a nested dictionary get a dotted name."""
    for key, value in metrics.items():
        name = prefix + str(key).partition(",")[0]
        if isinstance(value, dict):
            yield from _flatten_metrics(value, f"{name}.")
        elif "_stderr" not in name and isinstance(value, Real):
            yield name, float(value)


def _build_sample(task_name: str, logged: dict[str, Any], answers: dict[tuple[str, int], Answer]) -> dict[str, Any]:
    """`generated` is the model's text, and `prediction` is what the task's scorer received."""
    answer = dict(answers.get((task_name, logged["doc_id"]), {}))
    sample = {"task": task_name, "row": logged["doc_id"] + 1, "question": logged["arguments"][0]}
    sample |= {"generated": answer.pop("prediction", None), **answer}
    return sample | {"prediction": logged["filtered_resps"][0], "reference": logged["target"]}
