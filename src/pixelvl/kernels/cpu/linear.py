"""Faster linear layers for AMD CPUs. Linear layers dominate the cost of a vision tower and of a decoding step."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh

from pixelvl.utils.devices import has_cpu_bfloat16, is_amd_cpu

_MIN_WEIGHT_ELEMENTS = 1 << 16  # weight elements; below this, the call overhead exceeds the matmul's cost
_HAS_BFLOAT16 = has_cpu_bfloat16()
# Vision MLP class name -> the names of its first linear layer, its activation and its second linear layer.
_GELU_MLP_SUBMODULES = {
    **{
        f"{name}MLP": ("fc1", "activation_fn", "fc2")
        for name in ("Siglip", "Siglip2", "Idefics3Vision", "SmolVLMVision")
    },
    **{f"{name}VisionMLP": ("linear_fc1", "act_fn", "linear_fc2") for name in ("Qwen3VL", "Qwen3_5")},
}


class _RoutedLinear(nn.Linear):
    def forward(self, input: Tensor, gelu: bool = False) -> Tensor:
        """If `gelu` is True, also apply the tanh approximation of GELU. oneDNN fuses it, before rounding."""
        weight = self.weight
        row_count = input.numel() // self.in_features
        if torch.compiler.is_compiling() or not (row_count and _can_use_inference_kernel(input, weight)):
            output = super().forward(input)
        elif row_count == 1 and weight.dtype == torch.bfloat16:
            output = self._forward_without_onednn(input)
        elif row_count == 1 and self.out_features % torch.get_num_threads() == 0:
            output = self._forward_in_shards(input, torch.get_num_threads())
        else:
            post_op: Any = ("gelu", [], "tanh") if gelu else ("none", [], "")
            return torch.ops.mkldnn._linear_pointwise(input.to(weight.dtype).contiguous(), weight, self.bias, *post_op)
        return nn.functional.gelu(output, approximate="tanh") if gelu else output

    def _forward_in_shards(self, input: Tensor, thread_count: int) -> Tensor:
        """Shard the weight by rows. MKL uses one thread for a matrix-vector product, but all for a batch of them."""
        weight_shards = self.weight.view(thread_count, -1, self.in_features)
        columns = input.reshape(1, 1, -1).mT.expand(thread_count, -1, 1)
        output = torch.bmm(weight_shards, columns).view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias

    def _forward_without_onednn(self, input: Tensor) -> Tensor:
        """For one input row, oneDNN's setup takes as long as torch's built-in kernel takes to run."""
        torch._C._set_mkldnn_enabled(False)
        try:
            return super().forward(input)
        finally:
            torch._C._set_mkldnn_enabled(True)


def _can_use_inference_kernel(input: Tensor, weight: Tensor) -> bool:
    """Return whether gradients are off, oneDNN is on, and the matmul is on the CPU in the weight's dtype."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    if not weight.is_cpu or dtype != weight.dtype or torch.is_grad_enabled() or not torch._C._get_mkldnn_enabled():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _HAS_BFLOAT16)


def _forward_fused_mlp(mlp: nn.Module, hidden_states: Tensor) -> Tensor:
    first_linear, activation, second_linear = map(mlp.get_submodule, _GELU_MLP_SUBMODULES[type(mlp).__name__])
    if type(first_linear) is _RoutedLinear:  # an adapter may have wrapped it since
        return second_linear(first_linear(hidden_states, gelu=True))
    return second_linear(activation(first_linear(hidden_states)))


def route_linears(model: nn.Module) -> None:
    """On an AMD CPU, use the faster kernels in `model` whenever gradients are off. Only the rounding changes."""
    if not is_amd_cpu():
        return
    for module in model.modules():
        submodule_names = _GELU_MLP_SUBMODULES.get(type(module).__name__)
        has_tanh_gelu = submodule_names is not None and isinstance(getattr(module, submodule_names[1]), GELUTanh)
        if has_tanh_gelu and "forward" not in vars(module):
            vars(module)["forward"] = MethodType(_forward_fused_mlp, module)
        if type(module) is nn.Linear and type(module.weight) is nn.Parameter:
            weight = module.weight
            if weight.is_cpu and weight.is_contiguous() and weight.numel() >= _MIN_WEIGHT_ELEMENTS:
                module.__class__ = _RoutedLinear
