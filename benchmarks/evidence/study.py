"""The effect of pixel supervision on tuning with few labels: python study.py DATA OUTPUT [SEED ...]

Every arm starts from SmolVLM-256M with one view per image, and is tuned on the same labels in the same order.
The tasks, arms, seeds and settings were committed before any score existed. Steps with existing outputs are skipped.
"""

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from scipy import stats

from pixelvl.building import make_uvu
from pixelvl.evaluation.intervals import compute_difference_interval
from pixelvl.evaluation.results import read_samples
from pixelvl.evaluation.run import evaluate_data
from pixelvl.loading import load_processor, locate_vlm
from pixelvl.models.tower_cache import TowerCache
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer
from pixelvl.training.model_setup import load_for_training
from pixelvl.training.options.recipes import resolve_recipe
from pixelvl.training.training_data import build_mixture, open_sources
from tasks import Row, TaskFiles, copy_photos, read_rows, write_tasks


class Arm(NamedTuple):
    name: str
    is_pretrained: bool
    tuning_options: dict[str, Any]


SEEDS = (42, 43, 44)
PRETRAINING_OPTIONS = {"num_train_epochs": 1}
TUNING_OPTIONS = {"num_train_epochs": 1, "learning_rate": 5e-4, "per_device_train_batch_size": 2}
# UVU* has no image loss. Its only loss on unlabelled images would be the anchor, which is zero for the source model, so
# its pre-training would change no weight and is skipped. The last arm is the one that the others are compared with.
ARMS = (Arm("UVU*", False, {}), Arm("UVU* with the skip", False, {"pixel_skip": True}), Arm("UVU", True, {}))
EVAL_OPTIONS = {
    "rules": {"scorer": "exact", "max_new_tokens": 3},
    "boxes": {"scorer": "boxes", "max_new_tokens": 32},
    "charts": {"scorer": "relaxed", "max_new_tokens": 10},
}
TOWER_CACHE = TowerCache(8 << 30)  # no run trains the tower, so all runs share its features


def train_model(recipe: str, model_path: Path, data: Path, output_directory: Path, **options: Any) -> PixelSFTTrainer:
    """Train with `TOWER_CACHE`, and return the trainer without saving its model."""
    location, processor = locate_vlm(model_path), load_processor(model_path)
    settings = resolve_recipe(recipe, options | {"save_strategy": "no", "bf16": True}, location.config)
    args = PixelSFTConfig(str(output_directory), **settings)
    args.configure_for_model(processor, location.config)
    validator = args.build_validator(processor, location.config)
    mixture, _ = build_mixture(open_sources([data], args), validator, args)
    model = load_for_training(location, args, processor)
    trainer = PixelSFTTrainer(model, args, processing_class=processor, train_dataset=mixture)
    with trainer.vlm.reuse_tower_features(TOWER_CACHE):
        trainer.train()
    return trainer


def evaluate_tasks(trainer: PixelSFTTrainer, held_out: dict[str, Path], run_directory: Path) -> None:
    model = trainer.model.merge_and_unload()
    with model.model.reuse_tower_features(TOWER_CACHE), torch.autocast(model.device.type, torch.bfloat16):
        for task, path in held_out.items():
            if not (run_directory / task / "results.json").exists():
                options = {"batch_size": 32, **EVAL_OPTIONS[task]}
                evaluate_data((model, trainer.processing_class), path, run_directory / task, **options)


def run_seed(seed: int, output_directory: Path, photos: Path, task_files: TaskFiles) -> None:
    source, pretrained = output_directory / "source", output_directory / f"pretrained-{seed}"
    for arm_index, arm in enumerate(ARMS):
        run_directory = output_directory / f"arm-{arm_index}-seed-{seed}"
        if (run_directory / "charts/results.json").exists():
            continue
        if arm.is_pretrained and not (pretrained / "config.json").exists():
            train_model("uvu-pretrain", source, photos, pretrained, seed=seed, **PRETRAINING_OPTIONS).save_model()
        model_path = pretrained if arm.is_pretrained else source
        options = TUNING_OPTIONS | arm.tuning_options
        trainer = train_model("lora", model_path, task_files.labels, run_directory, seed=seed, **options)
        evaluate_tasks(trainer, task_files.held_out, run_directory)

    angles_directory = output_directory / f"angles-{seed}"
    if not (angles_directory / "losses.png").exists():
        options = {"seed": seed, "gradient_angle_steps": 1, "max_steps": 5}
        train_model("uvu-pretrain", pretrained, task_files.captions, angles_directory, **options)


def format_difference(first_runs: list[list[Row]], second_runs: list[list[Row]]) -> str:
    """Format the second arm's accuracy minus the first's, with 95% intervals over images and over seeds.

    Each argument has one list of scored samples for each seed.
    """
    differences = [  # [seed][row]
        [second["score"] - first["score"] for first, second in zip(first_run, second_run, strict=True)]
        for first_run, second_run in zip(first_runs, second_runs, strict=True)
    ]
    row_means = [fmean(values) for values in zip(*differences, strict=True)]
    low, high = compute_difference_interval(row_means, [sample["group"] for sample in first_runs[0]])
    seed_means = [fmean(values) for values in differences]
    mean = fmean(seed_means)
    half_width = stats.t.ppf(0.975, len(seed_means) - 1) * stdev(seed_means) / math.sqrt(len(seed_means))
    return f"{mean:+.1%} ({low:+.1%} to {high:+.1%}; {mean - half_width:+.1%} to {mean + half_width:+.1%})"


def format_category_accuracies(runs: list[list[Row]]) -> str:
    samples = [sample for run in runs for sample in run]
    cells = []
    for category in sorted({sample["category"] for sample in samples} - {None}):
        accuracy = fmean(sample["score"] for sample in samples if sample["category"] == category)
        cells.append(f"{category} {accuracy:.0%}")
    return ", ".join(cells)


def print_report(output_directory: Path) -> None:
    for task in EVAL_OPTIONS:
        runs_by_arm = [
            [read_samples(output_directory / f"arm-{arm_index}-seed-{seed}" / task) for seed in SEEDS]
            for arm_index in range(len(ARMS))
        ]
        print(f"{task}, {len(runs_by_arm[0][0])} rows")
        for arm, runs in zip(ARMS, runs_by_arm, strict=True):
            accuracies = [fmean(sample["score"] for sample in run) for run in runs]
            cells = [
                arm.name,
                f"{fmean(accuracies):.1%}",
                ", ".join(f"{accuracy:.1%}" for accuracy in accuracies),
                "" if arm is ARMS[-1] else f"UVU minus this arm: {format_difference(runs, runs_by_arm[-1])}",
                format_category_accuracies(runs),
            ]
            print("|", " | ".join(cells), "|")
    logs = [read_rows(output_directory / f"angles-{seed}/metrics.jsonl") for seed in SEEDS]
    for name in ("angle_embeddings", "angle_middle", "angle_output"):
        print(name, [round(fmean(entry[name] for entry in log if name in entry), 1) for log in logs])


def main(data_directory: Path, output_directory: Path, seeds: list[int]) -> None:
    """Run `seeds`, which several processes may divide. The report is printed only by a call with all of `SEEDS`."""
    with redirect_stdout(sys.stderr):
        photos, _ = copy_photos(data_directory, output_directory)
        task_files = write_tasks(data_directory, output_directory)
        source = output_directory / "source"
        if not source.exists():
            make_uvu(source, from_vlm="HuggingFaceTB/SmolVLM-256M-Instruct", do_image_splitting=False)
        for seed in seeds:
            run_seed(seed, output_directory, photos, task_files)
    if seeds == list(SEEDS):
        print_report(output_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), [int(seed) for seed in sys.argv[3:] or SEEDS])
