"""Each check runs one code path on the device, and returns its error relative to float32 on the CPU."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import datasets
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers.utils import is_flash_attn_2_available

from pixelvl.building import make_haplovl, make_uvu
from pixelvl.generation.batches import answer_batch
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference
from pixelvl.selftest.tiny_models import LAYERS, create_colour_rows, create_image, save_llm, save_qwen3_vl, save_tower
from pixelvl.training import train
from pixelvl.utils.devices import get_search_device
from pixelvl.utils.extras import import_bitsandbytes
from pixelvl_core.media.patches import to_patches
from tokenization_pixel import PixelCodebook

MODEL_NAMES = ("UVU", "HaploVL", "Qwen3-VL")
# Relative L2 errors of a weight update. A GPU's convolutions use TF32, and QLoRA also quantizes its scales.
_FLOAT32_TOLERANCE = 5e-3
_BFLOAT16_TOLERANCE = 0.15
_QLORA_TOLERANCE = 0.25
_LAYER_SIZES = LAYERS | {"hidden_size": 64, "intermediate_size": 128}  # GPU kernels need a head dimension of 16
_STEP_OPTIONS: dict[str, Any] = {
    "optim": "sgd",
    "learning_rate": 0.03,
    "warmup_steps": 0,
    "max_grad_norm": 0,
    "max_steps": 1,
    "bf16": False,
    "per_device_train_batch_size": 4,
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_strategy": "no",
}
_REFERENCE_OPTIONS = {"use_cpu": True, "packing": False, "attn_implementation": "eager", "tower_cache_gb": 0}
_ANSWER_TOKENS = 8


class Check(NamedTuple):
    """One row of the report. It passes if `compute_error()` is at most `tolerance`."""

    name: str
    compute_error: Callable[[], float]
    tolerance: float
    missing_requirement: str | None = None  # if set, the check is skipped


@dataclass(frozen=True)
class CheckSuite:
    """An iterable of all the checks.

    Args:
        directory: Where the checks save their models and runs.
        device: The device under test.
    """

    directory: Path
    device: torch.device

    def __iter__(self) -> Iterator[Check]:
        yield Check("Exact search, fraction of wrong codes", self._compute_search_error, 0)
        for model_name in MODEL_NAMES:
            yield from self._create_model_checks(model_name)

        is_cuda = self.device.type == "cuda"
        if self.device.type == "cpu":
            missing_compiler = None if shutil.which("c++") else "a C++ compiler"
        else:
            missing_compiler = None if is_cuda else "a CUDA GPU"
        for model_name in MODEL_NAMES[:2] if is_cuda else MODEL_NAMES[:1]:
            compute_error = partial(self._compute_answer_error, model_name, compile=True)
            yield Check(f"{model_name}: fraction of different answers, compiled", compute_error, 0, missing_compiler)

    def _create_model_checks(self, model_name: str) -> Iterator[Check]:
        is_cuda = self.device.type == "cuda"
        has_bf16 = self.device.type == "cpu" or (is_cuda and torch.cuda.is_bf16_supported(including_emulation=False))
        missing_bf16 = None if has_bf16 else "bfloat16"
        missing_cuda = None if is_cuda else "a CUDA GPU"
        missing_flash = missing_bf16 or missing_cuda or (None if is_flash_attn_2_available() else "flash-attn")
        missing_qlora = None if find_spec("bitsandbytes") else "the extra `qlora`"

        def create_check(
            name: str, tolerance: float, missing: str | None = None, recipe: str = "uvu-pretrain", **options: Any
        ) -> Check:
            compute_error = partial(self._compute_update_error, model_name, recipe, **options)
            return Check(f"{model_name}: {name}", compute_error, tolerance, missing)

        yield create_check("padded step, SDPA", _FLOAT32_TOLERANCE, packing=False)
        yield create_check("packed step, SDPA", _FLOAT32_TOLERANCE)
        for backend, missing in (("eager", None), ("flex_attention", missing_cuda)):
            yield create_check(f"packed step, {backend}", _FLOAT32_TOLERANCE, missing, attn_implementation=backend)
        if model_name != "HaploVL":  # FlashAttention cannot express its mask
            backend = "flash_attention_2"
            yield create_check(
                f"packed step, {backend}", _BFLOAT16_TOLERANCE, missing_flash, attn_implementation=backend, bf16=True
            )
        yield create_check("packed step, bfloat16", _BFLOAT16_TOLERANCE, missing_bf16, bf16=True)
        yield create_check("unlabelled images", _FLOAT32_TOLERANCE, labelled=False)
        yield create_check("LoRA", _BFLOAT16_TOLERANCE, recipe="lora", bf16=has_bf16)
        yield create_check("QLoRA", _QLORA_TOLERANCE, missing_qlora, recipe="lora", bf16=has_bf16, load_in_4bit=True)
        yield Check(f"{model_name}: fraction of different answers", partial(self._compute_answer_error, model_name), 0)

    def _compute_search_error(self) -> float:
        """Return the fraction of patches whose code differs from that of a brute-force search in float64."""
        codewords = _create_patches(image_count=64, seed=0)
        noise = torch.randint(256, (64, *codewords.shape[1:]), generator=torch.Generator().manual_seed(0)).byte()
        patches = torch.cat([_create_patches(image_count=8, seed=99), _create_patches(image_count=1, seed=0), noise])
        patch_vectors, codeword_vectors = patches.flatten(1).double(), codewords.flatten(1).double()
        expected = (codeword_vectors.square().sum(1) - 2 * patch_vectors @ codeword_vectors.T).argmin(1)
        actual = PixelCodebook.from_codewords(codewords).to(get_search_device()).encode_patches(patches)
        return float((actual != expected).float().mean())

    def _compute_update_error(self, model_name: str, recipe: str, labelled: bool = True, **options: Any) -> float:
        """Return the relative L2 error of one training step's weight update."""
        compute_update = partial(_compute_update, self.directory, model_name, recipe, labelled)
        expected = compute_update(**_REFERENCE_OPTIONS)
        actual = compute_update(use_cpu=self.device.type == "cpu", **options)
        return float((actual - expected).norm() / expected.norm())

    def _compute_answer_error(self, model_name: str, compile: bool = False) -> float:
        """Return the fraction of answers, from `Chat` and from a batch, that differ from unbatched ones on the CPU."""
        checkpoint = _create_checkpoint(self.directory, model_name, "uvu-pretrain")
        image, questions = create_image(), ("Red?", "What colour is it?")
        conversations = [
            [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]
            for question in questions
        ]
        cpu_model, cpu_processor = load_for_inference(checkpoint, "float32", "cpu")
        expected = [
            answer_batch(cpu_model, cpu_processor, [conversation], max_new_tokens=_ANSWER_TOKENS)[0]
            for conversation in conversations
        ]
        model, processor = load_for_inference(checkpoint, "float32", self.device)
        actual = answer_batch(model, processor, conversations, max_new_tokens=_ANSWER_TOKENS)
        actual[0] = Chat(model, processor, max_new_tokens=_ANSWER_TOKENS, compile=compile).ask(questions[0], [image])
        mismatch_count = sum(answer != reference for answer, reference in zip(actual, expected, strict=True))
        return mismatch_count / len(conversations)


def _create_patches(image_count: int, seed: int) -> Tensor:
    images = (create_image(256, 256, seed + index) for index in range(image_count))
    return torch.cat([to_patches(pil_to_tensor(image)).flatten(0, 1) for image in images])


def _train_one_step(directory: Path, model: Path, recipe: str, labelled: bool = True, **options: Any) -> Path:
    rows = create_colour_rows(4)
    options = _STEP_OPTIONS | options
    if not labelled:
        rows = [{"images": row["images"]} for row in rows]
        options["anchor_tokens"] = _ANSWER_TOKENS
    output_directory = Path(mkdtemp(dir=directory))
    train(recipe, model=model, data=datasets.Dataset.from_list(rows), output_dir=output_directory, **options)
    return output_directory


@cache
def _create_checkpoint(directory: Path, model_name: str, recipe: str) -> Path:
    """Train one step on the CPU, so that all checks start from the same codebook, pixel head and adapter."""
    options: dict[str, Any] = {} if recipe == "lora" else {"codebook_size": 8}
    return _train_one_step(directory, _create_model(directory, model_name), recipe, use_cpu=True, **options)


@cache
def _create_model(directory: Path, model_name: str) -> Path:
    output_directory = directory / model_name
    if model_name == "Qwen3-VL":
        save_qwen3_vl(output_directory, _LAYER_SIZES)
    else:
        tower_type = "siglip2" if model_name == "UVU" else "siglip"
        vision = save_tower(directory / f"{model_name}-tower", tower_type, _LAYER_SIZES)
        llm = save_llm(directory / f"{model_name}-llm", layers=_LAYER_SIZES)
        if model_name == "UVU":
            make_uvu(output_directory, vision=vision, llm=llm)
        else:
            make_haplovl(output_directory, vision=vision, llm=llm)
    if find_spec("bitsandbytes"):
        _round_weights_to_nf4(output_directory / "model.safetensors")
    return output_directory


def _round_weights_to_nf4(weights_file: Path) -> None:
    """Make quantization nearly lossless, so that QLoRA's update must match LoRA's."""
    import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = load_file(weights_file)
    for name, weight in weights.items():
        if "language_model" in name and name.endswith("proj.weight"):
            weights[name] = dequantize_4bit(*quantize_4bit(weight, quant_type="nf4"))
    save_file({name: weight.clone() for name, weight in weights.items()}, weights_file, {"format": "pt"})


@cache
def _compute_update(directory: Path, model_name: str, recipe: str, labelled: bool, **options: Any) -> Tensor:
    """Return the change in the weights from one step of SGD, as one vector."""
    checkpoint = _create_checkpoint(directory, model_name, recipe)
    trained = _train_one_step(directory, checkpoint, recipe, labelled, **options)
    before, after = (load_file(next(path.glob("*model.safetensors"))) for path in (checkpoint, trained))
    return torch.cat([(after[name].float() - weight.float()).flatten() for name, weight in before.items()])
