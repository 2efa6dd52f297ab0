import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from pixelvl.data.files import find_images
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import load_image
from tokenization_pixel import FitSettings
from tokenization_pixel.fitting.images import decoding
from tokenization_pixel.fitting.images.decoding import ImageDecoder, LocatedImage, decode_image
from tokenization_pixel.fitting.images.image_pool import ImagePool, subsample_images
from tokenization_pixel.fitting.images.sampling import sample_patches
from tokenization_pixel.fitting.ranks import Ranks
from tokenization_pixel.fitting.storage import Storage


def make_settings(**overrides):
    return FitSettings.from_codebook_size(16, 10**6, **overrides)


@pytest.fixture
def make_pool(tmp_path):
    (tmp_path / "spill").mkdir()
    with ImageDecoder(2) as decoder:
        yield lambda images, budget=10**9: ImagePool(images, decoder, Storage(budget, tmp_path / "spill"), Ranks())


def test_sampled_patches_are_image_crops_at_many_offsets(make_pool):
    y, x = np.mgrid[:100, :120]
    image = np.stack([y, x, y * 0], -1).astype(np.uint8)
    chunks = sample_patches(make_pool([image]), 9000, make_settings(), np.random.default_rng(0))
    indices, patches = map(torch.cat, zip(*chunks, strict=True))
    assert indices.tolist() == list(range(9000))
    corners = {(int(patch[0, 0, 0]), int(patch[0, 0, 1])): patch for patch in patches.view(-1, 32, 32, 3).numpy()}
    assert len(corners) > 4000
    assert all(np.array_equal(patch, image[r : r + 32, c : c + 32]) for (r, c), patch in corners.items())


def test_views_are_downscaled_to_smallest_side(make_pool):
    ramp = make_pool([np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None], (256, 256, 3))])
    for side, max_slope in ((256, 1), (64, 4)):
        ((_, patches),) = sample_patches(ramp, 300, make_settings(smallest_side=side), np.random.default_rng(0))
        slopes = (patches[:, -1].float() - patches[:, 0]) / 31
        assert [slopes.min().item(), slopes.max().item()] == pytest.approx([1, max_slope], rel=0.05)


def test_sample_of_cache_size_covers_every_image(make_pool):
    images = make_pool([Image.new("RGB", (32, 32), (index % 256, index // 256, 0)) for index in range(700)])
    ((_, patches),) = sample_patches(images, 2100, make_settings(cache_size=2100), np.random.default_rng(0))
    assert patches.unique(dim=0, return_counts=True)[1].tolist() == [3] * 700


def test_storage_spills_over_budget_and_frees_released_arrays(tmp_path):
    storage, arrays = Storage(250, tmp_path), [np.full((10, 10), value, np.uint8) for value in range(4)]
    handles = [storage.put(array) for array in arrays]
    assert storage.free_bytes == 50 and [file.stat().st_size for file in tmp_path.iterdir()] == [100, 100]
    assert all(np.array_equal(handle(), array) for handle, array in zip(handles, arrays, strict=True))
    handles.clear()
    assert storage.free_bytes == 250 and not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms decode in threads")
def test_decoder_uses_worker_processes_and_reports_killed_worker(monkeypatch):
    def fake_load_image(source):
        if source == "fatal":
            os._exit(1)
        raise InputError(str(os.getpid()))

    monkeypatch.setattr(decoding, "load_image", fake_load_image)
    with ImageDecoder(2) as decoder:
        assert str(os.getpid()) not in {str(error) for _, error in decoder.decode(["a", "b", "c"])}
        with pytest.raises(OSError, match="fewer workers"):
            list(decoder.decode(["fatal"]))


def test_subsample_images_samples_sequence_and_truncates_iterator():
    selected = list(subsample_images(range(1000), 10, seed=0))
    assert (
        len(set(selected)) == 10 and max(selected) > 500 and selected == list(subsample_images(range(1000), 10, seed=0))
    )
    assert list(subsample_images(iter(range(1000)), 3, seed=0)) == [0, 1, 2]


@pytest.mark.parametrize(("size", "shape"), [((1, 1), (32, 32)), ((1, 500), (500, 32)), ((4000, 1000), (512, 2048))])
def test_decode_image_resizes_to_between_one_patch_and_one_megapixel(size, shape):
    assert decode_image(LocatedImage(Image.new("L", size))).shape == (*shape, 3)


def test_image_over_pixel_limit_is_reported_without_decoding(make_pool, photos_dir):
    Image.new("1", (20_000, 10_000)).save(photos_dir / "huge.png")
    (photos_dir / "huge.png").write_bytes((photos_dir / "huge.png").read_bytes()[:100])  # only its header
    (message,) = make_pool(sorted(photos_dir.iterdir())).error_messages
    assert "huge.png" in message and "120,000,000 pixels" in message


def test_image_deleted_during_fit_is_reported(make_pool, photos_dir):
    images = make_pool(sorted(photos_dir.iterdir()), budget=0)
    (photos_dir / "2.PNG").unlink()
    with pytest.raises(InputError, match=r"changed during the fit.*2\.PNG"):
        list(images.iter_pixels(range(4)))


def test_pool_matches_load_image_for_unusual_files(make_pool, test_data):
    files = find_images(test_data / "images")
    images = make_pool(files, budget=10**6)
    assert images.image_count == len(files) > 170
    for file, pixels in zip(files, images.iter_pixels(range(len(files))), strict=True):
        expected = np.asarray(load_image(file))
        if min(expected.shape[:2]) >= 32 and expected[..., 0].size <= 1024**2:
            assert np.array_equal(pixels, expected), file
        else:
            assert np.abs(pixels.mean((0, 1)) - expected.mean((0, 1))).max() < 12, file
