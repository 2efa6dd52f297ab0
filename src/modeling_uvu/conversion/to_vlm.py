"""Converts an imported UVU back to its source's transformers class."""

import copy
import json
import math

import torch
import transformers
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel, ProcessorMixin, TokenizersBackend

from modeling_uvu.configuration_uvu import UVUConfig
from modeling_uvu.modeling_uvu import UVUForConditionalGeneration
from modeling_uvu.processing_uvu import UVUProcessor
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import ESCAPE_CHARACTER, build_chat_template, parse_stored_chat_format

_WEIGHT_PREFIX_MAP = {
    "model.vision_tower.": "model.vision_model.",
    "model.projector.linear_1.": "model.connector.modality_projection.proj.",
    "model.language_model.": "model.text_model.",
    "lm_head.": "lm_head.",
}
_TOWER_CONFIG_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_channels",
    "image_size",
    "patch_size",
    "hidden_act",
    "layer_norm_eps",
    "attention_dropout",
)


def require_stock_geometry(config: UVUConfig, processor: UVUProcessor) -> None:
    """Raise `InputError` if the source's class cannot represent the projector or the image settings."""
    if config.projector_type != "linear":
        raise InputError("It is a UVU from two backbones, and no stock class has its projector.")
    image_processor = processor.image_processor
    view_size = math.isqrt(image_processor.max_image_tokens) * config.merge_size * config.vision_config.patch_size
    is_unsupported = {
        "keep_aspect_ratio": image_processor.keep_aspect_ratio and not image_processor.do_image_splitting,
        "max_image_tokens": view_size != config.vision_config.image_size,
        "max_tiles": image_processor.do_image_splitting and getattr(image_processor, "max_tiles", None),
        "do_upscale": image_processor.do_image_splitting and not image_processor.do_upscale,
    }
    for name in is_unsupported:
        if is_unsupported[name]:
            raise InputError(f"Its {name} setting gives an image geometry that the source's processor cannot produce.")


def convert_uvu_to_vlm(
    model: UVUForConditionalGeneration, processor: UVUProcessor
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """Convert a UVU that `uvu_from_vlm` built back to its source's class.

    Args:
        model: The model. Its pixel skip must be untrained.
        processor: Its processor.

    Returns:
        A model that shares the weights of `model` and has no pixel head, and its processor.
    """
    config = model.config
    require_stock_geometry(config, processor)
    if model.model.pixel_skip.weight.any():
        raise InputError("Its pixel skip has been trained, and no stock class has one.")
    stock_config = AutoConfig.for_model(
        config.source_model_type,
        vision_config={name: getattr(config.vision_config, name) for name in _TOWER_CONFIG_KEYS},
        text_config=config.text_config.to_dict(),
        scale_factor=config.merge_size,
        image_token_id=config.image_token_id,
        pad_token_id=processor.tokenizer.pad_token_id,
        tie_word_embeddings=config.tie_word_embeddings,
    )
    with torch.device("meta"):
        stock = AutoModelForImageTextToText.from_config(stock_config)
    weights = {
        new_prefix + name.removeprefix(old_prefix): weight
        for name, weight in model.state_dict().items()
        for old_prefix, new_prefix in _WEIGHT_PREFIX_MAP.items()
        if name.startswith(old_prefix)
    }
    stock.load_state_dict(weights, assign=True)
    stock.generation_config = copy.deepcopy(model.generation_config)
    return stock, _build_stock_processor(processor, config)


def _build_stock_processor(processor: UVUProcessor, config: UVUConfig) -> ProcessorMixin:
    uvu_image_processor = processor.image_processor
    tile_size = config.vision_config.image_size
    settings = {name: getattr(uvu_image_processor, name) for name in ("image_mean", "image_std", "resample")}
    settings |= {
        "size": {"longest_edge": uvu_image_processor.size["longest_edge"]},
        "max_image_size": {"longest_edge": tile_size},
    }
    class_prefix = "SmolVLM" if config.source_model_type == "smolvlm" else "Idefics3"
    image_processor = getattr(transformers, f"{class_prefix}ImageProcessor")(
        **settings, do_image_splitting=uvu_image_processor.do_image_splitting
    )
    video_processors = [transformers.SmolVLMVideoProcessor(**settings)] if class_prefix == "SmolVLM" else []
    # PixelVL's template puts `ESCAPE_CHARACTER` in a message's special tokens, and other engines would not remove it.
    chat_format = parse_stored_chat_format(processor.chat_template)
    template = processor.chat_template if chat_format is None else build_chat_template(chat_format, [])
    template = template.replace(
        ascii(ESCAPE_CHARACTER), f"'{ESCAPE_CHARACTER}'"
    )  # llama.cpp's Jinja has no such escape
    tokens_per_view = (tile_size // config.vision_config.patch_size // config.merge_size) ** 2
    components = (image_processor, _build_stock_tokenizer(processor.tokenizer, template), *video_processors)
    return getattr(transformers, f"{class_prefix}Processor")(
        *components, image_seq_len=tokens_per_view, chat_template=template
    )


def _build_stock_tokenizer(tokenizer: TokenizersBackend, template: str) -> TokenizersBackend:
    """Return a copy of `tokenizer` without the normalizer that removes `ESCAPE_CHARACTER`."""
    serialized = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = [
        step for step in serialized["normalizer"]["normalizers"] if step.get("pattern") != {"String": ESCAPE_CHARACTER}
    ]
    serialized["normalizer"] = steps[0] if steps else None
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(serialized)),
        chat_template=template,
        model_max_length=tokenizer.model_max_length,
        model_input_names=tokenizer.model_input_names,
        clean_up_tokenization_spaces=False,
        **tokenizer.special_tokens_map,
    )
