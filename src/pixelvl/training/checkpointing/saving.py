"""Saves checkpoints atomically, on a timer and on a signal."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType

import torch
from accelerate import Accelerator
from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import rotate_checkpoints

from pixelvl.outputs import convert_disk_full_errors
from pixelvl.training.callbacks import get_local_shard
from pixelvl.training.checkpointing.resuming import TRAINER_STATE_NAME
from pixelvl.training.checkpointing.run_directory import TEMPORARY_CHECKPOINT_NAME
from pixelvl.training.checkpointing.run_record import copy_run_record
from pixelvl_core.errors import InputError

DEFAULT_SAVE_MINUTES = 15.0


class AtomicCheckpointMixin(Trainer):
    """Writes each checkpoint to a temporary directory, and renames it once every rank has finished."""

    _temporary_directory: Path | None = None

    def save_rank_state(self, checkpoint: Path) -> None:
        """Add files to a checkpoint before it is renamed. Every rank calls this hook."""

    def _get_output_dir(self, trial: object) -> str:
        return str(self._temporary_directory or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self._require_finite_weights()
        directory = Path(self._get_output_dir(trial))
        temporary_directory = self._temporary_directory = directory / TEMPORARY_CHECKPOINT_NAME
        checkpoint = directory / f"checkpoint-{self.state.global_step}"
        temporary_checkpoint = temporary_directory / checkpoint.name
        try:
            with convert_disk_full_errors(checkpoint):
                super()._save_checkpoint(model, trial)
                self.save_rank_state(temporary_checkpoint)
                # `Trainer` has looked for the best checkpoint in the temporary directory.
                best_checkpoint = directory / f"checkpoint-{self.state.best_global_step}"
                if best_checkpoint == checkpoint or best_checkpoint.exists():
                    self.state.best_model_checkpoint = str(best_checkpoint)
                if self.args.should_save:
                    self.state.save_to_json(str(temporary_checkpoint / TRAINER_STATE_NAME))
                    copy_run_record(directory, temporary_checkpoint)
        except InputError:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            raise
        finally:
            self._temporary_directory = None
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            if checkpoint.exists():
                checkpoint.rename(temporary_directory / "replaced")
            temporary_checkpoint.rename(checkpoint)
            shutil.rmtree(temporary_directory)
            rotate_checkpoints(
                str(directory), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True
            )
        self.accelerator.wait_for_everyone()

    def _require_finite_weights(self) -> None:
        weights = (get_local_shard(parameter) for parameter in self.model.parameters() if parameter.requires_grad)
        has_non_finite = not all(weight.isfinite().all() for weight in weights)
        if self.accelerator.reduce(torch.tensor(float(has_non_finite), device=self.args.device), "sum"):
            raise InputError(f"The weights are not finite after step {self.state.global_step}. Lower learning_rate.")


class TimedCheckpointCallback(TrainerCallback):
    """Saves on a timer, and saves and stops on SIGINT or SIGTERM. All ranks do so at the same step.

    Args:
        accelerator: The trainer's accelerator.
        save_minutes: The age of the last checkpoint at which another is saved. 0 disables the timer.
    """

    def __init__(self, accelerator: Accelerator, save_minutes: float) -> None:
        self.accelerator, self.save_minutes = accelerator, save_minutes
        self.received_signal = self.should_stop = False
        self.last_save_time = time.monotonic()

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Restart the timer, and handle both signals within the block if this is the main thread."""
        self.received_signal = self.should_stop = False
        self.last_save_time = time.monotonic()
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        handler = partial(self._handle_signal, os.getpid())
        previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
        try:
            yield
        finally:
            for number, previous_handler in previous_handlers.items():
                signal.signal(number, previous_handler)

    def _handle_signal(self, trainer_pid: int, signal_number: int, frame: FrameType | None) -> None:
        if os.getpid() != trainer_pid:  # a forked data worker, which the trainer shuts down
            return
        # A launcher forwards the terminal's SIGINT, so only a single process can detect a second Ctrl-C.
        if self.received_signal and signal_number == signal.SIGINT and self.accelerator.num_processes == 1:
            raise KeyboardInterrupt
        self.received_signal = True
        os.write(2, b"\nSaving a checkpoint after this step. Run the same command to resume.\n")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        elapsed_seconds = time.monotonic() - self.last_save_time
        flags = [self.received_signal, args.save_strategy != "no" and 0 < self.save_minutes * 60 < elapsed_seconds]
        if args.world_size > 1:
            flags = self.accelerator.reduce(torch.tensor(flags, device=args.device).float(), "sum").tolist()
        self.should_stop, is_save_due = map(bool, flags)
        control.should_save |= self.should_stop or is_save_due

    def on_save(self, *args: object, **kwargs: object) -> None:
        self.last_save_time = time.monotonic()
        if self.should_stop:
            raise KeyboardInterrupt
