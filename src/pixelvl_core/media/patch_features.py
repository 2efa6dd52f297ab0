"""Low-frequency DCT features of a patch, used by the structured pixel head and the pixel skip connection."""

import math

import torch
from torch import Tensor

# Luminance and two chrominance channels: (RGB weights, number of DCT orders, relative amplitude in photographs).
_CHANNELS = (((1, 1, 1), 6, 1.0), ((1, 0, -1), 3, 0.36), ((1, -2, 1), 2, 0.13))
_DCT_TERMS = [
    (rgb_weights, amplitude, u, v)
    for rgb_weights, order_count, amplitude in _CHANNELS
    for u in range(order_count)
    for v in range(order_count - u)
]
FEATURE_COUNT = len(_DCT_TERMS)
_LUMINANCE_STD = 0.4  # of a patch's mean, for pixel values in [-1, 1]


def get_feature_scales() -> Tensor:
    """Return each feature's approximate standard deviation in photographs, whose amplitudes decay with frequency."""
    amplitudes = [amplitude / (1 + 3.6 * math.hypot(u, v)) for _, amplitude, u, v in _DCT_TERMS]
    return torch.tensor(amplitudes, device="cpu").sqrt()


def get_feature_basis(patch_size: int) -> Tensor:
    """Build the basis that maps a patch with values in [-1, 1] to its features.

    Each DCT term is divided by the square root of its typical amplitude. This weighting is between perceptual and
    uniform, and trains faster than either.

    Args:
        patch_size: The side of the patch, in pixels.

    Returns:
        A [patch_size, patch_size, 3, FEATURE_COUNT] tensor on the CPU.
    """
    positions = torch.arange(patch_size, device="cpu")
    orders = torch.arange(6, device="cpu")[:, None]
    cosines = torch.nn.functional.normalize(torch.cos(math.pi / patch_size * orders * (positions + 0.5)))
    terms = [
        torch.einsum("i,j,k->ijk", cosines[u], cosines[v], positions.new_tensor(rgb_weights) / math.hypot(*rgb_weights))
        for rgb_weights, _, u, v in _DCT_TERMS
    ]
    return torch.stack(terms, -1) / (patch_size * math.sqrt(3) * _LUMINANCE_STD * get_feature_scales())
