"""A compiled decoding step: CUDA graphs on a GPU, and fused loops on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import CompileConfig


def compiled_step(device: torch.device | str, **options: Any) -> CompileConfig:
    """Return the settings of a compiled decoding step. On a CPU it needs a C++ compiler.

    Args:
        device: The model's device.
        **options: Overrides for `CompileConfig`.

    Returns:
        The `compile_config` for `Chat`, `Engine`, or `generate` with a static cache.
    """
    cpu_options = {"backend": _compile_to_fused_loops, "mode": None} if torch.device(device).type == "cpu" else {}
    config = CompileConfig(**{"fullgraph": True, "dynamic": False, **cpu_options, **options})
    config._compile_all_devices = True
    return config


def linear_as_sum(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sums = (input[..., None, :].float() * weight.float()).sum(-1)
    return (sums if bias is None else sums + bias).to(input.dtype)


def attention_as_sums(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **_: Any
) -> Tensor:
    """For one query. The heads that share keys are treated as several queries."""
    grouped = query.reshape(len(query), key.shape[1], -1, 1, query.shape[-1]).float()
    scores = (grouped * key[:, :, None].float()).sum(-1) * (scale or query.shape[-1] ** -0.5)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    mixed = (scores.softmax(-1)[..., None] * value[:, :, None].float()).sum(-2)
    return mixed.reshape(*query.shape[:3], -1).to(query.dtype)


def _compile_to_fused_loops(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Inductor hands products and attention to libraries that are built for many rows. For sums it writes loops."""
    for node in graph.graph.nodes:
        if node.target in (linear, scaled_dot_product_attention):
            shape = node.args[0].meta["example_value"].shape
            if shape[0] == shape[-2] == 1:
                node.target = linear_as_sum if node.target is linear else attention_as_sums
    graph.recompile()
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)
