"""Copies and selects tensors without waiting for the device. Whatever decides a shape should stay on the CPU."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, asynchronously if the copy is from the CPU to a GPU."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def select_masked(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values[mask]`. With `mask` on the CPU, this does not synchronize with the device of `values`."""
    indices = mask.flatten().nonzero()[:, 0]
    return values.flatten(0, mask.ndim - 1).index_select(0, to_device(indices, values.device))
