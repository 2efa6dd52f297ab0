"""Locking, atomic writes and settings checks for resumable runs: codebook fitting, training and evaluation."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pixelvl_core.errors import InputError

TEMPORARY_PREFIX = (
    ".partial-"  # Name prefix of temporary files. An interrupted save leaves them, and they are safe to delete.
)


@contextmanager
def lock_directory(lock_file: Path, directory: Path, timeout: float = 0) -> Iterator[None]:
    """Hold an exclusive lock, so that only one run at a time writes to `directory`.

    Args:
        lock_file: The lock file, which is deleted on exit.
        directory: The directory that the lock protects, for the error message.
        timeout: Seconds to wait for the lock before raising `InputError`.
    """
    try:
        lock = FileLock(lock_file).acquire(timeout=timeout)
    except Timeout:
        raise InputError(
            f"Another run is writing to {str(directory)!r}. Wait for it to finish, or choose another directory."
        ) from None
    try:
        with lock:
            yield
    finally:
        lock_file.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, flush it to disk and rename it to `path`."""
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def require_same_settings(
    directory: Path, saved: Mapping[str, Any], requested: Mapping[str, Any], hint: str = ""
) -> None:
    """Raise `InputError` if a run would resume with different settings.

    Args:
        directory: The directory of the unfinished run.
        saved: The settings of the unfinished run.
        requested: The settings of the current run.
        hint: Text to append to the error message.
    """
    for name in {**requested, **saved}:
        if saved.get(name) != requested.get(name):
            raise InputError(
                f"{str(directory)!r} contains an unfinished run whose {name} is {saved.get(name)}, and not "
                f"{requested.get(name)}. Repeat its command, or choose another directory. {hint}".strip()
            )
