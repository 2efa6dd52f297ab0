"""Compares end-to-end fits of 4,096 codewords on 1,000 photographs with Faiss: python fit.py PHOTOS

If PHOTOS has fewer images, mirrored copies are added.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import ImageOps

from common import (
    FIT_COMMAND,
    extract_patches,
    format_quality,
    link_files,
    print_row,
    split_photographs,
    time_command,
    to_codebook,
)
from pixelvl_core.media.image_loading import load_image
from tokenization_pixel import PixelCodebook

if __name__ == "__main__":
    fit_images, held_out = split_photographs()
    test_patches = extract_patches(held_out)
    with TemporaryDirectory() as temporary_directory:
        photos = link_files(fit_images[:1000], Path(temporary_directory, "photos"))
        for index, file in enumerate(fit_images[: max(0, 1000 - len(fit_images))]):
            ImageOps.mirror(load_image(file)).save(photos / f"mirrored-{index}.jpg", quality=95)
        warm_up_options = ["--size", 16, "--max-images", 8, "--out", Path(temporary_directory, "warm-up")]
        time_command(*FIT_COMMAND, photos, *warm_up_options)  # Numba compiles its kernel once

        print_row("Command", "Seconds", "Speedup", "PSNR", "Worst percentile", "Codes used")
        baseline_script = Path(__file__).with_name("super_kmeans.py")
        centres_path = Path(temporary_directory, "centres.npy")
        baseline_seconds = time_command(sys.executable, baseline_script, photos, 4096, centres_path)
        scores = format_quality(to_codebook(np.load(centres_path)), test_patches)
        print_row("faiss.SuperKmeans", f"{baseline_seconds:.1f}", "1x", scores)
        for index, flags in enumerate(["", "--backend faiss", "--rounds 1 --cache-size 98304", "--cache-size 524288"]):
            output_path = Path(temporary_directory, str(index))
            seconds = time_command(*FIT_COMMAND, photos, "--size", 4096, "--out", output_path, *flags.split())
            scores = format_quality(PixelCodebook.from_pretrained(output_path), test_patches)
            print_row(f"codebook fit {flags}", f"{seconds:.1f}", f"{baseline_seconds / seconds:.1f}x", scores)
