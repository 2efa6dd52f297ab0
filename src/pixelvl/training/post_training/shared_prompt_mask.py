"""Attention over a packed row in which each prompt occurs once, followed by all of its completions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from pixelvl_core.attention.segmented_sdpa import SegmentedMask


class GroupLayout(NamedTuple):
    """The lengths of a prompt and of its completions, which are positive and in descending order."""

    prompt_length: int
    completion_lengths: Sequence[int]

    @property
    def length(self) -> int:
        return self.prompt_length + sum(self.completion_lengths)


class _GroupMasks(NamedTuple):
    prompt: Tensor | None  # None if it is causal
    completion: Tensor  # [1, 1, longest completion, prompt + longest completion]


class SharedPromptMask(SegmentedMask):
    """A completion attends to its prompt and to itself, exactly as if it were the only one.

    Args:
        groups: The layout of each prompt in the row.
        masks: One type of layer's masks for each group. `get_layer_mask` computes them.
    """

    def __init__(self, groups: Sequence[GroupLayout], masks: Sequence[_GroupMasks] = ()) -> None:
        length = sum(group.length for group in groups)
        super().__init__(1, length, length)
        self.groups, self.masks = groups, masks

    def get_layer_mask(self, **mask_arguments: Any) -> SegmentedMask:
        """Evaluate the model's rule, such as a sliding window, on each prompt and its first completion.

        Those two are adjacent, as in an ordinary sequence. Shorter completions use a corner of the same mask.
        """
        options = {name: mask_arguments[name] for name in ("mask_function", "use_vmap", "device")}
        options["allow_is_causal_skip"] = False
        masks, start = [], 0
        for group in self.groups:
            prompt_length, longest = group.prompt_length, max(group.completion_lengths, default=0)
            prompt_mask = None
            if options["mask_function"] is not causal_mask_function:
                prompt_mask = sdpa_mask(1, prompt_length, prompt_length, start, start, **options)
            completion_mask = torch.empty(0)  # a completion of one token is predicted by the prompt alone
            if longest:
                key_length = prompt_length + longest
                completion_mask = sdpa_mask(1, longest, key_length, start + prompt_length, start, **options)
            masks.append(_GroupMasks(prompt_mask, completion_mask))
            start += group.length
        return SharedPromptMask(self.groups, masks)

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        lengths = [length for group in self.groups for length in (group.prompt_length, *group.completion_lengths)]
        segments = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
        for group, masks in zip(self.groups, self.masks, strict=True):
            prompt_query, prompt_key, prompt_value = next(segments)
            prompt_mask = None if masks.prompt is None else masks.prompt.to(query.device)
            yield prompt_query, prompt_key, prompt_value, prompt_mask, prompt_mask is None
            for length in group.completion_lengths:
                completion_query, completion_key, completion_value = next(segments)
                keys = torch.cat([prompt_key, completion_key], 2)
                values = torch.cat([prompt_value, completion_value], 2)
                mask = masks.completion[:, :, :length, : group.prompt_length + length]
                yield completion_query, keys, values, mask.to(query.device), False
