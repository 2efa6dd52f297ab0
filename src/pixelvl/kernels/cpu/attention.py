"""bfloat16 attention without a mask, with float32 scores and sums as in SDPA."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pixelvl.utils.devices import has_cpu_bfloat16, is_amd_cpu
from pixelvl_core.attention.segmented_sdpa import use_segmented_sdpa

# A smaller query would not amortize loading Numba.
_MIN_QUERY_LENGTH = 32
_MIN_QUERY_ELEMENTS = 1 << 15


def route_attention(model: nn.Module) -> None:
    """On an AMD CPU with bfloat16 instructions, make the SDPA modules of `model` use `tiled_attention_forward`."""
    if not (is_amd_cpu() and has_cpu_bfloat16()):
        return
    for module in model.modules():
        if type(module).__name__.endswith("Attention") and hasattr(module, "config"):
            use_segmented_sdpa(module.config)
            vars(module)["sdpa_forward"] = tiled_attention_forward


def tiled_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """A drop-in replacement for `sdpa_attention_forward`, which it calls for the inputs that it does not support."""
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    length, width = query.shape[2:]
    is_plain = mask is None and kwargs.get("position_bias") is None and not kwargs.get("dropout")
    is_large = length >= _MIN_QUERY_LENGTH and query.shape[1:].numel() >= _MIN_QUERY_ELEMENTS
    has_valid_shape = (
        is_large and width % 4 == 0 and value.shape[3] == width and (not is_causal or key.shape[2] == length)
    )
    is_cpu_bfloat16 = query.is_cpu and dtype == torch.bfloat16
    if torch.compiler.is_compiling() or not (is_plain and has_valid_shape and is_cpu_bfloat16):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    inputs = (tensor.transpose(1, 2).to(dtype).contiguous() for tensor in (query, key, value))
    scale = float(kwargs.get("scaling") or width**-0.5)
    return _TiledAttention.apply(*inputs, scale, bool(is_causal)), None


class _TiledAttention(torch.autograd.Function):
    """Inputs and outputs are bfloat16 [batch, length, heads, width]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool) -> Tensor:
        batch_size, length, head_count, _ = query.shape
        output = torch.empty_like(query)
        log_sums = torch.empty(batch_size, head_count, length)
        # With few heads, each head's queries are split into several jobs, so that every thread has equal work.
        thread_count = torch.get_num_threads()
        total_heads = batch_size * head_count
        jobs_per_head = 1
        if total_heads < 4 * thread_count:
            jobs_per_head = min(4, thread_count // math.gcd(thread_count, total_heads))
        inputs = [_view_as_uint16(tensor) for tensor in (query, key, value)]
        with _load_kernels() as kernels:
            kernels.forward(*inputs, scale, is_causal, _view_as_uint16(output), log_sums.numpy(), jobs_per_head)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.scale, ctx.is_causal = scale, is_causal
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        output_grad = output_grad.contiguous()
        batch_size, length, head_count, width = query.shape
        key_length, key_head_count = key.shape[1:3]
        deltas = (output.float() * output_grad).sum(3).mT
        inputs = [_view_as_uint16(tensor) for tensor in (query, key, value, output_grad)]
        with _load_kernels() as kernels:
            tile_size = kernels.TILE_SIZE
            query_stats = pad(torch.stack([log_sums, deltas]), (0, -length % tile_size)).unflatten(3, (-1, tile_size))
            query_grad = torch.zeros(batch_size, head_count, query_stats.shape[3], width, tile_size)
            tile_counts = (math.ceil(key_length / tile_size), math.ceil(width / tile_size))
            key_value_grads = torch.zeros(2, batch_size, head_count, *tile_counts, tile_size, tile_size)
            arrays = [tensor.numpy() for tensor in (query_stats, query_grad, key_value_grads)]
            kernels.backward(*inputs, ctx.scale, ctx.is_causal, *arrays)
        if key_head_count != head_count:  # grouped-query attention
            key_value_grads = key_value_grads.unflatten(2, (key_head_count, -1)).sum(3)
        key_value_grads[0].mul_(ctx.scale)
        query_grad.mul_(ctx.scale)
        # Convert the tiles to [batch, length, heads, width], and remove the padding.
        key_value_grads = key_value_grads.bfloat16().permute(0, 1, 3, 5, 2, 4, 6).flatten(5).flatten(2, 3)
        key_grad, value_grad = key_value_grads[:, :, :key_length, :, :width]
        query_grad = query_grad.bfloat16().permute(0, 2, 4, 1, 3).flatten(1, 2)[:, :length]
        return query_grad, key_grad, value_grad, None, None


def _view_as_uint16(tensor: Tensor) -> np.ndarray:
    return tensor.detach().view(torch.uint16).numpy()


@contextmanager
def _load_kernels() -> Iterator[ModuleType]:
    """Yield `attention_loops` with torch's thread count, then restore that count.

    torch and Numba share one OpenMP pool, which Numba resizes when it starts.
    """
    import numba

    from pixelvl.kernels.cpu import attention_loops

    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    yield attention_loops
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
