"""The pre-decoder, a ViT's blocks with RoPE over text and patches together, and the connector that follows it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.siglip.modeling_siglip import SiglipMLP

from modeling_haplovl.configuration_haplovl import HaploVLConfig, HaploVLPreDecoderConfig
from modeling_haplovl.layers.mixed_mask import AttentionMask
from modeling_haplovl.layers.patch_embedding import HaploVLPatchEmbedding
from pixelvl_core.modeling.placeholders import scatter_tokens


def _pool_patches(patches: Tensor, token_count: int) -> Tensor:
    """Return the mean of each token's patches."""
    return patches.view(token_count, -1, patches.shape[-1]).mean(1)


def _build_norm(config: HaploVLPreDecoderConfig) -> nn.Module:
    norm_class = nn.LayerNorm if config.norm_type == "layernorm" else LlamaRMSNorm
    return norm_class(config.hidden_size, eps=config.norm_eps)


class FusionGate(nn.Module):
    """A zero-initialized scale per channel. It is a module so that PEFT can list it in `modules_to_save`."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, context: Tensor) -> Tensor:
        return self.weight * context


class HaploVLPreDecoderLayer(GradientCheckpointingLayer):
    """A pre-norm transformer block.

    With `gated_fusion`, the patches are a second stream, [views, patches, hidden_size], that uses the same weights and
    attends only within each view, exactly as in the ViT. In the main sequence each image token is the mean of its
    patches, so the mixed attention, its mask and the cache have the post-decoder's length. The gate scales the mixed
    attention's output before it is added to the patches.

    Args:
        config: The pre-decoder's configuration.
        cache_layer_index: This layer's index in the KV cache.
    """

    def __init__(self, config: HaploVLPreDecoderConfig, cache_layer_index: int) -> None:
        super().__init__()
        self.input_layernorm = _build_norm(config)
        self.post_attention_layernorm = _build_norm(config)
        self.self_attn = LlamaAttention(config, cache_layer_index)
        self.mlp = LlamaMLP(config) if config.gated_mlp else SiglipMLP(config)
        if config.gated_fusion:
            self.fusion_gate = FusionGate(config.hidden_size)

    def forward(
        self,
        hidden_states: Tensor,
        patches: Tensor | None,
        media_indices: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: AttentionMask,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        normalized = self.input_layernorm(hidden_states)
        if patches is None or media_indices is None:
            attention_output = self.self_attn(normalized, position_embeddings, attention_mask, cache=cache)[0]
            return self._apply_mlp(hidden_states + attention_output), None
        token_count = len(media_indices)
        normalized_patches = self.input_layernorm(patches)
        normalized = scatter_tokens(normalized, media_indices, _pool_patches(normalized_patches, token_count))
        attention_output = self.self_attn(normalized, position_embeddings, attention_mask, cache=cache)[0]
        patches = patches + self._attend_within_views(normalized_patches)
        context = self.fusion_gate(attention_output.flatten(0, 1)[media_indices])
        patches = (patches.view(token_count, -1, context.shape[1]) + context[:, None]).view_as(patches)
        return self._apply_mlp(hidden_states + attention_output), self._apply_mlp(patches)

    def run_as_vit(self, patches: Tensor) -> Tensor:
        """Return the patch stream's output for a gate of zero, without computing the main sequence."""
        return self._apply_mlp(patches + self._attend_within_views(self.input_layernorm(patches)))

    def _attend_within_views(self, patches: Tensor) -> Tensor:
        identity_rotation = (patches.new_ones(1, 1, 1), patches.new_zeros(1, 1, 1))  # RoPE's cos and sin at position 0
        return self.self_attn(patches, identity_rotation, None, is_causal=False)[0]

    def _apply_mlp(self, hidden_states: Tensor) -> Tensor:
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class HaploVLPreDecoder(PreTrainedModel):
    """The first half of HaploVL.

    Args:
        config: The pre-decoder's configuration.
        text_hidden_size: The size of the text embeddings, or `None` if they need no projection.
        cache_layer_offset: The first layer's index in the KV cache, where the post-decoder's layers come first.
    """

    config: HaploVLPreDecoderConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["HaploVLPreDecoderLayer", "HaploVLPatchEmbedding"]
    _supports_sdpa = True
    _supports_flex_attn = True

    def __init__(
        self, config: HaploVLPreDecoderConfig, text_hidden_size: int | None = None, cache_layer_offset: int = 0
    ) -> None:
        super().__init__(config)
        hidden_size = config.hidden_size
        self.patch_embedding = HaploVLPatchEmbedding(config)
        self.text_projector = (
            nn.Linear(text_hidden_size, hidden_size, bias=False) if text_hidden_size else nn.Identity()
        )
        self.input_norm = nn.LayerNorm(hidden_size) if config.input_norm else nn.Identity()
        self.layers: Any = nn.ModuleList(  # `ModuleList` is not generic, so its items have no static type
            HaploVLPreDecoderLayer(config, cache_layer_offset + index) for index in range(config.num_hidden_layers)
        )
        self.output_norm = _build_norm(config) if config.output_norm else nn.Identity()
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, FusionGate):
            init.zeros_(module.weight)

    def forward(
        self,
        inputs_embeds: Tensor,
        media_embeds: Tensor | None,
        media_indices: Tensor | None,
        position_ids: Tensor,
        attention_mask: AttentionMask,
        cache: Cache | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the blocks on a sequence of text and patches.

        Args:
            inputs_embeds: [batch, length, text_hidden_size] token embeddings.
            media_embeds: [tokens, merge_size**2 * hidden_size] patch embeddings.
            media_indices: [tokens], the indices of `media_embeds` in the flattened batch.
            position_ids: [batch, length].
            attention_mask: The result of `create_mixed_mask`.
            cache: The KV cache that is shared with the post-decoder.

        Returns:
            The sequence's hidden states and, with `gated_fusion`, the patch stream's in the shape of `media_embeds`.
        """
        hidden_states = self.text_projector(inputs_embeds).to(inputs_embeds.dtype)
        patches = None
        if media_embeds is not None and media_indices is not None:
            if self.config.gated_fusion:
                patches = self.input_norm(media_embeds.view(-1, self.config.tile_patches**2, self.config.hidden_size))
            else:
                hidden_states = scatter_tokens(hidden_states, media_indices, media_embeds)
        hidden_states = self.input_norm(hidden_states)
        position_embeddings = self.rotary_emb(hidden_states, position_ids)
        for layer in self.layers:
            hidden_states, patches = layer(
                hidden_states, patches, media_indices, position_embeddings, attention_mask=attention_mask, cache=cache
            )
        hidden_states = self.output_norm(hidden_states)
        if patches is None or media_indices is None:
            return hidden_states, None
        patches = self.output_norm(patches)
        hidden_states = scatter_tokens(hidden_states, media_indices, _pool_patches(patches, len(media_indices)))
        return hidden_states, patches.view(len(media_indices), -1)

    def run_as_vit(self, views: Sequence[Tensor], grids: Sequence[tuple[int, int]]) -> list[Tensor]:
        """Return each view's merged patch states after the last block, computed from its pixels with gates of zero."""
        embeddings = torch.stack(self.patch_embedding(torch.cat(list(views)), [[1, *grid] for grid in grids]))
        patches = self.input_norm(embeddings.view(len(views), -1, self.config.hidden_size))
        for layer in self.layers:
            patches = layer.run_as_vit(patches)
        return list(self.output_norm(patches).view_as(embeddings))


class HaploVLConnector(nn.Module):
    """Projects the pre-decoder's hidden states to the post-decoder's hidden size."""

    def __init__(self, config: HaploVLConfig) -> None:
        super().__init__()
        pre_config = config.pre_config
        output_size = config.text_config.hidden_size
        self.proj = nn.Linear(pre_config.hidden_size * pre_config.merge_size**2, output_size, bias=False)
        self.text_proj = nn.Linear(pre_config.hidden_size, output_size, bias=False) if pre_config.gated_fusion else None

    def forward(self, hidden_states: Tensor, inputs_embeds: Tensor) -> Tensor:
        """Project the main sequence. With `gated_fusion`, the caller applies `proj` to the patch stream."""
        if self.text_proj is None:
            return self.proj(hidden_states).to(inputs_embeds.dtype)
        return inputs_embeds + self.text_proj(hidden_states).to(inputs_embeds.device)
