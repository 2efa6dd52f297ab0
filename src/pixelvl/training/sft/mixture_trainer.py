"""The base of the trainers that take a `PixelSFTConfig` and read a `Mixture`."""

import json
from collections.abc import Iterable, Sized
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from transformers import EarlyStoppingCallback
from transformers.trainer_utils import EvalLoopOutput

from pixelvl.data.data_loader import BatchDict, CollatedBatches, GlobalBatchConfig, StepDataLoader
from pixelvl.data.mixture import MapStyleSource, Mixture
from pixelvl.models.batches import Batch
from pixelvl.training.checkpointing.run_record import has_same_row_order
from pixelvl.training.parts import split_by_learning_rate
from pixelvl.training.reporting.running_sums import RunningSums
from pixelvl.training.reporting.summary import describe_data, describe_processor, describe_steps
from pixelvl.training.trainer_inputs import get_batch, to_trainer_inputs
from pixelvl.training.trainer_mixin import PixelTrainerMixin, override_attributes
from pixelvl_core.errors import InputError
from pixelvl_core.storage.formats import read_json
from pixelvl_core.tensor_transfer import to_device


class MixtureTrainerMixin(PixelTrainerMixin):
    """Adds `StepDataLoader`, resumable streams and per-part learning rates.

    A subclass calls `set_up_training` at the end of `__init__`, and adds its loss terms to `_running_sums`.
    """

    loss_is_scaled_for_ga = True
    predicts_next_token = True

    def set_up_training(self, mixture: Mixture, sum_names: Iterable[str]) -> None:
        """Set the training data and add the run's callbacks.

        Args:
            mixture: The training data.
            sum_names: The names of the loss terms and counts in `_running_sums`.
        """
        self.mixture, self._running_sums = mixture, RunningSums(sum_names, self.accelerator)
        self.add_run_callbacks(save_minutes=self.args.save_minutes, scale_logging=self.args.scale_logging)
        if self.args.early_stopping_patience:
            self.add_callback(EarlyStoppingCallback(self.args.early_stopping_patience))

    def prepare_batches(self) -> None:
        """Run in the main thread, before each pass over the data."""

    def finish_batch(self, batch: BatchDict, epoch: int, *, training: bool) -> BatchDict:
        """Return the padded `batch` with any additions. It runs in the loader's thread, and must not use the device."""
        return batch

    def describe_run(self) -> list[str]:
        global_batch = self.args.get_global_batch(self._train_batch_size)
        return [
            *super().describe_run(),
            *describe_data(self.mixture, self.processing_class),
            *describe_processor(self.processing_class),
            describe_steps(self.state.max_steps, global_batch, self.args, self.args.packing, self.args.pack_length),
        ]

    def count_tokens(self, inputs: dict[str, Any]) -> int:
        return get_batch(inputs).count_tokens()

    def prepare_training(self, checkpoint: Path | None, stack: ExitStack) -> None:
        if checkpoint and self.mixture.streamed and has_same_row_order(Path(self.args.output_dir), checkpoint):
            saved_streams = read_json(self._get_stream_state_file(checkpoint)).get("streams", [])
            for states, saved_states in zip(self.mixture.stream_states, saved_streams, strict=False):
                states.extend(saved_states)

    def save_rank_state(self, checkpoint: Path) -> None:
        if self.mixture.streamed:
            checkpoint.mkdir(parents=True, exist_ok=True)
            streams = [list(states) for states in self.mixture.stream_states]
            self._get_stream_state_file(checkpoint).write_text(json.dumps({"streams": streams}))

    def _get_stream_state_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"stream_state_{self.args.process_index}_of_{self.args.world_size}.json"

    def get_train_dataloader(self) -> StepDataLoader:
        global_batch, pack_count = self.args.get_global_batch(self._train_batch_size), self.mixture.packs_per_epoch
        if pack_count and not global_batch.count_steps(pack_count):
            raise InputError(
                f"The global batch size is {global_batch.size}, but the data has {pack_count} rows. "
                "Remove dataloader_drop_last."
            )
        return self._build_data_loader(self.mixture, global_batch, self.args.packing, training=True)

    def get_resumed_dataloader(self, dataloader: StepDataLoader, num_batches: int) -> StepDataLoader:
        dataloader.batches_to_skip = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> StepDataLoader | DataLoader:
        """Return a loader that repeats no row, or `Trainer`'s own for a stream and for `compute_metrics`.

        `Trainer`'s repeats rows to fill the last batch of each rank, and `compute_metrics` needs those shapes.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if self.compute_metrics is not None or not isinstance(dataset, Sized):
            with override_attributes(self.args, dataloader_persistent_workers=False):  # it is for training only
                return super().get_eval_dataloader(eval_dataset)
        packing = self.args.packing if self.args.eval_packing is None else self.args.eval_packing
        global_batch = GlobalBatchConfig(self.args.per_device_eval_batch_size, world_size=self.args.world_size)
        mixture = Mixture([MapStyleSource(dataset)], shuffle=False)
        return self._build_data_loader(mixture, global_batch, packing, training=False)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        with override_attributes(self.args, dataloader_persistent_workers=False):
            return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: StepDataLoader | DataLoader) -> int:
        if isinstance(dataloader, StepDataLoader):
            return dataloader.collated_batches.mixture.packs_per_epoch or 0
        return super().num_examples(dataloader)

    def _build_data_loader(
        self, mixture: Mixture, global_batch: GlobalBatchConfig, packing: bool, *, training: bool
    ) -> StepDataLoader:
        def convert_batch(values: BatchDict) -> BatchDict:
            batch = Batch.from_dict(values)
            return to_trainer_inputs(batch.pack(predicts_next_token=self.predicts_next_token) if packing else batch)

        loader = StepDataLoader(
            CollatedBatches(mixture, self.data_collator, needs_image=self.is_fsdp_enabled and training),
            global_batch,
            self.args,
            on_start=self.prepare_batches,
            finish_batch=partial(self.finish_batch, training=training),
            convert_batch=convert_batch,
        )
        if self._training_stack is not None:
            loader.workers_ignore_sigterm = True
            # Each evaluation builds a new loader, so its workers must not outlive it.
            loader.persistent_workers = training and self.args.dataloader_persistent_workers
            self._training_stack.callback(loader.close)
        return loader

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        return super().training_step(model, recursively_apply(to_device, inputs, self.args.device), *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        self._running_sums.pop_totals(training=False)  # `predict` adds to them without logging
        return super().evaluation_loop(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            optimizer.param_groups[:] = split_by_learning_rate(optimizer.param_groups, self.model, self.args)
        return optimizer
