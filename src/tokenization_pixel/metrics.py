"""Reconstruction and code usage metrics of a codebook on a set of images."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from skimage.metrics import structural_similarity
from torch import Tensor

from pixelvl_core.media.patches import PATCH_DIMENSION, PATCH_SIZE, to_patches
from tokenization_pixel.modeling_codebook import PixelCodebook
from tokenization_pixel.search.distances import compute_pair_distances

SIGMA_MAX = 127.5  # the maximum standard deviation of 8-bit values


class ReconstructedImage(NamedTuple):
    """An image cropped to a multiple of the patch size, and its reconstruction from codewords."""

    original: np.ndarray  # uint8 [height, width, 3]
    reconstruction: np.ndarray
    psnr: float | None


class CodebookMetrics:
    """Accumulates metrics one image at a time. It stores one squared error per patch, and no pixels."""

    def __init__(self, codebook: PixelCodebook) -> None:
        self.codebook = codebook
        self.counts = torch.zeros(len(codebook.codewords), dtype=torch.int64)
        self._max_error_per_code = torch.zeros_like(self.counts)
        self._squared_errors: list[Tensor] = []
        self._ssim_values: list[float] = []

    def __len__(self) -> int:
        return len(self._squared_errors)

    def add(self, pixels: np.ndarray) -> ReconstructedImage:
        """Encode and decode the uint8 [height, width, 3] image `pixels`, and accumulate its errors."""
        patches = to_patches(torch.from_numpy(pixels).permute(2, 0, 1))
        row_count, column_count = patches.shape[:2]
        patches = patches.flatten(0, 1).to(self.codebook.device)
        codes = self.codebook.encode_patches(patches)
        patch_ids = torch.arange(len(patches), device=patches.device)
        errors = compute_pair_distances(patches.flatten(1), patch_ids, self.codebook.codewords.flatten(1), codes)
        errors, codes = errors.cpu(), codes.cpu()
        self.counts.index_add_(0, codes, torch.ones_like(codes))
        self._max_error_per_code.scatter_reduce_(0, codes, errors, "amax")
        self._squared_errors.append(errors)

        original = pixels[: row_count * PATCH_SIZE, : column_count * PATCH_SIZE]
        reconstruction = np.asarray(self.codebook.decode(codes.view(row_count, column_count)))
        ssim = structural_similarity(
            original.astype(np.float32), reconstruction.astype(np.float32), channel_axis=2, data_range=255
        )
        self._ssim_values.append(float(ssim))
        return ReconstructedImage(
            original, reconstruction, compute_psnr(float(errors.double().mean()) / PATCH_DIMENSION)
        )

    def summarize(self) -> dict[str, Any]:
        """Return the metrics of all added images, under the keys of `report.json`."""
        errors = torch.cat(self._squared_errors).numpy() / PATCH_DIMENSION
        is_used = self.counts > 0
        return {
            "images": len(self),
            "patches": len(errors),
            "psnr": compute_psnr(errors.mean()),
            "worst_percentile_psnr": compute_psnr(np.quantile(errors, 0.99)),
            "ssim": float(np.mean(self._ssim_values)),
            "prp": float(1 - errors.mean() / SIGMA_MAX**2),
            "psc": math.sqrt(self._max_error_per_code[is_used].min()) / 255 / int(is_used.sum()),
            "usage": compute_usage(self.counts),
        }


def compute_psnr(mean_squared_error: float) -> float | None:
    """Return the PSNR in dB, or None if `mean_squared_error` is 0, because JSON cannot represent infinity."""
    return 10 * math.log10(255**2 / mean_squared_error) if mean_squared_error else None


def compute_usage(counts: Tensor) -> dict[str, Any]:
    """Return usage statistics for `counts`, the number of patches assigned to each code."""
    frequencies = (counts.double() / counts.sum()).sort(descending=True).values
    return {
        "used_codes": int(counts.count_nonzero()),
        "used_once": int((counts == 1).sum()),
        "perplexity": math.exp(torch.special.entr(frequencies).sum()),
        "top_percent_share": float(frequencies[: math.ceil(len(counts) / 100)].sum()),
        "rarest_half_share": float(frequencies[math.ceil(len(counts) / 2) :].sum()),
    }
