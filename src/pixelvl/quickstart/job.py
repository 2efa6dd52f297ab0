"""Photographs -> codebook -> UVU -> pre-training -> LoRA -> reload and ask."""

import json
import os
import sys
import time
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

from pixelvl.building import make_codebook, make_uvu
from pixelvl.data.conversations import Conversation
from pixelvl.generation.batches import answer_batch
from pixelvl.generation.chat import Chat
from pixelvl.loading import use_cpu_kernels
from pixelvl.models.tower_cache import TowerCache
from pixelvl.outputs import require_unused
from pixelvl.quickstart.examples import generate_mark_examples, write_crops, write_examples
from pixelvl.quickstart.mark_task import QUADRANTS, QUESTION, parse_quadrant
from pixelvl.training import train
from pixelvl.utils.devices import get_default_device
from pixelvl.utils.photographs import HELD_OUT_PHOTOGRAPHS, TRAINING_PHOTOGRAPHS
from pixelvl.visualization.reconstruction import save_reconstruction
from pixelvl_core.pretrained.loading import load_config
from pixelvl_core.progress_bars import create_progress_bar

# So few rows need more epochs than the recipes give, and LoRA a higher learning rate.
_PRETRAINING_OPTIONS: dict[str, Any] = {
    "num_train_epochs": 2,
    "anchor_tokens": 8,  # the source model generates this many tokens at every step
    "eval_on_start": False,
    # One evaluation, at the last step: during training, the model and its anchor share the tower's features.
    "eval_steps": 0.999,
}
_LORA_OPTIONS: dict[str, Any] = {"num_train_epochs": 4, "learning_rate": 5e-4, "per_device_train_batch_size": 2}
_SINGLE_VIEW_NOTE = (
    "With --no-image-splitting: the source's 17 views of an image would take 17 times as long, and a large dot needs "
    "only one. Keep the splitting for charts, documents and small text."
)
_OPEN_QUESTION = "What animal is this?"
_RECONSTRUCTION_TILES = 4  # each costs a pass through the vision tower
_EVAL_BATCH_SIZE = 16


@dataclass(frozen=True)
class QuickstartConfig:
    """The model and the data sizes. The defaults suit 2 CPU cores, where the vision tower is most of the cost."""

    vlm: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    codebook_size: int = 256
    crop_count: int = 32
    train_row_count: int = 48
    test_row_count: int = 32
    seed: int = 0


def run_quickstart(out: str | os.PathLike[str], config: QuickstartConfig | None = None) -> dict[str, Any]:
    """Fit a codebook, build a UVU, pre-train it, tune an adapter and evaluate all three models.

    Args:
        out: A new or empty directory for the data, the models and the results.
        config: The model and the data sizes. Defaults to `QuickstartConfig()`.

    Returns:
        The contents of `results.json`.
    """
    start_time = time.monotonic()
    out = Path(out)
    config = config or QuickstartConfig()
    require_unused(out)
    load_config(config.vlm)  # without a network, stop before anything is written
    data = out / "data"
    rng = np.random.default_rng(config.seed)

    _print_stage(1, f"Fitting a codebook of {config.codebook_size} patches on {len(TRAINING_PHOTOGRAPHS)} photographs")
    (data / "photographs").mkdir(parents=True)
    for photograph in TRAINING_PHOTOGRAPHS:
        photograph.load().save(data / "photographs" / f"{photograph.name}.png")
    write_crops(data / "crops", TRAINING_PHOTOGRAPHS, config.crop_count, rng)
    write_crops(data / "crops_held_out", HELD_OUT_PHOTOGRAPHS, 2 * len(HELD_OUT_PHOTOGRAPHS), rng)
    write_examples(data / "marks.jsonl", generate_mark_examples(TRAINING_PHOTOGRAPHS, config.train_row_count, rng))
    test_examples = write_examples(
        data / "marks_held_out.jsonl", generate_mark_examples(HELD_OUT_PHOTOGRAPHS, config.test_row_count, rng)
    )
    make_codebook(data / "photographs", config.codebook_size, out / "codebook", seed=config.seed)

    _print_stage(2, f"Making a UVU from {config.vlm}")
    tqdm.write(_SINGLE_VIEW_NOTE, file=sys.stderr)
    make_uvu(out / "uvu", from_vlm=config.vlm, codebook=out / "codebook", do_image_splitting=False)

    _print_stage(
        3, f"Pre-training on {config.crop_count} unlabelled crops: predict each next patch, and keep the answers"
    )
    shared_options: dict[str, Any] = {"save_strategy": "no", "logging_steps": 1 / 6, "seed": config.seed}
    crop_data: dict[str, Any] = {"data": data / "crops", "eval_data": data / "crops_held_out"}
    losses = train(
        "uvu-pretrain",
        model=out / "uvu",
        output_dir=out / "checkpoint",
        **crop_data,
        **_PRETRAINING_OPTIONS,
        **shared_options,
    )
    tiling: dict[str, Any] = {"do_image_splitting": True, "max_tiles": _RECONSTRUCTION_TILES}
    save_reconstruction(out / "checkpoint", HELD_OUT_PHOTOGRAPHS[1].load(), out / "reconstruction.png", **tiling)

    _print_stage(4, "LoRA-tuning: in which quarter of the image is the red dot?")
    train(
        "lora",
        model=out / "checkpoint",
        data=data / "marks.jsonl",
        output_dir=out / "adapter",
        **_LORA_OPTIONS,
        **shared_options,
    )

    _print_stage(5, f"Reloading, and testing on {len(HELD_OUT_PHOTOGRAPHS)} other photographs")
    results = {name: losses[f"eval_{name}"] for name in ("image_loss", "frequency_loss", "drift")}
    results |= _evaluate_models(out, test_examples) | {"seconds": round(time.monotonic() - start_time)}
    (out / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results


def _evaluate_models(out: Path, test_examples: list[tuple[Path, str]]) -> dict[str, Any]:
    """Return the accuracy and the answers of the source model, the pre-trained model and the adapter."""
    results: dict[str, Any] = {"questions": len(test_examples), "chance": 1 / len(QUADRANTS)}
    samples = [{"image": image.relative_to(out).as_posix(), "reference": answer} for image, answer in test_examples]
    cache = TowerCache()  # no stage trained the tower, so all three models share its features
    for stage, name in {"source": "uvu", "before": "checkpoint", "after": "adapter"}.items():
        processor = AutoProcessor.from_pretrained(out / name)
        model = AutoModelForImageTextToText.from_pretrained(out / name).to(get_default_device())
        use_cpu_kernels(model, model.device)
        with model.model.reuse_tower_features(cache):
            for batch in create_progress_bar(list(batched(samples, _EVAL_BATCH_SIZE)), f"Evaluating the {name}"):
                conversations = [_build_conversation(out / sample["image"]) for sample in batch]
                answers = answer_batch(model, processor, conversations, max_new_tokens=16)
                for sample, answer in zip(batch, answers, strict=True):
                    sample[stage] = answer
        correct_count = sum(parse_quadrant(sample[stage]) == parse_quadrant(sample["reference"]) for sample in samples)
        results[f"accuracy_{stage}"] = correct_count / len(samples)
    answer = Chat(model, processor, max_new_tokens=24).ask(_OPEN_QUESTION, [HELD_OUT_PHOTOGRAPHS[0].load()])
    return results | {
        "photograph": HELD_OUT_PHOTOGRAPHS[0].name,
        "question": _OPEN_QUESTION,
        "answer": answer,
        "samples": samples,
    }


def _build_conversation(image_path: Path) -> Conversation:
    content = [{"type": "image", "image": image_path}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}]


def _print_stage(step: int, text: str) -> None:
    tqdm.write(f"\n[{step}/5] {text}", file=sys.stderr)
