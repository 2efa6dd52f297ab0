"""The data loader, which prefetches each rank's batches."""

import math
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch
from PIL import Image
from torch import Tensor
from transformers import TrainingArguments

from pixelvl.data.collator import ConversationCollator
from pixelvl.data.mixture import Mixture, Pack
from pixelvl_core.loss.joint_loss import IGNORE_INDEX

BatchDict = dict[str, Tensor]
_BatchKey = tuple[int, list[Any]]  # the epoch and the rows


@dataclass(frozen=True)
class GlobalBatchConfig:
    """How an optimizer step is split into batches. A step takes the next `size` packs, whatever the split.

    Attributes:
        batch_size: The packs in one batch. Without `pack_length`, a pack is one row.
        accumulation: The number of gradient accumulation steps.
        ranks: The world size.
        drop_last: Whether to drop an incomplete last step.
    """

    batch_size: int
    accumulation_steps: int = 1
    world_size: int = 1
    drop_last: bool = False

    @property
    def size(self) -> int:
        """The number of packs in a step, over all ranks."""
        return self.batch_size * self.accumulation_steps * self.world_size

    def count_steps(self, pack_count: int) -> int:
        """Return the number of steps in an epoch of `pack_count` packs."""
        return pack_count // self.size if self.drop_last else math.ceil(pack_count / self.size)

    def iterate_batches(self, packs: Iterator[Pack], rank: int) -> Iterator[list[Any]]:
        """Yield the rows of each of this rank's batches. An incomplete step may have empty ones, and repeats no row."""
        batch_count = self.accumulation_steps * self.world_size
        while step_packs := list(islice(packs, self.size)):
            if self.drop_last and len(step_packs) < self.size:
                return
            batch_size = math.ceil(len(step_packs) / batch_count)
            for index in range(rank, batch_count, self.world_size):
                yield [row for pack in step_packs[index * batch_size : (index + 1) * batch_size] for row in pack]


@dataclass
class CollatedBatches(torch.utils.data.Dataset):
    """Maps `(epoch, rows)` to a batch, in a worker process if there are any.

    An empty batch gets a dummy row without targets, so that all ranks run the same number of forward passes.

    Attributes:
        mixture: The data that the keys refer to.
        collator: Converts rows to a padded batch.
        needs_image: Add a dummy row with an image to a batch that has none. Under FSDP all ranks must run the tower.
    """

    mixture: Mixture
    collator: Callable[[list[Any]], BatchDict]
    needs_image: bool = False

    def __getitem__(self, key: _BatchKey) -> tuple[BatchDict, bool]:
        """Return the batch, and whether its last sequence is a dummy row."""
        epoch, row_keys = key
        rows = [self.mixture.fetch(row_key, epoch) for row_key in row_keys]
        collator = self.collator
        if isinstance(collator, ConversationCollator):
            collator = replace(collator, epoch=epoch)
        batch = collator(rows) if rows else {}
        has_image = any(name.startswith("pixel_values") for name in batch)
        needs_dummy_row = not batch or (self.needs_image and not has_image)
        if needs_dummy_row:
            messages = [{"role": role, "content": "."} for role in ("user", "assistant")]
            images = [Image.new("RGB", (32, 32))] if self.needs_image else []
            batch = collator([*rows, {"messages": messages, "images": images}])
        return dict(batch), needs_dummy_row


class _EpochSampler:
    """Yields the `(epoch, rows)` keys of the current epoch. Persistent workers need one sampler for all epochs."""

    keys: Iterable[_BatchKey] = ()

    def __iter__(self) -> Iterator[_BatchKey]:
        return iter(self.keys)


class StepDataLoader:
    """Replaces `Trainer`'s data loader. A thread prefetches one step's batches while the model trains.

    Args:
        collated_batches: The data and its collator.
        global_batch: The split of a step into batches.
        args: The arguments that set the rank and the `dataloader_*` options.
        on_start: Runs in the main thread before each pass.
        finish_batch: Maps `(batch, epoch)` to a batch, in the thread.
        convert_batch: Maps that batch, with a dummy row's targets masked, to the trainer's inputs, in the thread.

    Attributes:
        batches_to_skip: The number of batches that the next pass skips.
        workers_ignore_sigterm: Keep the workers alive on SIGTERM. The caller must then call `close`.
        persistent_workers: Keep the workers between passes. The caller must then call `close`.
    """

    def __init__(
        self,
        collated_batches: CollatedBatches,
        global_batch: GlobalBatchConfig,
        args: TrainingArguments,
        *,
        on_start: Callable[[], None],
        finish_batch: Callable[[BatchDict, int], BatchDict],
        convert_batch: Callable[[BatchDict], BatchDict],
    ) -> None:
        self.collated_batches, self.global_batch, self.args = collated_batches, global_batch, args
        self.on_start, self.finish_batch, self.convert_batch = on_start, finish_batch, convert_batch
        self.epoch = self.batches_to_skip = 0
        self.workers_ignore_sigterm = self.persistent_workers = False
        self._open_iterators = WeakSet[Generator[BatchDict, None, None]]()
        self._sampler = _EpochSampler()
        self._persistent_loader: torch.utils.data.DataLoader | None = None
        self._persistent_iterator: Any = None  # torch's iterator class is private

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, which determines its order."""
        self.epoch = epoch

    def __len__(self) -> int:
        if (pack_count := self.collated_batches.mixture.packs_per_epoch) is None:
            raise TypeError("A stream has no length.")
        return self.global_batch.count_steps(pack_count) * self.global_batch.accumulation_steps

    def __iter__(self) -> Iterator[BatchDict]:
        if self._persistent_loader is not None:  # its workers serve one iterator at a time
            self._close_iterators()
        self._open_iterators.add(iterator := self._iterate_epoch())
        return iterator

    def close(self) -> None:
        """Stop the thread and the workers. Workers that ignore SIGTERM would otherwise keep Python from exiting."""
        self._close_iterators()
        if self._persistent_iterator is not None:
            self._persistent_iterator._shutdown_workers()
        self._persistent_loader = self._persistent_iterator = None

    def _close_iterators(self) -> None:
        for iterator in list(self._open_iterators):
            iterator.close()

    def _iterate_epoch(self) -> Generator[BatchDict, None, None]:
        self.on_start()
        epoch, skip_count, self.batches_to_skip = self.epoch, self.batches_to_skip, 0
        self._sampler.keys = ((epoch, rows) for rows in self._iterate_batch_rows(epoch, skip_count))
        loader = self._create_loader() if self._persistent_loader is None else self._persistent_loader
        iterator: Any = iter(loader)
        if loader.persistent_workers:
            self._persistent_loader, self._persistent_iterator = loader, iterator
        try:
            with ThreadPoolExecutor(1) as executor:
                prefetch_batch = partial(executor.submit, self._load_next_batch, iterator, epoch)
                futures = deque(prefetch_batch() for _ in range(self.global_batch.accumulation_steps))
                while (batch := futures.popleft().result()) is not None:
                    futures.append(prefetch_batch())
                    yield batch
        finally:
            if loader.num_workers and not loader.persistent_workers:
                iterator._shutdown_workers()

    def _iterate_batch_rows(self, epoch: int, skip_count: int) -> Iterator[list[Any]]:
        mixture = self.collated_batches.mixture
        if mixture.streamed:  # a stream yields only this rank's packs
            packs = mixture.iterate_packs(epoch, skip_count * self.global_batch.batch_size)
            return replace(self.global_batch, world_size=1).iterate_batches(packs, 0)
        return islice(
            self.global_batch.iterate_batches(mixture.iterate_packs(epoch), self.args.process_index), skip_count, None
        )

    def _create_loader(self) -> torch.utils.data.DataLoader:
        worker_count = self.args.dataloader_num_workers
        start_method = self.args.dataloader_multiprocessing_context
        if worker_count and start_method is None and sys.platform == "linux":
            # Python 3.14 defaults to `forkserver`, whose workers import torch and run the main script again.
            start_method = "fork"
        return torch.utils.data.DataLoader(
            self.collated_batches,
            batch_size=None,
            sampler=self._sampler,
            num_workers=worker_count,
            persistent_workers=self.persistent_workers and worker_count > 0,
            pin_memory=self.args.dataloader_pin_memory,
            prefetch_factor=self.args.dataloader_prefetch_factor,
            multiprocessing_context=start_method,
            worker_init_fn=_ignore_sigterm if self.workers_ignore_sigterm else None,
            generator=torch.Generator(),  # dropout uses the global generator, whose state must resume unchanged
        )

    def _load_next_batch(self, iterator: Iterator[tuple[BatchDict, bool]], epoch: int) -> BatchDict | None:
        if (item := next(iterator, None)) is None:
            return None
        batch, has_dummy_row = item
        batch = self.finish_batch(batch, epoch)
        if has_dummy_row:
            for key in {"labels", "pixel_labels"} & batch.keys():
                batch[key][-1] = IGNORE_INDEX
        return self.convert_batch(batch)


def _ignore_sigterm(worker_id: int) -> None:
    """A job scheduler signals every process, but the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
