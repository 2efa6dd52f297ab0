"""Maps a recipe's `method` to its config and its trainer. TRL's DPO and GRPO modules are imported only when used."""

import os
from importlib import import_module

from transformers import Trainer

from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.recipe_files import read_recipe
from pixelvl_core.errors import InputError

_METHODS = ("sft", "dpo", "grpo")


def get_config_class(recipe: str | os.PathLike[str]) -> type[PixelSFTConfig]:
    """Return the class whose fields are the options of a built-in recipe or a YAML file."""
    method = read_recipe(recipe).get("method", "sft")
    if method not in _METHODS:
        raise InputError(f"In {os.fspath(recipe)}, method is {method!r}. Use one of: {', '.join(_METHODS)}.")
    return getattr(import_module(f"pixelvl.training.{method}.config"), f"Pixel{method.upper()}Config")


def get_trainer_class(method: str) -> type[Trainer]:
    """Return the trainer of `method`."""
    return getattr(import_module(f"pixelvl.training.{method}.trainer"), f"Pixel{method.upper()}Trainer")
