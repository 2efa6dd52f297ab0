"""Recipes: YAML files of trainer settings, whose values are parsed as the same flags would be."""

import argparse
import os
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from typing import Any, NoReturn

from trl import TrlParser

from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import ModelConfig
from pixelvl.training.options.checks import find_unused_options, has_lora_options
from pixelvl.training.options.methods import get_config_class
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.recipe_files import convert_whole_float, is_built_in, read_recipe
from pixelvl_core.errors import InputError

_SECTION_NAMES = ("uvu", "haplovl", "stock", "from_vlm", "lora")
_INPUT_KEYS = ("method", "model", "data", "eval_data")  # a saved recipe has these in addition to the options


class OptionParser(TrlParser):
    """Has a flag for each field of `config_class`. The result omits flags that were not passed.

    Recipes do not go through TRL's `--config`, which checks no value and lets a file set environment variables.
    """

    def __init__(self, config_class: type[PixelSFTConfig] = PixelSFTConfig, **kwargs: Any) -> None:
        self.options: dict[str, argparse.Action] = {}
        self.config_class = config_class
        super().__init__(config_class, allow_abbrev=False, **kwargs)

    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        action = super().add_argument(*args, **kwargs | {"default": argparse.SUPPRESS})
        return self.options.setdefault(action.dest, action)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `pixelvl train --help`.")


def resolve_recipe(recipe: str | os.PathLike[str], overrides: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Merge a recipe's top-level settings, its sections that apply to this run, and `overrides`, in that order.

    A recipe's setting is omitted if `overrides` leave it without effect. A built-in recipe's setting is also omitted
    if it does not apply to the model.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        overrides: Fields of the recipe's config class.
        config: The model's config.

    Returns:
        The parsed keyword arguments for that class.
    """
    settings = {key: value for key, value in read_recipe(recipe).items() if key not in _INPUT_KEYS}
    sections = {name: settings.pop(name) for name in _SECTION_NAMES if name in settings}
    for name, section in sections.items():
        if not isinstance(section, dict):
            raise InputError(f"In {os.fspath(recipe)}, the section {name!r} must contain `option: value` lines.")
    config_class: type = get_config_class(recipe)
    parser = _get_parser(config_class)
    family, overrides = get_model_family(config), _parse_options(parser, overrides)
    for name in family.get_recipe_sections(config):
        settings |= sections.get(name, {})
    recipe_options = _parse_options(parser, settings)
    if parser.config_class is not PixelSFTConfig and "language_model" in (overrides.get("train_parts") or []):
        recipe_options.pop("lora_parts", None)  # DPO and GRPO have one recipe each, which then trains in full
    if is_built_in(recipe) and "projector" not in family.parts:  # no projector was detected, so it stays frozen
        for name in recipe_options.keys() & {"train_parts", "lora_parts"}:
            recipe_options[name] = [part for part in recipe_options[name] if part != "projector"]
    if (recipe_options | overrides).get("lora_parts") or has_lora_options(recipe_options | overrides):
        recipe_options |= _parse_options(parser, sections.get("lora", {}))
    # These stay in the result, so that `PixelSFTConfig` reports them.
    recipe_errors = {} if is_built_in(recipe) else find_unused_options(recipe_options, config)
    omitted_names = find_unused_options(recipe_options | overrides, config).keys() - recipe_errors.keys()
    options = {key: value for key, value in recipe_options.items() if key not in omitted_names} | overrides
    return options | _reconcile_lora_parts(recipe_options, overrides)


def _reconcile_lora_parts(recipe_options: dict[str, Any], overrides: dict[str, Any]) -> dict[str, list[str]]:
    """Adjust `lora_parts` if `overrides` has only one of `lora_parts` and `train_parts`."""
    trains_language_model = "language_model" in (recipe_options.get("train_parts") or [])
    if overrides.get("lora_parts") and "train_parts" not in overrides and trains_language_model:
        # An adapter cannot store a fully trained language model.
        return {"lora_parts": list(dict.fromkeys([*overrides["lora_parts"], "language_model"]))}
    if overrides.get("train_parts") and "lora_parts" not in overrides and recipe_options.get("lora_parts"):
        fully_trained_parts = set(overrides["train_parts"]) - {"language_model"}
        return {"lora_parts": [part for part in recipe_options["lora_parts"] if part not in fully_trained_parts]}
    return {}


def _parse_options(parser: OptionParser, settings: dict[Any, Any]) -> dict[str, Any]:
    return {key: _parse_value(parser, str(key), value) for key, value in settings.items()}


@cache
def _get_parser(config_class: type[PixelSFTConfig]) -> OptionParser:
    return OptionParser(config_class, add_help=False, exit_on_error=False)


def _parse_value(parser: OptionParser, key: str, value: Any) -> Any:
    if (action := parser.options.get(key)) is None:
        suggestions = get_close_matches(key, parser.options, 1)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "See `pixelvl train --help-all`."
        raise InputError(f"There is no training option {key!r}. {hint}")
    if value is None:
        if next(option.default for option in fields(parser.config_class) if option.name == key) is not None:
            raise InputError(f"{key} has no value. Set one, or remove the option.")
        return None
    takes_list, is_list = action.nargs == "+", isinstance(value, list | tuple)
    if action.type in (str, dict) and isinstance(value, dict | list | bool) and not takes_list:
        return value  # such as model_init_kwargs, whose flag takes JSON
    if (key, value) == ("pad_to_multiple_of", "auto") or (takes_list and is_list and not value):
        return value
    arguments = [_format_argument(item) for item in (value if takes_list and is_list else [value])]
    try:
        return getattr(parser.parse_args([f"--{key}", *arguments] if takes_list else [f"--{key}={arguments[0]}"]), key)
    except argparse.ArgumentError as error:
        raise InputError(f"{key} is {value!r}: {error.message}. Correct it.") from None


def _format_argument(value: object) -> str:
    """Return `value` as a command-line argument."""
    if value is False:  # YAML reads `save_strategy: no` as false
        return "no"
    return str(convert_whole_float(getattr(value, "value", value)))  # an enum member has `value`
