"""Keeps access tokens and local paths out of uploaded files."""

import os
import re
from pathlib import Path
from typing import Any

from pixelvl.utils.names import is_path
from pixelvl_core.errors import InputError

_PATH_KEY = re.compile(r"(name_or_path|_file|_dir)$")
_LOCAL_SETTING = re.compile(r"_dir$|_root$|^hub_|token$|_kwargs$|_config$|^run_name|^project|^trackio|^deepspeed|data$")
_REPOSITORY_SETTINGS = ("teacher", "model", "codebook")
_ACCESS_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.:~-])(?:file://)?(~(?:/[\w.@+-]+)+|(?:/[\w.@+-]+){2,}|[A-Z]:\\+\w[^\s\"'`)]+)")
_PUBLIC_PATH_PREFIXES = ("/usr/", "/bin/", "/dev/", "/etc/", "/proc/", "/sys/", "~/.")


def remove_local_paths(config: Any) -> Any:
    """Return a copy of a JSON configuration without the keys that hold local paths, at any depth."""
    if not isinstance(config, dict):
        return config
    return {
        key: remove_local_paths(value)
        for key, value in config.items()
        if not (_PATH_KEY.search(key) and isinstance(value, str) and is_path(value))
    }


def remove_local_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that apply on another machine: numbers, booleans, identifiers and Hub ids."""
    return {name: value for name, value in recipe.items() if _is_portable_setting(name, value)}


def _is_portable_setting(name: str, value: object) -> bool:
    if name in _REPOSITORY_SETTINGS:
        return "/" in str(value) and not is_path(str(value))
    is_local = name != "lr_scheduler_kwargs" and _LOCAL_SETTING.search(name)
    return not is_local and _is_portable_value(value)


def _is_portable_value(value: object) -> bool:
    """Return whether every string in `value` is an identifier."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_portable_value(item) for item in items)
    return not isinstance(value, str) or bool(re.fullmatch(r"[\w-]+", value))


def require_no_private_data(file_name: str, text: str) -> None:
    """Refuse `text` if it contains an access token or a local path. This final check also covers a user's own card."""
    for line_number, line in enumerate(text.splitlines(), 1):
        if _ACCESS_TOKEN.search(line):
            raise InputError(f"{file_name} would publish an access token in line {line_number}. Remove it.")
        for path in _ABSOLUTE_PATH.findall(line):
            if _is_private_path(path):
                raise InputError(f"{file_name} would publish the local path {path!r} in line {line_number}. Remove it.")


def _is_private_path(path: str) -> bool:
    """A POSIX path is private only if its first two components exist on this machine."""
    if path.startswith(_PUBLIC_PATH_PREFIXES):
        return False
    return not path.startswith("/") or os.path.exists(Path(*Path(path).parts[:3]))
