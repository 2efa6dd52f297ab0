"""Caches the features that a frozen vision tower computes for each view."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from pixelvl_core.tensor_transfer import to_device

Grid = Any  # a hashable value on which a view's features also depend, such as its shape
Key = tuple[Grid, Hashable]  # a view's grid and digest
Encode = Callable[[Sequence[Tensor], Sequence[Grid]], Sequence[Tensor]]

_CPU_BATCH_ELEMENTS = 1 << 20
_HASH_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, so multiplication modulo 2**64 is a bijection


class TowerCache:
    """Stores features under a digest of each view, in main memory and then on disk.

    By default a full cache accepts no new entries: an epoch reads every view once, so eviction would prevent all hits.
    The features that were computed last are always kept, since a model and its frozen copy both request them.

    Args:
        max_bytes: The capacity in main memory. None disables the cache.
        evicts: When memory is full, evict the oldest entries.
        disk: The directory and the capacity in bytes of a file for the entries that exceed `max_bytes`.
    """

    def __init__(
        self, max_bytes: int | None = 2 << 30, evicts: bool = False, disk: tuple[str, int] | None = None
    ) -> None:
        self.is_enabled = max_bytes is not None
        self.free_bytes = max_bytes or 0
        self.evicts = evicts
        self.features: dict[Key, Tensor] = {}
        self.spill_file = SpillFile(*disk or ("", 0))
        self._latest_features: dict[Key, Tensor] = {}

    def run(self, encode: Encode, views: Sequence[Tensor], grids: Sequence[Grid]) -> list[Tensor]:
        """Get the features of `views`, and compute only those that are not cached.

        Args:
            encode: Maps views and their grids to one tensor for each view. It runs without gradients.
            views: The pixels of each view.
            grids: The grid of each view.

        Returns:
            The features of each view, on its device.
        """
        if not self.is_enabled:
            return _encode_in_batches(encode, views, grids)
        keys = list(zip(grids, _compute_digests(views), strict=True))
        features_by_key = {key: features for key in keys if (features := self._get_features(key)) is not None}
        missing_views = {key: view for key, view in zip(keys, views, strict=True) if key not in features_by_key}
        if missing_views:
            missing_grids = [grid for grid, _ in missing_views]
            new_features = _encode_in_batches(encode, list(missing_views.values()), missing_grids)
            self._latest_features = dict(zip(missing_views, new_features, strict=True))
            features_by_key |= self._latest_features
            for key, features in self._latest_features.items():
                self._store_features(key, features)
        return [to_device(features_by_key[key], view.device) for key, view in zip(keys, views, strict=True)]

    def _get_features(self, key: Key) -> Tensor | None:
        if key in self._latest_features:
            return self._latest_features[key]
        if key in self.spill_file:
            return self.spill_file[key]
        return self.features.get(key)

    def _store_features(self, key: Key, features: Tensor) -> None:
        while self.evicts and self.features and features.nbytes > self.free_bytes:
            oldest_key = next(iter(self.features))
            self.free_bytes += self.features.pop(oldest_key).nbytes
        if features.nbytes <= self.free_bytes:
            self.features[key] = features.to("cpu", copy=True)
            self.free_bytes -= features.nbytes
        elif features.nbytes <= self.spill_file.free_bytes:
            self.spill_file.add(key, features)


class SpillFile:
    """Stores tensors in an unnamed temporary file, which is deleted when the process ends.

    Args:
        directory: The directory of the file.
        max_bytes: Its capacity. At most half of the free disk space is used, so that checkpoints still fit.
    """

    def __init__(self, directory: str, max_bytes: int) -> None:
        self.free_bytes = max_bytes
        self.entries: dict[Key, tuple[int, torch.Size, torch.dtype]] = {}  # each tensor's offset, shape and dtype
        if max_bytes:
            os.makedirs(directory, exist_ok=True)
            self.free_bytes = min(max_bytes, shutil.disk_usage(directory).free // 2)
            self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            weakref.finalize(self, self.file.close)

    def __contains__(self, key: Key) -> bool:
        return key in self.entries

    def __getitem__(self, key: Key) -> Tensor:
        offset, shape, dtype = self.entries[key]
        features = torch.empty(shape, dtype=dtype)
        self.file.seek(offset)
        self.file.readinto(_get_buffer(features))
        return features

    def add(self, key: Key, features: Tensor) -> None:
        """Append `features` to the file under `key`."""
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(_get_buffer(features.cpu()))
        self.entries[key] = (offset, features.shape, features.dtype)
        self.free_bytes -= features.nbytes


@torch.no_grad()
def _encode_in_batches(encode: Encode, views: Sequence[Tensor], grids: Sequence[Grid]) -> list[Tensor]:
    """Call `encode`. A CPU is fastest with about one large view in each call, whose activations fit in its cache."""
    batch_size = max(1, _CPU_BATCH_ELEMENTS // views[0].numel()) if views[0].is_cpu else len(views)
    device = views[0].device
    features: list[Tensor] = []
    # Qwen's tower also runs its projectors, whose LoRA dropout draws random numbers. A resumed run has an empty cache,
    # so a miss must leave the generators in the same state as a hit.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        for start in range(0, len(views), batch_size):
            features += encode(views[start : start + batch_size], grids[start : start + batch_size])
    return features


def _get_buffer(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(torch.uint8).numpy().data


def _compute_digests(views: Sequence[Tensor]) -> list[Hashable]:
    if views[0].is_cpu:
        return [xxhash.xxh3_128_digest(_get_buffer(view)) for view in views]
    digests = torch.stack([compute_device_digest(view) for view in views])
    return [tuple(digest) for digest in digests.tolist()]


def compute_device_digest(view: Tensor) -> Tensor:
    """Hash `view` on its device. Return two int64 sums of its 16-bit words, each with pseudorandom weights."""
    words = view.detach().contiguous().view(torch.int16).flatten()
    weights = torch.arange(1, len(words) + 1, device=view.device)
    sums = []
    for multiplier in _HASH_MULTIPLIERS:
        for _ in range(2):
            weights = weights * multiplier
            weights ^= weights >> 29
        sums.append((weights * words).sum())
    return torch.stack(sums)
