"""A set of patches that may be sharded across processes, and stored in memory or on disk."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pixelvl_core.media.patches import PATCH_DIMENSION
from tokenization_pixel.fitting.ranks import Ranks
from tokenization_pixel.fitting.storage import ArrayHandle, Storage
from tokenization_pixel.search.projection import Projection


class _Chunk(NamedTuple):
    indices: Tensor
    patches: ArrayHandle  # uint8 [n, 3072]
    points: ArrayHandle  # int16 [n, components + 1]


def to_points(patches: Tensor, projection: Projection) -> Tensor:
    """Project `patches` and round the result to integers, so that sums of points are exact."""
    return projection(patches).round_().float()


class PatchSet:
    """Patches with the global indices 0 to len - 1, and their points. Every process must make the same calls."""

    def __init__(self, projection: Projection, storage: Storage, ranks: Ranks) -> None:
        self.projection = projection
        self.storage = storage
        self.ranks = ranks
        self._chunks: list[_Chunk] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def extend(self, global_count: int, local_chunks: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Append `global_count` patches, of which this process stores `local_chunks`: pairs of indices and patches."""
        for indices, patches in local_chunks:
            points = to_points(patches.to(self.ranks.device), self.projection).short().cpu()
            patches_handle = self.storage.put(patches.numpy())
            points_handle = self.storage.put(points.numpy())
            self._chunks.append(_Chunk(indices + self._count, patches_handle, points_handle))
        self._count += global_count
        return self

    def move_from(self, source: "PatchSet", keep_mask: Tensor) -> Self:
        """Append `source[keep_mask]` and empty `source`, one chunk at a time so that no patch is stored twice."""
        keep_mask = keep_mask.cpu()
        new_indices = keep_mask.cumsum(0) + (self._count - 1)
        while source._chunks:
            chunk = source._chunks.pop()
            row_mask = keep_mask[chunk.indices]
            if row_mask.any():
                patches_handle = self.storage.put(chunk.patches()[row_mask.numpy()])
                points_handle = self.storage.put(chunk.points()[row_mask.numpy()])
                self._chunks.append(_Chunk(new_indices[chunk.indices[row_mask]], patches_handle, points_handle))
        self._count += int(keep_mask.sum())
        source._count = 0
        return self

    def iter_points(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices and the float32 [n, components + 1] points of each local chunk."""
        for chunk in self._chunks:
            yield chunk.indices.to(self.ranks.device), torch.from_numpy(chunk.points()).to(self.ranks.device).float()

    def iter_patches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices and the uint8 [n, 3072] patches of each local chunk."""
        for chunk in self._chunks:
            yield chunk.indices.to(self.ranks.device), torch.from_numpy(chunk.patches()).to(self.ranks.device)

    def gather_points(self, indices: Tensor) -> Tensor:
        return self._gather_rows(indices, lambda chunk: chunk.points, len(self.projection) + 1, torch.float32)

    def gather_patches(self, indices: Tensor) -> Tensor:
        return self._gather_rows(indices, lambda chunk: chunk.patches, PATCH_DIMENSION, torch.uint8)

    def _gather_rows(
        self, indices: Tensor, get_handle: Callable[[_Chunk], ArrayHandle], width: int, dtype: torch.dtype
    ) -> Tensor:
        """Return the rows at the distinct global `indices` on every process, whichever process stores them."""
        output_positions = torch.full((len(self),), -1)
        output_positions[indices.cpu()] = torch.arange(len(indices))
        rows = torch.zeros(len(indices), width, dtype=dtype)
        for chunk in self._chunks:
            positions = output_positions[chunk.indices]
            is_requested = positions >= 0
            if is_requested.any():
                read_array = get_handle(chunk)
                rows[positions[is_requested]] = torch.from_numpy(read_array())[is_requested].to(dtype)
        return self.ranks.all_reduce(rows.to(self.ranks.device))
