"""The rows of a source, before they are parsed."""

import os
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import datasets
import numpy as np
import xxhash

from pixelvl.data.columns import Columns
from pixelvl.data.examples import Example
from pixelvl.data.media import MediaFinder
from pixelvl.data.parsing import RowParser
from pixelvl_core.errors import InputError


@dataclass(frozen=True)
class Rows:
    """An indexable source.

    Args:
        rows: Dictionaries. An unreadable row is an `InputError`.
        name: The source's name in messages.
        finder: Resolves media paths.
        locations: Each row's line number or name. The default is its row number.
        fingerprint: Changes with the rows, but not with the files that they name. None disables caching.
        columns: The user's roles for columns.
        prompt: The user's `--prompt`.
        classes: The class names, if the source declares them.
        notes: Lines for the summary, such as the annotation format and the selected split.
        transform: Applied to each parsed example.
    """

    rows: Sequence[Any]
    name: str
    finder: MediaFinder
    locations: Sequence[int | str] | None = None
    fingerprint: str | None = None
    columns: Columns = field(default_factory=Columns)
    prompt: str | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    transform: Callable[[Example], Example] | None = None

    @property
    def parser(self) -> RowParser:
        return RowParser(self.finder, self.columns, self.prompt, self.transform)

    def get_location(self, index: int) -> str:
        """Return the row's location within the source, such as "line 3"."""
        location = self.locations[index] if self.locations else f"row {index + 1}"
        return f"line {location}" if isinstance(location, int) else location

    def format_location(self, index: int) -> str:
        """Return the source's name and the row's location, for a message."""
        return f"{self.name}, {self.get_location(index)}"

    def iterate_shuffled(self, seed: int) -> Iterator[tuple[str, Any]]:
        """Return an iterator of (location, row) in a seeded random order."""
        order = np.random.default_rng(seed).permutation(len(self.rows)).tolist()
        return ((self.format_location(index), self.rows[index]) for index in order)

    def select(self, indices: list[int]) -> Self:
        """Return the rows at `indices`, which keep their locations."""
        return replace(
            self,
            rows=LazyRows(indices, self.rows.__getitem__),
            locations=[self.get_location(index) for index in indices],
            fingerprint=self.fingerprint and compute_fingerprint([self.fingerprint, indices]),
        )

    def add_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))


class LazyRows(Sequence[Any]):
    """Loads each row on access, which saves memory. An `InputError` of `load_row` is returned as the row.

    Args:
        items: The argument of `load_row` for each row.
        load_row: Returns a dictionary.
        may_have_column: Returns False for a normalized name that no row has, without loading any row.
    """

    def __init__(
        self,
        items: Sequence[Any],
        load_row: Callable[[Any], Any],
        may_have_column: Callable[[str], bool] | None = None,
    ) -> None:
        self.items, self.load_row, self.may_have_column = items, load_row, may_have_column

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        try:
            return self.load_row(self.items[index])
        except InputError as error:
            return error


def compute_fingerprint(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest((value if isinstance(value, str) else ascii(value)).encode())


@contextmanager
def translate_open_errors(source: str | os.PathLike[str]) -> Iterator[None]:
    """Convert the errors that libraries raise for a missing or damaged source to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, tarfile.TarError, datasets.exceptions.DatasetsError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        fix = "Save or copy it again." if os.path.isfile(source) else "Pass a data file, a directory or a Hub dataset."
        raise InputError(f"Cannot open {os.fspath(source)!r} ({cause}). {fix}") from error
