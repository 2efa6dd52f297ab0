"""Joins the inputs of single conversations into a padded batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pixelvl.models.protocols import Inputs, Tokenizer
from pixelvl_core.loss.joint_loss import IGNORE_INDEX

PER_TOKEN_INPUTS = (
    *("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "position_ids"),
    *("labels", "pixel_labels", "patch_views", "anchor_mask"),
)


def get_pad_token_id(tokenizer: Tokenizer) -> int:
    """Return the id of the padding token, or of the EOS token if the tokenizer has none."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def collate_inputs(rows: Sequence[Inputs], pad_token_id: int, side: str = "right", multiple: int = 1) -> Inputs:
    """Pad and concatenate the inputs of several sequences.

    Args:
        rows: The inputs of each sequence, as a batch of one. A row may lack the image or video inputs of others.
        pad_token_id: The value with which `input_ids` are padded.
        side: The side on which tokens are padded, "left" or "right".
        multiple: The padded length is rounded up to a multiple of this.

    Returns:
        The inputs of the batch.
    """
    max_length = max(row["input_ids"].shape[1] for row in rows)
    length = math.ceil(max_length / multiple) * multiple
    padding_values = {"input_ids": pad_token_id, "labels": IGNORE_INDEX}
    batch: Inputs = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row[name] for row in rows if name in row]
        if name in PER_TOKEN_INPUTS:
            tensors = [row[name] if name in row else values[0].new_zeros(row["input_ids"].shape) for row in rows]
            padding_value = padding_values.get(name, 0)
            batch[name] = torch.cat([_pad_tensor(tensor, [length], side, padding_value) for tensor in tensors], -2)
        elif isinstance(values[0], Tensor):
            if name == "cross_attention_mask":  # [batch, length, ...]
                values = [_pad_tensor(mask.movedim(1, -1), [length], side).movedim(-1, 1) for mask in values]
            shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in values), strict=True)]
            values = [_pad_tensor(tensor, shape) for tensor in values]
            batch[name] = torch.cat(values) if len(values) > 1 else values[0]
        else:
            batch[name] = [item for items in values for item in items]
    return batch


def _pad_tensor(tensor: Tensor, sizes: Sequence[int], side: str = "right", value: int = 0) -> Tensor:
    """Pad the trailing dimensions to `sizes`: the last one on `side`, and any others on the right."""
    padding: list[int] = []
    for padded_size, size in zip(reversed(sizes), reversed(tensor.shape), strict=False):
        pads_left = side == "left" and not padding
        padding += [padded_size - size, 0] if pads_left else [0, padded_size - size]
    return torch.nn.functional.pad(tensor, padding, value=value) if any(padding) else tensor


def append_tokens(inputs: Inputs, token_ids: Sequence[int]) -> Inputs:
    """Extend the inputs of one conversation with text tokens."""
    if not token_ids:
        return inputs
    count = len(token_ids)
    extended = {
        name: torch.nn.functional.pad(value, (0, count), value=int(name == "attention_mask"))
        for name, value in inputs.items()
        if name in PER_TOKEN_INPUTS
    }
    extended["input_ids"][0, -count:] = torch.tensor(token_ids)
    if (mask := inputs.get("cross_attention_mask")) is not None:  # later text sees the images that the last token saw
        extended["cross_attention_mask"] = torch.cat([mask, mask[:, -1:].repeat_interleave(count, 1)], 1)
    return inputs | extended


def slice_tokens(inputs: Inputs, tokens: slice) -> Inputs:
    """Return `inputs` with each per-token input restricted to `tokens`."""
    return {name: value[..., tokens] if name in PER_TOKEN_INPUTS else value for name, value in inputs.items()}
