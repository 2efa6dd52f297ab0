"""The Faiss baseline as a standalone command that does not import torch: python super_kmeans.py PHOTOS K OUT.npy"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faiss
import numpy as np
from PIL import Image


def extract_grid_patches(image: Image.Image) -> np.ndarray:
    rows, cols = image.height // 32, image.width // 32
    pixels = np.asarray(image.convert("RGB"))[: 32 * rows, : 32 * cols]
    return pixels.reshape(rows, 32, cols, 96).swapaxes(1, 2).reshape(-1, 3072)


def fit_centres(patches: np.ndarray, size: int) -> np.ndarray:
    kmeans = faiss.SuperKmeans(3072, size, niter=10)
    kmeans.train(patches)
    return kmeans.centroids


if __name__ == "__main__":
    directory, size, output_path = sys.argv[1:]
    with ThreadPoolExecutor() as executor:
        patch_arrays = list(
            executor.map(lambda file: extract_grid_patches(Image.open(file)), sorted(Path(directory).iterdir()))
        )
    np.save(output_path, fit_centres(np.concatenate(patch_arrays), int(size)))
