"""The real lmms-eval, on synthetic rows in each task's schema."""

import json
import sys
from importlib.util import find_spec

import datasets
import pytest

import tiny
from benchmark_copies import write_benchmark_copies
from isolated_environment import run_script
from pixelvl.evaluation.results import read_samples
from pixelvl.evaluation.run import evaluate_data
from pixelvl.hub import push_to_hub
from pixelvl_core.errors import InputError

pytestmark = pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs the extra `eval`")

# The model runs, but its output is replaced by each first row's answer, so every task scores 0.5.
SCRIPT = """
import sys

def refuse_network(event, args):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(args[1], tuple)):
        open("network-use", "a").write(repr(args))
        raise OSError("no network")

sys.addaudithook(refuse_network)
from lmms_eval.models import get_model
from pixelvl.cli.main import main
from pixelvl.evaluation.harness import plugin

assert get_model("pixelvl") is plugin.PixelVL
real_iter_answers = plugin.iter_answers
answers = {"ounding box": "[0.0, 0.0, 0.5, 0.5]", "Is it?": "Yes.", "How many?": "{0}", "": "Answer: A"}

def iter_answers(model, prompts, **options):
    prompts = list(prompts)
    assert all(any(part["type"] == "image" for part in prompt[0]["content"]) for prompt in prompts)
    for index, real_answer in real_iter_answers(model, prompts, **options):
        assert "prediction" in real_answer
        yield index, {"prediction": next(answer for text, answer in answers.items() if text in str(prompts[index]))}

plugin.iter_answers = iter_answers
sys.exit(main(["eval", sys.argv[1], "--tasks=uvu,haplovl", "--local-data=data", "--out=out", "--max-new-tokens=2"]))
"""
METRIC_BY_TASK = {
    **dict.fromkeys(("refcoco_bbox_rec_val", "refcoco_bbox_rec_testA", "refcoco_bbox_rec_testB"), "refcoco_ACC@0.5"),
    **dict.fromkeys(("scienceqa_img", "ai2d", "realworldqa", "vqav2_val", "gqa"), "exact_match"),
    **dict.fromkeys(("cv_bench_2d", "cv_bench_3d"), "cv_bench_acc"),
    **{"seedbench": "seed_image", "visulogic": "visulogic_acc", "mmstar": "average", "vlmsareblind": "accuracy"},
    **{"lisa_grounding": "lisa_ACC@0.5", "blink": "blink_acc", "hallusion_bench_rule_based": "aAcc"},
    **{"pope": "pope_accuracy", "mmmu_val": "mmmu_acc", "mmvp": "mmvp_accuracy"},
}


@pytest.mark.slow
def test_every_task_of_both_papers_runs_without_a_network(uvu_dir, tmp_path):
    write_benchmark_copies(tmp_path / "data", tmp_path / "hf-home" / "hub")
    output = run_script(sys.executable, SCRIPT, uvu_dir, cwd=tmp_path, HF_HUB_OFFLINE="1")
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    expected = dict.fromkeys(METRIC_BY_TASK.items(), 0.5)
    expected |= {("mme", "mme_perception_score"): 50, ("mmbench_en_dev_static", "gpt_eval_score"): 50}
    assert {(task, metric): results["tasks"][task]["metrics"][metric] for task, metric in expected} == expected
    assert not (tmp_path / "network-use").exists() and not results["not_run"] and "pope_f1_score" in output
    pope = [sample for sample in read_samples(tmp_path / "out") if sample["task"] == "pope"]
    assert [(sample["generated"], sample["prediction"]) for sample in pope] == [("Yes.", "Yes")] * 2
    assert results["tasks"]["vlmsareblind"]["metrics"]["accuracy_by_task.task_mean"] == 0.5
    card = push_to_hub(uvu_dir, "ada/uvu", results=[tmp_path / "out"], dry_run=True).card
    assert "| hallusion_bench_rule_based | aAcc | 0.5 |" in card


@pytest.fixture
def evaluate_tasks(monkeypatch):
    """The harness would make every file lock in this process reentrant, also for later tests."""
    from pixelvl.evaluation.harness.run import evaluate_tasks

    monkeypatch.setattr("lmms_eval.evaluator._enable_reentrant_filelocks", lambda: None)
    return evaluate_tasks


def write_pope(directory, rows):
    rows = [row | {"question_id": str(number)} for number, row in enumerate(rows)]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.to_parquet(file := directory / "lmms-lab-encoder/POPE/test.parquet")
    return file


@pytest.mark.slow
def test_long_row_or_failed_task_does_not_affect_other_scores(uvu_dir, tmp_path, evaluate_tasks):
    write_pope(
        tmp_path, [{"image": tiny.create_image(), "question": "Is it? " * n, "answer": "yes"} for n in (1, 9000)]
    )
    (damaged_directory := tmp_path / "lmms-lab-encoder/ai2d").mkdir()
    (damaged_directory / "test.parquet").write_text("damaged")
    options = {"local_data": str(tmp_path), "max_new_tokens": 2}
    with pytest.raises(InputError, match=r"(?s)ai2d failed.*other tasks are in"):
        evaluate_tasks(uvu_dir, ["ai2d", "pope"], tmp_path / "out", **options)
    results = json.loads((tmp_path / "out/unfinished/results.json").read_text())
    assert results["tasks"]["pope"]["rows"] == 2
    assert [message.partition(":")[0] for message in results["unanswered"]] == ["pope, row 2"]


@pytest.mark.pretrained
def test_harness_matches_evaluate_data_on_pope(test_data, tmp_path, evaluate_tasks):
    rows = [json.loads(line) for line in (test_data / "pope/coco_pope_adversarial.jsonl").read_text().splitlines()[:12]]
    images = [{"bytes": (test_data / "pope" / row["image"]).read_bytes(), "path": None} for row in rows]
    pairs = zip(rows, images, strict=True)
    file = write_pope(
        tmp_path, [{"image": image, "question": row["text"], "answer": row["label"]} for row, image in pairs]
    )
    model, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False, "max_new_tokens": 8}
    harness_results = evaluate_tasks(model, ["pope"], tmp_path / "a", local_data=str(tmp_path), **options)["tasks"][
        "pope"
    ]
    instruction = "Answer the question using a single word or phrase."
    results = evaluate_data(model, file, tmp_path / "b", instruction=instruction, **options)
    assert (
        harness_results["metrics"]["pope_accuracy"] == pytest.approx(results["accuracy"]) and results["accuracy"] > 0.6
    )
    assert harness_results["metrics"]["pope_f1_score"] == pytest.approx(results["f1"])
