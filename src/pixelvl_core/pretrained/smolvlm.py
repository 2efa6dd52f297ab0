"""Reads a trained SmolVLM, SmolVLM2 or Idefics3, which either model can start from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, TokenizersBackend

from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.backbones import match_tokenizer
from pixelvl_core.pretrained.chat_format import create_chat_tokenizer, read_chat_format
from pixelvl_core.pretrained.licenses import describe_source
from pixelvl_core.pretrained.loading import Location, load_config, load_preprocessor, load_pretrained

_DELIMITER_TOKEN = "<fake_token_around_image>"
_GLOBAL_IMAGE_TOKEN = "<global-img>"
_MARKER_PATTERN = re.compile(rf"{_DELIMITER_TOKEN}|{_GLOBAL_IMAGE_TOKEN}|<row_\d+_col_\d+>")
SMOLVLM_MARKERS = {
    "image_start": _DELIMITER_TOKEN + _GLOBAL_IMAGE_TOKEN,
    "image_end": _DELIMITER_TOKEN,
    "tile_start": _DELIMITER_TOKEN + "<row_{row}_col_{col}>",
}


@dataclass(frozen=True)
class SmolVLMSource:
    """A loaded source model, with the settings that reproduce it.

    Args:
        model: The source model.
        tokenizer: Its tokenizer, with PixelVL's chat template.
        tile_size: The side of a tile, in pixels.
        image_settings: Keyword arguments for a PixelVL image processor.
        model_settings: Keyword arguments for a PixelVL configuration.
    """

    model: PreTrainedModel
    tokenizer: TokenizersBackend
    tile_size: int
    image_settings: dict[str, Any]
    model_settings: dict[str, Any]


def load_smolvlm(vlm: Location, dtype: torch.dtype, new_tokens: Sequence[str] = ()) -> SmolVLMSource:
    """Load the model at `vlm` in `dtype`, and add the special tokens `new_tokens` to it."""
    model_type = load_config(vlm).model_type
    if model_type not in ("idefics3", "smolvlm"):
        raise InputError(
            f"{str(vlm)!r} is a {model_type} model. Start from a SmolVLM, a SmolVLM2 or an Idefics3, "
            "or from a vision tower and a language model."
        )
    processor = load_preprocessor(AutoProcessor, vlm)
    chat_format = replace(read_chat_format(processor, str(vlm), with_media=True), tight_images=True)
    tokenizer = create_chat_tokenizer(processor.tokenizer, chat_format, new_tokens, use_reserved=True)
    model = load_pretrained(AutoModelForImageTextToText, vlm, dtype=dtype)
    image_processor = processor.image_processor
    match_tokenizer(model, tokenizer, chat_format)
    image_settings = {
        "image_mean": image_processor.image_mean,
        "image_std": image_processor.image_std,
        "resample": image_processor.resample,
        "size": {"longest_edge": image_processor.size["longest_edge"]},
        "do_image_splitting": image_processor.do_image_splitting,
        "patch_size": model.config.vision_config.patch_size,
        "merge_size": model.config.scale_factor,
    }
    added_tokens = tokenizer.get_added_vocab().items()
    model_settings = {
        "sources": [describe_source(vlm)],
        "text_config": model.config.text_config,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "marker_token_ids": sorted(token_id for token, token_id in added_tokens if _MARKER_PATTERN.fullmatch(token)),
        "tie_word_embeddings": model.lm_head.weight is model.get_input_embeddings().weight,
    }
    return SmolVLMSource(
        model, tokenizer, image_processor.max_image_size["longest_edge"], image_settings, model_settings
    )
