"""Loads batches of whole examples, with their annotations and references."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pixelvl.data.data_loader import CollatedBatches
from pixelvl.data.examples import Example
from pixelvl.data.screening import UsableRows


class RowHandle(NamedTuple):
    """One valid row of a source."""

    rows: UsableRows
    row_index: int

    def parse_example(self) -> Example:
        return self.rows.get_example(self.row_index)

    def parse_stored_example(self) -> Example:
        """Return the example without a task's prompt and answer format, as `pixelvl eval` reads its target."""
        return replace(self.rows, source=replace(self.rows.source, transform=None)).get_example(self.row_index)

    def read_columns(self) -> dict[str, Any]:
        """Return the row as its source stores it."""
        return dict(self.rows.source.rows[self.rows.indices[self.row_index]])


@dataclass
class ExampleBatches(CollatedBatches):
    """Passes a list of `RowHandle` to the collator. The mixture's sources hold `UsableRows`."""

    def __getitem__(self, key: tuple[int, list[Any]]) -> tuple[Any, bool]:
        _, row_keys = key
        handles = [RowHandle(self.mixture.sources[source_index].rows, index) for source_index, index in row_keys]
        return self.collator(handles), False
