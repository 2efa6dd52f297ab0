"""Attention for one step, in which each request reads one token or several from its own slot."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

from pixelvl_core.attention.segmented_sdpa import SegmentedMask


class TokenRun(NamedTuple):
    """Consecutive tokens of one slot: their range among the step's tokens, and the number of keys that they see."""

    slot: int
    start: int
    end: int
    key_length: int


class SlotMask(SegmentedMask):
    """The step's tokens are the last new token of each slot, in slot order, and then `runs` of the earlier ones.

    So one attention call serves all slots, and only a request with several new tokens needs another. Nothing is padded
    outside attention.

    Args:
        token_indices: [tokens], each token's index in its own sequence.
        slot_count: The number of running requests.
        key_length: The length of the keys that the cache returns.
        runs: The earlier new tokens of the requests that have several.
        is_dense: Whether every slot has exactly `key_length` tokens.
        mask_function: transformers' rule for which keys a query sees.
    """

    def __init__(
        self,
        token_indices: Tensor,
        slot_count: int,
        key_length: int,
        runs: Sequence[TokenRun],
        is_dense: bool,
        mask_function: Callable[..., Tensor] = causal_mask_function,
    ) -> None:
        batch_size = 1 if runs else slot_count
        super().__init__(batch_size, len(token_indices) // batch_size, key_length)
        self._token_indices, self._slot_count, self._runs = token_indices, slot_count, runs
        key_indices = torch.arange(key_length, device=token_indices.device)
        zero = key_indices[0]
        self._is_visible = mask_function(zero, zero, token_indices[:, None], key_indices[None])  # [tokens, keys]
        self._slot_mask = None if is_dense else self._is_visible[:slot_count, None, None]

    def get_layer_mask(self, **mask_arguments: Any) -> SegmentedMask:
        """Add what the model requires beyond causality, such as a sliding window."""
        mask_function = mask_arguments["mask_function"]
        if mask_function is causal_mask_function:
            return self
        return SlotMask(self._token_indices, self._slot_count, self.shape[3], self._runs, False, mask_function)

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        last_queries = query[:, :, : self._slot_count].transpose(0, 2) if self._runs else query
        yield last_queries, key, value, self._slot_mask, False
        for slot, start, end, key_length in self._runs:
            keys, values = (tensor[slot : slot + 1, :, :key_length] for tensor in (key, value))
            yield query[:, :, start:end], keys, values, self._is_visible[None, None, start:end, :key_length], False

    def join(self, outputs: list[Tensor]) -> Tensor:
        return torch.cat([outputs[0].transpose(0, 1), *outputs[1:]], 1) if self._runs else outputs[0]
