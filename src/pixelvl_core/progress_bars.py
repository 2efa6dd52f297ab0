"""Progress reporting: a bar in a terminal or notebook, and periodic lines in a log file."""

import io
import sys
from collections.abc import Iterable
from typing import Any

import tqdm
import tqdm.auto

LOG_SECONDS = 30


class _LineProgressBar(tqdm.tqdm):
    """Writes each update as a separate line, with no carriage returns."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.n > self.initial:
            sys.stderr.write(f"{self}\n")
        return False


def create_progress_bar(
    iterable: Iterable[Any] | None = None, desc: str | None = None, total: int | None = None, **options: Any
) -> tqdm.tqdm:
    """Create a progress bar that is cleared on completion and prints nothing for short tasks.

    Args:
        iterable: The items to iterate over, or `None` to call `update` manually.
        desc: The bar's label.
        total: The expected number of items.
        **options: Other `tqdm` arguments.

    Returns:
        A `tqdm` instance. If stderr is not interactive, it prints at most one line every `LOG_SECONDS`.
    """
    options = {**options, "leave": False}
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm.auto.tqdm(iterable, desc, total, **{"delay": 1, **options})
    options |= {"delay": LOG_SECONDS, "mininterval": LOG_SECONDS, "maxinterval": 10 * LOG_SECONDS, "miniters": 1}
    options |= {"ncols": 0, "file": io.StringIO()}
    return _LineProgressBar(iterable, desc, total, **options)
