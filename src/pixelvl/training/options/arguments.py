"""Builds a run's `TrainingArguments`, of any subclass, from its settings."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments, get_scheduler

from pixelvl.training.reporting.trackers import require_trackers
from pixelvl_core.errors import InputError

Arguments = TypeVar("Arguments", bound=TrainingArguments)

_DEFAULT_EVAL_STEPS = 0.25  # a fraction of the run


def build_arguments(
    arguments_class: type[Arguments],
    settings: Mapping[str, Any],
    output_dir: str | os.PathLike[str],
    *,
    has_eval_data: bool,
) -> Arguments:
    """Construct and validate the arguments, before any model is loaded.

    Args:
        arguments_class: `TrainingArguments` or a subclass.
        settings: The options that the recipe or the user set.
        output_dir: The run directory.
        has_eval_data: Whether the run has held-out rows. It then evaluates by default.

    Returns:
        The arguments, whose `resume_from_checkpoint` is a path or None.
    """
    if settings.get("push_to_hub"):
        raise InputError("`train` does not upload. Remove push_to_hub, and publish the result with `pixelvl push`.")
    if settings.get("do_train") is False or settings.get("do_eval", has_eval_data) != has_eval_data:
        raise InputError("`train` always trains, and evaluates if it has held-out rows. Remove do_train and do_eval.")
    checkpoint = settings.get("resume_from_checkpoint")
    has_checkpoint_path = str(checkpoint).lower() not in ("none", "true", "false")  # resuming is the default
    options = {
        **(_get_evaluation_defaults(settings) if has_eval_data else {}),
        **settings,
        "output_dir": os.fspath(output_dir),
        "resume_from_checkpoint": str(checkpoint) if has_checkpoint_path else None,
    }
    try:
        args = arguments_class(**options)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    require_trackers(args.report_to)
    _require_valid_scheduler(args)
    if not has_eval_data and args.eval_strategy != "no":
        raise InputError(
            f"eval_strategy is {args.eval_strategy.value}, but there is no held-out data. Add --eval_data."
        )
    return args


def _get_evaluation_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"eval_strategy": "epoch", "eval_on_start": True}
    if settings.get("streaming") or "eval_steps" in settings:
        defaults |= {"eval_strategy": "steps", "eval_steps": _DEFAULT_EVAL_STEPS}
    if settings.get("load_best_model_at_end"):
        defaults["save_strategy"] = defaults["eval_strategy"]
        defaults["save_steps"] = settings.get("eval_steps", _DEFAULT_EVAL_STEPS)
    return defaults


def _require_valid_scheduler(args: TrainingArguments) -> None:
    try:
        optimizer = torch.optim.SGD([torch.zeros(1)], args.learning_rate or 1)
        get_scheduler(args.lr_scheduler_type, optimizer, 1, 1000, args.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"lr_scheduler_type {args.lr_scheduler_type.value} rejects its lr_scheduler_kwargs: {error}"
        ) from error
