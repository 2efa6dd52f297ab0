"""Times the codebook search, a training step and decoding against baselines, with random weights."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.liger import apply_liger_kernel

from modeling_haplovl import HaploVLConfig
from modeling_uvu import UVUConfig
from pixelvl.generation.compiling import compiled_step
from pixelvl.models.batches import Batch
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.selftest.tiny_models import LAYERS
from pixelvl_core.attention.segmented_sdpa import disable_cudnn_attention
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.tensor_transfer import to_device
from tokenization_pixel import PixelCodebook

BenchmarkRow = tuple[str, str, str, str]  # workload, method, items per second, speed relative to the first method

_QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
_TINY_TEXT = LAYERS | {"num_key_value_heads": 2}


def benchmark_search(device: torch.device) -> Iterator[BenchmarkRow]:
    """Yield the throughputs of the exact search and of a brute-force matrix product on `device`."""
    device = device if device.type == "cuda" else torch.device("cpu")
    codeword_count, patch_count = (200_000, 32_768) if device.type == "cuda" else (2048, 512)
    codewords, patches = _create_patches(codeword_count, device), _create_patches(patch_count, device)
    vectors = (codewords.flatten(1) / 128 - 1).to(torch.float16 if device.type == "cuda" else torch.float32)
    squared_norms = vectors.square().sum(1)

    def search_brute_force() -> None:
        for batch in patches.split(2048):
            queries = (batch.flatten(1) / 128 - 1).to(vectors.dtype)
            torch.addmm(squared_norms, queries, vectors.T, alpha=-2).argmin(1)

    search_exact = partial(PixelCodebook.from_codewords(codewords).to(device).encode_patches, patches)
    methods = {"Brute force, inexact": search_brute_force, "PixelVL, exact": search_exact}
    yield from _time_methods(f"Patches, K = {len(codewords):,}", len(patches), methods, device)


def benchmark_training(device: torch.device) -> Iterator[BenchmarkRow]:
    """Yield training throughputs on `device`, for UVU-3B with a frozen tower and as many layers as fit in memory."""
    is_cuda = device.type == "cuda"
    if is_cuda:
        text_config = UVUConfig().text_config.to_dict()
        text_config.pop("layer_types", None)
        text_config["num_hidden_layers"] = int(np.clip((_get_gpu_memory_gb(device) - 40) / 1.3, 2, 36))
        options: dict[str, Any] = {"text_config": text_config, "codebook_size": 200_000}
    else:
        options = {
            "vision_config": LAYERS | {"vision_use_head": False},
            "text_config": _TINY_TEXT | {"vocab_size": 2000},
            "codebook_size": 64,
        }
    config = UVUConfig(**options, image_token_id=1999, tie_word_embeddings=True)
    with device:
        model = AutoModelForImageTextToText.from_config(config).train()
    model.model.vision_tower.requires_grad_(False)
    model.activation_checkpointing_enable()
    model.disable_input_require_grads()  # otherwise the frozen tower would get a backward pass
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 2e-5, fused=True)
    batch = _create_padded_batch(config, 8192 if is_cuda else 1024, 256 if is_cuda else 4)

    vlm = VisionLanguageModel(model, cast(Any, None))  # the batch is synthetic, so there is no processor
    packed = Batch.from_dict(batch).pack()

    def compute_stock_loss() -> Tensor:
        inputs = {name: to_device(value, device) for name, value in batch.items() if name != "pixel_labels"}
        labels = inputs.pop("labels")
        return cross_entropy(model(**inputs, use_cache=False).logits.flatten(0, 1), labels.roll(-1, 1).flatten())

    def run_step(compute_loss: Callable[[], Tensor]) -> None:
        with disable_cudnn_attention(device):
            with torch.autocast(device.type, torch.bfloat16):
                loss = compute_loss()
            loss.backward()
        optimizer.step()
        model.zero_grad()

    methods = {
        "Padded, with full logits": partial(run_step, compute_stock_loss),
        "Packed": partial(run_step, lambda: vlm.compute_loss(replace(packed, pixel_labels=None)).loss),
        "Packed, with pixel supervision": partial(run_step, lambda: vlm.compute_loss(packed).loss),
    }
    workload = f"Training tokens, {config.text_config.num_hidden_layers} layers"
    token_count = int(batch["attention_mask"].sum())
    yield from _time_methods(workload, token_count, methods, device)
    if is_cuda and find_spec("liger_kernel"):
        apply_liger_kernel(model.model.language_model, {"fused_linear_cross_entropy": False})
        yield from _time_methods(workload, token_count, {"Packed, with Liger's layers": methods["Packed"]}, device)


def benchmark_decoding(device: torch.device) -> Iterator[BenchmarkRow]:
    """Yield decoding throughputs on `device`, for HaploVL-7B with as many layers as fit in memory.

    The baseline is the memory bandwidth: the rate at which a sum reads as many bytes as a decoding step does.
    """
    is_cuda = device.type == "cuda"
    if is_cuda:
        layer_count = int(np.clip((_get_gpu_memory_gb(device) - 6) / 0.5, 2, 28))
        text_sizes = _QWEN_7B | {"vocab_size": 152_064, "num_hidden_layers": layer_count}
        pre_config, token_count = None, 128
    else:
        text_sizes = _TINY_TEXT
        pre_config, token_count = LAYERS | {"num_key_value_heads": 4}, 8
    with device:
        config = HaploVLConfig(text_config=AutoConfig.for_model("qwen2", **text_sizes), pre_config=pre_config)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    bytes_per_token = model_bytes - model.get_input_embeddings().weight.nbytes
    head_weight = model.lm_head.weight.detach()

    def read_weights() -> None:
        for _ in range(token_count * bytes_per_token // head_weight.nbytes):
            head_weight.sum()

    prompt = torch.arange(1000, 1032, device=device)[None]
    generate = partial(model.generate, prompt, min_new_tokens=token_count, max_new_tokens=token_count)
    methods = {"Memory bandwidth limit": read_weights, "`generate`": generate}
    if is_cuda:
        methods["Compiled"] = partial(
            generate, cache_implementation="static", max_cache_len=256, compile_config=compiled_step(device)
        )
    workload = f"Decoded tokens, {config.text_config.num_hidden_layers} layers"
    yield from _time_methods(workload, token_count, methods, device)


def format_exception(exception: Exception, max_length: int) -> str:
    """Return the type of `exception`, and at most `max_length` characters of its message, on one line."""
    message = " ".join(str(exception).split())
    return f"{type(exception).__name__}: {message[:max_length]}"


def _time_methods(
    workload: str, item_count: int, methods: dict[str, Any], device: torch.device
) -> Iterator[BenchmarkRow]:
    """Time each method's third call, when graphs are compiled and recorded. The first method is the baseline."""
    baseline_rate, device_module = None, torch.get_device_module(device)
    for index, (name, method) in enumerate(methods.items()):
        try:
            for _ in range(3):
                device_module.synchronize()
                start_time = time.perf_counter()
                method()
                device_module.synchronize()
        except Exception as exception:  # report it, and time the other methods
            yield workload, name, format_exception(exception, max_length=80), ""
            continue
        rate = item_count / (time.perf_counter() - start_time)
        yield workload, name, f"{rate:,.0f}", f"{rate / baseline_rate:.2f}x" if baseline_rate else ""
        if index == 0:
            baseline_rate = rate


def _get_gpu_memory_gb(device: torch.device) -> float:
    torch.cuda.empty_cache()
    _, total_bytes = torch.cuda.mem_get_info(device)
    return total_bytes / 1e9


def _create_patches(count: int, device: torch.device) -> Tensor:
    """Return random patches whose amplitude falls with frequency, as in photographs. Rounds `count` down to chunks."""
    chunk_size, chunks = 512, []
    for _ in range(count // chunk_size):
        octaves = [
            interpolate(torch.randn(chunk_size, 3, side, side, device=device), 32, mode="bilinear") * 40 / side
            for side in (1, 2, 4, 8, 16, 32)
        ]
        pixels = (128 + torch.stack(octaves).sum(0)).clamp(0, 255).byte()
        chunks.append(pixels.permute(0, 2, 3, 1).contiguous())
    return torch.cat(chunks)


def _create_padded_batch(config: UVUConfig, max_tokens: int, image_tokens: int) -> dict[str, Tensor]:
    """Return rows of one image and text of log-normal length, whose second half is the answer."""
    sampled_lengths = image_tokens + 2 + np.random.default_rng(0).lognormal(5.3, 1, 999).clip(8, 3000).astype(int)
    lengths = torch.from_numpy(sampled_lengths[sampled_lengths.cumsum() <= max_tokens])[:, None]
    positions = torch.arange(int(lengths.max()))
    grid_side = int(image_tokens**0.5) * 2
    input_ids = torch.randint(1000, (len(lengths), len(positions)))
    input_ids[:, 1 : image_tokens + 1] = config.image_token_id
    is_token = positions < lengths
    is_answer = is_token & (positions > (lengths + image_tokens) // 2)
    has_code = (input_ids == config.image_token_id) & (positions % 2 == 0)
    return {
        "input_ids": input_ids,
        "attention_mask": is_token.long(),
        "labels": input_ids.where(is_answer, IGNORE_INDEX),
        "pixel_labels": torch.randint_like(input_ids, config.codebook_size).where(has_code, IGNORE_INDEX),
        "pixel_values": torch.randn(len(input_ids) * grid_side**2, 768),
        "image_grid_thw": torch.tensor([[1, grid_side, grid_side]] * len(input_ids)),
    }
