"""Assembles a HaploVL from a ViT's weights and a loaded language model."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from modeling_haplovl.configuration_haplovl import HaploVLConfig, HaploVLPreDecoderConfig
from modeling_haplovl.image_processing_haplovl import HaploVLImageProcessor
from modeling_haplovl.layers.pre_decoder import HaploVLConnector, HaploVLPreDecoder
from modeling_haplovl.modeling_haplovl import HaploVLForConditionalGeneration
from modeling_haplovl.processing_haplovl import HaploVLProcessor
from modeling_haplovl.video_processing_haplovl import HaploVLVideoProcessor
from pixelvl_core.modeling.pixel_skip import PixelSkip

_VIT_WEIGHT_RENAMES = {
    r"^embeddings\.patch_embedding": "patch_embedding.patch_proj",
    r"^embeddings\.position_embedding": "patch_embedding.position_table",
    r"^pre_layrnorm": "input_norm",
    r"^post_layernorm": "output_norm",
    r"^encoder\.": "",
    "layer_norm1": "input_layernorm",
    "layer_norm2": "post_attention_layernorm",
    "out_proj": "o_proj",
}
_NEW_WEIGHT_PATTERN = re.compile("text_projector|newline|fusion_gate")


def flatten_patch_kernel(kernel: Tensor) -> Tensor:
    """Convert a [hidden_size, 3, patch_size, patch_size] convolution to a linear weight for channels-last patches."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def build_pre_decoder_config(
    vit_config: PreTrainedConfig, context_length: int, **overrides: Any
) -> HaploVLPreDecoderConfig:
    """Build the pre-decoder's configuration from that of a CLIP or SigLIP vision model."""
    is_clip = vit_config.model_type.startswith("clip")
    shared_keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "hidden_act",
        "patch_size",
    )
    return HaploVLPreDecoderConfig(
        **{key: getattr(vit_config, key) for key in shared_keys},
        norm_eps=vit_config.layer_norm_eps,
        input_norm=is_clip,
        output_norm=not is_clip,
        patch_bias=not is_clip,
        tile_size=vit_config.image_size // vit_config.patch_size * vit_config.patch_size,
        max_position_embeddings=context_length,
        **overrides,
    )


@torch.no_grad()
def assemble_model(
    config: HaploVLConfig, vit: PreTrainedModel, language_model: PreTrainedModel, lm_head: nn.Linear
) -> HaploVLForConditionalGeneration:
    """Build a model from a copy of the weights of `vit`, and from `language_model` and `lm_head` themselves.

    The text projector is initialized to preserve the embeddings' angles and scale them to unit RMS. The caller must
    initialize the connector.
    """
    pre_config, text_config = config.pre_config, config.text_config
    text_config.name_or_path = ""  # a source's local path would be saved, and later published
    with torch.device("meta"):
        model = HaploVLForConditionalGeneration(config)
    pre_decoder = HaploVLPreDecoder(pre_config, text_config.hidden_size, text_config.num_hidden_layers)
    weights = {_rename_vit_weight(name): weight for name, weight in vit.state_dict().items()}
    kernel_key, position_key = "patch_embedding.patch_proj.weight", "patch_embedding.position_table.weight"
    weights[kernel_key] = flatten_patch_kernel(weights[kernel_key])
    weights[position_key] = weights[position_key][-(pre_config.tile_patches**2) :]  # drops any class token
    state_dict = pre_decoder.state_dict()
    state_dict |= {name: weights[name] for name in state_dict if not _NEW_WEIGHT_PATTERN.search(name)}
    pre_decoder.load_state_dict(state_dict)

    projector = pre_decoder.get_parameter("text_projector.weight")
    embeddings = language_model.get_input_embeddings().weight
    nn.init.orthogonal_(projector)
    sampled_embeddings = embeddings[:: len(embeddings) // 4096 + 1].float()
    projector /= (sampled_embeddings @ projector.T).square().mean().sqrt()
    model.model.pre_decoder = pre_decoder.to(embeddings.dtype)
    model.model.connector = HaploVLConnector(config).to(embeddings.dtype)
    pre_decoder.rotary_emb = type(pre_decoder.rotary_emb)(pre_config)  # rebuilt, so that `inv_freq` stays in float32
    if pre_config.gated_fusion:
        model.model.pixel_skip = PixelSkip(text_config.hidden_size).to(embeddings.dtype)
    model.model.language_model = language_model
    model.lm_head = lm_head
    return model.eval()


def build_processor(
    pre_config: HaploVLPreDecoderConfig,
    tokenizer: PreTrainedTokenizerBase,
    image_settings: dict[str, Any],
    video_settings: dict[str, Any],
    **markers: str,
) -> HaploVLProcessor:
    """Build the processor from `image_settings`, `video_settings` and the settings that `pre_config` determines."""
    model_settings = {
        key: getattr(pre_config, key) for key in ("patch_size", "merge_size", "tile_size", "image_newline")
    }
    return HaploVLProcessor(
        HaploVLImageProcessor(**image_settings | model_settings, max_grid_patches=pre_config.max_grid_patches),
        tokenizer,
        HaploVLVideoProcessor(**video_settings | model_settings),
        tokenizer.chat_template,
        **markers,
    )


def _rename_vit_weight(name: str) -> str:
    for pattern, replacement in _VIT_WEIGHT_RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
