import multiprocessing
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import tiny
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import load_pixels
from pixelvl_core.media.patches import to_patches
from tokenization_pixel import PixelCodebook, fit_codebook
from tokenization_pixel.algorithm import Algorithm
from tokenization_pixel.fitting import resources

SMALL_SETTINGS = {"first_batch": 2000, "sample_size": 2000, "cache_size": 4000}
# A sample has at most one view per patch, so these settings make the fit fast where its quality is not tested.
TINY_SETTINGS = {"first_batch": 64, "sample_size": 64, "cache_size": 128}
IMAGES = [tiny.create_image(256, 256, seed) for seed in range(12)]


def extract_patches(images):
    return torch.cat([to_patches(load_pixels(image)).flatten(0, 1) for image in images])


def compute_mse(codebook, patches):
    return (codebook.codewords[codebook.encode_patches(patches)].float() - patches).square().mean().item()


@pytest.mark.slow
def test_fit_matches_float64_kmeans_on_held_out_images():
    data, held_out = extract_patches(IMAGES[:10]).flatten(1).double(), extract_patches(IMAGES[10:])
    centres = data[::20].clone()
    for _ in range(20):
        nearest = torch.cdist(data, centres).argmin(1)
        centres = torch.stack([data[nearest == k].mean(0) for k in range(32)])
    baseline = PixelCodebook.from_codewords(centres.round().byte().view(-1, 32, 32, 3))
    assert compute_mse(fit_codebook(IMAGES[:10], 32, **SMALL_SETTINGS), held_out) < 1.05 * compute_mse(
        baseline, held_out
    )


def are_codebooks_equal(first, second):
    has_equal_tensors = torch.equal(first.codewords, second.codewords) and torch.equal(first.counts, second.counts)
    return has_equal_tensors and first.config.fit == second.config.fit


@pytest.mark.slow
def test_fit_depends_on_seed_but_not_on_resources(photos_dir):
    files = sorted(photos_dir.iterdir())
    first = fit_codebook(files, 16, **SMALL_SETTINGS)
    assert are_codebooks_equal(first, fit_codebook(files, 16, memory_gb=1e-6, workers=0, **SMALL_SETTINGS))
    assert are_codebooks_equal(
        first, fit_codebook((file.read_bytes() for file in files), 16, memory_gb=1e-6, workers=3, **SMALL_SETTINGS)
    )
    assert are_codebooks_equal(
        first, fit_codebook([Image.open(file) for file in files], 16, memory_gb=0.003, **SMALL_SETTINGS)
    )
    assert not torch.equal(first.codewords, fit_codebook(files, 16, seed=1, **SMALL_SETTINGS).codewords)


UNGUARDED_SCRIPT = """
from pathlib import Path
from tokenization_pixel import fit_codebook

with open({log_path!r}, "a") as log:
    log.write("started\\n")
codebook = fit_codebook(sorted(Path({image_directory!r}).iterdir()), 4, workers=2, rounds=1, cache_size=64)
"""


@pytest.fixture
def forkserver_start_method():
    original_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(original_method, force=True)


def test_script_without_main_guard_runs_once_under_forkserver(tmp_path, photos_dir, forkserver_start_method):
    """`run_path` installs the script as `__main__`, which a forkserver or spawn worker would execute again."""
    script_path, log_path = tmp_path / "script.py", tmp_path / "starts.log"
    script = UNGUARDED_SCRIPT.format(log_path=str(log_path), image_directory=str(photos_dir))
    script_path.write_text(script, encoding="utf-8")
    script_globals = runpy.run_path(str(script_path), run_name="__main__")
    assert script_globals["codebook"].config.fit["images"] == 4
    assert log_path.read_text() == "started\n"


def test_native_and_faiss_backends_reach_same_error():
    pytest.importorskip("faiss")
    native_codebook, faiss_codebook = (
        fit_codebook(IMAGES[:10], 32, backend=name, **SMALL_SETTINGS) for name in ("native", "faiss")
    )
    held_out = extract_patches(IMAGES[10:])
    assert compute_mse(faiss_codebook, held_out) == pytest.approx(compute_mse(native_codebook, held_out), rel=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")
def test_cuda_fit_is_deterministic_and_matches_cpu_error():
    first, second, on_cpu = (
        fit_codebook(IMAGES[:10], 32, device=name, **SMALL_SETTINGS) for name in ("cuda", "cuda", "cpu")
    )
    held_out = extract_patches(IMAGES[10:])
    assert are_codebooks_equal(first, second)
    assert compute_mse(first, held_out) == pytest.approx(compute_mse(on_cpu, held_out), rel=0.05)


def interrupt_on_call(monkeypatch, method_name, call_number):
    """Make call `call_number` of `Algorithm.<method_name>` raise KeyboardInterrupt. Return the log of its calls."""
    calls, original_method = [], getattr(Algorithm, method_name)

    def count_call(*args):
        calls.append(method_name)
        if len(calls) == call_number:
            raise KeyboardInterrupt
        return original_method(*args)

    monkeypatch.setattr(Algorithm, method_name, count_call)
    return calls


@pytest.fixture(scope="module")
def uninterrupted_codebook():
    return fit_codebook(IMAGES, 16, rounds=3, **TINY_SETTINGS)


@pytest.mark.parametrize(
    ("method_name", "call_number", "resumed_call_count"),
    [("run_kmeans", 1, 4), ("run_kmeans", 3, 2), ("count_codes", 1, 1)],
)
@pytest.mark.slow
def test_interrupted_fit_resumes_from_last_round_with_same_result(
    tmp_path, monkeypatch, method_name, call_number, resumed_call_count, uninterrupted_codebook
):
    calls = interrupt_on_call(monkeypatch, method_name, call_number)
    with pytest.raises(KeyboardInterrupt):
        fit_codebook(IMAGES, 16, rounds=3, work_dir=tmp_path, **TINY_SETTINGS)
    assert are_codebooks_equal(
        uninterrupted_codebook, fit_codebook(IMAGES, 16, rounds=3, work_dir=tmp_path, **TINY_SETTINGS)
    )
    assert len(calls) == call_number + resumed_call_count


def test_mismatched_or_corrupt_checkpoint_is_rejected(tmp_path):
    fit_codebook(IMAGES, 8, work_dir=tmp_path, **TINY_SETTINGS)
    with pytest.raises(InputError, match="whose seed is 0, and not 1"):
        fit_codebook(IMAGES, 8, seed=1, work_dir=tmp_path, **TINY_SETTINGS)
    with pytest.raises(InputError, match="whose hash of the images is"):
        fit_codebook(IMAGES[::-1], 8, work_dir=tmp_path, **TINY_SETTINGS)
    file = tmp_path / "checkpoint.safetensors"
    file.write_bytes(file.read_bytes().replace(b'format_version\\": 1', b'format_version\\": 9'))
    with pytest.raises(InputError, match="format_version 9"):
        fit_codebook(IMAGES, 8, work_dir=tmp_path, **TINY_SETTINGS)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match="is corrupt"):
        fit_codebook(IMAGES, 8, work_dir=tmp_path, **TINY_SETTINGS)


@pytest.mark.slow
def test_concurrent_fit_in_same_work_dir_is_rejected(tmp_path):
    def start_second_fit_while_iterating():
        yield from IMAGES
        with pytest.raises(InputError, match="Another run is writing"):
            fit_codebook(IMAGES, 8, work_dir=tmp_path, **TINY_SETTINGS)

    assert are_codebooks_equal(
        fit_codebook(start_second_fit_while_iterating(), 8, work_dir=tmp_path, memory_gb=1e-6, **TINY_SETTINGS),
        fit_codebook(IMAGES, 8, **TINY_SETTINGS),
    )


def test_mostly_blank_images_yield_distinct_used_codes():
    codebook = fit_codebook([IMAGES[0], *[Image.new("RGB", (256, 256), "white")] * 9], 64)
    assert len(codebook.codewords.flatten(1).unique(dim=0)) == 64
    assert codebook.counts.min() > 0
    blank = codebook.encode(Image.new("RGB", (32, 32), "white")).item()
    assert codebook.frequencies[blank].item() == pytest.approx(0.9, abs=0.04)


def test_fit_stops_when_centres_converge():
    colours = list(tiny.COLOURS.values())
    codebook = fit_codebook([Image.new("RGB", (64, 64), colour) for colour in colours], 4, rounds=9, **SMALL_SETTINGS)
    assert codebook.config.fit["centre_shifts"] == [0]
    assert sorted(map(tuple, codebook.codewords[:, 0, 0].tolist())) == sorted(colours)
    assert len(fit_codebook(IMAGES, 8, rounds=3, **TINY_SETTINGS).config.fit["centre_shifts"]) == 3


@pytest.mark.slow
def test_insufficient_data_error_reports_patch_counts():
    with pytest.raises(InputError, match=r"at least 500 patches.*contain 225"):
        fit_codebook(IMAGES[:1], 500)
    with pytest.raises(InputError, match=r"8 distinct patches.*contained 1\."):
        fit_codebook([Image.new("RGB", (64, 64))], 8, **SMALL_SETTINGS)


def test_fit_with_numpy_scalar_options_can_be_saved(tmp_path):
    fit_codebook(IMAGES, np.int64(8), seed=np.int64(1), rounds=np.int32(1), **TINY_SETTINGS).save_pretrained(tmp_path)
    assert PixelCodebook.from_pretrained(tmp_path).config.fit["seed"] == 1


def test_directory_as_images_error_suggests_make_codebook(photos_dir):
    with pytest.raises(InputError, match="make_codebook"):
        fit_codebook(photos_dir, 8)


def fail_on_iteration():
    raise AssertionError("the images were read")
    yield


def test_insufficient_memory_or_disk_is_rejected_before_reading_images(monkeypatch):
    monkeypatch.setattr(resources, "get_free_memory", lambda: 2 * 10**9)
    with pytest.raises(InputError, match=r"200,000 codewords.* need 6\.3 GB of CPU memory, but 2\.0 GB are free"):
        fit_codebook(fail_on_iteration(), 200_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 10**9))
    with pytest.raises(InputError, match=r"1,500,000 patches need 3\.\d GB of disk, .* has 1\.0 GB free"):
        fit_codebook(fail_on_iteration(), 64, cache_size=1_000_000)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"rounds": 0}, "rounds is 0"),
        ({"cache_size": 1.5}, "cache_size is 1.5"),
        ({"first_batch": 3}, "first_batch is 3"),
        ({"tolerance": float("nan")}, "tolerance is nan"),
        ({"components": 4}, "Use 16 to 3072"),
        ({"backend": "annoy"}, "Unknown backend 'annoy'"),
        ({"round": 2}, "Unknown fit setting 'round'"),
        ({"seed": -1}, "seed is -1"),
        ({"workers": -1}, "workers is -1"),
        ({"memory_gb": 0}, "memory_gb is 0"),
        ({"max_images": 0}, "max_images is 0"),
        ({"device": "gpu"}, "Use cpu or cuda"),
        ({"distributed": True}, "needs a process group"),
    ],
)
def test_invalid_option_is_rejected_before_reading_images(option, message):
    with pytest.raises(InputError, match=re.escape(message)):
        fit_codebook(fail_on_iteration(), 8, **option)
