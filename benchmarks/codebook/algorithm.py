"""Compares Algorithm 1 with plain k-means, at K = 1,024: python algorithm.py PHOTOS"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import super_kmeans
from common import (
    DEVICE,
    extract_patches,
    format_quality,
    print_row,
    render_text_pages,
    split_photographs,
    time_call,
    to_codebook,
)
from pixelvl_core.media.image_loading import ImageSource
from tokenization_pixel import PixelCodebook, fit_codebook
from tokenization_pixel.fitting.fit import prepare_algorithm

SIZE = 1024


def fit_plain_kmeans(images: Sequence[ImageSource], seed: int) -> PixelCodebook:
    """Run our k-means on one unfiltered sample, with as many patches as two caches and the same nine iterations."""
    with prepare_algorithm(images, SIZE, seed=seed, device=DEVICE) as algorithm:
        algorithm = replace(algorithm, settings=replace(algorithm.settings, kmeans_iterations=9))
        rng = np.random.default_rng(seed)
        state = algorithm.sample_initial_centres(rng)
        patches = algorithm.sample_patch_set(2 * algorithm.settings.cache_size, state, rng)
        return to_codebook(algorithm.run_kmeans(patches, state).cpu())


if __name__ == "__main__":
    print_row("Data", "Method", "Seed", "Seconds", "PSNR", "Worst percentile", "Codes used")
    sources = {
        "Photographs": split_photographs(),
        "Pages": (render_text_pages(300, 0, max_lines=8), render_text_pages(100, 1, max_lines=8)),
    }
    for name, (fit_images, held_out) in sources.items():
        test_patches = extract_patches(held_out)
        print(f"{name}: {(test_patches == 255).flatten(1).all(1).double().mean():.0%} of the patches are blank")
        for seed in range(3):
            codebook, seconds = time_call(fit_codebook, fit_images, SIZE, seed=seed, device=DEVICE)
            print_row(name, "Algorithm 1", seed, f"{seconds:.0f}", format_quality(codebook, test_patches))
            codebook, seconds = time_call(fit_plain_kmeans, fit_images, seed)
            print_row(name, "Plain k-means", seed, f"{seconds:.0f}", format_quality(codebook, test_patches))
        codebook, seconds = time_call(fit_codebook, fit_images, SIZE, smallest_side=1024, device=DEVICE)
        print_row(
            name, "Algorithm 1, images at their own size", 0, f"{seconds:.0f}", format_quality(codebook, test_patches)
        )
        centres, seconds = time_call(super_kmeans.fit_centres, extract_patches(fit_images).flatten(1).numpy(), SIZE)
        print_row(name, "faiss.SuperKmeans", "", f"{seconds:.0f}", format_quality(to_codebook(centres), test_patches))
