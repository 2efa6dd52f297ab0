"""Atomic writes that never overwrite existing output."""

import errno
import itertools
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pixelvl_core.errors import InputError
from pixelvl_core.run_directories import TEMPORARY_PREFIX, lock_directory, write_atomically

if TYPE_CHECKING:
    from accelerate import PartialState

LOCK_FILE_NAME = f"{TEMPORARY_PREFIX}lock"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# These libraries raise no `OSError`. safetensors and tokenizers quote the errno in Rust's format, and `torch.save`
# reports only that its write failed.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")
_TORCH_WRITE_FAILURE = re.compile("file write failed|unexpected pos|iostream error")


def require_unused(directory: str | os.PathLike[str]) -> None:
    """Check that an output directory can be written without replacing anything.

    Args:
        directory: A directory that is missing, is empty, or holds only the temporary files of a killed run.

    Raises:
        InputError: If it holds other files or is not writable.
    """
    path = Path(directory)
    if path.exists() and (
        not path.is_dir() or any(not entry.name.startswith(TEMPORARY_PREFIX) for entry in path.iterdir())
    ):
        raise InputError(f"{str(path)!r} already exists and is not an empty directory. Choose another, or remove it.")
    ancestors = (path.absolute(), *path.absolute().parents)
    existing_ancestor = next(ancestor for ancestor in ancestors if ancestor.exists())
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise InputError(
            f"Cannot write {str(path)!r}: {str(existing_ancestor)!r} is not a writable directory. Choose another."
        )


@contextmanager
def write_directory_atomically(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Write a directory atomically.

    A new directory appears in one rename. An existing one, which may be a mount point or a shell's working directory,
    receives each file by a rename. The configuration is moved last, so an incomplete model cannot be loaded.

    Args:
        directory: The destination directory.

    Yields:
        A temporary directory, whose files move to the destination if the block succeeds.
    """
    target = Path(directory).resolve()
    stage_files = _stage_in_existing_directory if target.exists() else _stage_new_directory
    with convert_disk_full_errors(directory), stage_files(target) as temporary_directory:
        try:
            temporary_directory.mkdir()
            yield temporary_directory
        except BaseException:
            shutil.rmtree(temporary_directory, ignore_errors=True)
            raise


@contextmanager
def _stage_in_existing_directory(target: Path) -> Iterator[Path]:
    temporary_directory = target / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}"
    yield temporary_directory
    config_names = ("config.json", "adapter_config.json")
    for path in sorted(temporary_directory.iterdir(), key=lambda path: path.name in config_names):
        path.replace(target / path.name)
    temporary_directory.rmdir()


@contextmanager
def _stage_new_directory(target: Path) -> Iterator[Path]:
    """The temporary name is derived from `target`, so a rerun deletes the files of a killed run."""
    temporary_directory = target.with_name(f"{TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}")
    with lock_directory(temporary_directory.with_name(f"{temporary_directory.name}.lock"), target):
        shutil.rmtree(temporary_directory, ignore_errors=True)
        yield temporary_directory
        temporary_directory.rename(target)


@contextmanager
def convert_disk_full_errors(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Convert any library's error for a full disk to an `InputError` that names the directory."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if not _is_disk_full_error(error):
            raise
        raise InputError(
            f"Cannot write {os.fspath(directory)!r}: the disk or its quota is full. "
            "Free some space, and run the same command again."
        ) from error


def _is_disk_full_error(error: BaseException) -> bool:
    if isinstance(error, shutil.Error):  # `copytree` keeps only the text of each file's error
        return any(f"[Errno {code}]" in str(error) for code in _DISK_FULL_ERRNOS)
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _DISK_FULL_ERRNOS
    if isinstance(error, RuntimeError) and _TORCH_WRITE_FAILURE.search(str(error)):
        return True
    if match := _RUST_ERRNO.search(str(error)):
        return int(match[1]) in _DISK_FULL_ERRNOS
    return error.__cause__ is not None and _is_disk_full_error(error.__cause__)


@contextmanager
def write_file_atomically(file: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `file` if the block succeeds. `file` must not exist."""
    if os.path.lexists(file):
        raise InputError(f"{os.fspath(file)!r} already exists. Choose another name, or remove it.")
    with write_directory_atomically(Path(file).parent) as directory:
        yield directory / Path(file).name


@contextmanager
def lock_output_directory(
    directory: Path, processes: "PartialState"
) -> Iterator[Callable[[Path, dict[str, Any]], None]]:
    """Lock a run's directory, and remove it on exit if it is empty.

    Args:
        directory: The run's output directory.
        processes: The distributed state. Only its main process holds the lock.

    Yields:
        A function that saves the run's settings. Every rank must call it, after comparing them with saved ones.
    """

    def save_settings(file: Path, settings: dict[str, Any]) -> None:
        processes.wait_for_everyone()
        if processes.is_main_process:
            for stale_directory in filter(Path.is_dir, directory.glob(f"{TEMPORARY_PREFIX}*")):
                shutil.rmtree(stale_directory)
            file.parent.mkdir(exist_ok=True)
            write_atomically(file, json.dumps(settings, indent=2).encode())
        processes.wait_for_everyone()

    try:
        with lock_directory(directory / LOCK_FILE_NAME, directory) if processes.is_main_process else nullcontext():
            yield save_settings
    finally:
        with suppress(OSError):
            directory.rmdir()


def find_unused_path(name: str) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that does not exist."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(path for path in itertools.chain([name], numbered) if not os.path.lexists(path))
