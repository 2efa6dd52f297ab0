"""Qwen3-VL, Qwen2.5-VL and Qwen2-VL: one view at the image's own size, and positions in three dimensions."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, Qwen2VLVideoProcessor
from transformers.utils import ModelOutput

from pixelvl.models.families.base import TowerSize
from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.stock_video import get_max_frames
from pixelvl.models.families.views import PIXEL_VALUE_NAMES, View
from pixelvl.models.protocols import Inputs, Model, ModelConfig, Processor, unwrap_adapter
from pixelvl.models.tower_cache import Grid, TowerCache
from pixelvl_core.processing.view_layout import Size

_ROPE_INPUTS = (
    "input_ids",
    "attention_mask",
    "mm_token_type_ids",
    "image_grid_thw",
    "video_grid_thw",
    "second_per_grid_ts",
)


class QwenVL(StockFamily):
    model_types: tuple[str, ...] = ("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "qwen2_vl")
    processor_classes = ("Qwen3VLProcessor", "Qwen2_5_VLProcessor", "Qwen2VLProcessor")
    paths = {
        "model.language_model": "language_model",
        "model.visual.merger": "projector",
        "model.visual.deepstack_merger_list": "projector",
        "model.visual": "vision_tower",
    }

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        """A token covers the same patch of two frames, which for an image are equal. Its target is in the first."""
        media_processor = getattr(processor, f"{kind}_processor")
        merge_size, patch_size = media_processor.merge_size, media_processor.patch_size
        grids = inputs[f"{kind}_grid_thw"]
        patches_by_item = inputs[PIXEL_VALUE_NAMES[kind]].split(grids.prod(1).tolist())
        views = []
        for patches, (frame_count, patch_rows, patch_columns) in zip(patches_by_item, grids.tolist(), strict=True):
            token_grid = (patch_rows // merge_size, patch_columns // merge_size)
            blocks = patches.view(frame_count, *token_grid, merge_size, merge_size, 3, -1, patch_size, patch_size)
            # [frames, 3, token rows, merge, patch, token columns, merge, patch]
            blocks = blocks[..., 0, :, :].permute(0, 5, 1, 3, 6, 2, 4, 7)
            frames = blocks.reshape(frame_count, 3, patch_rows * patch_size, patch_columns * patch_size)
            views += [View(frame, *token_grid) for frame in frames]
        return views

    def compute_position_ids(self, model: Model, inputs: Inputs) -> Tensor:
        """Return [4, batch, length]: index, time, row and column. With 2D positions the model would lose the last 3."""
        rope_inputs = {name: inputs[name] for name in _ROPE_INPUTS if name in inputs}
        rope_positions, _ = unwrap_adapter(model).base_model.get_rope_index(**rope_inputs)
        return torch.cat([super().compute_position_ids(model, inputs)[None], rope_positions])

    def run_cached_tower(
        self,
        base_model: Model,
        tower: Any,
        cache: TowerCache,
        /,
        pixel_values: Tensor,
        grid_thw: Tensor,
        **options: Any,
    ) -> ModelOutput:
        """The projectors are submodules of the tower and may train, so the cache holds their inputs."""
        from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

        mergers = [tower.merger, *getattr(tower, "deepstack_merger_list", [])]
        patches_per_token = tower.spatial_merge_size**2

        def encode_views(views: Sequence[Tensor], grids: Sequence[Grid]) -> Sequence[Tensor]:
            with ExitStack() as hooks:  # the tower still sorts each merger's output into token order
                for merger in mergers:
                    hooks.enter_context(merger.register_forward_hook(_replace_output_with_input))
                output = tower(torch.cat(list(views)), grid_thw=grid_thw.new_tensor(grids), return_dict=True)
            features = torch.stack([output.pooler_output, *output.get("deepstack_features", [])], 1)
            return features.split([len(view) // patches_per_token for view in views])

        views = pixel_values.split(grid_thw.prod(1).tolist())
        grids = [tuple(grid) for grid in grid_thw.tolist()]
        merger_inputs = torch.cat(cache.run(encode_views, views, grids)).unbind(1)
        merger_outputs = [
            merger(features.reshape(len(features) * patches_per_token, -1))
            for merger, features in zip(mergers, merger_inputs, strict=True)
        ]
        return BaseModelOutputWithDeepstackFeatures(
            pooler_output=merger_outputs[0], deepstack_features=merger_outputs[1:]
        )

    def get_box_format_name(self, config: ModelConfig) -> str:
        return config.model_type if config.model_type in ("qwen2_vl", "qwen2_5_vl") else "qwen3_vl"

    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        tower = config.vision_config
        hidden_size = getattr(tower, "embed_dim", tower.hidden_size)
        intermediate_size = getattr(tower, "intermediate_size", 4 * hidden_size)
        return TowerSize(tower.depth, hidden_size, intermediate_size, tower.spatial_merge_size**2)

    def set_image_option(self, processor: Processor, name: str, value: Any) -> None:
        if name == "max_image_tokens":
            _set_max_pixels(processor.image_processor, value * _get_pixels_per_token(processor.image_processor))
        else:
            super().set_image_option(processor, name, value)

    def set_max_video_tokens(self, processor: Processor, token_count: int) -> None:
        _set_max_pixels(processor.video_processor, int(token_count * self._get_video_pixels_per_token(processor)))

    def get_media_token_limits(self, processor: Processor) -> dict[str, int]:
        image_processor, video_processor = processor.image_processor, processor.video_processor
        return {
            "image": image_processor.size["longest_edge"] // _get_pixels_per_token(image_processor),
            "video": round(video_processor.size["longest_edge"] / self._get_video_pixels_per_token(processor)),
        }

    def _get_video_pixels_per_token(self, processor: Processor) -> float:
        """Qwen3-VL's pixel limit is for all frames together, and Qwen2-VL's for each frame."""
        video_processor = processor.video_processor
        frames_per_token, pixel_count = video_processor.temporal_patch_size, _get_pixels_per_token(video_processor)
        if isinstance(video_processor, Qwen2VLVideoProcessor):
            return pixel_count / math.ceil(get_max_frames(processor) / frames_per_token)
        return pixel_count * frames_per_token

    def count_views_and_tokens(self, processor: Processor, sizes: Sequence[Size]) -> list[tuple[int, int]]:
        return [(1, token_count) for _, token_count in super().count_views_and_tokens(processor, sizes)]


def _replace_output_with_input(merger: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook that returns a merger's input, with one row for each token."""
    return args[0].reshape(len(output), -1)


def _get_pixels_per_token(media_processor: BaseImageProcessor) -> int:
    return (media_processor.patch_size * media_processor.merge_size) ** 2


def _set_max_pixels(media_processor: BaseImageProcessor, pixel_count: int) -> None:
    """A Qwen processor's `size` is a range of areas."""
    size = media_processor.size
    media_processor.size = type(size)(shortest_edge=min(pixel_count, size["shortest_edge"]), longest_edge=pixel_count)
