"""Reads a rank's part of a source in shuffled blocks. Reading can resume at the start of any block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import datasets
import numpy as np

from pixelvl.data.columns import Columns
from pixelvl.data.examples import Example
from pixelvl.data.media import MediaFinder
from pixelvl.data.parsing import RowParser
from pixelvl.data.rows import Rows, translate_open_errors
from pixelvl.data.splits import get_row_split
from pixelvl_core.errors import InputError

BLOCK_ROWS = 1000
_MAX_OPEN_SHARDS = 10

# The position at the start of a block, which checkpoints store as JSON. `rows` counts the rank's earlier rows.
StreamState = dict[str, Any]


class ShardSpec(NamedTuple):
    """The part of a source that a process reads."""

    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class StreamedRows:
    """A source that is read sequentially.

    Args:
        stream: The source's items.
        name: The source's name in messages.
        finder: Resolves media paths.
        load_row: Converts an item of `stream` to a row.
        columns: The user's roles for columns.
        prompt: The user's `--prompt`.
        classes: The class names, if the source declares them.
        notes: Lines for the summary.
        split_filter: The split column, and the values whose rows are kept.
        transform: Applied to each parsed example.
    """

    stream: datasets.IterableDataset
    name: str
    finder: MediaFinder
    load_row: Callable[[Any], Any]
    columns: Columns = field(default_factory=Columns)
    prompt: str | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    split_filter: tuple[str, frozenset[str]] | None = None
    transform: Callable[[Example], Example] | None = None

    @property
    def parser(self) -> RowParser:
        return RowParser(self.finder, self.columns, self.prompt, self.transform)

    def get_row(self, item: Any) -> Any:
        """Return the row of an item of `stream`, or the `InputError` of an unreadable one."""
        try:
            return self.load_row(item)
        except InputError as error:
            return error

    def select_rows(self, items: Iterator[Any], first_number: int = 1) -> Iterator[tuple[str, Any]]:
        """Yield (location, row) for each of `items` that is in the selected split."""
        for number, item in enumerate(items, first_number):
            row = self.get_row(item)
            if self.split_filter and isinstance(row, dict):
                column, splits = self.split_filter
                split = get_row_split(row, column)
                if split is None:
                    row = InputError(f"The column {column!r} is empty. Fill it in, or add --columns ignore={column}.")
                elif split not in splits:
                    continue
            yield f"{self.name}, shuffled row {number}", row

    def iterate_shuffled(self, seed: int) -> Iterator[tuple[str, Any]]:
        """Yield (location, row) in a seeded random order."""
        with translate_open_errors(self.name):
            # When it may read several shards at once, `datasets` sleeps 5 s after each pass, even over a single shard.
            shard_count = min(_MAX_OPEN_SHARDS, self.stream.num_shards)
            yield from self.select_rows(iter(self.stream.shuffle(seed=seed, max_buffer_input_shards=shard_count)))


def iterate_blocks(
    source: Rows | StreamedRows, seed: int, shard_spec: ShardSpec, start: StreamState | None
) -> Iterator[tuple[StreamState, Any]]:
    """Yield each block of one pass: the state at its start, and its (location, row) pairs."""
    if isinstance(source, StreamedRows):
        with translate_open_errors(source.name):
            yield from _iterate_stream_blocks(source, seed, shard_spec, start)
        return
    order = np.random.default_rng(seed).permutation(len(source.rows))[shard_spec.rank :: shard_spec.world_size]
    for block_start in range(start["rows"] if start else 0, len(order), BLOCK_ROWS):
        indices = order[block_start : block_start + BLOCK_ROWS].tolist()
        yield {"rows": block_start}, ((source.format_location(index), source.rows[index]) for index in indices)


def _iterate_stream_blocks(
    source: StreamedRows, seed: int, shard_spec: ShardSpec, start: StreamState | None
) -> Iterator[tuple[StreamState, Any]]:
    """The shuffle of `datasets` loses its buffer on resuming, so only its state within each shard is used.

    Ranks read whole shards if `world_size` divides their number, and otherwise every `world_size`-th row of each.
    """
    shard_count, (rank, world_size) = source.stream.num_shards, shard_spec
    has_whole_shards = shard_count % world_size == 0
    order = np.random.default_rng(seed).permutation(
        range(rank, shard_count, world_size) if has_whole_shards else shard_count
    )
    offset, stride = (0, 1) if has_whole_shards else shard_spec
    start = start or {"rows": 0, "opened": 0, "states": []}
    row_count, opened_count = start["rows"], start["opened"]
    open_shards: dict[int, tuple[datasets.IterableDataset, Iterator[Any]]] = {}

    def open_shard(index: int, state: Any = None) -> None:
        shard = source.stream.shard(shard_count, index)
        if state:
            shard.load_state_dict(state)
        open_shards[index] = shard, iter(shard)

    for index, shard_state in start["states"]:
        open_shard(index, shard_state)
    while open_shards or opened_count < len(order):
        shard_states = [[index, shard.state_dict()] for index, (shard, _) in open_shards.items()]
        state = {"rows": row_count, "opened": opened_count, "states": shard_states}
        for index in order[opened_count : opened_count + _MAX_OPEN_SHARDS - len(open_shards)].tolist():
            open_shard(index)
            opened_count += 1
        block, items_per_shard = [], stride * max(1, BLOCK_ROWS // len(open_shards))
        for index, (_, iterator) in list(open_shards.items()):
            number = 0
            for number, item in enumerate(islice(iterator, items_per_shard), 1):
                if (number + index) % stride == offset:
                    block.append(item)
            if number < items_per_shard:
                del open_shards[index]
        permutation = np.random.default_rng([seed, row_count]).permutation(len(block)).tolist()
        yield state, list(source.select_rows((block[index] for index in permutation), row_count + 1))
        row_count += len(block)
