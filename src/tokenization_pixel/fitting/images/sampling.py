"""Samples random patches from an `ImagePool`."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from pixelvl_core.media.patches import PATCH_DIMENSION, PATCH_SHAPE
from tokenization_pixel.fitting.images.decoding import prefetch_items, scale_sides
from tokenization_pixel.fitting.images.image_pool import ImagePool
from tokenization_pixel.fitting.settings import FitSettings

_MAX_CHUNK_SIZE = 8192  # patches
_PATCHES_PER_VIEW = 128  # cropping more patches from a view is cheaper than resizing more views
_MIN_VIEW_COUNT = 256


def sample_patches(
    pool: ImagePool, count: int, settings: FitSettings, rng: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield this process's shard of `count` patches, in chunks: their global indices, and uint8 [n, 3072].

    A view is one image at a random scale, down to an area of `smallest_side` squared. Patches are cropped from it at
    random offsets. Every image is equally likely, whatever its size. The sample does not depend on the sharding.
    """
    # The second term makes a sample of `cache_size` patches cover every image.
    target_view_count = max(count // _PATCHES_PER_VIEW, pool.image_count * count // settings.cache_size)
    min_view_count = max(_MIN_VIEW_COUNT, math.ceil(count / _MAX_CHUNK_SIZE))
    view_count = min(count, max(min_view_count, min(target_view_count, pool.image_count)))
    image_indices = np.resize(rng.permutation(pool.image_count), view_count).tolist()
    view_offsets = [count * view // view_count for view in range(view_count + 1)]
    seed = int(rng.integers(1 << 62))
    local_views = [view for view in range(view_count) if pool.is_local(image_indices[view])]

    def sample_view(view: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.arange(view_offsets[view], view_offsets[view + 1])
        view_rng = np.random.default_rng([seed, view])
        return indices, _crop_random_patches(pixels, len(indices), settings.smallest_side, view_rng)

    views_per_chunk = _MAX_CHUNK_SIZE // math.ceil(count / view_count)
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(thread_count) as executor:
        images = pool.iter_pixels([image_indices[view] for view in local_views])
        tasks = zip(local_views, images, strict=True)
        futures = prefetch_items((executor.submit(sample_view, *task) for task in tasks), 2 * thread_count)
        for start in range(0, len(local_views), views_per_chunk):
            chunk_views = local_views[start : start + views_per_chunk]
            indices, patches = zip(*(next(futures).result() for _ in chunk_views), strict=True)
            yield torch.from_numpy(np.concatenate(indices)), torch.from_numpy(np.concatenate(patches))


def _crop_random_patches(pixels: np.ndarray, count: int, smallest_side: int, rng: np.random.Generator) -> np.ndarray:
    """Resize `pixels` by a log-uniform scale, and return `count` patches at random offsets as uint8 [count, 3072]."""
    min_area_ratio = min(1, smallest_side**2 / (pixels.shape[0] * pixels.shape[1]))
    sides = scale_sides(pixels.shape[:2], min_area_ratio ** (rng.random() / 2))
    image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # torch resizes several times faster than Pillow
    resized = torch.nn.functional.interpolate(image, sides, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
    windows = np.lib.stride_tricks.sliding_window_view(np.ascontiguousarray(resized), PATCH_SHAPE)[:, :, 0]
    tops, lefts = rng.integers(windows.shape[:2], size=(count, 2)).T
    return windows[tops, lefts].reshape(count, PATCH_DIMENSION)
