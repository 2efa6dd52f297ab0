"""Softmax statistics over a large vocabulary, computed one block of weight rows at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_BLOCK_ROWS = 4096
MAX_BLOCK_LOGITS = 1 << 26


def compute_blockwise_logits(
    hidden_states: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None = None, softcap: float | None = None
) -> tuple[Tensor, ...]:
    """Compute the terms of a cross-entropy without materializing the [positions, classes] logits.

    Logits are recomputed in the backward pass, so only one block is in memory at a time. Matrix products use the
    autocast dtype, and sums use float32 or wider.

    Args:
        hidden_states: [positions, hidden_size].
        targets: [positions] class indices. A negative target gets the logit 0.
        weight: [classes, hidden_size].
        bias: [classes].
        softcap: If given, each logit x becomes `softcap * tanh(x / softcap)`.

    Returns:
        Three [positions] tensors: the logsumexp of the logits, the target's logit, and whether that is the maximum.
    """
    device_type = hidden_states.device.type
    if torch.is_autocast_enabled(device_type):
        hidden_states = hidden_states.to(torch.get_autocast_dtype(device_type))
    return _BlockwiseLogits.apply(hidden_states, targets, weight, bias, softcap)


class _LogitBlock(NamedTuple):
    rows: slice  # of the full weight matrix
    weight: Tensor  # [block_size, hidden_size]
    logits: Tensor  # [positions, block_size]
    target_columns: Tensor  # [positions, 1], clamped to the block
    has_target: Tensor  # [positions, 1], whether the target is in this block


def _iter_logit_blocks(
    hidden_states: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None
) -> Iterator[_LogitBlock]:
    block_size = max(1, min(MAX_BLOCK_ROWS, MAX_BLOCK_LOGITS // max(1, len(hidden_states))))
    for start in range(0, len(weight), block_size):
        rows = slice(start, start + block_size)
        block_weight = weight[rows].to(hidden_states.dtype)
        logits = (hidden_states @ block_weight.T).to(_get_accumulation_dtype(hidden_states))
        if bias is not None:
            logits += bias[rows]
        if softcap is not None:
            logits.div_(softcap).tanh_().mul_(softcap)
        columns = targets[:, None] - start
        has_target = (columns >= 0) & (columns < len(block_weight))
        yield _LogitBlock(rows, block_weight, logits, columns.clamp(0, len(block_weight) - 1), has_target)


def _get_accumulation_dtype(hidden_states: Tensor) -> torch.dtype:
    return torch.promote_types(hidden_states.dtype, torch.float32)


class _BlockwiseLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None
    ) -> tuple[Tensor, ...]:
        dtype = _get_accumulation_dtype(hidden_states)
        max_logits = hidden_states.new_full((len(hidden_states), 1), -torch.inf, dtype=dtype)
        exp_sums = torch.zeros_like(max_logits)
        target_logits = torch.zeros_like(max_logits)
        with torch.autocast(hidden_states.device.type, enabled=False):
            for block in _iter_logit_blocks(hidden_states, targets, weight, bias, softcap):
                gathered = block.logits.gather(1, block.target_columns)
                target_logits = torch.where(block.has_target, gathered, target_logits)
                # Online softmax: rescale the running sum whenever the running maximum changes.
                previous_max = max_logits
                max_logits = torch.maximum(max_logits, block.logits.amax(1, keepdim=True))
                block_sums = block.logits.sub_(max_logits).exp_().sum(1, keepdim=True)
                exp_sums = exp_sums * (previous_max - max_logits).exp() + block_sums
        logsumexp = max_logits + exp_sums.log()
        ctx.save_for_backward(hidden_states, targets, logsumexp, weight, bias)
        ctx.softcap = softcap
        is_correct = (target_logits == max_logits)[:, 0] & (targets >= 0)
        return logsumexp[:, 0], target_logits[:, 0], is_correct

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, logsumexp_grad: Tensor, target_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, targets, logsumexp, weight, bias = ctx.saved_tensors
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[2] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[3] else None
        hidden_grad = torch.zeros_like(hidden_states, dtype=logsumexp.dtype)
        with torch.autocast(hidden_states.device.type, enabled=False):
            for block in _iter_logit_blocks(hidden_states, targets, weight, bias, ctx.softcap):
                softcap_slope = None if ctx.softcap is None else 1 - (block.logits / ctx.softcap).square()
                # The gradient of logsumexp is the softmax.
                logits_grad = block.logits.sub_(logsumexp).exp_().mul_(logsumexp_grad[:, None])
                logits_grad.scatter_add_(1, block.target_columns, block.has_target * target_grad[:, None])
                if softcap_slope is not None:
                    logits_grad *= softcap_slope
                if bias_grad is not None:
                    bias_grad[block.rows] = logits_grad.sum(0)
                logits_grad = logits_grad.to(hidden_states.dtype)
                if weight_grad is not None:
                    weight_grad[block.rows] = logits_grad.T @ hidden_states
                hidden_grad += logits_grad @ block.weight
        return hidden_grad.to(hidden_states.dtype), None, weight_grad, bias_grad, None
