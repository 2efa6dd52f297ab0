"""Runs any trainer to its end, and saves the result in the run directory."""

import json
from collections.abc import Mapping
from typing import Any

from transformers import Trainer, TrainerState

from pixelvl.models.serialization.fingerprints import TRAIN_RESULTS_NAME, compute_sampled_fingerprint
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.models.serialization.provenance import copy_source_files
from pixelvl.outputs import write_directory_atomically
from pixelvl.utils.recipe_files import write_recipe

_UNSAVED_OPTIONS = ("hub_token", "resume_from_checkpoint")


def train_and_evaluate(trainer: Trainer, checkpoint: str | None) -> dict[str, float]:
    """Train, and evaluate the final model unless the last step did so.

    Args:
        trainer: The trainer.
        checkpoint: The checkpoint that `lock_run_directory` selected, or None.

    Returns:
        The training metrics, and those of the final evaluation if the trainer has an `eval_dataset`.
    """
    if checkpoint is not None:
        trainer.args.eval_on_start = False
    metrics = trainer.train(resume_from_checkpoint=checkpoint or False).metrics
    eval_metrics = find_last_log_entry(trainer.state, "eval_loss")
    is_stale = eval_metrics.get("step") != trainer.state.global_step or trainer.args.load_best_model_at_end
    if trainer.eval_dataset is not None and is_stale:
        eval_metrics = trainer.evaluate()
    return metrics | {name: value for name, value in eval_metrics.items() if name.startswith("eval_")}


def find_last_log_entry(state: TrainerState, metric_name: str) -> dict[str, float]:
    """Return the last entry of the log history that has `metric_name`, or `{}`."""
    return next((entry for entry in reversed(state.log_history) if metric_name in entry), {})


def save_results(
    trainer: Trainer, location: ModelLocation, settings: Mapping[str, Any], metrics: Mapping[str, float]
) -> None:
    """Atomically save the model, `recipe.yaml` and `train_results.json` in `output_dir`. Every rank must call this.

    Args:
        trainer: The trainer, after training.
        location: The model that the run started from, whose license files are copied.
        settings: The contents of the recipe. The Hub token and the checkpoint are omitted.
        metrics: The result of `train_and_evaluate`.
    """
    with write_directory_atomically(trainer.args.output_dir) as directory:
        trainer.save_model(str(directory))
        if trainer.args.should_save:
            recipe = {name: value for name, value in settings.items() if name not in _UNSAVED_OPTIONS}
            write_recipe(directory / "recipe.yaml", json.loads(json.dumps(recipe, default=str)))
            copy_source_files(location, directory)
            results = {**metrics, "weights": compute_sampled_fingerprint(locate_model(directory))}
            (directory / TRAIN_RESULTS_NAME).write_text(json.dumps(results, indent=2) + "\n")
