import math

import numpy as np
import pytest
import torch

import tiny
from tokenization_pixel import PixelCodebook
from tokenization_pixel.metrics import CodebookMetrics, compute_usage


def make_stripes(*levels):
    return np.array(levels, np.uint8).repeat(32)[None, :, None].repeat(32, 0).repeat(3, 2)


@pytest.fixture
def metrics():
    return CodebookMetrics(
        PixelCodebook.from_codewords(tiny.create_flat_patches((level,) * 3 for level in (0, 100, 200)))
    )


def test_summary_matches_hand_computed_values(metrics):
    for level in (3, 4, 110, 100):
        metrics.add(np.pad(make_stripes(level), ((0, 5), (0, 31), (0, 0))))  # partial patches are cropped
    summary, error = metrics.summarize(), (9 + 16 + 100 + 0) / 4
    assert summary["psnr"] == pytest.approx(10 * math.log10(255**2 / error))
    assert summary["worst_percentile_psnr"] == pytest.approx(10 * math.log10(255**2 / (16 + 0.97 * 84)))
    assert summary["prp"] == pytest.approx(1 - error / 127.5**2)
    assert summary["psc"] == pytest.approx(4 / 255 * math.sqrt(3072) / 2)
    c1 = (0.01 * 255) ** 2  # for constant images, SSIM reduces to its luminance term
    terms = [(2 * a * b + c1) / (a**2 + b**2 + c1) for a, b in ((3, 0), (4, 0), (110, 100), (100, 100))]
    assert summary["ssim"] == pytest.approx(np.mean(terms), abs=1e-3)


def test_exact_reconstruction_has_psnr_none(metrics):
    result = metrics.add(make_stripes(200, 0))
    assert result.psnr is None and np.array_equal(result.reconstruction, make_stripes(200, 0))


def test_compute_usage_matches_hand_computed_values():
    expected = {"used_codes": 3, "used_once": 2, "perplexity": 2**1.5, "top_percent_share": 0.5}
    assert compute_usage(torch.tensor([1, 0, 2, 1])) == pytest.approx(expected | {"rarest_half_share": 0.25})
