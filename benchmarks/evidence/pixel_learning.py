"""Image loss and answer drift under pixel supervision: python pixel_learning.py DATA OUTPUT [VARIANT ...]

Each variant is one `pixelvl train uvu-pretrain` run of two epochs, from SmolVLM-256M with one view per image.
"""

import subprocess
import sys
import time
from pathlib import Path

from pixelvl.building import make_haplovl, make_uvu
from pixelvl.evaluation.comparison import compare_runs
from pixelvl.evaluation.run import evaluate_data
from pixelvl.evaluation.tables import format_interval
from tasks import copy_photos, read_pope_rows, read_rows, write_rows

SOURCE_OPTIONS = {"from_vlm": "HuggingFaceTB/SmolVLM-256M-Instruct", "do_image_splitting": False}
MODEL_BUILDERS = {"uvu": make_uvu, "haplovl": make_haplovl}
# name -> (architecture, training flags)
VARIANTS = {
    "skip": ("uvu", []),
    "warm-start": ("haplovl", []),
    "tower": ("uvu", ["--lora_parts", "vision_tower", "--eval_on_start", "false"]),
}


def evaluate_on_pope(model_directory: Path, pope_path: Path) -> Path:
    """Return the directory of the model's results, evaluating the model unless it exists."""
    results_directory = model_directory.with_name(f"pope-{model_directory.name}")
    if not results_directory.exists():
        evaluate_data(model_directory, pope_path, results_directory, dtype="bfloat16", max_new_tokens=3, batch_size=32)
    return results_directory


def print_image_losses(run_directory: Path) -> None:
    for entry in read_rows(run_directory / "metrics.jsonl"):
        if "eval_loss" in entry:
            gain = entry["eval_frequency_loss"] - entry["eval_image_loss"]
            print(f"  step {entry['step']}: {gain:.2f} nats below the frequency loss, drift {entry['eval_drift']:.3f}")


def main(data_directory: Path, output_directory: Path, variants: list[str]) -> None:
    photos, held_out_photos = copy_photos(data_directory, output_directory)
    pope_path = write_rows(output_directory / "pope.jsonl", read_pope_rows(data_directory))
    for variant in variants:
        architecture, flags = VARIANTS[variant]
        source, run_directory = output_directory / architecture, output_directory / variant
        if not source.exists():
            MODEL_BUILDERS[architecture](source, **SOURCE_OPTIONS)
        command = [sys.executable, "-m", "pixelvl", "train", "uvu-pretrain", "--num_train_epochs", "2"]
        command += ["--model", source, "--data", photos, "--eval_data", held_out_photos, "--out", run_directory, *flags]
        start_time = time.monotonic()
        subprocess.run(command, check=True)
        print(f"{variant}: {(time.monotonic() - start_time) / 60:.1f} minutes")
        print_image_losses(run_directory)
        change = compare_runs(evaluate_on_pope(source, pope_path), evaluate_on_pope(run_directory, pope_path))
        print(f"  POPE {change['first']:.1%} to {change['second']:.1%} ({format_interval(change, '+')})", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:] or list(VARIANTS))
