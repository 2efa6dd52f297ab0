"""Builds a new UVU from a pretrained vision tower and a pretrained language model."""

import torch
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from modeling_uvu.configuration_uvu import UVUConfig
from modeling_uvu.image_processing_uvu import UVUImageProcessor
from modeling_uvu.modeling_uvu import UVUForConditionalGeneration, UVUProjector
from modeling_uvu.processing_uvu import UVUProcessor
from modeling_uvu.towers import NAFLEX_MODEL_TYPE, TOWER_TYPES
from pixelvl_core.errors import InputError
from pixelvl_core.modeling.pixel_skip import PixelSkip
from pixelvl_core.pretrained.backbones import (
    fork_seeded_rng,
    load_language_model,
    load_tower_config,
    load_tower_image_settings,
)
from pixelvl_core.pretrained.licenses import describe_source
from pixelvl_core.pretrained.loading import Location, load_pretrained

# Decoders whose logits are exactly `hidden_states @ lm_head.weight.T`, as the joint loss requires.
LANGUAGE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_MARKER_TOKENS = ["<image_start>", "<image_end>"]


def uvu_from_backbones(
    vision: Location, llm: Location, *, merge_size: int = 2, dtype: torch.dtype = torch.float32, seed: int = 0
) -> tuple[UVUForConditionalGeneration, UVUProcessor]:
    """Build a UVU with a randomly initialized projector. It needs pre-training before it can use images.

    Args:
        vision: The directory or Hub repository of a SigLIP-2, SigLIP, CLIP or DINOv2 model.
        llm: The directory or Hub repository of a model of one of `LANGUAGE_MODEL_TYPES`.
        merge_size: The side of an image token, in tower patches.
        dtype: The dtype of the weights.
        seed: The seed of the new weights.

    Returns:
        The model and its processor.
    """
    vision_config = load_tower_config(vision, TOWER_TYPES, "SigLIP, SigLIP-2, CLIP or DINOv2")
    if merge_size < 1:
        raise InputError(f"merge_size is {merge_size}. Use 1 or more.")
    image_processor = _build_image_processor(vision, vision_config, merge_size)
    tower = load_pretrained(AutoModel, vision, config=vision_config, dtype=dtype)
    with fork_seeded_rng(seed):
        new_tokens = [UVUProcessor.image_token, *_MARKER_TOKENS]
        causal_lm, tokenizer = load_language_model(llm, LANGUAGE_MODEL_TYPES, new_tokens, dtype)
        processor = UVUProcessor(image_processor, tokenizer, tokenizer.chat_template)
        config = UVUConfig(
            vision_config=tower.config,
            text_config=causal_lm.config,
            merge_size=merge_size,
            sources=[describe_source(vision), describe_source(llm)],
            image_token_id=processor.image_token_id,
            marker_token_ids=tokenizer.convert_tokens_to_ids(_MARKER_TOKENS),
            tie_word_embeddings=causal_lm.config.tie_word_embeddings,
        )
        projector = UVUProjector(config).to(dtype)
    model = assemble_model(config, tower, projector, causal_lm.model, causal_lm.lm_head)
    model.generation_config = causal_lm.generation_config
    return model, processor


def _build_image_processor(vision: Location, config: PreTrainedConfig, merge_size: int) -> UVUImageProcessor:
    if config.model_type == NAFLEX_MODEL_TYPE:
        min_patches, max_patches = config.num_patches, 4 * config.num_patches
    else:  # a fixed-size tower does best near the number of patches that it was trained on
        min_patches = max_patches = (config.image_size // config.patch_size) ** 2
    return UVUImageProcessor(
        **load_tower_image_settings(vision),
        patch_size=config.patch_size,
        merge_size=merge_size,
        min_image_tokens=max(1, min_patches // merge_size**2),
        max_image_tokens=max(1, max_patches // merge_size**2),
    )


def assemble_model(
    config: UVUConfig,
    tower: PreTrainedModel,
    projector: UVUProjector,
    language_model: PreTrainedModel,
    lm_head: nn.Linear,
) -> UVUForConditionalGeneration:
    """Build a model that uses these modules directly, without copying their weights."""
    for sub_config in (config.vision_config, config.text_config):
        sub_config.name_or_path = ""  # a source's local path would be saved, and later published
    with torch.device("meta"):
        model = UVUForConditionalGeneration(config)
    model.model.vision_tower = tower
    model.model.projector = projector
    model.model.language_model = language_model
    model.model.pixel_skip = PixelSkip(config.text_config.hidden_size).to(lm_head.weight.dtype)
    model.lm_head = lm_head
    return model.eval()
