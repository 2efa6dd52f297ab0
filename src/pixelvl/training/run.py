"""One training run, from a recipe to a saved model or adapter."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from pixelvl.data.mixture import MapStyleSource, Mixture, check_weights
from pixelvl.data.sampling import sample_conversations
from pixelvl.data.screening import as_dataset
from pixelvl.data.sources import Source, require_columns
from pixelvl.data.splitting import write_held_out
from pixelvl.loading import load_processor, locate_vlm
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.fingerprints import compute_processor_fingerprint
from pixelvl.models.serialization.locations import locate_model
from pixelvl.tasks import Task
from pixelvl.training.checkpointing.processor_defaults import pin_processor_defaults
from pixelvl.training.checkpointing.run_directory import (
    HELD_OUT_NAME,
    lock_run_directory,
    require_available_run_directory,
)
from pixelvl.training.checkpointing.run_record import build_run_record
from pixelvl.training.distillation import DistillationTrainer
from pixelvl.training.model_setup import load_for_training
from pixelvl.training.options.adapter_options import read_adapter_options
from pixelvl.training.options.arguments import build_arguments
from pixelvl.training.options.methods import get_config_class, get_trainer_class
from pixelvl.training.options.recipes import resolve_recipe
from pixelvl.training.pixel_supervision.summary import summarize_pixel_supervision
from pixelvl.training.post_training.config import PostTrainingConfig
from pixelvl.training.run_inputs import RowList, get_source_name, resolve_inputs, split_loaded_model
from pixelvl.training.run_results import find_last_log_entry, save_results, train_and_evaluate
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.training.sft.dry_run import estimate_run
from pixelvl.training.sft.trainer import PixelSFTTrainer
from pixelvl.training.task_metrics import TaskEvaluator
from pixelvl.training.task_setup import format_source, select_training_task
from pixelvl.training.training_data import (
    build_mixture,
    collect_row_sizes,
    open_held_out,
    open_sources,
    select_eval_rows,
)
from pixelvl.utils.names import resolve_location
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location

logger = logging.getLogger(__name__)

_EVAL_METRIC_SUFFIXES = ("loss", "drift", "token_accuracy", "teacher_cosine")


def train(
    recipe: str | os.PathLike[str],
    *,
    output_dir: str | os.PathLike[str],
    model: Location | Model | tuple[Model, Processor] | None = None,
    data: Source | RowList | Sequence[Source | RowList] | None = None,
    eval_data: Source | RowList | None = None,
    base: Location | None = None,
    allow_different_base: bool = False,
    dry_run: bool = False,
    callbacks: Sequence[TrainerCallback] = (),
    **overrides: Any,
) -> dict[str, Any]:
    """Run a recipe, with `overrides` for any `PixelSFTConfig` field, and return the final metrics.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        output_dir: Receives the model or the adapter, its processor, `recipe.yaml`, `metrics.jsonl` and `losses.png`.
            If it contains an unfinished run with the same settings, that run resumes.
        model: The directory or Hub id of a model or an adapter. Defaults to the recipe's. It may also be a loaded
            model, or a loaded (model, processor), which is then trained in place.
        data: A source or a list of sources. A source is a path, a Hub id, a `datasets` dataset or a list of rows.
        eval_data: One source of held-out rows.
        base: Replaces the base model that an adapter records.
        allow_different_base: Accept a base model whose weights differ from the recorded ones.
        dry_run: Return the run's size instead of training, and write nothing.
        callbacks: transformers' `TrainerCallback`s, such as `EarlyStoppingCallback`.
        **overrides: `PixelSFTConfig` fields, which take precedence over the recipe. The recipes `dpo` and `grpo` take
            those of `PixelDPOConfig` and `PixelGRPOConfig`.

    Returns:
        The final training and evaluation metrics, or with `dry_run` the size estimates.
    """
    model, loaded_model, processor = split_loaded_model(model)
    model, sources, eval_source = resolve_inputs(recipe, model, data, eval_data)
    location = locate_vlm(locate_model(model, base, allow_different_base))
    settings = resolve_recipe(recipe, overrides | read_adapter_options(location, recipe, overrides), location.config)
    args = _build_config(get_config_class(recipe), settings, output_dir, eval_source)
    if loaded_model is not None and (args.distill or base):
        raise InputError(
            "distill and base apply on loading, but the model is already loaded. Pass its directory or id."
        )
    if revision := (args.model_init_kwargs or {}).get("revision"):
        location = locate_model(model, base, allow_different_base, revision)
    if not dry_run:
        require_available_run_directory(args)

    opened_sources = open_sources(sources, args)
    check_weights(args.data_weights, len(sources))
    eval_rows = None if eval_source is None else open_held_out(eval_source, sources, args)
    require_columns(opened_sources if eval_rows is None else [*opened_sources, eval_rows], args.columns)
    processor = processor or load_processor(location)
    args.configure_for_model(processor, location.config)
    # The defaults follow from the source's processor and the data, so a run is identified without them.
    processor_fingerprint = compute_processor_fingerprint(processor)
    pin_processor_defaults(args)
    args.apply_processor_defaults(processor, sample_conversations(*opened_sources))
    validator = args.build_validator(processor, location.config)
    task = select_training_task(opened_sources, location, processor, args)
    has_task_metrics = _check_metrics(task, args)
    opened_sources = [format_source(source, task) for source in opened_sources]
    if dry_run:
        return estimate_run(location, opened_sources, validator, args)

    mixture, held_out_rows = build_mixture(opened_sources, validator, args)
    eval_sources = held_out_rows
    if eval_rows is not None:
        eval_sources = [select_eval_rows(format_source(eval_rows, task), validator)]
    trainer_options: dict[str, Any] = {"task": task} if task else {}
    if task and has_task_metrics and eval_sources:
        trainer_options["task_evaluator"] = TaskEvaluator(task, eval_sources, args)
    trainer_class: type[Trainer] = DistillationTrainer if args.distill else PixelSFTTrainer
    eval_dataset = as_dataset(eval_sources) if eval_sources else None
    if isinstance(args, PostTrainingConfig):  # these trainers read whole examples, and not only their messages
        settings["method"], trainer_class = args.method, get_trainer_class(args.method)
        if held_out_sources := [MapStyleSource(rows) for rows in eval_sources if len(rows)]:
            eval_dataset = Mixture(held_out_sources, shuffle=False)
    settings |= {"model": resolve_location(location), "data": [get_source_name(source) for source in sources]}
    settings |= {name: resolve_location(settings[name]) for name in ("codebook", "teacher") if settings.get(name)}
    record = build_run_record(
        settings,
        args,
        location,
        processor_fingerprint=processor_fingerprint,
        row_sizes=collect_row_sizes(mixture, opened_sources, validator),
        streaming=args.streaming,
    )
    if eval_source is not None:
        settings["eval_data"] = get_source_name(eval_source)

    with lock_run_directory(args, record, allow_changed_data=args.allow_changed_data) as checkpoint:
        if held_out_rows and args.should_save:
            write_held_out(Path(output_dir, HELD_OUT_NAME), held_out_rows)
        trainer = trainer_class(
            load_for_training(location, args, processor) if loaded_model is None else loaded_model,
            args,
            processing_class=processor,
            train_dataset=mixture,
            eval_dataset=eval_dataset,
            **trainer_options,
        )
        for callback in callbacks:
            trainer.add_callback(callback)
        if checkpoint is not None and not trainer.is_fsdp_enabled:
            _require_same_stage(checkpoint, args)
        metrics = train_and_evaluate(trainer, checkpoint)
        save_results(trainer, location, settings, metrics)
    if args.pixel_supervision and args.should_save:
        lines = summarize_pixel_supervision(metrics, find_last_log_entry(trainer.state, "image_loss"), trainer.vlm)
        sys.stderr.writelines(f"{line}\n" for line in lines)
    return metrics


def _build_config(
    config_class: type[PixelSFTConfig],
    settings: dict[str, Any],
    output_dir: str | os.PathLike[str],
    eval_source: Source | None,
) -> PixelSFTConfig:
    if eval_source is not None and settings.get("eval_fraction"):
        raise InputError("--eval_data and --eval_fraction are mutually exclusive. Remove one of them.")
    has_eval_data = eval_source is not None or bool(settings.get("eval_fraction"))
    if settings.get("early_stopping_patience"):
        if not has_eval_data:
            raise InputError("early_stopping_patience requires held-out rows. Add --eval_data or --eval_fraction.")
        settings = {"load_best_model_at_end": True, "metric_for_best_model": "loss"} | settings
    return build_arguments(config_class, settings, output_dir, has_eval_data=has_eval_data)


def _check_metrics(task: Task | None, args: PixelSFTConfig) -> bool:
    """Return whether evaluations compute the task's metrics. Refuse a `metric_for_best_model` that is not logged."""
    can_generate = not (args.is_sharded or args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true")
    task_metric_names = task.metric_names if task and can_generate and args.eval_generation_rows else ()
    if task and not can_generate and args.eval_strategy != "no":
        logger.warning("Under FSDP and DeepSpeed, evaluations give only losses. Score the result with `pixelvl eval`.")
    name = (args.metric_for_best_model or "loss").removeprefix("eval_")
    metric_names = [*task_metric_names, *(args.metric_names if isinstance(args, PostTrainingConfig) else ())]
    if not (name.endswith(_EVAL_METRIC_SUFFIXES) or name in metric_names):
        logged_names = ", ".join(["loss", *metric_names])
        raise InputError(
            f"metric_for_best_model is {args.metric_for_best_model!r}. Use a logged metric, such as {logged_names}."
        )
    return bool(task_metric_names)


def _require_same_stage(checkpoint: str, args: PixelSFTConfig) -> None:
    """Only a distillation checkpoint has neither a model config nor an adapter config."""
    has_config = any(Path(checkpoint, name).exists() for name in ("config.json", "adapter_config.json"))
    if args.distill == has_config:
        raise InputError(f"{checkpoint!r} was saved by another training stage. Resume with the recipe that saved it.")
