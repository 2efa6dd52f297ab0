"""Finds an adapter's base model, even after either directory has moved."""

import logging
import os
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError
from transformers.utils import find_adapter_config_file

from pixelvl.utils.names import is_path
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.storage.adapter_records import (
    compute_weights_fingerprint,
    read_base_fingerprint,
    read_record,
    resolve_weight_files,
)

logger = logging.getLogger(__name__)


def read_adapter_config(location: Location) -> dict[str, Any]:
    """Return the content of adapter_config.json, or {} if `location` is not an adapter."""
    try:
        config_file = find_adapter_config_file(os.fspath(location))
    except (OSError, ValueError):
        return {}  # the caller reads config.json next, which reports the problem
    if not config_file:
        return {}
    config = read_record(location, "adapter_config.json")
    if "base_model_name_or_path" not in config:
        raise InputError(f"The adapter_config.json of {str(location)!r} has no base_model_name_or_path. Copy it again.")
    return config


def adapter_base(location: Location) -> str | None:
    """Find the model that an adapter was trained on.

    Args:
        location: A directory or a Hub id.

    Returns:
        The base model's absolute path or Hub id, or None if `location` is not an adapter.
    """
    config = read_adapter_config(location)
    return find_base(location, config["base_model_name_or_path"]) if config else None


def find_base(adapter: Location, recorded_name: str | None) -> str:
    """Resolve `recorded_name`, the adapter's `base_model_name_or_path`, to an absolute path or a Hub id.

    A directory at that path or beside the adapter with the recorded fingerprint comes first, and then one with the
    recorded name. Loading refuses the latter if its fingerprint differs.
    """
    if not recorded_name:
        raise InputError(f"The adapter {str(adapter)!r} does not name its base model. Name it with --base.")
    if not os.path.isdir(adapter):
        return recorded_name
    directory = Path(os.path.abspath(adapter))
    parents = directory.parents[:2] if directory.name.startswith("checkpoint-") else [directory.parent]
    paths = [Path(recorded_name), directory / recorded_name, *(parent / recorded_name for parent in parents)]
    if not is_path(recorded_name) and not any(_is_model_directory(path) for path in paths):
        return recorded_name  # a Hub id
    base_name = PureWindowsPath(recorded_name).name  # this class accepts both separators
    paths += [parent / base_name for parent in parents]
    name_matches = [path for path in paths if _is_model_directory(path)]
    siblings = (file.parent for parent in parents for file in sorted(parent.glob("*/config.json")))
    expected_fingerprint = read_base_fingerprint(adapter)
    candidates = chain(name_matches, siblings) if expected_fingerprint else ()
    fingerprint_matches = (path for path in candidates if compute_local_fingerprint(path) == expected_fingerprint)
    base = next(chain(fingerprint_matches, name_matches), None)
    if base is None:
        raise InputError(
            f"The adapter {str(adapter)!r} needs its base model, which is neither at {recorded_name!r} nor beside the "
            "adapter. Name it with --base."
        )
    if base != Path(recorded_name):
        logger.warning("The adapter's base was %r, and is taken from %r.", recorded_name, os.path.abspath(base))
    return os.path.abspath(base)


def compute_local_fingerprint(directory: Location) -> str | None:
    """Return the sampled fingerprint of the weights in `directory`, or None if they are unreadable."""
    try:
        return compute_weights_fingerprint(resolve_weight_files(directory))
    except (InputError, OSError, SafetensorError):
        return None


def _is_model_directory(directory: Path) -> bool:
    return os.path.isfile(directory / "config.json")
