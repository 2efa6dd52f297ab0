"""Locates placeholder tokens and replaces them with image or video features."""

import torch
from torch import Tensor, nn
from transformers.utils import torch_compilable_check

from pixelvl_core.errors import InputError
from pixelvl_core.tensor_transfer import to_device


def get_placeholder_mask(
    input_ids: Tensor | None, inputs_embeds: Tensor, embedding: nn.Module, token_id: int
) -> Tensor:
    """Return the bool [batch, length] mask of `token_id`.

    Without `input_ids`, placeholders are identified by comparing `inputs_embeds` with the token's embedding.
    """
    if input_ids is None:
        return (inputs_embeds == embedding(torch.tensor(token_id, device=inputs_embeds.device))).all(-1)
    return input_ids == token_id


def check_placeholder_count(placeholder_mask: Tensor, feature_count: int, modality: str) -> None:
    """Raise `InputError` unless there is exactly one feature vector per placeholder."""
    torch_compilable_check(
        placeholder_mask.sum() == feature_count,
        lambda: (
            f"The text has {int(placeholder_mask.sum())} {modality} tokens and the {modality}s give {feature_count} "
            f"features. Create both in one processor call, and do not truncate inside the {modality}s."
        ),
        InputError,
    )


def scatter_tokens(sequence: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return a copy of [batch, length, width] `sequence` with [n, width] `values` at the flattened `indices`."""
    flat = sequence.flatten(0, 1)
    return flat.index_copy(0, to_device(indices, flat.device), values.to(flat.device, flat.dtype)).view_as(sequence)
