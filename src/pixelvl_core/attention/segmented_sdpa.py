"""An attention implementation that runs SDPA on segments of a sequence, so that no dense mask is built."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

SEGMENTED_SDPA = "segmented_sdpa"


class SegmentedMask:
    """An `attention_mask` that is not a tensor, so that code which does not support it raises an error."""

    ndim = 4

    def __init__(self, batch_size: int, query_length: int, key_length: int) -> None:
        self.shape = (batch_size, 1, query_length, key_length)

    def get_layer_mask(self, **mask_arguments: Any) -> "SegmentedMask":
        """Return the mask for one type of layer. The arguments are those of `sdpa_mask`."""
        return self

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Any, ...]]:
        """Yield each segment's queries, keys, values, mask and `is_causal`."""
        raise NotImplementedError

    def join(self, outputs: list[Tensor]) -> Tensor:
        """Return the [batch, queries, heads, width] output from those of the segments."""
        return torch.cat(outputs, 1)


def use_segmented_sdpa(config: PreTrainedConfig) -> bool:
    """Switch from SDPA to this implementation, which equals it for tensor masks. Return whether it is now in use."""
    if config._attn_implementation == "sdpa":
        config._attn_implementation = SEGMENTED_SDPA
    return config._attn_implementation == SEGMENTED_SDPA


def disable_cudnn_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context manager in which SDPA avoids cuDNN, which builds a plan for each new sequence length."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends) if device.type == "cuda" else nullcontext()


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | SegmentedMask | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run SDPA on each segment. A module's `sdpa_forward` attribute replaces transformers' function."""
    forward = vars(module).get("sdpa_forward", sdpa_attention_forward)
    if attention_mask is None or isinstance(attention_mask, Tensor):
        return forward(module, query, key, value, attention_mask, **kwargs)
    with disable_cudnn_attention(query.device):
        outputs = [
            forward(module, *tensors, **kwargs | {"is_causal": is_causal})[0]
            for *tensors, is_causal in attention_mask.split(query, key, value)
        ]
    return attention_mask.join(outputs), None


def _create_attention_mask(
    attention_mask: Tensor | SegmentedMask | None = None, **kwargs: Any
) -> Tensor | SegmentedMask | None:
    if attention_mask is None or isinstance(attention_mask, Tensor):
        return sdpa_mask(attention_mask=attention_mask, **kwargs)
    return attention_mask.get_layer_mask(**kwargs)


AttentionInterface.register(SEGMENTED_SDPA, _compute_attention)
AttentionMaskInterface.register(SEGMENTED_SDPA, _create_attention_mask)
