"""Selects the trainable parts of a model, their LoRA layers and their learning rates."""

import copy
import re
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from pixelvl.models.families import get_model_family
from pixelvl.models.families.base import Family
from pixelvl.models.protocols import Model
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training.options.checks import ALL_PARTS, should_train_pixel_skip
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.extras import import_bitsandbytes
from pixelvl_core.errors import InputError
from pixelvl_core.loss.structured_head import StructuredPixelHead

# Both modules start at zero and normalize their inputs, so these rates are independent of the model.
_DEFAULT_LEARNING_RATES = {"pixel_head": 5e-3, "pixel_skip": 0.1}


def select_trainable_parts(
    vlm: VisionLanguageModel, args: PixelSFTConfig, peft_config: PeftConfig | None
) -> PeftConfig | None:
    """Set `requires_grad` on the model's parameters, and determine the adapter to add.

    Args:
        vlm: The model, which may already have an adapter.
        args: The run's options.
        peft_config: The caller's adapter config, which excludes `lora_parts` and `train_parts`.

    Returns:
        The config of the adapter to add, or None.
    """
    if peft_config is not None and (args.lora_parts or args.train_parts):
        raise InputError("peft_config conflicts with lora_parts, train_parts and the LoRA options. Pass only one kind.")
    model, family = vlm.model, vlm.family
    trains_skip = should_train_pixel_skip(args.get_non_default_options(), vlm.config)
    if args.pixel_skip is None and not args.lora_parts and args.train_parts is None:  # the caller selected the parts
        trains_skip = args.pixel_supervision and not _will_train_tower(vlm, peft_config)
    pixel_modules = _get_pixel_modules(vlm, args, trains_skip)
    if isinstance(model, PeftModel):
        for name, module, is_trainable in pixel_modules:
            if family.stores_pixel_head_separately:
                module.requires_grad_(is_trainable)
            elif hasattr(module, "modules_to_save"):
                module.get_submodule("modules_to_save").requires_grad_(is_trainable)
            elif is_trainable and (name == "pixel_head" or args.pixel_skip):
                raise InputError(f"This adapter has no trainable {name}. Merge it into its base model first.")
        return peft_config
    if peft_config is None and args.lora_parts:
        peft_config = _build_lora_config(vlm, args, args.lora_parts)
    if peft_config is not None:
        import_bitsandbytes()
        peft_config = copy.deepcopy(peft_config)
        trainable_names = [name for name, _, is_trainable in pixel_modules if is_trainable]
        if trainable_names and not family.stores_pixel_head_separately:
            peft_config.modules_to_save = sorted({*(peft_config.modules_to_save or []), *trainable_names})
        return peft_config
    if args.train_parts is not None:
        head_parameters = set(model.get_output_embeddings().parameters())
        for name, parameter in model.named_parameters():  # one in no part, such as an audio tower's, is frozen
            part = "language_model" if parameter in head_parameters else family.get_part(name)
            parameter.requires_grad_(part in args.train_parts)
    for _, module, is_trainable in pixel_modules:
        module.requires_grad_(is_trainable)
    if not args.pixel_supervision and not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no trainable parameter. Add a part to train_parts or lora_parts.")
    return None


def _will_train_tower(vlm: VisionLanguageModel, peft_config: PeftConfig | None) -> bool:
    family = vlm.family
    tower_parameters = {
        name: parameter for name, parameter in vlm.model.named_parameters() if family.get_part(name) == family.tower
    }
    if peft_config is None:
        return any(parameter.requires_grad for parameter in tower_parameters.values())
    saved_modules = set(peft_config.modules_to_save or [])
    return peft_config.target_modules == "all-linear" or any(
        saved_modules.intersection(name.split(".")) or check_target_module_exists(peft_config, name.rpartition(".")[0])
        for name in tower_parameters
    )


def _get_pixel_modules(
    vlm: VisionLanguageModel, args: PixelSFTConfig, trains_skip: bool
) -> list[tuple[str, nn.Module, bool]]:
    """Return `(name, module, is_trainable)` for the pixel head and the pixel skip, if the model has them."""
    pixel_skip = getattr(vlm.transformers_model.base_model, "pixel_skip", None)
    entries = [
        ("pixel_head", vlm.pixel_state.pixel_head, args.pixel_supervision),
        ("pixel_skip", pixel_skip, trains_skip),
    ]
    return [(name, module, is_trainable) for name, module, is_trainable in entries if module is not None]


def _build_lora_config(vlm: VisionLanguageModel, args: PixelSFTConfig, parts: list[str]) -> LoraConfig:
    fully_trained_parts = [part for part in args.train_parts or [] if part not in parts]
    if "language_model" in fully_trained_parts:
        raise InputError("An adapter cannot store a fully trained language_model. Add it to lora_parts.")
    family, modules = vlm.family, dict(vlm.model.named_modules())
    layers = [
        name for name, module in modules.items() if isinstance(module, nn.Linear) and family.get_part(name) in parts
    ]
    if args.lora_target_modules in (None, ["all-linear"]):
        # Gemma 3's projector has no linear layer.
        fully_trained_parts += [part for part in parts if part not in map(family.get_part, layers)]
    else:
        layers = _match_target_modules(args.lora_target_modules or [], modules, family, parts)
    if args.use_dora:  # it divides by a weight's norm, and a warm start's text term begins at zero
        layers = [name for name in layers if not name.endswith(".text_proj")]
    modules_to_save = [name for part in fully_trained_parts for name in _find_part_modules(part, modules, family)]
    if "pre_decoder" in parts and family.has_fusion_gates(vlm.config):
        modules_to_save.append("fusion_gate")
    # Full paths, since the parts have layers of the same name. Each layer index becomes a wildcard.
    patterns = [re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in layers]
    return LoraConfig(
        r=args.get_lora_option("lora_r"),
        lora_alpha=args.get_lora_option("lora_alpha"),
        lora_dropout=args.get_lora_option("lora_dropout"),
        use_dora=args.use_dora,
        use_rslora=args.use_rslora,
        target_modules="|".join(dict.fromkeys(patterns)),
        modules_to_save=modules_to_save or None,
    )


def _match_target_modules(
    targets: list[str], modules: dict[str, nn.Module], family: Family, parts: list[str]
) -> list[str]:
    """Return the layers of `parts` that `targets` select, each by the end of its name or as a regular expression."""
    part_by_layer = {
        name: family.get_part(name) for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding)
    }
    candidates = [name for name, part in part_by_layer.items() if part in parts]
    selected: set[str] = set()
    for target in (name for names in targets for name in names.split(",") if name):
        try:  # Gemma 4 nests each linear layer of its tower under the name `linear`
            pattern = re.compile(rf"(?:.*\.)?(?:{target})(?:\.linear)?")
        except re.error as error:
            raise InputError(
                f"lora_target_modules has {target!r}, which is not a valid regular expression: {error}."
            ) from error
        matches = [name for name in part_by_layer if pattern.fullmatch(name)]
        if not set(matches).intersection(candidates):
            other_parts = sorted({part for name in matches if (part := part_by_layer[name])})
            layer_names = sorted({name.rpartition(".")[2] for name in candidates})
            hint = f"Add {other_parts[0]} to lora_parts" if other_parts else f"Choose from: {', '.join(layer_names)}"
            raise InputError(
                f"lora_target_modules has {target!r}, which matches no layer of {', '.join(parts)}. {hint}."
            )
        selected.update(matches)
    return [name for name in candidates if name in selected]


def _find_part_modules(part: str, modules: dict[str, nn.Module], family: Family) -> list[str]:
    """Return the outermost modules whose parameters all belong to `part`. PEFT cannot copy a `ModuleList`."""
    names: list[str] = []
    for name, module in modules.items():
        module_parts = {family.get_part(parameter_name) for parameter_name, _ in module.named_parameters(prefix=name)}
        is_nested = any(name.startswith(f"{outer_name}.") for outer_name in names)
        if module_parts == {part} and not (is_nested or isinstance(module, nn.ModuleList)):
            names.append(name)
    return names


def split_by_learning_rate(groups: list[dict[str, Any]], model: Model, args: PixelSFTConfig) -> list[dict[str, Any]]:
    """Split an optimizer's parameter groups by the per-part learning rates and the pixel skip's weight decay.

    Args:
        groups: The optimizer's `param_groups`.
        model: The model that owns the parameters.
        args: The run's options.

    Returns:
        The new groups.
    """
    family, rate_by_label = get_model_family(model.config), _get_learning_rate_overrides(model, args)
    rate_by_parameter: dict[nn.Parameter, float] = {}
    skip_parameters, trained_labels = set[nn.Parameter](), set[str]()
    for name, parameter in model.named_parameters():
        # The part comes first, so that the rate of a module inside it takes precedence.
        labels = [family.get_part(name) or "", *(segment for segment in name.split(".") if segment not in ALL_PARTS)]
        if rates := [rate_by_label[label] for label in labels if label in rate_by_label]:
            rate_by_parameter[parameter] = rates[-1]
        if parameter.requires_grad:
            trained_labels.update(labels)
        if "pixel_skip" in labels:
            skip_parameters.add(parameter)
    for part in set(ALL_PARTS) - trained_labels:  # with a caller's adapter, this is not known earlier
        if part in rate_by_label:
            raise InputError(f"{part}_learning_rate applies to {part}, which is not trained. Remove the option.")
    new_groups = []
    for group in groups:
        parameters_by_settings: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in group["params"]:
            learning_rate = rate_by_parameter.get(parameter, group["lr"])
            weight_decay = args.pixel_skip_weight_decay if parameter in skip_parameters else group["weight_decay"]
            parameters_by_settings.setdefault((learning_rate, weight_decay), []).append(parameter)
        new_groups += [
            {**group, "params": parameters, "lr": learning_rate, "weight_decay": weight_decay}
            for (learning_rate, weight_decay), parameters in parameters_by_settings.items()
        ]
    return new_groups


def _get_learning_rate_overrides(model: Model, args: PixelSFTConfig) -> dict[str, float]:
    """Return the learning rate of each part or module name that does not use `learning_rate`."""
    defaults = dict(_DEFAULT_LEARNING_RATES)
    if not any(isinstance(module, StructuredPixelHead) for module in model.modules()):
        del defaults["pixel_head"]
    rates = {
        **{part: getattr(args, f"{part}_learning_rate") for part in ALL_PARTS},
        "lm_head": args.language_model_learning_rate,
        "fusion_gate": args.gate_learning_rate,
        "pixel_head": args.pixel_head_learning_rate,
        "pixel_skip": args.pixel_skip_learning_rate,
    }
    return defaults | {label: rate for label, rate in rates.items() if rate is not None}
