"""Conversion between images and patches."""

import torch
from torch import Tensor

PATCH_SIZE = 32
PATCH_SHAPE = (PATCH_SIZE, PATCH_SIZE, 3)
PATCH_DIMENSION = PATCH_SIZE * PATCH_SIZE * 3


def to_patches(pixels: Tensor, size: int = PATCH_SIZE) -> Tensor:
    """Reshape [channels, rows * size, cols * size] to [rows, cols, size, size, channels]."""
    return pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 3, 4, 0)


def from_patches(patches: Tensor) -> Tensor:
    """Reshape [rows, cols, size, size, channels] to [channels, rows * size, cols * size], channels-last in memory."""
    return patches.transpose(1, 2).flatten(2, 3).flatten(0, 1).permute(2, 0, 1)


def merge_patches(features: Tensor, merge_size: int) -> Tensor:
    """Reshape [rows, cols, width] to [rows / merge_size, cols / merge_size, merge_size**2 * width]."""
    rows, cols, width = features.shape
    blocks = features.reshape(rows // merge_size, merge_size, cols // merge_size, merge_size * width)
    return blocks.transpose(1, 2).flatten(2)


def pad_to_patches(pixels: Tensor) -> Tensor:
    """Pad [channels, height, width] to a multiple of `PATCH_SIZE` by replicating the last row and column."""
    height, width = pixels.shape[1:]
    padding = (0, -width % PATCH_SIZE, 0, -height % PATCH_SIZE)
    return torch.nn.functional.pad(pixels[None], padding, mode="replicate")[0] if any(padding) else pixels
