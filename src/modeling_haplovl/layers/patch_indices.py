"""The positions of patches in a batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from modeling_haplovl.configuration_haplovl import HaploVLConfig, HaploVLPreDecoderConfig
from modeling_haplovl.tiling import get_token_grid, get_unpadded_window
from pixelvl_core.processing.view_layout import Size


def get_patch_indices(config: HaploVLConfig, input_ids: Tensor, **inputs: Any) -> list[Tensor]:
    """Locate every patch token in the flattened batch, excluding newlines.

    Args:
        config: The model's configuration.
        input_ids: [batch, length].
        **inputs: The processor's other outputs.

    Returns:
        [rows, cols] indices for each view, followed by those of each video frame.
    """
    pre_config = config.pre_config
    views = []
    if inputs.get("image_grid_thw") is not None:
        view_indices = _split_placeholder_indices(config, "image", input_ids, inputs)
        for indices, (rows, cols) in zip(view_indices, _get_token_grids(pre_config, inputs), strict=True):
            views.append(indices.view(rows, -1)[:, :cols])
    if inputs.get("video_grid_thw") is not None:
        side = pre_config.tile_patches // pre_config.merge_size
        for indices in _split_placeholder_indices(config, "video", input_ids, inputs):
            views += indices[: len(indices) - pre_config.image_newline].view(-1, side, side).unbind()
    return views


def count_placeholders(config: HaploVLConfig, modality: str, inputs: Mapping[str, Any]) -> list[int]:
    """Return the number of placeholder tokens of each view or video in `inputs`, including newlines."""
    pre_config = config.pre_config
    if modality == "video":
        return (inputs["video_grid_thw"][:, 0] * pre_config.frame_tokens + pre_config.image_newline).tolist()
    return [rows * (cols + pre_config.image_newline) for rows, cols in _get_token_grids(pre_config, inputs)]


def _get_token_grids(pre_config: HaploVLPreDecoderConfig, inputs: Mapping[str, Any]) -> list[Size]:
    sizes = inputs["image_sizes"].tolist()
    grids = (inputs["image_grid_thw"] // pre_config.merge_size).tolist()
    windows = [get_unpadded_window(size, grid[1:]) for size, grid in zip(sizes, grids, strict=True)]
    return [get_token_grid(window, pre_config.max_grid_patches) for window in windows]


def _split_placeholder_indices(
    config: HaploVLConfig, modality: str, input_ids: Tensor, inputs: Mapping[str, Any]
) -> tuple[Tensor, ...]:
    indices = (input_ids.flatten() == getattr(config, f"{modality}_token_id")).nonzero()[:, 0]
    return indices.split(count_placeholders(config, modality, inputs))
