"""Checks and imports for optional dependencies."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

from pixelvl_core.errors import InputError


def require_extra(extra: str, module: str) -> None:
    if not find_spec(module):
        raise InputError(
            f"This needs {module}, from the extra `{extra}`. In PixelVL's checkout: pip install '.[{extra}]'"
        )


def import_bitsandbytes() -> None:
    """Import bitsandbytes before PEFT does, blocking the Hub kernel that it downloads and runs on some CPUs."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with patch("kernels.get_kernel", side_effect=PermissionError):
        import_module("bitsandbytes")
