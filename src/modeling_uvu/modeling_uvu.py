"""UVU: a vision tower and a language model that also predicts each next patch's pixel code."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import AutoModel, Cache, GenerationMixin
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MultimodalBaseModelOutputWithPast,
)
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from modeling_uvu.configuration_uvu import UVUConfig
from modeling_uvu.towers import run_tower
from pixelvl_core.attention.packing import find_sequence_starts, infer_packed_mask
from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import merge_patches
from pixelvl_core.modeling.causal_lm import PixelCausalLM, PixelCausalLMOutput
from pixelvl_core.modeling.pixel_skip import PixelSkip, compute_token_features
from pixelvl_core.modeling.placeholders import check_placeholder_count, get_placeholder_mask, scatter_tokens
from pixelvl_core.modeling.pretrained_model import PixelPreTrainedModel
from pixelvl_core.storage.bundling import build_auto_map, bundle_code
from tokenization_pixel.modeling_codebook import PixelCodebook


class UVUProjector(nn.Module):
    """Projects `merge_size` x `merge_size` merged tower features to one token of the language model's hidden size."""

    def __init__(self, config: UVUConfig) -> None:
        super().__init__()
        hidden_size = config.text_config.hidden_size
        is_mlp = config.projector_type == "mlp"
        self.linear_1 = nn.Linear(config.vision_config.hidden_size * config.merge_size**2, hidden_size, bias=is_mlp)
        self.linear_2 = nn.Linear(hidden_size, hidden_size) if is_mlp else None

    def forward(self, merged_features: Tensor) -> Tensor:
        tokens = self.linear_1(merged_features)
        return tokens if self.linear_2 is None else self.linear_2(nn.functional.gelu(tokens))


def _merge_views(views: Sequence[Tensor], grids: list[tuple[int, int]], merge_size: int) -> Tensor:
    """Merge and concatenate [rows * cols, width] views into [tokens, merge_size**2 * width]."""
    pairs = zip(views, grids, strict=True)
    return torch.cat([merge_patches(view.unflatten(0, grid), merge_size).flatten(0, 1) for view, grid in pairs])


class UVUPreTrainedModel(PixelPreTrainedModel):
    """The base class of the UVU models."""

    config: UVUConfig
    input_modalities = ("image", "text")
    _supports_flash_attn = True
    _supports_attention_backend = True

    def save_code(self, directory: str | os.PathLike[str]) -> None:
        self.config.auto_map = build_auto_map(
            AutoConfig=UVUConfig, AutoModel=UVUModel, AutoModelForImageTextToText=UVUForConditionalGeneration
        )
        bundle_code(UVUModel, directory)


class UVUModel(UVUPreTrainedModel):
    """The vision tower, the projector and the language model, without heads.

    Args:
        config (`UVUConfig`):
            The model's configuration.
    """

    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.", r"^pixel_head\.", r"^codebook\."]

    def __init__(self, config: UVUConfig) -> None:
        super().__init__(config)
        # SigLIP-2 does not support flex attention, and no tower needs it.
        if config.vision_config._attn_implementation == "flex_attention":
            config.vision_config._attn_implementation = "sdpa"
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.projector = UVUProjector(config)
        self.language_model = AutoModel.from_config(config.text_config)
        self.pixel_skip = PixelSkip(config.text_config.hidden_size)
        self.post_init()

    @property
    def has_frozen_tower(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.vision_tower.parameters())

    @can_return_tuple
    def get_image_features(
        self, pixel_values: Tensor, image_grid_thw: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """Encode images with the vision tower and the projector.

        Args:
            pixel_values (`torch.Tensor` of shape `(patch_count, patch_size**2 * 3)`):
                The patches of every view in the batch, in row-major order.
            image_grid_thw (`torch.Tensor` of shape `(view_count, 3)`):
                Each view's (1, rows, cols), in patches.

        Returns:
            An output whose `pooler_output` lists each view's [tokens, hidden_size] features.
        """
        grids = [(rows, cols) for _, rows, cols in image_grid_thw.tolist()]
        views = pixel_values.split([rows * cols for rows, cols in grids])
        encode = partial(run_tower, self.vision_tower)
        features = encode(views, grids) if self._tower_cache is None else self._tower_cache.run(encode, views, grids)
        merge_size = self.config.merge_size
        patch_size = self.config.vision_config.patch_size
        pixel_features = compute_token_features(_merge_views(views, grids, merge_size), merge_size, patch_size)
        tokens = self.pixel_skip(self.projector(_merge_views(features, grids, merge_size)), pixel_features)
        token_counts = [rows * cols // merge_size**2 for rows, cols in grids]
        return BaseModelOutputWithPooling(pooler_output=list(tokens.split(token_counts)))

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        host_inputs: dict[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> MultimodalBaseModelOutputWithPast:
        """Replace the image placeholders with image features, and run the language model.

        The arguments that are not listed here have their usual meaning in transformers.

        Args:
            pixel_values (`torch.Tensor` of shape `(patch_count, patch_size**2 * 3)`, *optional*):
                The patches of every view in the batch, in row-major order.
            image_grid_thw (`torch.Tensor` of shape `(view_count, 3)`, *optional*):
                Each view's (1, rows, cols), in patches.
            position_ids (`torch.Tensor` of shape `(batch_size, sequence_length)`, *optional*):
                A restart from 0 within a row begins a packed sample, which does not attend to earlier samples.
            mm_encoder_outputs (`dict[str, BaseModelOutputWithPooling]`, *optional*):
                `{"image": get_image_features(...)}`, instead of `pixel_values` and `image_grid_thw`.
            host_inputs (`dict[str, torch.Tensor]`, *optional*):
                CPU copies of `input_ids`, `attention_mask` and `position_ids`. Shapes are computed from these, so the
                forward pass does not wait for the device.

        Returns:
            The language model's outputs, and the image features as `image_outputs`.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise InputError("Pass exactly one of input_ids and inputs_embeds.")
        image_outputs = (mm_encoder_outputs or {}).get("image")
        if pixel_values is not None:
            if image_outputs is not None or image_grid_thw is None:
                raise InputError("Pass pixel_values together with image_grid_thw, and without mm_encoder_outputs.")
            image_outputs = self.get_image_features(pixel_values, image_grid_thw, return_dict=True)
        layout = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        layout.update(host_inputs or {})
        embedding = self.get_input_embeddings()
        if inputs_embeds is None:
            inputs_embeds = embedding(input_ids)
        if image_outputs is not None:
            features = torch.cat(image_outputs.pooler_output)
            placeholder_mask = get_placeholder_mask(
                layout["input_ids"], inputs_embeds, embedding, self.config.image_token_id
            )
            check_placeholder_count(placeholder_mask, len(features), "image")
            inputs_embeds = scatter_tokens(inputs_embeds, placeholder_mask.flatten().nonzero()[:, 0], features)
        can_be_packed = (attention_mask is None or getattr(attention_mask, "ndim", 0) == 2) and not is_compiling()
        if (
            can_be_packed
            and find_sequence_starts(layout["position_ids"], layout["attention_mask"], inputs_embeds) is not None
        ):
            if cache is not None:
                raise InputError("position_ids restart within a row, but packed samples take no cache. Omit `cache`.")
            # With a padding mask or a cache, transformers' mask would let packed samples attend to each other.
            attention_mask = None
            kwargs["use_cache"] = False
            if len(inputs_embeds) == 1:
                config = self.language_model.config
                attention_mask = infer_packed_mask(config, None, layout["position_ids"])  # type: ignore[assignment]
        outputs = self.language_model(
            inputs_embeds=inputs_embeds, attention_mask=attention_mask, position_ids=position_ids, cache=cache, **kwargs
        )
        return MultimodalBaseModelOutputWithPast(**outputs, image_outputs=image_outputs)


class UVUForConditionalGeneration(PixelCausalLM, UVUPreTrainedModel, GenerationMixin):
    """UVU with a text head and, if it has a codebook, a pixel head.

    Args:
        config (`UVUConfig`):
            The model's configuration.
    """

    codebook_class = PixelCodebook

    def __init__(self, config: UVUConfig) -> None:
        super().__init__(config)
        self.model = UVUModel(config)
        self._add_heads()
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        labels: Tensor | None = None,
        pixel_labels: Tensor | None = None,
        logits_to_keep: int | Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        num_pixel_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> PixelCausalLMOutput:
        """Run the base model, and compute the logits or the loss.

        The arguments that are not listed here are those of `UVUModel.forward`.

        Args:
            labels (`torch.Tensor` of shape `(batch_size, sequence_length)`, *optional*):
                The text targets, aligned with the inputs. Placeholder tokens and -100 are ignored.
            pixel_labels (`torch.Tensor` of shape `(batch_size, sequence_length)`, *optional*):
                The pixel targets, from the `pixel_labels` method. Passing them adds the pixel logits to the softmax
                and the image term to the loss.
            logits_to_keep (`int` or `torch.Tensor`, *optional*):
                The positions that get text logits, or 0 for all. Defaults to all, or to none if labels are passed.
            num_items_in_batch (`int` or `torch.Tensor`, *optional*):
                The divisor of the summed text loss, for an optimizer step that spans several batches.
            num_pixel_items_in_batch (`int` or `torch.Tensor`, *optional*):
                The divisor of the summed image loss.

        Returns:
            A `PixelCausalLMOutput`.
        """
        outputs = self.model(
            input_ids=input_ids,
            pixel_values=pixel_values,
            image_grid_thw=image_grid_thw,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            mm_encoder_outputs=mm_encoder_outputs,
            **kwargs,
        )
        return self._apply_heads(
            outputs, labels, pixel_labels, logits_to_keep, num_items_in_batch, num_pixel_items_in_batch
        )

    def get_pixel_predictor_indices(self, input_ids: Tensor, **inputs: Any) -> list[Tensor]:
        """Return the position before each patch, so a view's start marker predicts its first patch."""
        if inputs.get("image_grid_thw") is None:
            return []
        indices = (input_ids.flatten() == self.config.image_token_id).nonzero()[:, 0]
        return list((indices - 1).split(self.count_placeholders("image", inputs)))

    def count_placeholders(self, modality: str, inputs: Mapping[str, Any]) -> list[int]:
        return (inputs["image_grid_thw"].prod(1) // self.config.merge_size**2).tolist()
