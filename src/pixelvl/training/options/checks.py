"""Detects option values that are out of range, and options that would have no effect."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from pixelvl.models.families import FAMILIES, get_model_family
from pixelvl.models.protocols import ModelConfig
from pixelvl_core.errors import InputError

ALL_PARTS = sorted({part for family in FAMILIES for part in family.parts})
LORA_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.0}
LORA_OPTIONS = (*LORA_DEFAULTS, "lora_target_modules", "use_rslora", "use_dora", "load_in_4bit")

_COUNT_OPTIONS = (
    *("pack_length", "num_frames", "max_tiles", "max_image_tokens", "max_video_tokens", "max_length", "lora_r"),
    *("pad_to_multiple_of", "dataset_num_proc", "codebook_size", "anchor_tokens", "early_stopping_patience"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
)
_POSITIVE_OPTIONS = ("lora_alpha", "pixel_target_share", "adam_epsilon")
_NON_NEGATIVE_OPTIONS = (
    *("learning_rate", "weight_decay", "warmup_steps", "image_loss_weight", "num_train_epochs", "calibration_rows"),
    *("gradient_angle_steps", "tower_cache_gb", "tower_cache_disk_gb", "save_minutes", "dataloader_num_workers"),
    *("seed", "data_seed", "eval_generation_rows"),
    *("logging_steps", "save_steps", "eval_steps", "anchor_weight", "pixel_skip_weight_decay"),
)
_FRACTION_OPTIONS = ("lora_dropout", "pixel_target_share", "max_bad_share", "adam_beta1", "adam_beta2")
_DEPENDENT_OPTIONS = {
    "pixel_supervision": (
        *("image_loss_weight", "pixel_target_share", "calibration_rows", "gradient_angle_steps"),
        *("pixel_head_learning_rate", "codebook", "codebook_size", "pixel_head_type", "new_head"),
        *("anchor_weight", "anchor_tokens"),
    ),
    "packing": ("pack_length",),
    "distill": ("teacher",),
}
_NON_DISTILLATION_OPTIONS = (
    *("pixel_supervision", "train_parts", "lora_parts", *LORA_OPTIONS, "pack_length", "activation_offloading"),
    *("use_liger_kernel", "neftune_noise_alpha", "assistant_only_loss", "completion_only_loss", "pixel_skip"),
    *("task", "schema", "box_format"),
)


def validate_ranges(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a numeric option that is out of range. `options` has every field of the config."""
    learning_rates = [name for name in options if name.endswith("_learning_rate")]
    for names, is_in_range, expected in (
        (_COUNT_OPTIONS, lambda value: value >= 1, "1 or more"),
        (_POSITIVE_OPTIONS, lambda value: 0 < value < math.inf, "a number above 0"),
        ((*_NON_NEGATIVE_OPTIONS, *learning_rates), lambda value: 0 <= value < math.inf, "0 or more"),
        (_FRACTION_OPTIONS, lambda value: 0 <= value <= 1, "a fraction from 0 to 1"),
    ):
        for name in names:
            if (value := options[name]) is not None and not (isinstance(value, int | float) and is_in_range(value)):
                raise InputError(f"{name} is {value!r}. Use {expected}.")
    if not options["num_train_epochs"] and options["max_steps"] < 1:
        raise InputError("num_train_epochs is 0. Use a number above 0, or max_steps.")


def validate_parts(options: Mapping[str, Any], valid_parts: Collection[str]) -> None:
    """Raise `InputError` if `train_parts` or `lora_parts` has a name that is not in `valid_parts`."""
    for part in [*(options.get("train_parts") or []), *(options.get("lora_parts") or [])]:
        if part not in valid_parts:
            raise InputError(f"The model has no part {part!r}. Choose from: {', '.join(valid_parts)}.")


def has_lora_options(options: Mapping[str, Any]) -> bool:
    """Whether one of `LORA_OPTIONS` is set, which enables LoRA."""
    return any(options.get(name) is not None and options[name] is not False for name in LORA_OPTIONS)


def get_default_lora_parts(options: Mapping[str, Any], config: ModelConfig) -> list[str]:
    """Return the `lora_parts` of a run that has LoRA options but names no parts."""
    train_parts = options.get("train_parts") or []
    if "language_model" in train_parts:  # an adapter cannot store a fully trained language model
        return list(train_parts)
    return [part for part in get_model_family(config).parts if part != "vision_tower" and part not in train_parts]


def find_unused_options(options: Mapping[str, Any], config: ModelConfig | None = None) -> dict[str, str]:
    """Find the options that would have no effect.

    Args:
        options: The options that were set.
        config: The model's config. Without it, options that depend on the model are not checked.

    Returns:
        For each such option, the reason, as a predicate that follows its name.
    """
    packing = options.get("packing", True)
    reasons: dict[str, str] = {}
    for flag, dependent_names in _DEPENDENT_OPTIONS.items():
        if not (packing if flag == "packing" else options.get(flag)):
            reasons |= dict.fromkeys(dependent_names, f"requires {flag}")
    if packing:
        reasons["pad_to_multiple_of"] = "requires packing=False, since packed rows have no padding"
    if options.get("distill"):
        reasons |= {name: "does not apply to distillation" for name in _NON_DISTILLATION_OPTIONS if options.get(name)}
    if config is not None:
        family, trained_parts = get_model_family(config), _get_trained_parts(options, config)
        for part in set(ALL_PARTS) - trained_parts:
            reasons[f"{part}_learning_rate"] = f"applies to {part}, which is not trained"
        if not ("pre_decoder" in trained_parts and family.has_fusion_gates(config)):
            reasons["gate_learning_rate"] = "applies to a warm start's gates, and none are trained"
        if options.get("pixel_skip") and not family.has_pixel_skip(config):
            reasons["pixel_skip"] = "requires the pixel skip of UVU or a HaploVL warm start, and this model has none"
        if not should_train_pixel_skip(options, config):
            for name in ("pixel_skip_learning_rate", "pixel_skip_weight_decay"):
                reasons[name] = "applies to the pixel skip, which is not trained"
    return {name: reason for name, reason in sorted(reasons.items()) if options.get(name) is not None}


def require_all_used(options: Mapping[str, Any], config: ModelConfig | None = None) -> None:
    """Raise `InputError` for the first option that `find_unused_options` returns."""
    for name, reason in find_unused_options(options, config).items():
        raise InputError(f"{name} {reason}. Remove {name}, or change the options that it depends on.")


def should_train_pixel_skip(options: Mapping[str, Any], config: ModelConfig) -> bool:
    """Whether the pixel skip trains. By default it does under pixel supervision, unless the tower trains."""
    family = get_model_family(config)
    if not family.has_pixel_skip(config):
        return False
    if options.get("pixel_skip") is not None:
        return options["pixel_skip"]
    return bool(options.get("pixel_supervision")) and family.tower not in _get_trained_parts(options, config)


def _get_trained_parts(options: Mapping[str, Any], config: ModelConfig) -> set[str]:
    if options.get("distill"):
        return {"pre_decoder", "connector"}
    model_parts, lora_parts = set(get_model_family(config).parts), options.get("lora_parts") or []
    if not lora_parts and has_lora_options(options):
        lora_parts = get_default_lora_parts(options, config)
    if not lora_parts and "train_parts" not in options:
        return model_parts
    return model_parts & {*lora_parts, *(options.get("train_parts") or [])}
