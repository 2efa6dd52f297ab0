"""The images of a fit, which are read once, sharded across processes and cached for repeated sampling."""

import hashlib
import itertools
import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import PATCH_SIZE
from pixelvl_core.progress_bars import create_progress_bar
from tokenization_pixel.fitting.images.decoding import ImageDecoder, ImageIterable, LocatedImage
from tokenization_pixel.fitting.ranks import Ranks
from tokenization_pixel.fitting.storage import ArrayHandle, Storage

logger = logging.getLogger(__name__)


def subsample_images(images: ImageIterable, max_count: int, seed: int) -> ImageIterable:
    """Return at most `max_count` images: a random subset of a sequence, in order, or the start of an iterator."""
    if not isinstance(images, Sequence):
        return itertools.islice(images, max_count)
    if len(images) <= max_count:
        return images
    indices = np.random.default_rng(seed).choice(len(images), max_count, replace=False)
    return (images[index] for index in sorted(indices.tolist()))


def report_unreadable_images(error_messages: Sequence[str], readable_count: int, *, quiet: bool = False) -> None:
    """Log each of `error_messages` unless `quiet`. Raise `InputError` if most images, or all, are unreadable."""
    if len(error_messages) > readable_count:
        total_count = len(error_messages) + readable_count
        raise InputError(
            f"{len(error_messages):,} of {total_count:,} images are unreadable. First error: {error_messages[0]}"
        )
    if not readable_count:
        raise InputError("The source contains no images. Pass a source with at least one image.")
    if not quiet:
        for message in error_messages:
            logger.warning("Skipped: %s", message)


class _ImageSummary(NamedTuple):
    """The fields, in this order, are hashed into the fingerprint that a checkpoint stores."""

    height: int
    width: int
    checksum: int

    @property
    def patch_count(self) -> int:
        """The number of half-overlapping patches."""
        return (2 * self.height // PATCH_SIZE - 1) * (2 * self.width // PATCH_SIZE - 1)


class _EncodedImage:
    """The path of an image file, or its bytes spilled to disk because an iterator cannot be read twice."""

    def __init__(self, source: str | os.PathLike[str] | ArrayHandle) -> None:
        self.source = source

    def load_source(self) -> str | os.PathLike[str] | bytes:
        return self.source().tobytes() if callable(self.source) else self.source


class ImagePool:
    """The readable images, with global indices from 0. Each process stores one shard.

    Decoded images may use half of the storage's memory budget. The others are decoded again for each sample.

    Attributes:
        image_count: The number of readable images across all processes.
        patch_count: The number of half-overlapping patches in them, which is the maximum number of new codewords.
        fingerprint: A hash of their sizes and pixels.
        error_messages: One message for each unreadable image.
    """

    def __init__(self, images: ImageIterable, decoder: ImageDecoder, storage: Storage, ranks: Ranks) -> None:
        self._decoder = decoder
        self._storage = storage
        self._reserved_bytes = storage.free_bytes // 2
        local_count = len(images[ranks.index :: ranks.count]) if isinstance(images, list) else None
        decoded_images = decoder.decode(itertools.islice(images, ranks.index, None, ranks.count))
        progress = create_progress_bar(decoded_images, "Reading images", local_count, disable=ranks.index > 0)
        # Both are keyed by the position in `images`, which also counts unreadable images.
        local_images = {}
        local_results: dict[int, _ImageSummary | str] = {}
        for position, (image, pixels) in zip(itertools.count(ranks.index, ranks.count), progress):
            if isinstance(pixels, InputError):
                local_results[position] = str(pixels)
            else:
                local_results[position] = _ImageSummary(pixels.shape[0], pixels.shape[1], zlib.crc32(pixels.data))
                local_images[position] = self._store_image(image, pixels)

        results = sorted(item for rank_results in ranks.all_gather(local_results) for item in rank_results.items())
        summaries = {position: result for position, result in results if isinstance(result, _ImageSummary)}
        self.error_messages = [result for _, result in results if isinstance(result, str)]
        report_unreadable_images(self.error_messages, len(summaries), quiet=ranks.index > 0)
        self.image_count = len(summaries)
        self.patch_count = sum(summary.patch_count for summary in summaries.values())
        self.fingerprint = hashlib.sha256(np.array(list(summaries.values())).data).hexdigest()[:16]
        self._local_images = {
            index: local_images[position] for index, position in enumerate(summaries) if position in local_images
        }

    def is_local(self, index: int) -> bool:
        """Return whether this process stores the image at `index`."""
        return index in self._local_images

    def iter_pixels(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the uint8 [height, width, 3] image at each of `indices`, which must all be local."""
        images = [self._local_images[index] for index in indices]
        sources = (image.load_source() for image in images if isinstance(image, _EncodedImage))
        decoded_images = self._decoder.decode(sources)
        for image in images:
            pixels = next(decoded_images)[1] if isinstance(image, _EncodedImage) else image()
            if isinstance(pixels, InputError):
                raise InputError(f"An image changed during the fit. {pixels}")
            yield pixels

    def _store_image(self, image: LocatedImage, pixels: np.ndarray) -> ArrayHandle | _EncodedImage:
        """Keep `pixels` in memory if the budget allows. Otherwise keep the path, or spill the smaller encoding."""
        if self._storage.free_bytes - pixels.nbytes >= self._reserved_bytes:
            return self._storage.put(pixels)
        if isinstance(image.source, str | os.PathLike):
            return _EncodedImage(image.source)
        if isinstance(image.source, bytes) and len(image.source) < pixels.nbytes:
            return _EncodedImage(self._storage.spill(np.frombuffer(image.source, np.uint8)))
        return self._storage.spill(pixels)
