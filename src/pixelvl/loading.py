"""Loads models, adapters and codebooks from a directory or the Hub."""

import sys
from contextlib import suppress
from typing import Any

import torch
from jinja2 import TemplateError
from PIL import Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText, AutoProcessor, BatchFeature

from pixelvl.kernels.cpu.attention import route_attention
from pixelvl.kernels.cpu.int8 import quantize_linears
from pixelvl.kernels.cpu.linear import route_linears
from pixelvl.models.chat.response_parser import get_stop_token_ids
from pixelvl.models.chat.thinking import set_thinking_mode
from pixelvl.models.families import get_model_family, get_processor_family
from pixelvl.models.image_options import set_image_options
from pixelvl.models.model_state import register_model
from pixelvl.models.protocols import Model, ModelConfig, Processor
from pixelvl.models.serialization.locations import ModelLocation, locate_model
from pixelvl.models.serialization.saving import override_saving_methods
from pixelvl.utils.devices import get_default_device, has_cpu_bfloat16
from pixelvl.utils.names import resolve_location
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location, load_config, load_preprocessor, load_pretrained
from pixelvl_core.storage.adapter_records import resolve_optional_file
from tokenization_pixel import PixelCodebook, PixelCodebookConfig


def load_codebook(location: Location) -> PixelCodebook:
    """Load a pixel codebook.

    Args:
        location: Its directory or Hub id.

    Returns:
        The codebook.
    """
    model_type = load_config(location).model_type
    if model_type != PixelCodebookConfig.model_type:
        raise InputError(
            f"{str(location)!r} contains a {model_type} model, not a pixel_codebook. "
            "Create one with `pixelvl codebook fit`."
        )
    return load_pretrained(PixelCodebook, location)


def load_processor(location: Location) -> Processor:
    """Load a processor, and check that its chat template renders a conversation.

    Args:
        location: The directory or Hub id of a model or an adapter.

    Returns:
        The processor saved there. For an adapter without one, its base model's.
    """
    location = locate_vlm(location)
    if location.base and resolve_optional_file(location.name, "processor_config.json"):
        source = location.name
        processor = load_preprocessor(AutoProcessor, source)
    else:
        source = location.weights
        processor = load_preprocessor(AutoProcessor, source, revision=location.revision)
    try:
        processor.apply_chat_template([{"role": "user", "content": [{"type": "text", "text": "."}]}])[0]
    except (IndexError, TemplateError, ValueError) as error:
        raise InputError(
            f"The chat template of {source!r} is missing or damaged. Use a complete copy of a chat model."
        ) from error
    return processor


def load_model(
    location: Location,
    *,
    base: Location | None = None,
    allow_different_base: bool = False,
    revision: str | None = None,
    trainable_adapter: bool = False,
    processor: Processor | None = None,
    **kwargs: Any,
) -> Model:
    """Load a model, or an adapter on its base model.

    Args:
        location: The directory or Hub id of a model or an adapter.
        base: A base model to use instead of the one that the adapter records.
        allow_different_base: Accept a base whose weights differ from those that the adapter was trained on.
        revision: The Hub revision of the full model.
        trainable_adapter: Whether the adapter's parameters require gradients.
        processor: The processor whose chat template gives the stop tokens. Defaults to the saved one.
        **kwargs: Passed to `from_pretrained`.

    Returns:
        A transformers model, or a `PeftModel` for an adapter.
    """
    location = locate_vlm(locate_model(location, base, allow_different_base, revision))
    model = load_pretrained(
        AutoModelForImageTextToText, resolve_location(location.weights), revision=location.revision, **kwargs
    )
    register_model(model, location)
    with suppress(InputError):  # a model may be saved without its processor
        add_stop_tokens(model, processor or load_processor(location))
    if location.base is None:
        return override_saving_methods(model)
    from pixelvl.models.adapters import load_adapter  # a full model loads without importing PEFT

    return load_adapter(model, location, trainable_adapter)


def load_merged(location: Location, **kwargs: Any) -> Model:
    """Load a model, or merge an adapter into its base and check the merge on an image.

    Args:
        location: The directory or Hub id of a model or an adapter.
        **kwargs: Passed to `load_model`. For an adapter, `dtype` defaults to float32.

    Returns:
        A transformers model.
    """
    location = locate_vlm(location)
    if location.base is None:
        return load_model(location, **kwargs)
    from pixelvl.models.adapters import merge_adapter_weights

    processor = kwargs.pop("processor", None) or load_processor(location)
    model = load_model(location, processor=processor, **{"dtype": "float32", **kwargs})
    return merge_adapter_weights(model, create_probe_inputs(processor).to(model.device))


def load_for_inference(
    location: Location,
    dtype: str | None = None,
    device: str | torch.device | None = None,
    do_image_splitting: bool | None = None,
    max_tiles: int | None = None,
    do_upscale: bool | None = None,
    *,
    max_image_tokens: int | None = None,
    base: Location | None = None,
    allow_different_base: bool = False,
    int8: bool = False,
    thinking: bool | None = None,
) -> tuple[Model, Processor]:
    """Load any image-text-to-text model, or an adapter on one, for generation.

    An adapter is merged only in float32, since a narrower dtype would round away part of its update.

    Args:
        location: The directory or Hub id of a model or an adapter.
        dtype: The name of the weights' dtype. Defaults to the stored one, or to float32 on a CPU without it.
        device: Defaults to an accelerator if there is one.
        do_image_splitting: Whether a large image is split into tiles.
        max_tiles: The maximum number of tiles.
        do_upscale: Whether a small image is enlarged before it is tiled.
        max_image_tokens: The maximum number of tokens of an image.
        base: A base model to use instead of the one that the adapter records.
        allow_different_base: Accept a base whose weights differ from those that the adapter was trained on.
        int8: Quantize the language model's weights to 8 bits. It requires a CPU.
        thinking: Whether the model reasons before it answers. Defaults to the chat template's mode.

    Returns:
        The model in evaluation mode, and its processor.
    """
    location = locate_vlm(locate_model(location, base, allow_different_base))
    device = torch.device(device or get_default_device())
    if int8 and (device.type != "cpu" or dtype == "float16"):
        raise InputError("int8 is for a CPU, in bfloat16 or float32. Drop it.")
    weight_dtype = getattr(torch, dtype) if dtype else _select_inference_dtype(location.config, device)
    processor = load_processor(location)
    set_image_options(processor, do_image_splitting, max_tiles, do_upscale, max_image_tokens)
    set_thinking_mode(processor, thinking)
    options = {"revision": location.revision, "dtype": weight_dtype, "device_map": {"": device}}
    model = load_pretrained(AutoModelForImageTextToText, resolve_location(location.weights), **options)
    register_model(model, location)
    add_stop_tokens(model, processor)
    if location.base is not None:
        from pixelvl.models.adapters import load_adapter, merge_adapter_weights

        peft_model = load_adapter(model, location, trainable=False)
        model = merge_adapter_weights(peft_model) if weight_dtype == torch.float32 else peft_model.get_base_model()
    if int8:
        quantize_linears(model, ["lm_head", *get_model_family(location.config).get_paths("language_model")])
    use_cpu_kernels(model, device)
    return model.eval(), processor


def _select_inference_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """Return the stored dtype, or float32 on a CPU that would have to emulate it."""
    stored_dtype = config.dtype or torch.float32
    is_supported = device.type != "cpu" or (stored_dtype == torch.bfloat16 and has_cpu_bfloat16())
    return stored_dtype if is_supported else torch.float32


def add_stop_tokens(model: Model, processor: Processor) -> None:
    """Make `generate` stop at the token with which the processor's template ends an answer."""
    configured_ids = model.generation_config.eos_token_id
    stop_ids = get_stop_token_ids(processor, model.generation_config)
    if stop_ids not in (configured_ids, [configured_ids]):
        model.generation_config.eos_token_id = stop_ids


def use_cpu_kernels(model: Model, device: torch.device) -> None:
    """Route the linear and attention layers of `model` to PixelVL's kernels, if `device` is a CPU."""
    if device.type != "cpu":
        return
    route_linears(model)
    family = get_model_family(model.config)
    if family.supports_pixel_targets:
        # A language model that does not support packing may interpret masks differently, so it keeps its attention.
        route_attention(model if family.supports_packing else model.get_submodule(family.get_paths(family.tower)[0]))


def create_probe_inputs(processor: Processor) -> BatchFeature:
    """Return the inputs of a short prompt with one view of a synthetic image, for checking a model's logits."""
    image = Image.radial_gradient("L").convert("RGB")
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    family = get_processor_family(processor)
    encoded = family.encode_prompt(processor, [{"role": "user", "content": content}], **family.single_view_options)
    return BatchFeature(encoded.inputs)


def locate_vlm(location: Location) -> ModelLocation:
    """Call `locate_model`. Raise `InputError` unless the model, or the adapter's base, is image-text-to-text."""
    location = locate_model(location)
    if type(location.config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise InputError(
            f"{location.name!r} contains a {location.config.model_type} model. Pass one that reads images and text."
        )
    return location


def get_context_length(config: ModelConfig) -> int:
    """Return the language model's maximum number of positions, or `sys.maxsize` if it states none."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
