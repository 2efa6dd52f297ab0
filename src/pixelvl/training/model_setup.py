"""Loads the model that a run trains, with its frozen weights in the smallest dtype that the run allows."""

import os
from typing import cast

import torch
from peft import PeftModel
from transformers import BitsAndBytesConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from pixelvl.loading import load_merged, load_model, load_processor, locate_vlm
from pixelvl.models.families import get_model_family
from pixelvl.models.families.base import Family
from pixelvl.models.model_state import get_pixel_state
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.training.distillation import load_student
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.extras import import_bitsandbytes, require_extra
from pixelvl_core.errors import InputError


def prepare_model_and_processor(
    model: Model | str | os.PathLike[str],
    processor: Processor | None,
    args: PixelSFTConfig,
    quantization_config: QuantizationConfigMixin | None,
) -> tuple[Model, Processor]:
    """Load whichever of the two a trainer did not receive, and complete `args` for them.

    Args:
        model: A loaded model, a directory or a Hub id.
        processor: The processor. Defaults to the one stored with the model.
        args: The trainer's options.
        quantization_config: Passed to `from_pretrained`. It cannot apply to a loaded model.

    Returns:
        The model and the processor.
    """
    if isinstance(model, str | os.PathLike):
        location = locate_vlm(locate_model(model, revision=(args.model_init_kwargs or {}).get("revision")))
        processor = processor or load_processor(location)
        args.configure_for_model(processor, location.config)
        if quantization_config:
            args.model_init_kwargs = {**(args.model_init_kwargs or {}), "quantization_config": quantization_config}
        return load_for_training(location, args, processor, allow_mixed_dtypes=False), processor
    loading_options = {
        "model_init_kwargs": args.model_init_kwargs,
        "quantization_config": quantization_config,
        "load_in_4bit": args.load_in_4bit and not getattr(model, "is_loaded_in_4bit", False),
    }
    for name, value in loading_options.items():
        if value:
            raise InputError(f"{name} applies on loading, but the model is already loaded. Pass its directory or id.")
    if processor is None:
        if not model.name_or_path:
            raise InputError("The model has no name_or_path from which to load a processor. Pass processing_class.")
        processor = load_processor(locate_model(model.name_or_path, revision=get_pixel_state(model).stored_revision))
    args.configure_for_model(processor, model.config)
    if args.attn_implementation:
        model.set_attn_implementation(
            get_model_family(model.config).select_attention(model.config, args.attn_implementation)
        )
    return model, processor


def load_for_training(
    location: ModelLocation, args: PixelSFTConfig, processor: Processor, *, allow_mixed_dtypes: bool = True
) -> Model:
    """Load a model, an adapter or a distillation student.

    Args:
        location: The model or adapter. An adapter is merged into its base unless the run uses LoRA.
        args: The run's options. `model_init_kwargs` is applied and then reset to None.
        processor: The model's processor.
        allow_mixed_dtypes: Allow frozen weights in bfloat16. The model then runs only under autocast.

    Returns:
        The loaded model.
    """
    init_kwargs, args.model_init_kwargs = args.model_init_kwargs or {}, None
    family, options = get_model_family(location.config), {"dtype": "float32", **init_kwargs}
    options.pop("revision", None)  # `location` has it
    if args.attn_implementation:
        options["attn_implementation"] = family.select_attention(location.config, args.attn_implementation)
    if args.distill:
        return cast(Model, load_student(location, **options))
    if allow_mixed_dtypes and should_load_in_bfloat16(location, args):
        options["dtype"] = init_kwargs.get("dtype", torch.bfloat16)
    if args.load_in_4bit:
        options |= {"quantization_config": _create_4bit_config(family, args), "device_map": {"": args.device}}
    if location.base and not args.lora_parts:
        return load_merged(location, processor=processor, **options).requires_grad_()
    model = load_model(location, processor=processor, trainable_adapter=True, **options)
    for module in model.modules():
        # With AVX512-BF16, bitsandbytes irreversibly repacks a layer at its first evaluation, which blocks gradients.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    if allow_mixed_dtypes and args.has_bfloat16_frozen_weights:
        fully_trained_parts = set(args.train_parts or []) - set(args.lora_parts or [])
        _cast_frozen_layers(model, family, [part for part in family.parts if part not in fully_trained_parts])
    return model


def should_load_in_bfloat16(location: ModelLocation, args: PixelSFTConfig) -> bool:
    """Whether the model can be loaded in bfloat16 losslessly. A model that contains its pixel head needs float32."""
    config = location.config
    return (
        args.has_bfloat16_frozen_weights
        and get_model_family(config).stores_pixel_head_separately
        and config.dtype == torch.bfloat16
    )


def _create_4bit_config(family: Family, args: PixelSFTConfig) -> BitsAndBytesConfig:
    require_extra("qlora", "bitsandbytes")
    import_bitsandbytes()
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float32,
        llm_int8_skip_modules=[family.get_unquantized_module_pattern()],
    )


def _cast_frozen_layers(model: Model, family: Family, parts: list[str]) -> None:
    """Cast once what autocast would cast at every use. An adapter does not save these weights, so nothing is lost."""
    has_adapter = isinstance(model, PeftModel)
    for name, module in model.named_modules():
        is_linear = type(module) is torch.nn.Linear and family.get_part(name) in parts
        if is_linear and not (has_adapter and module.weight.requires_grad):
            module.to(torch.bfloat16)
