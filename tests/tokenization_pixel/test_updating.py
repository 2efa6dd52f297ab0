import numpy as np
import pytest
import torch
from PIL import Image

import tiny
from pixelvl_core.errors import InputError
from tokenization_pixel import PixelCodebook, fit_codebook, update_codebook
from tokenization_pixel.metrics import CodebookMetrics

SMALL_SETTINGS = {"first_batch": 1000, "sample_size": 1000, "cache_size": 2000}
SMOOTH_IMAGES = [tiny.create_image(256, 256, seed) for seed in range(8)]
STRIPED_IMAGES = [Image.fromarray((np.indices((128, 128))[axis] // 8 % 2 * 255).astype(np.uint8)) for axis in (0, 1)]


def measure_psnr(codebook, images):
    metrics = CodebookMetrics(codebook)
    for image in images:
        metrics.add(np.array(image.convert("RGB")))
    return metrics.summarize()["psnr"] or np.inf


@pytest.fixture(scope="module")
def original():
    return fit_codebook(SMOOTH_IMAGES, 32, **SMALL_SETTINGS)


def test_grow_improves_new_domain_and_preserves_old_codewords(original):
    grown = update_codebook(original, STRIPED_IMAGES, grow=24, **SMALL_SETTINGS)
    assert torch.equal(grown.codewords[:32], original.codewords)
    assert len(grown.codewords.flatten(1).unique(dim=0)) == 56
    assert measure_psnr(grown, STRIPED_IMAGES) > measure_psnr(original, STRIPED_IMAGES) + 5
    assert measure_psnr(grown, SMOOTH_IMAGES) >= measure_psnr(original, SMOOTH_IMAGES)
    assert grown.frequencies[32:].sum().item() == pytest.approx(0.5, abs=0.02)


def test_refine_weights_old_and_new_data_equally():
    original = PixelCodebook.from_codewords(tiny.create_flat_patches([(0,) * 3, (100,) * 3]), torch.tensor([2999, 999]))
    refined = update_codebook(original, [Image.new("L", (64, 64), 150)], rounds=1, **SMALL_SETTINGS)
    assert refined.codewords.flatten(1).unique(dim=1).tolist() == [[0], [(100 * 0.25 + 150 * 1) / 1.25]]
    assert refined.counts.tolist() == [2999, 999 + 3998]


@pytest.mark.slow
def test_update_descends_from_all_ancestors_after_save(tmp_path, original):
    refined = update_codebook(original, STRIPED_IMAGES, **SMALL_SETTINGS)
    update_codebook(refined, SMOOTH_IMAGES, grow=4, refine=True, cache_size=128).save_pretrained(tmp_path)
    latest = PixelCodebook.from_pretrained(tmp_path)
    assert measure_psnr(refined, STRIPED_IMAGES) > measure_psnr(original, STRIPED_IMAGES)
    assert not torch.equal(latest.codewords[:32], refined.codewords)
    assert latest.is_descendant_of(original) and latest.is_descendant_of(refined)
    assert not original.is_descendant_of(refined) and not latest.is_descendant_of(
        fit_codebook(SMOOTH_IMAGES, 32, seed=1, cache_size=128)
    )


@pytest.mark.slow
def test_invalid_update_is_rejected(original):
    with pytest.raises(InputError, match="grow is -3"):
        update_codebook(original, STRIPED_IMAGES, grow=-3)
    with pytest.raises(InputError, match="grow is 0"):
        update_codebook(original, STRIPED_IMAGES, refine=False)
    with pytest.raises(InputError, match=r"40 distinct patches.*contained 32\."):
        update_codebook(original, STRIPED_IMAGES, grow=40, **SMALL_SETTINGS)
