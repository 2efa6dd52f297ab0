import copy
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import SiglipVisionConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.siglip.modeling_siglip import SiglipMLP

from pixelvl.cli.main import main
from pixelvl.generation.compiling import attention_as_sums, linear_as_sum
from pixelvl.kernels.cpu import linear as cpu_linear
from pixelvl.kernels.cpu.attention import tiled_attention_forward
from pixelvl.kernels.cpu.int8 import Int8Linear
from pixelvl.loading import create_probe_inputs, load_for_inference


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 300), (300,), (2, 5, 300), (0, 300)])
@pytest.mark.parametrize("bias", [True, False])
def test_routed_linear_matches_float64(monkeypatch, dtype, shape, bias):
    monkeypatch.setattr(cpu_linear, "is_amd_cpu", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    layer, values = nn.Linear(300, 256, bias=bias, dtype=dtype), torch.randn(shape, dtype=dtype)
    expected = values.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    cpu_linear.route_linears(layer)
    with torch.no_grad():
        assert type(layer) is not nn.Linear
        for result in (layer(values), linear_as_sum(values, layer.weight, layer.bias)):
            assert result.dtype == dtype
            torch.testing.assert_close(result.double(), expected, atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)
    assert torch.backends.mkldnn.enabled
    layer(values).sum().backward()  # with gradients, the layer uses `nn.Linear.forward`
    torch.testing.assert_close(layer.weight.grad[0], values.reshape(-1, 300).sum(0))


@pytest.mark.parametrize("mask", [None, torch.tensor([True, True, False, True, False]), torch.linspace(-2, 2, 5)])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_attention_as_sums_matches_sdpa(mask, key_heads):
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 4, 1, 8), *torch.randn(2, 1, key_heads, 5, 8)
    options = {"attn_mask": mask if mask is None else mask[None, None, None], "scale": 0.3, "enable_gqa": True}
    expected = nn.functional.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(attention_as_sums(query, key, value, **options), expected)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs AVX-512 with bfloat16")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("query_length", "key_length", "head_count", "key_head_count", "width", "is_causal"),
    [(128, 128, 4, 4, 64, False), (193, 193, 9, 3, 64, True), (70, 257, 7, 7, 72, False), (65, 65, 4, 1, 128, True)],
)
def test_tiled_attention_and_gradients_are_as_accurate_as_sdpa(
    query_length, key_length, head_count, key_head_count, width, is_causal
):
    torch.manual_seed(0)
    module = SimpleNamespace(is_causal=is_causal, num_key_value_groups=head_count // key_head_count)
    shapes = ((query_length, head_count), (key_length, key_head_count), (key_length, key_head_count))
    inputs = [(2 * torch.randn(2, *shape, width)).bfloat16().transpose(1, 2).requires_grad_() for shape in shapes]
    output_grad = torch.randn(2, query_length, head_count, width).bfloat16()

    def compute_output_and_grads(function, inputs):
        output = function(module, *inputs, None, scaling=0.2)[0]
        return output, *torch.autograd.grad(output, inputs, output_grad.to(output.dtype))

    float64_results = compute_output_and_grads(sdpa_attention_forward, [tensor.double() for tensor in inputs])
    tiled_results = compute_output_and_grads(tiled_attention_forward, inputs)
    sdpa_results = compute_output_and_grads(sdpa_attention_forward, inputs)
    assert "_TiledAttention" in tiled_results[0].grad_fn.name()
    for tiled_result, sdpa_result, expected in zip(tiled_results, sdpa_results, float64_results, strict=True):
        assert (tiled_result - expected).norm() < 1.1 * (sdpa_result - expected).norm() < 0.02 * expected.norm()
    inputs[1].data[0, 0, 5] = torch.nan
    assert tiled_attention_forward(module, *inputs, None)[0].isnan().any()


def test_fused_mlp_matches_stock_mlp_with_and_without_adapter(monkeypatch):
    monkeypatch.setattr(cpu_linear, "is_amd_cpu", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    stock, values = SiglipMLP(SiglipVisionConfig(hidden_size=256, intermediate_size=256)), torch.randn(2, 9, 256)
    routed = copy.deepcopy(stock)
    cpu_linear.route_linears(routed)
    assert "forward" in vars(routed)
    for use_adapter in (False, True):
        for mlp in (stock, routed) if use_adapter else ():
            torch.manual_seed(0)
            inject_adapter_in_model(LoraConfig(target_modules=["fc1"], init_lora_weights=False), mlp)
        with torch.no_grad():
            torch.testing.assert_close(routed(values), stock(values))


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_int8_linear_error_is_within_quantization_bound(rows):
    torch.manual_seed(0)
    layer, values = nn.Linear(96, 50), torch.randn(1, rows, 96)
    max_error = values.abs().sum(2, keepdim=True) * layer.weight.abs().amax(1) / 254
    assert ((Int8Linear(layer)(values) - layer(values)).abs() <= max_error).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_adapter_logits_are_close_to_unquantized(tuned_dirs, capsys, dtype):
    (model, processor), (unquantized, _) = (
        load_for_inference(tuned_dirs[1], dtype, int8=int8) for int8 in (True, False)
    )
    assert isinstance(model.lm_head, Int8Linear)
    with torch.no_grad():
        actual, expected = (
            variant(**create_probe_inputs(processor)).logits.float() for variant in (model, unquantized)
        )
    assert 0 < (actual - expected).norm() < 0.05 * expected.norm()
    assert main(["chat", str(tuned_dirs[1]), "--int8", "--prompt=Hi", "--max-new-tokens=2"]) == 0
