"""Callbacks that report a run's progress on standard error, in `metrics.jsonl` and in `losses.png`."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from pixelvl.training.checkpointing.run_directory import METRICS_NAME, PLOT_NAME
from pixelvl.training.reporting.plots import plot_history
from pixelvl_core.progress_bars import create_progress_bar

_MIN_LOG_ENTRIES = 20
_HIDDEN_METRIC_SUFFIXES = ("total_flos", "samples_per_second", "steps_per_second")


class MetricsCallback(TrainerCallback):
    """Prints the run's summary, measures throughput, and writes the metrics file and the plot.

    Args:
        accelerator: The trainer's accelerator.
        describe_run: Returns the lines of the summary.
        scale_logging: Lower `logging_steps` so that a short run logs about 20 times.

    Attributes:
        token_count: This rank's tokens since the last logging step. The trainer adds to it.
    """

    def __init__(self, accelerator: Accelerator, describe_run: Callable[[], list[str]], scale_logging: bool) -> None:
        self.accelerator, self.describe_run, self.scale_logging = accelerator, describe_run, scale_logging
        self.token_count = self.first_step = 0
        self.start_time = self.interval_start_time = 0.0

    def compute_throughput(self, args: TrainingArguments, state: TrainerState) -> dict[str, float]:
        """Return `tokens_per_second` on all ranks since the last call, this rank's `memory_gb`, and `minutes_left`."""
        now = time.monotonic()
        metrics = {}
        if token_count := self.accelerator.reduce(torch.tensor(self.token_count, device=args.device), "sum").item():
            metrics["tokens_per_second"] = token_count / (now - self.interval_start_time)
        if args.device.type == "cuda":
            metrics["memory_gb"] = torch.cuda.max_memory_allocated(args.device) / 1e9
        else:
            metrics["memory_gb"] = psutil.Process().memory_info().rss / 1e9
        seconds_per_step = (now - self.start_time) / max(1, state.global_step - self.first_step)
        metrics["minutes_left"] = seconds_per_step * (state.max_steps - state.global_step) / 60
        self.token_count, self.interval_start_time = 0, now
        return {name: round(value, 2) for name, value in metrics.items()}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        state.compute_steps(args, state.max_steps)  # a resumed state has the checkpoint's intervals
        if self.scale_logging:
            state.logging_steps = max(1, min(state.logging_steps, state.max_steps // _MIN_LOG_ENTRIES))
        self.token_count, self.first_step = 0, state.global_step
        self.start_time = self.interval_start_time = time.monotonic()
        if args.should_save:
            lines = self.describe_run()
            if state.global_step:
                lines.append(f"Resuming from step {state.global_step:,}")
            sys.stderr.write("\n".join(lines) + "\n")
            _write_metrics(args, state.log_history, "w")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        control.should_log |= args.logging_strategy == "steps" and state.global_step >= state.max_steps

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        if args.should_save and self.start_time:
            _write_metrics(args, state.log_history[-1:], "a")

    def on_evaluate(self, *args: object, metrics: dict[str, float], **kwargs: object) -> None:
        self.interval_start_time += sum(value for name, value in metrics.items() if name.endswith("_runtime"))

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        if state.global_step < state.max_steps:
            self.on_train_end(args, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        if args.should_save:
            plot_history(state.log_history, Path(args.output_dir, PLOT_NAME))


class ProgressBarCallback(TrainerCallback):
    """Replaces `ProgressCallback`, whose bars fill a log file with redrawn lines."""

    def __init__(self) -> None:
        self.bars: dict[str, tqdm] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        self._close_bar("Training")  # an interrupted run leaves it open
        self._open_bar("Training", state.max_steps, state, initial=state.global_step)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.bars["Training"].update()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, *_: object, eval_dataloader: DataLoader, **kwargs: object
    ) -> None:
        self._open_bar("Evaluating", len(eval_dataloader) if has_length(eval_dataloader) else None, state).update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: dict[str, object], **kwargs: object
    ) -> None:
        if state.is_world_process_zero:
            metrics = [
                f"{name} {value:.4g}"
                for name, value in logs.items()
                if isinstance(value, int | float) and not name.endswith(_HIDDEN_METRIC_SUFFIXES)
            ]
            tqdm.write(f"Step {state.global_step:,}: {', '.join(metrics)}", sys.stderr)

    def on_evaluate(self, *args: object, **kwargs: object) -> None:
        self._close_bar("Evaluating")

    on_predict = on_evaluate

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._close_bar("Training")

    def _open_bar(self, name: str, total: int | None, state: TrainerState, **options: Any) -> tqdm:
        if name not in self.bars:
            self.bars[name] = create_progress_bar(None, name, total, disable=not state.is_world_process_zero, **options)
        return self.bars[name]

    def _close_bar(self, name: str) -> None:
        if name in self.bars:
            self.bars.pop(name).close()


def _write_metrics(args: TrainingArguments, entries: Iterable[dict[str, float]], mode: str) -> None:
    with Path(args.output_dir, METRICS_NAME).open(mode, encoding="utf-8") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in entries)
