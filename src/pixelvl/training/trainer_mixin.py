"""What every trainer adds to `Trainer`: resuming, atomic checkpoints, the non-finite check and progress reports."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import ProgressCallback, Trainer
from transformers.trainer_utils import TrainOutput

from pixelvl.outputs import convert_disk_full_errors
from pixelvl.training.callbacks import LearningRateOverrideCallback, NonFiniteCheckCallback
from pixelvl.training.checkpointing.resuming import read_global_step, resolve_checkpoint
from pixelvl.training.checkpointing.saving import DEFAULT_SAVE_MINUTES, AtomicCheckpointMixin, TimedCheckpointCallback
from pixelvl.training.publishing import PushToHubMixin
from pixelvl.training.reporting.progress import MetricsCallback, ProgressBarCallback
from pixelvl.training.reporting.summary import describe_model
from pixelvl_core.attention.segmented_sdpa import disable_cudnn_attention


@contextmanager
def override_attributes(instance: object, **values: object) -> Iterator[None]:
    """Set attributes of `instance` within the block, and restore them afterwards."""
    original_values = {name: getattr(instance, name) for name in values}
    vars(instance).update(values)
    try:
        yield
    finally:
        vars(instance).update(original_values)


class PixelTrainerMixin(PushToHubMixin, AtomicCheckpointMixin, Trainer):
    """Works with any `Trainer` subclass and any `TrainingArguments`.

    List it before the trainer class among the bases, and call `add_run_callbacks` at the end of `__init__`.
    """

    _training_stack: ExitStack | None = None  # set while `train` runs
    _resumed_step = 0

    def add_run_callbacks(self, *, save_minutes: float = DEFAULT_SAVE_MINUTES, scale_logging: bool = False) -> None:
        """Add the callbacks that this mixin needs.

        Args:
            save_minutes: The age of the last checkpoint at which another is saved. 0 disables the timer.
            scale_logging: Lower `logging_steps` so that a short run logs about 20 times.
        """
        self._metrics_callback = MetricsCallback(self.accelerator, self.describe_run, scale_logging)
        self._checkpoint_callback = TimedCheckpointCallback(self.accelerator, save_minutes)
        self._learning_rate_callback = LearningRateOverrideCallback()
        self._non_finite_callback = NonFiniteCheckCallback(self.accelerator)
        if self.pop_callback(ProgressCallback):
            self.add_callback(ProgressBarCallback())
        self.add_callback(self._metrics_callback)
        self.add_callback(self._checkpoint_callback)
        self.add_callback(self._learning_rate_callback)
        self.add_callback(self._non_finite_callback)

    def describe_run(self) -> list[str]:
        """Return the lines to print before the first step."""
        return [describe_model(self.model)]

    def count_tokens(self, inputs: dict[str, Any]) -> int:
        """Return the number of tokens in a training batch. With the default, 0, no `tokens_per_second` is logged."""
        return 0

    def prepare_training(self, checkpoint: Path | None, stack: ExitStack) -> None:
        """Run before `Trainer.train`.

        Args:
            checkpoint: The validated checkpoint that the run resumes from, if any.
            stack: It is closed when training ends.
        """

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Train the model. On SIGINT or SIGTERM, save a checkpoint and raise `KeyboardInterrupt`.

        Args:
            resume_from_checkpoint: A path, or True for the latest valid checkpoint. Defaults to the value in `args`.
            *args: Passed to `Trainer.train`.
            **kwargs: Passed to `Trainer.train`.

        Returns:
            The final step, the training loss and the metrics.
        """
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        checkpoint = resolve_checkpoint(resume_from_checkpoint, Path(self.args.output_dir))
        self._resumed_step = read_global_step(checkpoint) if checkpoint else 0
        with (
            self._checkpoint_callback.handle_signals(),
            override_attributes(self.args, push_to_hub=False),  # `Trainer` would upload each checkpoint
            ExitStack() as stack,
        ):
            self._training_stack = stack
            stack.enter_context(convert_disk_full_errors(self.args.output_dir))
            stack.enter_context(disable_cudnn_attention(self.args.device))
            try:
                self.prepare_training(checkpoint, stack)
                return super().train(checkpoint and str(checkpoint), *args, **kwargs)
            finally:
                self._training_stack = None

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Give a run that has reached `max_steps` no epoch, since `Trainer` compares the step only after taking one."""
        epoch_count, *other_values, max_steps = super().set_initial_training_values(*args, **kwargs)
        return 0 if self._resumed_step >= max_steps else epoch_count, *other_values, max_steps

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        self._metrics_callback.token_count += self.count_tokens(inputs)
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._non_finite_callback.add_loss(loss)
        return loss

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        unwrapped_optimizer = getattr(optimizer, "optimizer", optimizer)
        if isinstance(unwrapped_optimizer, Optimizer):  # DeepSpeed's is a placeholder
            unwrapped_optimizer.register_load_state_dict_pre_hook(self._learning_rate_callback.record_learning_rates)
        return optimizer

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "learning_rate" in logs:
            logs.update(self._metrics_callback.compute_throughput(self.args, self.state))
        if "train_runtime" in logs and self.state.global_step == self._resumed_step:
            del logs["train_loss"]  # no step was taken
        super().log(logs, start_time)
