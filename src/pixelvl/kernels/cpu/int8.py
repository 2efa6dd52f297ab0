"""Linear layers with 8-bit weights, which halve the memory traffic per generated token."""

import torch
from torch import Tensor, nn

_MAX_KERNEL_ROWS = 8  # for larger inputs, dequantizing the weight is faster than torch's int8 kernel
_KERNEL_ALIGNMENT = 32  # the kernel requires `in_features` to be a multiple of this


class Int8Linear(nn.Module):
    """A weight-only int8 quantization of `layer`, with one scale per output channel."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach().float()
        self.scales = nn.Buffer((weight.abs().amax(1) / 127).clamp(min=1e-12).to(layer.weight.dtype))
        self.quantized_weight = nn.Buffer((weight / self.scales[:, None]).round().clamp(-127, 127).to(torch.int8))
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        if 0 < len(rows) <= _MAX_KERNEL_ROWS:
            output = torch._weight_int8pack_mm(rows, self.quantized_weight, self.scales)
        else:
            output = nn.functional.linear(rows, self.quantized_weight.to(rows.dtype)) * self.scales
        output = output.view(*input.shape[:-1], len(self.quantized_weight))
        return output if self.bias is None else output + self.bias


def quantize_linears(model: nn.Module, paths: list[str]) -> None:
    """Replace each `nn.Linear` at or below the submodule `paths` with an `Int8Linear`, except LoRA layers."""
    prefixes = tuple(f"{path}." for path in paths)
    for name, layer in list(model.named_modules()):
        is_selected = f"{name}.".startswith(prefixes) and "lora_" not in name
        if is_selected and type(layer) is nn.Linear and layer.in_features % _KERNEL_ALIGNMENT == 0:
            model.set_submodule(name, Int8Linear(layer))
