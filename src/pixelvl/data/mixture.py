"""Mixes sources by weight, in an order that depends only on the seed and the epoch."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from pixelvl.data.row_sizes import RowSize
from pixelvl.data.streams import ShardSpec, StreamState
from pixelvl_core.errors import InputError

_SOURCE_SEED_STRIDE = 1_000_003
_MAX_OPEN_PACKS = 16
_MAX_STREAM_STATES = 32  # the loader prefetches, so a checkpoint may need an earlier state than the last

# Takes a seed, a rank and a start state. Yields one pass's blocks: a state, and each row with its token count.
Stream = Callable[[int, ShardSpec, StreamState | None], Iterator[tuple[StreamState, Iterable[tuple[Any, int]]]]]
# A batch's size counts packs. A row is (source, index), or a streamed row itself.
Pack = list[Any]


@dataclass(frozen=True)
class MapStyleSource:
    """A source whose rows can be counted and indexed."""

    rows: Any
    sizes: Sequence[RowSize] | None = None

    def fetch(self, index: int, epoch: int) -> Any:
        return self.rows[index]


class Mixture:
    """Interleaves the packs of several sources.

    Args:
        sources: Either all indexable sources, or all streams.
        weights: Each source's fraction of the packs. By default, each pack of an indexable source occurs once an
            epoch, and streams have equal weights.
        seed: The seed of the order.
        pack_length: The most tokens in a pack. By default, a pack is one row.
        shuffle: Whether to shuffle indexable sources.
        share: The part of each stream that this process reads.
    """

    def __init__(
        self,
        sources: Sequence[Any],
        weights: Sequence[float] | None = None,
        *,
        seed: int = 0,
        pack_length: int | None = None,
        shuffle: bool = True,
        share: ShardSpec | None = None,
    ) -> None:
        check_weights(weights, len(sources))
        self.sources, self.seed, self.pack_length, self.shuffle = list(sources), seed, pack_length, shuffle
        self.share = share or ShardSpec()
        self.stream_states = [
            deque[StreamState](maxlen=_MAX_STREAM_STATES) for _ in sources
        ]  # of each stream's last blocks
        self.streamed = not isinstance(sources[0], MapStyleSource)
        self._packs = (
            [] if self.streamed else [self._build_table_packs(source_index) for source_index in range(len(sources))]
        )
        lengths = [len(packs) for packs in self._packs]
        self.fractions = np.array(weights or lengths or [1] * len(sources), dtype=float)
        self.fractions /= self.fractions.sum()
        self._counts = [max(1, round(fraction * sum(lengths))) for fraction in self.fractions]

    @property
    def packs_per_epoch(self) -> int | None:
        return None if self.streamed else sum(self._counts)

    def iterate_packs(self, epoch: int, skip: int = 0) -> Iterator[Pack]:
        """Return the packs of `epoch`. An indexable source that an epoch does not exhaust continues in the next.

        Streams are infinite and give only this rank's packs, of which the first `skip` are not read.
        """
        rng = np.random.default_rng([self.seed, epoch])
        if self.streamed:
            skip_counts = np.bincount(
                rng.choice(len(self.sources), skip, p=self.fractions), minlength=len(self.sources)
            )
            streams = [
                self._iterate_stream_packs(source_index, skipped)
                for source_index, skipped in enumerate(skip_counts.tolist())
            ]
            return (next(streams[rng.choice(len(streams), p=self.fractions)]) for _ in count())
        source_order = np.repeat(np.arange(len(self.sources)), self._counts)
        tables = [
            self._iterate_table_packs(source_index, epoch * pack_count)
            for source_index, pack_count in enumerate(self._counts)
        ]
        return (
            next(tables[source_index])
            for source_index in (rng.permutation(source_order) if self.shuffle else source_order)
        )

    def fetch(self, row: Any, epoch: int) -> Any:
        return self.sources[row[0]].fetch(row[1], epoch) if isinstance(row, tuple) else row

    def sample(self, row_count: int) -> Iterator[Any]:
        """Yield about `row_count` rows, equal on all ranks: evenly spaced ones, or the first of each stream."""
        rows_per_source = math.ceil(row_count / len(self.sources))
        for source in self.sources:
            if isinstance(source, MapStyleSource):
                stride = math.ceil(len(source.rows) / rows_per_source)
                yield from (source.rows[index] for index in range(0, len(source.rows), stride))
            else:
                rows = (row for _, block in source(self.seed, ShardSpec(), None) for row, _ in block)
                yield from islice(rows, rows_per_source)

    def _build_order(self, source_index: int, length: int, cycle: int) -> list[int]:
        generator = torch.Generator().manual_seed(self.seed + source_index * _SOURCE_SEED_STRIDE + cycle)
        return torch.randperm(length, generator=generator).tolist() if self.shuffle else list(range(length))

    def _build_table_packs(self, source_index: int) -> Sequence[Any]:
        table = self.sources[source_index]
        if not len(table.rows):
            raise InputError("A dataset has no rows. Add some.")
        if not self.pack_length:
            return range(len(table.rows))
        order = self._build_order(source_index, len(table.rows), 0)
        return list(fill_packs(((index, table.sizes[index].tokens) for index in order), self.pack_length))

    def _iterate_table_packs(self, source_index: int, start: int) -> Iterator[Pack]:
        packs = self._packs[source_index]
        first_cycle, skip = divmod(start, len(packs))
        pack_indices = (
            pack_index
            for cycle in count(first_cycle)
            for pack_index in self._build_order(source_index, len(packs), cycle)
        )
        for pack_index in islice(pack_indices, skip, None):
            yield [(source_index, index) for index in (packs[pack_index] if self.pack_length else [pack_index])]

    def _iterate_stream_packs(self, source_index: int, skip: int) -> Iterator[Pack]:
        """No pack spans two blocks, so that reading can start at any of them."""
        states = self.stream_states[source_index]
        start = next((state for state in reversed(states) if state["packs"] <= skip), None)
        pack_count, first_cycle = (start["packs"], start["cycle"]) if start else (0, 0)
        states.clear()
        for cycle in count(first_cycle):
            seed = self.seed + source_index * _SOURCE_SEED_STRIDE + cycle
            for state, rows in self.sources[source_index](seed, self.share, start if cycle == first_cycle else None):
                states.append(state | {"packs": pack_count, "cycle": cycle})
                for pack in fill_packs(rows, self.pack_length) if self.pack_length else ([row] for row, _ in rows):
                    pack_count += 1
                    if pack_count > skip:
                        yield pack


def check_weights(weights: Sequence[float] | None, source_count: int) -> None:
    if weights is not None and not (len(weights) == source_count and all(0 < weight < np.inf for weight in weights)):
        raise InputError(
            f"data_weights is {list(weights)}. Give a number above 0 for each of {source_count} source(s)."
        )


def fill_packs(rows: Iterable[tuple[Any, int]], length: int) -> Iterator[Pack]:
    """Add each (row, token count) to the fullest open pack that it fits in (best fit), which needs no sorting."""
    packs: list[tuple[int, Pack]] = []  # the token count, and the rows
    for row, tokens in rows:
        pack_index = next((pack_index for pack_index, (size, _) in enumerate(packs) if size + tokens <= length), None)
        size, members = (0, []) if pack_index is None else packs.pop(pack_index)
        packs.append((size + tokens, [*members, row]))
        packs.sort(key=lambda pack: -pack[0])
        if len(packs) > _MAX_OPEN_PACKS:
            yield packs.pop(0)[1]
    yield from (members for _, members in packs)
