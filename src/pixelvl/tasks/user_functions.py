"""Loads a function that the user names as `FILE.py:FUNCTION`."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pixelvl_core.errors import InputError


def is_function_reference(text: str) -> bool:
    """Return whether `text` names a Python file, and not a built-in scorer or reward."""
    return text.endswith(".py") or ".py:" in text


def load_function(reference: str) -> Callable[..., Any]:
    """Run a Python file, and return one of its functions.

    Args:
        reference: `FILE.py:FUNCTION`.

    Returns:
        The function.
    """
    file_name, _, function_name = reference.rpartition(":")
    if not (file_name.endswith(".py") and function_name):
        raise InputError(f"{reference!r} names no function. Use FILE.py:FUNCTION.")
    if not Path(file_name).is_file():
        raise InputError(f"{file_name!r} does not exist. Check the path.")
    try:
        namespace = runpy.run_path(file_name)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{file_name!r} failed to load ({type(error).__name__}: {error}). Correct it.") from error
    if not callable(function := namespace.get(function_name)):
        raise InputError(f"{file_name!r} has no function {function_name!r}. Check the name.")
    return function
