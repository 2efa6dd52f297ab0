"""A sample of a source's rows as conversations, from which a run derives its defaults."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pixelvl.data.examples import Conversation
from pixelvl.data.parsing import RowParser
from pixelvl.data.rows import Rows
from pixelvl.data.streams import StreamedRows
from pixelvl_core.errors import InputError

SAMPLE_ROW_COUNT = 256


def sample_conversations(*sources: Rows | StreamedRows) -> Iterator[Conversation]:
    """Yield the readable conversations among a seeded sample of each source's rows."""
    for source in sources:
        yield from parse_first_rows((row for _, row in source.iterate_shuffled(0)), source.parser)


def parse_first_rows(rows: Iterable[Any], parser: RowParser) -> Iterator[Conversation]:
    """Yield the readable conversations among the first `SAMPLE_ROW_COUNT` rows."""
    for row in islice(rows, SAMPLE_ROW_COUNT):
        try:
            yield parser.parse(row).messages
        except InputError:  # the row check reports it
            continue
