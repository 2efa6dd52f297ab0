"""Builds a new HaploVL, as in the paper, from a pretrained ViT and a pretrained language model."""

import torch
from transformers import AutoModel, PreTrainedConfig

from modeling_haplovl.configuration_haplovl import HaploVLConfig
from modeling_haplovl.conversion.assembly import assemble_model, build_pre_decoder_config, build_processor
from modeling_haplovl.modeling_haplovl import HaploVLForConditionalGeneration
from modeling_haplovl.processing_haplovl import HaploVLProcessor
from modeling_haplovl.tiling import get_grid_pinpoints
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.backbones import (
    fork_seeded_rng,
    load_language_model,
    load_tower_config,
    load_tower_image_settings,
)
from pixelvl_core.pretrained.licenses import describe_source
from pixelvl_core.pretrained.loading import Location, load_pretrained

LANGUAGE_MODEL_TYPES = ("llama", "qwen2", "qwen3")
_DEFAULT_MAX_TILES = 6  # as in the released models


def load_vit_config(vision: Location) -> PreTrainedConfig:
    """Load the configuration of a vision tower that can initialize the pre-decoder."""
    return load_tower_config(
        vision, ("clip_vision_model", "siglip_vision_model"), "a CLIP, or a SigLIP of a fixed size"
    )


def haplovl_from_backbones(
    vision: Location, llm: Location, *, max_tiles: int | None = None, dtype: torch.dtype = torch.float32, seed: int = 0
) -> tuple[HaploVLForConditionalGeneration, HaploVLProcessor]:
    """Build the paper's model. RoPE and the connector are new, so it needs all three training stages to use images.

    Args:
        vision: The directory or Hub repository of a CLIP or a fixed-size SigLIP model.
        llm: The directory or Hub repository of a model of one of `LANGUAGE_MODEL_TYPES`.
        max_tiles: The maximum number of tiles per image. By default an image is resized to one tile.
        dtype: The dtype of the weights.
        seed: The seed of the new weights.

    Returns:
        The model and its processor.
    """
    if max_tiles is not None and max_tiles < 1:
        raise InputError(f"max_tiles is {max_tiles}. Use 1 or more.")
    vit = load_pretrained(AutoModel, vision, config=load_vit_config(vision), dtype=dtype)
    video_settings = load_tower_image_settings(vision)
    placeholders = [HaploVLProcessor.image_token, HaploVLProcessor.video_token]
    with fork_seeded_rng(seed):
        causal_lm, tokenizer = load_language_model(llm, LANGUAGE_MODEL_TYPES, placeholders, dtype)
        pre_config = build_pre_decoder_config(vit.config, causal_lm.config.max_position_embeddings)
        canvases = get_grid_pinpoints(pre_config.tile_size, max_tiles or _DEFAULT_MAX_TILES)
        image_settings = video_settings | {
            "image_grid_pinpoints": canvases,
            "do_image_splitting": max_tiles is not None,
        }
        processor = build_processor(pre_config, tokenizer, image_settings, video_settings)
        config = HaploVLConfig(
            sources=[describe_source(vision), describe_source(llm)],
            pre_config=pre_config,
            text_config=causal_lm.config,
            image_token_id=processor.image_token_id,
            video_token_id=processor.video_token_id,
            tie_word_embeddings=causal_lm.config.tie_word_embeddings,
        )
        model = assemble_model(config, vit, causal_lm.model, causal_lm.lm_head)
    # If the blocks were the identity, the pseudoinverse would recover the text embeddings, which is stage 1's target.
    projector = model.model.pre_decoder.get_parameter("text_projector.weight")
    pseudoinverse = torch.linalg.pinv(projector.detach().float())
    model.model.connector.proj.weight.data.copy_(pseudoinverse)
    model.generation_config = causal_lm.generation_config
    return model, processor
