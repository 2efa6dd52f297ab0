"""Attention over sequences packed in one row, with no computation for pairs of different sequences."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.masking_utils import causal_mask_function, sdpa_mask

from pixelvl_core.attention.segmented_sdpa import SegmentedMask, use_segmented_sdpa
from pixelvl_core.tensor_transfer import to_device


class PackedMask(SegmentedMask):
    """Each sequence is a segment. A causal sequence needs no mask, and so gets the fastest kernel."""

    def __init__(self, lengths: list[int], masks: list[Tensor | None] | None = None) -> None:
        super().__init__(1, sum(lengths), sum(lengths))
        self.lengths, self.masks = lengths, masks or [None] * len(lengths)

    def get_layer_mask(self, **mask_arguments: Any) -> SegmentedMask:
        """Add what the model requires beyond causality, such as a sliding window or bidirectional images."""
        if mask_arguments["mask_function"] is causal_mask_function:
            return self
        shared_arguments = {name: mask_arguments[name] for name in ("mask_function", "use_vmap", "device")}
        masks: list[Tensor | None] = []
        for start, length in zip(accumulate([0, *self.lengths]), self.lengths, strict=False):
            mask = sdpa_mask(1, length, length, start, start, allow_is_causal_skip=False, **shared_arguments)
            is_causal = mask.is_cpu and mask.equal(torch.ones_like(mask).tril())
            masks.append(None if is_causal else mask)
        return PackedMask(self.lengths, masks)

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        sequences = (tensor.split(self.lengths, 2) for tensor in (query, key, value))
        for *tensors, mask in zip(*sequences, self.masks, strict=True):
            yield *tensors, mask if mask is None else mask.to(query.device), mask is None


def create_packed_mask(config: PreTrainedConfig, lengths: list[int]) -> PackedMask | None:
    """Return the mask of several sequences under SDPA. Otherwise return None, and transformers builds its own."""
    return PackedMask(lengths) if len(lengths) > 1 and use_segmented_sdpa(config) else None


def infer_packed_mask(config: PreTrainedConfig, attention_mask: Any, position_ids: Tensor | None) -> PackedMask | None:
    """Call `create_packed_mask` for one unpadded row without a cache. A sequence starts at each position 0."""
    # Compiling would trace a graph for each set of lengths.
    if position_ids is None or attention_mask is not None or len(position_ids) > 1 or torch.compiler.is_compiling():
        return None
    offsets = sorted({0, *(position_ids[0] == 0).nonzero()[:, 0].tolist(), position_ids.shape[1]})
    return create_packed_mask(config, [end - start for start, end in pairwise(offsets)])


def find_sequence_starts(
    position_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Tensor
) -> Tensor | None:
    """Return the [batch, length] index at which each position's sequence starts, or -1. None if no row is packed.

    A sequence starts at position 0. transformers' masks look for that only without a padding mask and a cache.
    """
    batch_size, length = inputs_embeds.shape[:2]
    if position_ids is None or length == 1:
        return None
    is_token = position_ids.new_ones(batch_size, length, dtype=torch.bool)
    if attention_mask is not None:
        is_token = attention_mask[:, -length:].to(is_token)
    is_start = (position_ids == 0) & is_token
    if not (is_start & (is_token.cumsum(1) > 1)).any():
        return None
    start_indices = torch.where(is_start, torch.arange(length, device=is_token.device), -1)
    return to_device(start_indices.cummax(1).values, inputs_embeds.device)
