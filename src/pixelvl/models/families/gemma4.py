"""Gemma 4: one view at the image's aspect ratio, capped logits, and an audio tower that never trains."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from pixelvl.models.families.base import TowerSize
from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.views import PIXEL_VALUE_NAMES, View
from pixelvl.models.protocols import Inputs, Model, ModelConfig, Processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl_core.errors import InputError

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the values that the processor accepts as `max_soft_tokens`


class Gemma4(StockFamily):
    model_types = ("gemma4",)
    processor_classes = ("Gemma4Processor",)
    paths = {
        "model.language_model": "language_model",
        "model.embed_vision": "projector",
        "model.vision_tower": "vision_tower",
    }

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        """A view's patches are in row-major order, each as [height, width, 3]. Padding patches have the position -1."""
        media_processor = getattr(processor, f"{kind}_processor")
        token_side = media_processor.patch_size * media_processor.pooling_kernel_size
        pixel_values = inputs[PIXEL_VALUE_NAMES[kind]]
        views = []
        for patches, positions in zip(pixel_values, inputs[f"{kind}_position_ids"], strict=True):
            column_count, row_count = (positions.amax(0) + 1).tolist()
            patch_side = round((patches.shape[-1] // 3) ** 0.5)
            grid = patches[: row_count * column_count].view(row_count, column_count, patch_side, patch_side, 3)
            pixels = grid.permute(4, 0, 2, 1, 3).reshape(3, row_count * patch_side, column_count * patch_side)
            views.append(View(pixels, pixels.shape[1] // token_side, pixels.shape[2] // token_side))
        return views

    def get_patches_per_token(self, config: ModelConfig) -> int:
        return config.vision_config.pooling_kernel_size**2

    def get_placeholder_ids(self, processor: Processor) -> list[int]:
        return [processor.image_token_id, processor.video_token_id]

    def select_attention(self, config: ModelConfig, implementation: str) -> str | dict[str, str]:
        """The audio tower has only eager attention."""
        return {"text_config": implementation}

    def run_cached_tower(
        self,
        base_model: Model,
        tower: nn.Module,
        cache: TowerCache,
        /,
        pixel_values: Tensor,
        pixel_position_ids: Tensor,
        **options: Any,
    ) -> ModelOutput:
        """The tower returns the tokens of all views in one sequence, without the padding."""
        grids = [tuple(grid) for grid in (pixel_position_ids.amax(1) + 1).tolist()]
        positions_by_grid = dict(zip(grids, pixel_position_ids, strict=True))
        patches_per_token = self.get_patches_per_token(base_model.config)

        def encode_views(views: Sequence[Tensor], view_grids: Sequence[tuple[int, int]]) -> Sequence[Tensor]:
            positions = torch.stack([positions_by_grid[grid] for grid in view_grids])
            features = tower(torch.stack(list(views)), pixel_position_ids=positions, **options).last_hidden_state
            return features.split([columns * rows // patches_per_token for columns, rows in view_grids])

        features = cache.run(encode_views, pixel_values.unbind(), grids)
        return BaseModelOutputWithPooling(last_hidden_state=torch.cat(features))

    def set_image_option(self, processor: Processor, name: str, value: Any) -> None:
        if name == "max_image_tokens":
            if value < _TOKEN_BUDGETS[0]:
                raise InputError(f"max_image_tokens is {value}, but Gemma 4 needs at least {_TOKEN_BUDGETS[0]}.")
            name, value = "max_soft_tokens", max(budget for budget in _TOKEN_BUDGETS if budget <= value)
        super().set_image_option(processor, name, value)


class Gemma4Unified(Gemma4):
    """The variant without an encoder. Its tower is one linear layer over each token's pixels."""

    model_types = ("gemma4_unified",)
    processor_classes = ("Gemma4UnifiedProcessor",)
    paths = {
        "model.language_model": "language_model",
        "model.embed_vision.multimodal_embedder": "projector",
        "model.embed_vision": "vision_tower",
    }
    supports_tower_cache = False

    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        patches_per_token = self.get_patches_per_token(config)
        hidden_size = config.vision_config.mm_embed_dim // patches_per_token
        return TowerSize(
            layer_count=1, hidden_size=hidden_size, intermediate_size=0, patches_per_token=patches_per_token
        )
