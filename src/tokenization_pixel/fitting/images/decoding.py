"""Decodes and resizes images in worker processes, preserving their order."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image

from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import ImageSource, load_image
from pixelvl_core.media.patches import PATCH_SIZE

MAX_IMAGE_AREA = 1024 * 1024


class LocatedImage(NamedTuple):
    """An image, or the error from reading it, and its location for messages, such as a dataset row."""

    source: ImageSource | InputError
    location: str = ""


ImageIterable = Iterable[ImageSource | LocatedImage]
DecodeResult = np.ndarray | InputError  # uint8 [height, width, 3]


class ImageDecoder:
    """A context manager for `workers` decoding processes. It uses threads if `workers` is 0 or forking is unsafe."""

    def __init__(self, workers: int) -> None:
        self.prefetch_count = 2 * workers + 1
        self.executor: Executor = ThreadPoolExecutor(max(1, workers))
        if workers and sys.platform == "linux" and not multiprocessing.current_process().daemon:
            # "spawn" and "forkserver", the default since Python 3.14, spend seconds on imports in each worker and
            # re-execute a script that has no `__main__` guard.
            self.executor = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _initialize_worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shutdown(cancel_futures=True)

    def decode(self, images: ImageIterable) -> Iterator[tuple[LocatedImage, DecodeResult]]:
        """Yield each of `images` with its pixels, or with the `InputError` that decoding it raised."""
        located_images = (image if isinstance(image, LocatedImage) else LocatedImage(image) for image in images)
        tasks = ((image, self._submit(image)) for image in located_images)
        try:
            for image, future in prefetch_items(tasks, self.prefetch_count):
                yield image, future.result()
        except BrokenExecutor:
            raise OSError("An image decoding process was killed. If memory ran out, use fewer workers.") from None

    def _submit(self, image: LocatedImage) -> Future[DecodeResult]:
        if isinstance(image.source, str | os.PathLike | bytes):
            return self.executor.submit(decode_image, image)
        future: Future[DecodeResult] = Future()
        future.set_result(decode_image(image))  # converting an in-memory image is cheaper than pickling it
        return future


def decode_image(image: LocatedImage) -> DecodeResult:
    """Return the pixels, resized to at most `MAX_IMAGE_AREA` and at least `PATCH_SIZE` per side, or the error."""
    try:
        if isinstance(image.source, InputError):
            raise image.source
        loaded = load_image(image.source)
    except InputError as error:
        return InputError(f"{image.location}: {error}" if image.location else str(error))
    factor = min(1, math.sqrt(MAX_IMAGE_AREA / (loaded.width * loaded.height)))
    width, height = scale_sides(loaded.size, factor)
    return np.array(loaded.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3))


def scale_sides(sides: Iterable[int], factor: float) -> list[int]:
    """Multiply `sides` by `factor`, and clamp each to between `PATCH_SIZE` and `MAX_IMAGE_AREA // PATCH_SIZE`."""
    return [min(max(PATCH_SIZE, round(side * factor)), MAX_IMAGE_AREA // PATCH_SIZE) for side in sides]


def prefetch_items[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield `items` while reading `count` items ahead. `Executor.map` would consume the entire iterable at once."""
    buffer: deque[T] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > count:
            yield buffer.popleft()
    yield from buffer


def _initialize_worker() -> None:
    def exit_with_parent() -> None:  # a killed parent cannot shut down its workers
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
