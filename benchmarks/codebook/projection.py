"""Extrapolates the paper recipe's duration from this device's throughput: python projection.py PHOTOS DIRECTORY

DIRECTORY contains the codebook of 200,000 codewords that `encode.py` fitted. As at the paper's scale, nothing is
cached in memory: each view decodes its image again, and each patch is spilled to disk.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import DEVICE, print_row, split_photographs, time_call
from pixelvl.utils.recipe_files import read_recipe
from tokenization_pixel import PixelCodebook
from tokenization_pixel.algorithm import FitState
from tokenization_pixel.fitting.clustering.assignment import build_native_index
from tokenization_pixel.fitting.clustering.kmeans import assign_clusters
from tokenization_pixel.fitting.clustering.patch_set import to_points
from tokenization_pixel.fitting.fit import prepare_algorithm
from tokenization_pixel.search.projection import select_coefficients

SAMPLED_PER_CACHED_PATCH = 1.5  # an assumption: selection keeps two thirds of a sample

if __name__ == "__main__":
    paper, rng = read_recipe("paper", "codebook"), np.random.default_rng(0)
    centres = PixelCodebook.from_pretrained(Path(sys.argv[2], "200000")).codewords.flatten(1).to(DEVICE)
    images = split_photographs()[0] * 12
    count = len(images) * paper["cache_size"] // paper["max_images"]  # the same patches per view as in the paper recipe
    with prepare_algorithm(images, len(centres), cache_size=count, device=DEVICE, memory_gb=1e-9) as algorithm:
        iterations = algorithm.settings.kmeans_iterations
        state = FitState(centres, select_coefficients(centres, algorithm.settings.components))
        patches, sampling_seconds = time_call(algorithm.sample_patch_set, count, state, rng)
        _, assignment_seconds = time_call(
            assign_clusters, patches, to_points(centres, patches.projection)[:, :-1], build_native_index
        )
        _, iteration_seconds = time_call(
            replace(algorithm, settings=replace(algorithm.settings, kmeans_iterations=1)).run_kmeans, patches, state
        )

    clustered_count = paper["first_batch"] + paper["rounds"] * paper["cache_size"]
    sampled_count = paper["first_batch"] + paper["rounds"] * paper["cache_size"] * SAMPLED_PER_CACHED_PATCH
    steps = {
        "Decode, extract patches, project and store": (sampled_count, sampling_seconds),
        "Assign": (sampled_count + iterations * clustered_count, assignment_seconds),
        "Read back and average": (clustered_count, iteration_seconds - assignment_seconds),
    }
    print_row(f"Step on {DEVICE}", "Patches per second", "Billions of patches", "Projected hours")
    for step, (total, seconds) in steps.items():
        print_row(step, f"{count / seconds:,.0f}", f"{total / 1e9:.1f}", f"{total * seconds / count / 3600:,.0f}")
