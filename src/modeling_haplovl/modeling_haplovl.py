"""HaploVL: one transformer over text and raw patches."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel, Cache, DynamicCache, GenerationConfig, GenerationMixin
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.generation.utils import GenerateOutput
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, BaseModelOutputWithPooling
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from modeling_haplovl.configuration_haplovl import HaploVLConfig
from modeling_haplovl.layers.mixed_mask import AttentionMask, create_mixed_mask, get_last_visible_positions
from modeling_haplovl.layers.patch_indices import count_placeholders, get_patch_indices
from modeling_haplovl.layers.pre_decoder import HaploVLConnector, HaploVLPreDecoder
from pixelvl_core.errors import InputError
from pixelvl_core.media.patch_features import FEATURE_COUNT
from pixelvl_core.media.patches import merge_patches
from pixelvl_core.modeling.causal_lm import PixelCausalLM, PixelCausalLMOutput
from pixelvl_core.modeling.generation import get_input_modalities
from pixelvl_core.modeling.pixel_skip import PixelSkip, compute_token_features
from pixelvl_core.modeling.placeholders import check_placeholder_count, get_placeholder_mask, scatter_tokens
from pixelvl_core.modeling.pretrained_model import PixelPreTrainedModel
from pixelvl_core.processing.view_layout import Size
from pixelvl_core.storage.bundling import build_auto_map, bundle_code
from pixelvl_core.tensor_transfer import to_device
from tokenization_pixel.modeling_codebook import PixelCodebook


@dataclass
class HaploVLModelOutput(BaseModelOutputWithPast):
    """The output of `HaploVLModel`. It adds one field to `BaseModelOutputWithPast`.

    Args:
        pre_decoder_state (`torch.Tensor` of shape `(batch_size, sequence_length, pre_config.hidden_size)`, *optional*):
            The pre-decoder's last hidden state. A token of merged patches has the mean of their states.
    """

    pre_decoder_state: Tensor | None = None


class _MediaTokens(NamedTuple):
    embeds: Tensor  # [tokens, width], of all images and videos
    indices: Tensor  # [tokens], in the flattened batch
    last_visible: Tensor  # [batch, length], from `get_last_visible_positions`


class HaploVLPreTrainedModel(PixelPreTrainedModel):
    """The base class of the HaploVL models."""

    config: HaploVLConfig
    input_modalities = ("image", "video", "text")

    def save_code(self, directory: str | os.PathLike[str]) -> None:
        self.config.auto_map = build_auto_map(
            AutoConfig=HaploVLConfig,
            AutoModel=HaploVLModel,
            AutoModelForImageTextToText=HaploVLForConditionalGeneration,
        )
        bundle_code(HaploVLModel, directory)


class HaploVLModel(HaploVLPreTrainedModel):
    """The pre-decoder, the connector and the post-decoder, without heads. They share one KV cache.

    Args:
        config (`HaploVLConfig`):
            The model's configuration.
    """

    _keys_to_ignore_on_load_unexpected = [r"^lm_head\.", r"^pixel_head\.", r"^codebook\."]

    def __init__(self, config: HaploVLConfig) -> None:
        super().__init__(config)
        pre_config, text_config = config.pre_config, config.text_config
        text_hidden_size = text_config.hidden_size if config.text_projector else None
        self.pre_decoder = HaploVLPreDecoder(pre_config, text_hidden_size, text_config.num_hidden_layers)
        self.connector = HaploVLConnector(config)
        self.language_model = AutoModel.from_config(text_config)
        self.pixel_skip = PixelSkip(text_config.hidden_size) if pre_config.gated_fusion else None
        if not config.text_projector:
            self.language_model.set_input_embeddings(nn.Embedding(text_config.vocab_size, pre_config.hidden_size))
        self.post_init()

    @property
    def has_frozen_tower(self) -> bool:
        """Whether the pre-decoder is a frozen warm start whose fusion weights are zero, and thus equals its ViT."""
        if self.connector.text_proj is None:
            return False
        fusion_weights = list(self.connector.text_proj.parameters())
        for layer in self.pre_decoder.layers:
            fusion_weights += layer.fusion_gate.parameters()
        if any(parameter.requires_grad for parameter in (*self.pre_decoder.parameters(), *fusion_weights)):
            return False
        return not any(weight.any() for weight in fusion_weights)

    def _embed_patches(
        self, pixel_values: Tensor, grids: list[list[int]], image_sizes: list[Size] | None = None
    ) -> BaseModelOutputWithPooling:
        """Embed each view or video.

        With `gated_fusion`, the input of `pixel_skip` is appended to each row. With a tower cache, the rows are the
        outputs of the pre-decoder's last block.
        """
        pre_config = self.config.pre_config
        patch_embedding = self.pre_decoder.patch_embedding
        if not pre_config.gated_fusion:
            return BaseModelOutputWithPooling(pooler_output=patch_embedding(pixel_values, grids, image_sizes))
        side, merge_size = pre_config.tile_patches, pre_config.merge_size
        if self._tower_cache is None:
            embeds = torch.cat(patch_embedding(pixel_values, grids, image_sizes))
        else:
            views = pixel_values.split(side**2)
            embeds = torch.cat(self._tower_cache.run(self.pre_decoder.run_as_vit, views, [(side, side)] * len(views)))
        merged_patches = merge_patches(pixel_values.unflatten(0, (-1, side)), merge_size).flatten(0, 1)
        pixel_features = compute_token_features(merged_patches, merge_size, pre_config.patch_size)
        embeds = torch.cat([embeds, pixel_features.to(embeds)], 1)
        token_counts = [frame_count * pre_config.frame_tokens for frame_count, _, _ in grids]
        return BaseModelOutputWithPooling(pooler_output=list(embeds.split(token_counts)))

    @can_return_tuple
    def get_image_features(
        self, pixel_values: Tensor, image_grid_thw: Tensor, image_sizes: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """Embed the patches of images. No transformer block is applied.

        Args:
            pixel_values: The patches of every view, as in `forward`.
            image_grid_thw: Each view's (1, rows, cols), in patches.
            image_sizes: The (height, width) of each view's content.

        Returns:
            An output whose `pooler_output` lists each view's embeddings, with one row per placeholder.
        """
        if image_grid_thw is None or image_sizes is None:
            raise InputError("Pass pixel_values together with the processor's image_grid_thw and image_sizes.")
        sizes = torch.as_tensor(image_sizes).tolist()
        return self._embed_patches(pixel_values, image_grid_thw.tolist(), sizes)

    @can_return_tuple
    def get_video_features(
        self, pixel_values_videos: Tensor, video_grid_thw: Tensor, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """Embed the patches of videos. No transformer block is applied.

        Args:
            pixel_values_videos: The patches of every frame, as in `forward`.
            video_grid_thw: Each video's (frames, rows, cols), in patches.

        Returns:
            An output whose `pooler_output` lists each video's embeddings, with one row per placeholder.
        """
        if video_grid_thw is None:
            raise InputError("Pass pixel_values_videos together with the processor's video_grid_thw.")
        return self._embed_patches(pixel_values_videos, video_grid_thw.tolist())

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        image_sizes: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        use_cache: bool | None = None,
        host_inputs: dict[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> HaploVLModelOutput:
        """Replace the placeholders with patch embeddings, and run the pre-decoder and the post-decoder.

        The arguments that are not listed here have their usual meaning in transformers.

        Args:
            pixel_values (`torch.Tensor` of shape `(patch_count, patch_size**2 * 3)`, *optional*):
                The patches of every view in the batch, in row-major order.
            image_grid_thw (`torch.Tensor` of shape `(view_count, 3)`, *optional*):
                Each view's (1, rows, cols), in patches.
            image_sizes (`torch.Tensor` of shape `(view_count, 2)`, *optional*):
                The (height, width) of each view's content. The rest of the view is padding.
            pixel_values_videos (`torch.Tensor` of shape `(patch_count, patch_size**2 * 3)`, *optional*):
                The patches of every video frame in the batch, in row-major order.
            video_grid_thw (`torch.Tensor` of shape `(video_count, 3)`, *optional*):
                Each video's (frames, rows, cols), in patches.
            position_ids (`torch.Tensor` of shape `(batch_size, sequence_length)`, *optional*):
                A restart from 0 within a row begins a packed sample, which does not attend to earlier samples.
            mm_encoder_outputs (`dict[str, BaseModelOutputWithPooling]`, *optional*):
                `{"image": get_image_features(...), "video": get_video_features(...)}`, instead of the pixel values.
            host_inputs (`dict[str, torch.Tensor]`, *optional*):
                CPU copies of `input_ids`, `attention_mask` and `position_ids`. Shapes are computed from these, so the
                forward pass does not wait for the device.

        Returns:
            A `HaploVLModelOutput`.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise InputError("Pass exactly one of input_ids and inputs_embeds.")
        features = {modality: output for modality, output in (mm_encoder_outputs or {}).items() if output is not None}
        for modality, get_features, pixels, shapes in (
            ("image", self.get_image_features, pixel_values, (image_grid_thw, image_sizes)),
            ("video", self.get_video_features, pixel_values_videos, (video_grid_thw,)),
        ):
            if pixels is not None:
                if modality in features:
                    raise InputError(f"Pass the {modality}s as pixels or in mm_encoder_outputs, and not as both.")
                features[modality] = get_features(pixels, *shapes, return_dict=True)
        if inputs_embeds is None:
            inputs_embeds = self.get_input_embeddings()(input_ids)
        host_inputs = host_inputs or {}
        host_input_ids = host_inputs.get("input_ids", input_ids)
        media = self._locate_media(features, host_input_ids, inputs_embeds) if features else None
        last_visible = None if media is None else media.last_visible

        # Read the submodules' configs, because PEFT's copy of a submodule has a separate one.
        pre_config, text_config = self.pre_decoder.config, self.language_model.config
        if use_cache is None:
            use_cache = text_config.use_cache and not self.training
        if use_cache and cache is None:
            cache = DynamicCache(config=text_config)
        if cache is not None:
            self._add_pre_decoder_cache_layers(cache)

        mask_inputs = (inputs_embeds, attention_mask, cache, host_inputs.get("position_ids", position_ids))
        host_mask = host_inputs.get("attention_mask")
        pre_mask = create_mixed_mask(pre_config, *mask_inputs, last_visible, host_mask)
        post_mask = pre_mask
        post_last_visible = None if self.config.causal_post_decoder else last_visible
        if post_last_visible is not last_visible or text_config._attn_implementation != pre_config._attn_implementation:
            post_mask = create_mixed_mask(text_config, *mask_inputs, post_last_visible, host_mask)
        if position_ids is None:
            cached_length = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device)[None] + cached_length

        pre_decoder_state, inputs_embeds = self._run_pre_decoder(inputs_embeds, media, position_ids, pre_mask, cache)
        outputs = self.language_model(
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask if post_mask is None else post_mask,
            position_ids=position_ids,
            cache=cache,
            use_cache=use_cache,
            **kwargs,
        )
        return HaploVLModelOutput(**outputs, pre_decoder_state=pre_decoder_state)

    def _run_pre_decoder(
        self,
        inputs_embeds: Tensor,
        media: _MediaTokens | None,
        position_ids: Tensor,
        attention_mask: AttentionMask,
        cache: Cache | None,
    ) -> tuple[Tensor | None, Tensor]:
        """Return the pre-decoder's hidden states and the post-decoder's input embeddings."""
        media_embeds = media_indices = pixel_features = None
        if media is not None:
            media_embeds, media_indices = media.embeds, media.indices
            if self.pixel_skip is not None:
                media_embeds = media.embeds[:, :-FEATURE_COUNT].contiguous()
                pixel_features = media.embeds[:, -FEATURE_COUNT:]
        if self._tower_cache is None:
            hidden_states, patches = self.pre_decoder(
                inputs_embeds, media_embeds, media_indices, position_ids, attention_mask, cache
            )
            inputs_embeds = self.connector(hidden_states, inputs_embeds)
        else:  # the fusion weights are zero, so the pre-decoder does not affect text
            hidden_states, patches = None, media_embeds
        if media is not None and self.pixel_skip is not None:
            image_tokens = self.pixel_skip(self.connector.proj(patches), pixel_features)
            inputs_embeds = scatter_tokens(inputs_embeds, media.indices, image_tokens)
        return hidden_states, inputs_embeds

    def _locate_media(
        self, features: dict[str, BaseModelOutputWithPooling], input_ids: Tensor | None, inputs_embeds: Tensor
    ) -> _MediaTokens:
        """Match the embeddings of all images and videos to their placeholders."""
        embeds, modality_indices, block_sizes = [], [], []
        for modality, output in features.items():
            token_id = getattr(self.config, f"{modality}_token_id")
            placeholder_mask = get_placeholder_mask(input_ids, inputs_embeds, self.get_input_embeddings(), token_id)
            check_placeholder_count(placeholder_mask, sum(map(len, output.pooler_output)), modality)
            modality_indices.append(placeholder_mask.flatten().nonzero()[:, 0])
            for item_embeds in output.pooler_output:
                block_size = len(item_embeds) if modality == "image" else self.config.pre_config.frame_tokens
                block_count, newline_count = divmod(len(item_embeds), block_size)
                block_sizes += [block_size] * block_count + [1] * newline_count  # a video's newline is its own block
                embeds.append(item_embeds)
        indices = torch.cat(modality_indices)
        last_visible = get_last_visible_positions(indices, block_sizes, inputs_embeds.shape[:2])
        device = inputs_embeds.device
        return _MediaTokens(torch.cat(embeds), to_device(indices, device), to_device(last_visible, device))

    def _add_pre_decoder_cache_layers(self, cache: Cache) -> None:
        """Extend `cache`, which `generate` sizes for the post-decoder only. A layer is allocated on its first write."""
        layer_count = self.config.text_config.num_hidden_layers + self.config.pre_config.num_hidden_layers
        while 0 < len(cache.layers) < layer_count:
            first = cache.layers[0]
            cache.layers.append(StaticLayer(first.max_cache_len) if isinstance(first, StaticLayer) else DynamicLayer())


class HaploVLForConditionalGeneration(PixelCausalLM, HaploVLPreTrainedModel, GenerationMixin):
    """HaploVL with a text head and, if it has a codebook, a pixel head.

    Args:
        config (`HaploVLConfig`):
            The model's configuration.
    """

    codebook_class = PixelCodebook

    def __init__(self, config: HaploVLConfig) -> None:
        super().__init__(config)
        self.model = HaploVLModel(config)
        self._add_heads()
        self.post_init()

    def get_video_features(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        """Call `HaploVLModel.get_video_features`."""
        return self.model.get_video_features(*args, **kwargs)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        image_sizes: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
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

        The arguments that are not listed here are those of `HaploVLModel.forward`.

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
            image_sizes=image_sizes,
            pixel_values_videos=pixel_values_videos,
            video_grid_thw=video_grid_thw,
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
        """Return each patch's predecessor in its view or frame, skipping newlines, and -1 for the first patch."""
        views = get_patch_indices(self.config, input_ids, **inputs)
        return [nn.functional.pad(view.flatten()[:-1], (1, 0), value=-1) for view in views]

    def count_placeholders(self, modality: str, inputs: Mapping[str, Any]) -> list[int]:
        return count_placeholders(self.config, modality, inputs)

    @staticmethod
    def create_masks_for_generate(
        config: HaploVLConfig, inputs_embeds: Tensor, attention_mask: Tensor | None, cache: Cache, **kwargs: Any
    ) -> AttentionMask:
        """Leave the prompt's mask to `forward`. With a static cache, `generate` would make it causal within images."""
        if kwargs.get("is_first_iteration"):
            return attention_mask
        return create_causal_mask(config.text_config, inputs_embeds, attention_mask, cache)

    def get_suppressed_token_ids(self, inputs: Mapping[str, Any]) -> list[int]:
        if self.config.suppress_placeholders:
            return super().get_suppressed_token_ids(inputs)
        # A generated placeholder of the prompt's modalities would have no pixels if the sequence is processed again.
        return [getattr(self.config, f"{modality}_token_id") for modality in get_input_modalities(inputs)]

    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> GenerateOutput | Tensor:
        """Generate text. Chunked prefill is not supported with images or videos."""
        chunk_size = generation_config and generation_config.prefill_chunk_size
        chunk_size = chunk_size or self.generation_config.prefill_chunk_size
        if kwargs.get("prefill_chunk_size", chunk_size) and get_input_modalities(kwargs):
            raise InputError("prefill_chunk_size would split images, whose attention is bidirectional. Leave it unset.")
        return super().generate(inputs, generation_config, *args, **kwargs)
