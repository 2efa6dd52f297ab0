"""Data, metrics and timers shared by the codebook benchmarks."""

import string
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from pixelvl.data.files import find_images
from pixelvl_core.media.image_loading import ImageSource, load_pixels
from pixelvl_core.media.patches import PATCH_DIMENSION, PATCH_SHAPE, to_patches
from tokenization_pixel import PixelCodebook
from tokenization_pixel.metrics import compute_psnr
from tokenization_pixel.search.distances import compute_pair_distances

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIT_COMMAND = [sys.executable, "-m", "pixelvl", "codebook", "fit"]


def split_photographs() -> tuple[list[Path], list[Path]]:
    """Return the `(fit, test)` images of the directory `sys.argv[1]`. Every eighth image is for testing."""
    files = find_images(sys.argv[1])
    return [file for index, file in enumerate(files) if index % 8 != 7], files[7::8]


def link_files(files: Sequence[Path], directory: Path) -> Path:
    directory.mkdir()
    for index, file in enumerate(files):
        (directory / f"{index:06}{file.suffix}").symlink_to(file.resolve())
    return directory


def render_text_pages(count: int, seed: int, max_lines: int) -> list[Image.Image]:
    """Return white pages with up to `max_lines` lines of random letters."""
    rng, pages = np.random.default_rng(seed), []
    for _ in range(count):
        page, size = Image.new("RGB", (640, 832), "white"), int(rng.integers(14, 33))
        lines = rng.choice([*string.ascii_lowercase, *" " * 5], (rng.integers(1, max_lines + 1), 900 // size))
        text = "\n".join("".join(line) for line in lines)
        ImageDraw.Draw(page).text(tuple(rng.integers(20, 90, 2)), text, "black", ImageFont.load_default(size))
        pages.append(page)
    return pages


def extract_patches(images: Sequence[ImageSource]) -> torch.Tensor:
    return torch.cat([to_patches(load_pixels(image)).flatten(0, 1) for image in images])


def to_codebook(centres: torch.Tensor | np.ndarray) -> PixelCodebook:
    return PixelCodebook.from_codewords(
        torch.as_tensor(centres).float().round().clamp(0, 255).byte().view(-1, *PATCH_SHAPE)
    )


def format_quality(codebook: PixelCodebook, patches: torch.Tensor) -> str:
    """Return three table cells: the PSNR, the worst-percentile PSNR and the number of codes used."""
    codes, ids = codebook.encode_patches(patches), torch.arange(len(patches))
    distances = compute_pair_distances(patches.flatten(1), ids, codebook.codewords.flatten(1), codes)
    errors = distances.numpy() / PATCH_DIMENSION
    psnr, worst_percentile_psnr = compute_psnr(errors.mean()), compute_psnr(np.quantile(errors, 0.99))
    return f"{psnr:.2f} | {worst_percentile_psnr:.2f} | {len(codes.unique()):,}"


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start_time


def time_command(*command: Any) -> float:
    """Run `command` in a subprocess, and return its wall time in seconds."""
    return time_call(subprocess.run, list(map(str, command)), check=True, stdout=sys.stderr)[1]


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
