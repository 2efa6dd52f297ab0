"""The names of files and sources."""

import os
from pathlib import Path
from typing import Any

from pixelvl_core.errors import InputError


def require_file(name: str) -> None:
    """Raise `InputError` unless `name` is an existing file or a URL."""
    if "://" not in name and not os.path.isfile(name):
        raise InputError(f"{name!r} does not exist, or is not a file. Check the path.")


def is_path(name: str) -> bool:
    """Return whether `name` is a local path rather than a Hub id."""
    from huggingface_hub.errors import HFValidationError  # here, so that the command line starts without it
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return True
    return os.path.exists(name)


def get_public_name(source: Any) -> str:
    """Return a name that is safe to publish: a Hub id unchanged, or the last component of a local path."""
    if not isinstance(source, str | os.PathLike):
        return "a dataset"
    is_local = os.path.exists(source) or os.path.isabs(source)
    return Path(os.path.abspath(source)).name if is_local else os.fspath(source)


def resolve_location(location: str | os.PathLike[str]) -> str:
    """Return the absolute form of an existing path, or a Hub id unchanged."""
    return os.path.abspath(location) if os.path.exists(location) else str(location)
