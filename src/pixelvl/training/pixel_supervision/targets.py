"""Converts a batch's raw patches to pixel labels, and subsamples them."""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pixelvl.models.model_state import PixelState
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from tokenization_pixel import PixelCodebook


def add_pixel_labels(batch: dict[str, Tensor], pixel_state: PixelState, codebook: PixelCodebook | None = None) -> None:
    """Replace the raw patches by `pixel_labels`. A batch without images gets them too, so its softmax stays joint."""
    batch["pixel_labels"] = pixel_state.pixel_labels(**batch, codebook=codebook)
    for key in ("pixel_patches", "pixel_patches_videos"):
        batch.pop(key, None)


def balance_rows(
    batch: dict[str, Tensor], pixel_state: PixelState, frequencies: Tensor, fraction: float, seed: Sequence[int]
) -> None:
    """Apply long-tail balance to each row in place.

    Each row's seed includes a checksum of its content, so the result is independent of batching, order and rank.

    Args:
        batch: A padded batch with `pixel_labels`.
        pixel_state: Locates the views in the batch.
        frequencies: The frequency of each code.
        fraction: The fraction of each view's targets to keep.
        seed: The run's seed and the epoch.
    """
    view_indices = torch.zeros_like(batch["input_ids"])
    for view_index, predictors in enumerate(pixel_state.get_pixel_predictor_indices(**batch)):
        view_indices.view(-1)[predictors[predictors >= 0] + 1] = view_index
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["pixel_labels"], view_indices, strict=True)
    for input_ids, attention_mask, codes, row_view_indices in rows:
        content = torch.stack([input_ids, codes])[:, attention_mask.bool()].numpy().tobytes()
        codes.copy_(balance_targets(codes, row_view_indices, frequencies, fraction, [*seed, zlib.crc32(content)]))


def balance_targets(
    pixel_labels: Tensor, view_indices: Tensor, frequencies: Tensor, fraction: float, seed: Sequence[int]
) -> Tensor:
    """Sample each view's targets without replacement, with weights 1 / f_k.

    Args:
        pixel_labels: [length], the labels of one row.
        view_indices: [length], the index of each target's view.
        frequencies: The frequency f_k of each code.
        fraction: The fraction of each view's targets to keep.
        seed: The sample depends only on this and the targets, not on padding.

    Returns:
        The labels, with `IGNORE_INDEX` for each target that was not sampled.
    """
    labels = pixel_labels.numpy()
    positions = np.flatnonzero(labels != IGNORE_INDEX)
    # The n smallest of independent exponential variables with rates 1 / f_k are such a sample of size n.
    sort_keys = np.random.default_rng(seed).exponential(size=len(positions))
    sort_keys *= frequencies[pixel_labels[positions]].numpy()
    view_starts = np.flatnonzero(np.diff(view_indices.numpy()[positions])) + 1
    sampled_labels = np.full_like(labels, IGNORE_INDEX)
    for view_positions, view_keys in zip(
        np.split(positions, view_starts), np.split(sort_keys, view_starts), strict=True
    ):
        sampled_positions = view_positions[np.argsort(view_keys)[: math.ceil(fraction * len(view_positions))]]
        sampled_labels[sampled_positions] = labels[sampled_positions]
    return torch.from_numpy(sampled_labels)
