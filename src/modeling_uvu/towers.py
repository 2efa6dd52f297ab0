"""Runs each supported vision tower on views of any shape, passed as flattened patches."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pixelvl_core.media.patches import from_patches

Grid = tuple[int, int]
NAFLEX_MODEL_TYPE = "siglip2_vision_model"
# The arguments that make each fixed-size tower interpolate its position embeddings to the view's shape.
_FIXED_SIZE_TOWER_KWARGS: dict[str, dict[str, bool]] = {
    "siglip_vision_model": {"interpolate_pos_encoding": True},
    "clip_vision_model": {"interpolate_pos_encoding": True},
    "dinov2": {},
}
TOWER_TYPES = (NAFLEX_MODEL_TYPE, *_FIXED_SIZE_TOWER_KWARGS)


def run_tower(tower: PreTrainedModel, views: Sequence[Tensor], grids: Sequence[Grid]) -> list[Tensor]:
    """Encode views with a vision tower, batching those of equal shape.

    Args:
        tower: A model of one of `TOWER_TYPES`.
        views: Each view's [rows * cols, patch_size**2 * 3] patches.
        grids: Each view's (rows, cols).

    Returns:
        Each view's [rows * cols, hidden_size] features.
    """
    indices_by_grid = defaultdict(list)
    for index, grid in enumerate(grids):
        indices_by_grid[grid].append(index)
    features: dict[int, Tensor] = {}
    for grid, indices in indices_by_grid.items():
        patches = torch.stack([views[index] for index in indices]).to(tower.dtype)
        if tower.device.type != "meta":  # an offloaded tower's hooks move its inputs
            patches = patches.to(tower.device)
        features.update(zip(indices, _run_batch(tower, patches, grid), strict=True))
    return [features[index] for index in range(len(views))]


def _run_batch(tower: PreTrainedModel, patches: Tensor, grid: Grid) -> Tensor:
    model_type = tower.config.model_type
    patch_size = tower.config.patch_size
    if model_type == NAFLEX_MODEL_TYPE:
        shapes = torch.tensor([grid] * len(patches))  # the tower reads them on the host
        return tower(patches, pixel_attention_mask=None, spatial_shapes=shapes).last_hidden_state
    images = torch.stack([from_patches(view.view(*grid, patch_size, patch_size, 3)) for view in patches])
    hidden_states = tower(images, **_FIXED_SIZE_TOWER_KWARGS[model_type]).last_hidden_state
    return hidden_states[:, -patches.shape[1] :]  # drops any class token
