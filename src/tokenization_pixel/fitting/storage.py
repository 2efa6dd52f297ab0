"""Stores arrays in memory up to a budget, and spills the rest to disk."""

import itertools
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

ArrayHandle = Callable[[], np.ndarray]  # returns the array; its garbage collection frees the memory or the file


class Storage:
    """A memory budget and a spill directory.

    Attributes:
        free_bytes: The unused part of the memory budget.
        directory: The directory of spilled arrays.
    """

    def __init__(self, budget_bytes: int, directory: Path) -> None:
        self.free_bytes = budget_bytes
        self.directory = directory
        self._file_ids = itertools.count()

    def put(self, array: np.ndarray) -> ArrayHandle:
        """Store `array` in memory if it fits in the budget, and otherwise on disk."""
        return self._store_in_memory(array) if array.nbytes <= self.free_bytes else self.spill(array)

    def spill(self, array: np.ndarray) -> ArrayHandle:
        """Store `array` on disk."""
        path = self.directory / str(next(self._file_ids))
        dtype, shape = array.dtype, array.shape  # the handle must not reference `array`
        try:
            path.write_bytes(np.ascontiguousarray(array).data)
        except OSError as error:
            raise OSError(
                f"Cannot write patches to {str(self.directory)!r} ({error.strerror}). Free space on that disk."
            ) from None

        def read_array() -> np.ndarray:
            return np.fromfile(path, dtype).reshape(shape)  # a memory map would count toward this process's memory

        weakref.finalize(read_array, path.unlink, missing_ok=True)
        return read_array

    def _store_in_memory(self, array: np.ndarray) -> ArrayHandle:
        def get_array() -> np.ndarray:
            return array

        self.free_bytes -= array.nbytes
        weakref.finalize(get_array, self._release_bytes, array.nbytes)
        return get_array

    def _release_bytes(self, byte_count: int) -> None:
        self.free_bytes += byte_count
