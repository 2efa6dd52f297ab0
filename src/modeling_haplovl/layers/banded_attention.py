"""Attention over a long prompt of images or frames, computed for one band of queries at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pixelvl_core.attention.segmented_sdpa import SegmentedMask

MAX_BAND_SIZE = 512  # the maximum number of mask rows that are materialized at once
_MIN_BLOCK_SIZE = 128  # an image or frame with at least this many tokens gets a separate SDPA call


class _Band(NamedTuple):
    queries: slice
    key_count: int
    needs_mask: bool


class BandedMask(SegmentedMask):
    """Splits the queries into bands, each of which skips the keys after its last visible one.

    All queries of one frame attend to the same keys, so that frame's band needs no mask.

    Args:
        last_keys: [batch, queries], the index of the last key that each query attends to.
        padding_mask: bool [batch, keys].
        key_count: The total number of keys.
    """

    def __init__(self, last_keys: Tensor, padding_mask: Tensor | None, key_count: int) -> None:
        batch_size, length = last_keys.shape
        super().__init__(batch_size, length, key_count)
        self.last_keys = last_keys
        self.padding_mask = None if padding_mask is None or padding_mask.all() else padding_mask
        self.bands: list[_Band] = []
        last_keys = last_keys.cpu()
        block_sizes = last_keys.unique_consecutive(dim=1, return_counts=True)[1]
        is_large = block_sizes >= _MIN_BLOCK_SIZE
        block_ends = block_sizes.cumsum(0)[is_large]
        block_starts = block_ends - block_sizes[is_large]
        for start, end in pairwise(sorted({0, *block_starts.tolist(), *block_ends.tolist(), length})):
            is_uniform = bool(last_keys[:, start:end].min() == last_keys[:, start:end].max())
            needs_mask = self.padding_mask is not None or not is_uniform
            band_size = MAX_BAND_SIZE if needs_mask else end - start
            for band_start in range(start, end, band_size):
                queries = slice(band_start, min(band_start + band_size, end))
                self.bands.append(_Band(queries, int(last_keys[:, queries].max()) + 1, needs_mask))

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        for queries, key_count, needs_mask in self.bands:
            mask = self._build_band_mask(queries, key_count).to(query.device) if needs_mask else None
            yield query[:, :, queries], key[:, :, :key_count], value[:, :, :key_count], mask, False

    def _build_band_mask(self, queries: slice, key_count: int) -> Tensor:
        mask = torch.arange(key_count, device=self.last_keys.device) <= self.last_keys[:, None, queries, None]
        if self.padding_mask is not None:
            length = min(key_count, self.padding_mask.shape[1])  # a static cache is longer than the prompt
            mask[..., :length] &= self.padding_mask[:, None, None, :length]
        return mask
