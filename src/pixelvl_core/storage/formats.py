"""Reading stored JSON, and checking its format version."""

import json
import os
from pathlib import Path
from typing import Any

from pixelvl_core.errors import InputError

PathLike = str | os.PathLike[str]


def read_json(path: PathLike) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file does not exist."""
    try:
        return dict(json.loads(Path(path).read_bytes())) if os.path.exists(path) else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{os.fspath(path)!r} is damaged ({error}). Copy or download it again.") from error


def check_format_version(artifact_type: str, version: int, max_version: int) -> None:
    """Raise `InputError` if an artifact's format `version` is newer than `max_version`."""
    if version > max_version:
        raise InputError(
            f"This {artifact_type} has format_version {version}, and this PixelVL reads up to {max_version}. "
            "Upgrade pixelvl."
        )
