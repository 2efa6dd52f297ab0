"""HaploVL's three stages on pretrained backbones, with held-out metrics: python stages.py COCO OUTPUT [--bf16]

The models are saved in OUTPUT. A stage whose metrics exist there is skipped.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import torch

from coco_rows import build_caption_rows, build_instruction_rows
from pixelvl.building import make_haplovl
from pixelvl.loading import load_model, load_processor
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train

HELD_OUT_IMAGE_COUNT = 64
HARDWARE_OPTIONS = {"bf16": "--bf16" in sys.argv, "use_cpu": not torch.cuda.is_available()}
STAGE_OPTIONS = {"eval_strategy": "steps", "eval_steps": 0.25, "save_strategy": "no", **HARDWARE_OPTIONS}
DISTILLATION_METRICS = ["teacher_cosine", "current_token_accuracy", "feature_loss", "current_token_loss", "temperature"]


def run_stage(recipe: str, model_path: Path, run_directory: Path, metric_names: list[str], **options: Any) -> Path:
    """Train into `run_directory`, print the held-out `metric_names` at each evaluation, and return the directory."""
    metrics_path = run_directory / "metrics.jsonl"
    if not metrics_path.exists():
        with redirect_stdout(sys.stderr):
            train(recipe, model=model_path, output_dir=run_directory, **STAGE_OPTIONS, **options)
    log = [json.loads(line) for line in metrics_path.read_text().splitlines()]
    evaluations = [entry for entry in log if "eval_loss" in entry]
    minutes = next(entry["train_runtime"] for entry in log if "train_runtime" in entry) / 60
    print(f"{run_directory.name}: {minutes:.0f} min, at steps {[entry['step'] for entry in evaluations]}")
    for name in metric_names:
        print(f"| {name} |", *(f"{entry['eval_' + name]:.3f} |" for entry in evaluations), flush=True)
    return run_directory


def compute_mismatched_loss(model_path: Path, rows: datasets.Dataset) -> float:
    """Return the text loss when each row has the next row's images. It rises only if the model uses the image."""
    images = list(rows["images"])
    mismatched_rows = rows.remove_columns("images").add_column("images", images[1:] + images[:1])
    args = PixelSFTConfig(model_path, **HARDWARE_OPTIONS)
    with redirect_stdout(sys.stderr):
        model, processor = load_model(model_path), load_processor(model_path)
        trainer = PixelSFTTrainer(model, args, processing_class=processor, train_dataset=rows)
        return trainer.evaluate(mismatched_rows)["eval_text_loss"]


def main(coco_directory: Path, output_directory: Path) -> None:
    initial = output_directory / "start"
    if not initial.exists():
        make_haplovl(initial, vision="google/siglip-base-patch16-224", llm="HuggingFaceTB/SmolLM2-135M-Instruct")
    captions = {
        "data": build_caption_rows(coco_directory, "train", 5),
        "eval_data": build_caption_rows(coco_directory, "val", 1, HELD_OUT_IMAGE_COUNT),
    }
    instructions = {
        "data": build_instruction_rows(coco_directory, "train", 3),
        "eval_data": build_instruction_rows(coco_directory, "val", 1, HELD_OUT_IMAGE_COUNT),
    }
    distilled = run_stage("haplovl-distill", initial, output_directory / "distilled", DISTILLATION_METRICS, **captions)
    aligned = run_stage("haplovl-align", distilled, output_directory / "aligned", ["text_loss"], **captions)
    for recipe in ("sft", "lora"):
        tuned = run_stage(recipe, aligned, output_directory / recipe, ["text_loss"], **instructions, num_train_epochs=1)
        print(f"With mismatched images: {compute_mismatched_loss(tuned, instructions['eval_data']):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
