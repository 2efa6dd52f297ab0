"""Copies a model as it is before training, in as little memory as possible."""

import copy
from typing import Any

import torch
from torch import nn

from pixelvl.models.protocols import Model


def create_frozen_copy(model: Model, dtype: torch.dtype | None, share_frozen: bool) -> Model:
    """Return a copy of a transformers model in evaluation mode, without its pixel head and codebook.

    Args:
        model: The model, which may contain adapter layers.
        dtype: The autocast dtype. Copied linear layers are stored in it, which changes no result.
        share_frozen: Share the weights that do not train, instead of copying them.
    """
    head = model.get_output_embeddings()
    # `deepcopy` takes the value of each of these ids from here. TRL's patched `forward` is bound to the original.
    omitted = [getattr(model, name, None) for name in ("pixel_head", "codebook")]
    omitted += [head, vars(model).get("forward"), getattr(model.base_model, "_tower_cache", None)]
    memo: dict[int, Any] = {id(value): None for value in omitted if value is not None}
    memo[id(head)] = frozen_head = nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
    frozen_head.weight = nn.Parameter(head.weight.detach().to(dtype=dtype, copy=True), requires_grad=False)
    if getattr(head, "bias", None) is not None:
        frozen_head.bias = nn.Parameter(head.bias.detach().to(dtype=dtype, copy=True), requires_grad=False)
    memo |= {id(buffer): buffer.clone() for buffer in model.base_model.buffers()}
    for module in model.base_model.modules():
        copy_dtype = dtype if isinstance(module, nn.Linear) else None
        for weight in module.parameters(recurse=False):
            is_shared = share_frozen and not weight.requires_grad
            memo[id(weight)] = weight if is_shared else nn.Parameter(weight.to(dtype=copy_dtype, copy=True), False)
    frozen_model = copy.deepcopy(model, memo)
    vars(frozen_model).pop("forward", None)
    return frozen_model.eval()
