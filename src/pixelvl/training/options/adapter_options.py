"""The options that a saved adapter fixes when a run continues to train it."""

import os
from typing import Any

import numpy as np
from safetensors import safe_open
from transformers.utils import cached_file

from pixelvl.adapter_files import read_adapter_config
from pixelvl.models.families import get_model_family
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.training.options.checks import has_lora_options
from pixelvl.training.options.recipes import resolve_recipe
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import translate_weight_errors
from pixelvl_core.storage.adapter_records import ADAPTER_WEIGHTS_NAME

_CONFIG_KEY_BY_OPTION = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
}


def read_adapter_options(
    location: ModelLocation, recipe: str | os.PathLike[str], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Read the LoRA options and the parts of an adapter.

    Args:
        location: The model or adapter that the run starts from.
        recipe: The name of a built-in recipe, or the path of a YAML file.
        overrides: The user's options. One that contradicts the adapter raises `InputError`.

    Returns:
        The adapter's options, or `{}` unless `location` is an adapter and the run uses LoRA.
    """
    settings = resolve_recipe(recipe, overrides, location.config) if location.base else {}
    if not (settings.get("lora_parts") or has_lora_options(settings)):
        return {}
    if settings.get("lora_target_modules"):
        raise InputError(
            "An adapter's target modules are fixed. Remove lora_target_modules, or merge the adapter first."
        )
    config = read_adapter_config(location)
    options = {name: config[key] for name, key in _CONFIG_KEY_BY_OPTION.items() if key in config}
    options |= _read_adapter_parts(location)
    for name in options.keys() & overrides.keys():
        if sorted(np.ravel(settings[name])) != sorted(np.ravel(options[name])):
            raise InputError(
                f"The adapter has {name} {options[name]}, but the run sets {settings[name]}. "
                f"Remove {name}, or merge the adapter first."
            )
    return options


def _read_adapter_parts(adapter: ModelLocation) -> dict[str, list[str]]:
    with translate_weight_errors(adapter), safe_open(cached_file(adapter.name, ADAPTER_WEIGHTS_NAME), "pt") as tensors:
        tensor_names = tensors.keys()
    family = get_model_family(adapter.config)
    saved_parts = {part for name in tensor_names if (part := family.get_part(name))}
    lora_parts = {part for name in tensor_names if "lora_" in name and (part := family.get_part(name))}
    return {"lora_parts": sorted(lora_parts), "train_parts": sorted(saved_parts - lora_parts)}
