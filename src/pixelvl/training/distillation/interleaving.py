"""Concatenates each row with another, so that images occur before text, after text and next to each other."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pixelvl.data.conversations import Conversation, to_conversation
from pixelvl.data.mixture import MapStyleSource, Stream
from pixelvl.data.streams import ShardSpec, StreamState


@dataclass(frozen=True)
class InterleavedSource(MapStyleSource):
    """Joins each row to a random one, which depends only on the seed, the epoch and the row's index."""

    seed: int = 0

    def fetch(self, index: int, epoch: int) -> dict[str, Conversation]:
        rng = np.random.default_rng([self.seed, epoch, index])
        return _join_rows(self.rows[index], self.rows[int(rng.integers(len(self.rows)))], rng)


def interleave_source(source: MapStyleSource | Stream, seed: int) -> MapStyleSource | Stream:
    """Return a source of the same kind in which each row is joined to another."""
    if isinstance(source, MapStyleSource):
        return InterleavedSource(source.rows, source.sizes, seed)
    return partial(_interleave_stream, source)


def _interleave_stream(
    source: Stream, seed: int, shard_spec: ShardSpec, start: StreamState | None
) -> Iterator[tuple[StreamState, Iterable[tuple[Any, int]]]]:
    for state, rows in source(seed, shard_spec, start):
        yield state, _interleave_block(rows, np.random.default_rng([seed, state["rows"]]))


def _interleave_block(rows: Iterable[tuple[Any, int]], rng: np.random.Generator) -> Iterator[tuple[Any, int]]:
    """Join each row to the previous one, which is random because the stream is shuffled."""
    previous_row = None
    for row, token_count in rows:
        yield _join_rows(row, previous_row or row, rng), token_count
        previous_row = row


def _join_rows(row: Any, partner_row: Any, rng: np.random.Generator) -> dict[str, Conversation]:
    """Concatenate the rows in random order. With probability 0.5 the partner's media are removed."""
    conversation, partner = to_conversation(row), to_conversation(partner_row)
    if rng.random() < 0.5:
        partner = [
            {**turn, "content": [part for part in turn["content"] if part["type"] == "text"]} for turn in partner
        ]
    first, second = (conversation, partner) if rng.random() < 0.5 else (partner, conversation)
    return {"messages": first + [turn for turn in second if turn["role"] != "system"]}
