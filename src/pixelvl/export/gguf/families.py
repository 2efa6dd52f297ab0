"""What llama.cpp supports of each model family, and how it takes the family's image settings."""

import logging
from dataclasses import dataclass, field
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from pixelvl.models.families import get_model_family
from pixelvl.models.families.gemma3 import Gemma3
from pixelvl.models.families.gemma4 import Gemma4
from pixelvl.models.families.qwen_vl import QwenVL
from pixelvl.models.families.smolvlm import SmolVLM
from pixelvl.models.protocols import ModelConfig, Processor
from pixelvl_core.errors import InputError

logger = logging.getLogger(__name__)

_UNSUPPORTED_FAMILIES = {
    "llava": "LLaVA 1.5",
    "llava_next": "LLaVA-NeXT",
    "llava_onevision": "LLaVA-OneVision",
    "internvl": "InternVL in the transformers format",
}


@dataclass(frozen=True)
class LlamaCppSettings:
    """What makes llama.cpp build the inputs that the model's processor builds.

    Attributes:
        text_config: Values to replace in the checkpoint's `text_config` before conversion.
        image_processor: Values to replace in its image processor's configuration before conversion.
        image_token_range: The minimum and maximum tokens per image, if llama.cpp takes them as command-line options.
        image_separator: Text that the processor puts on both sides of an image and llama.cpp does not.
    """

    text_config: dict[str, Any] = field(default_factory=dict)
    image_processor: dict[str, Any] = field(default_factory=dict)
    image_token_range: tuple[int, int] | None = None
    image_separator: str = ""


def require_supported_family(config: ModelConfig) -> None:
    """Raise `InputError` for a family that no version of the converter supports."""
    # Pixtral shares LLaVA's model type and class name, and is the only LLaVA that the converter reads.
    if config.model_type in _UNSUPPORTED_FAMILIES and config.vision_config.model_type != "pixtral":
        *names, last_name = _UNSUPPORTED_FAMILIES.values()
        raise InputError(
            f"Its model type is {config.model_type!r}, and llama.cpp's converter lacks {', '.join(names)} and "
            f"{last_name}. Use --format transformers."
        )


def get_stock_architecture(config: ModelConfig) -> str:
    """Return the class name of the stock checkpoint that `config` is exported as."""
    model_type = _get_stock_model_type(config)
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type, model_type)


def get_llama_cpp_settings(config: ModelConfig, processor: Processor) -> LlamaCppSettings:
    """Translate a model's image settings for llama.cpp.

    Args:
        config: The configuration of a stock model, or of a UVU imported from one.
        processor: Its processor, which holds the settings that it was trained with.

    Returns:
        The settings. `InputError` is raised for one that llama.cpp cannot reproduce.
    """
    image_processor = processor.image_processor
    if _get_stock_model_type(config) in SmolVLM.model_types:
        return _get_smolvlm_settings(config, processor)
    family = get_model_family(config)
    if isinstance(family, QwenVL):
        pixels_per_token = (image_processor.patch_size * image_processor.merge_size) ** 2
        min_tokens = max(1, image_processor.size["shortest_edge"] // pixels_per_token)
        return LlamaCppSettings(image_token_range=(min_tokens, family.get_media_token_limits(processor)["image"]))
    if isinstance(family, Gemma4):  # its processor also scales a small image up to the token budget
        return LlamaCppSettings(image_token_range=(image_processor.max_soft_tokens, image_processor.max_soft_tokens))
    if isinstance(family, Gemma3):
        if image_processor.do_pan_and_scan:
            raise InputError("Its processor sets do_pan_and_scan, which llama.cpp lacks. Use --format transformers.")
        return LlamaCppSettings(image_separator="\n\n")
    logger.warning("llama.cpp will use its default image settings for the model type %r.", config.model_type)
    return LlamaCppSettings()


def _get_stock_model_type(config: ModelConfig) -> str:
    return getattr(config, "source_model_type", None) or config.model_type


def _get_smolvlm_settings(config: ModelConfig, processor: Processor) -> LlamaCppSettings:
    # The converter selects the language model's class by `architectures`, which not every checkpoint stores.
    text_architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.text_config.model_type]
    longest_edge = processor.image_processor.size["longest_edge"]
    has_tiles = processor.image_processor.do_image_splitting and longest_edge > config.vision_config.image_size
    # llama.cpp does not read `do_image_splitting`. Older builds make no tiles if the longest edge is 0.
    if not has_tiles:
        logger.warning(
            "This model uses one view per image. llama.cpp build 9222 and Ollama 0.24 keep that setting, but "
            "llama.cpp 0.7.0 (build 11669) adds tiles regardless."
        )
    return LlamaCppSettings(
        text_config={"architectures": [text_architecture]},
        image_processor={"size": {"longest_edge": longest_edge if has_tiles else 0}},
    )
