"""Stock models on real data: python stock_families.py DATA OUTPUT [charts] [pixels]

`charts` LoRA-tunes SmolVLM-256M with PixelVL and with stock TRL, under the same settings. `pixels` trains SmolVLM2 with
pixel supervision. Both use one view per image.
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

from pixel_learning import print_image_losses
from pixelvl.evaluation.comparison import compare_runs
from pixelvl.evaluation.run import evaluate_data
from pixelvl.evaluation.tables import format_interval
from tasks import copy_photos, write_rows

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
PIXELVL = [sys.executable, "-m", "pixelvl"]
HELD_OUT_CHART_COUNT = 60
HELD_OUT_PHOTO_COUNT = 24
CHART_EPOCHS = 2
PIXEL_STEPS = 120


def time_command(*command: object) -> float:
    """Run `command`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([str(argument) for argument in command], check=True, stdout=sys.stderr)
    return time.perf_counter() - start_time


def write_chart_splits(charts_directory: Path, output_directory: Path) -> tuple[Path, Path]:
    """Return the training file and the held-out file. No chart is in both."""
    questions = json.loads((charts_directory / "questions.json").read_bytes())
    image_names = sorted({question["imgname"] for question in questions})
    held_out_names = set(random.Random(0).sample(image_names, HELD_OUT_CHART_COUNT))
    training_rows, held_out_rows = [], []
    for question in questions:
        messages = [
            {"role": "user", "content": f"{question['query']}\nAnswer with a single word or number."},
            {"role": "assistant", "content": question["label"]},
        ]
        rows = held_out_rows if question["imgname"] in held_out_names else training_rows
        rows.append({"messages": messages, "images": [str(charts_directory / "png" / question["imgname"])]})
    return (
        write_rows(output_directory / "charts.jsonl", training_rows),
        write_rows(output_directory / "held-out.jsonl", held_out_rows),
    )


def compare_with_trl(data_directory: Path, output_directory: Path) -> None:
    training_path, held_out_path = write_chart_splits(data_directory / "charts", output_directory)
    models = {"source": SMOLVLM, "trl": output_directory / "trl", "ours": output_directory / "ours"}
    flags = ["--model", SMOLVLM, "--data", training_path, "--no-image-splitting", "--num_train_epochs", CHART_EPOCHS]
    trl_script = Path(__file__).parents[1] / "training" / "stock_trl.py"
    seconds = {
        "source": 0,
        "trl": time_command(sys.executable, trl_script, SMOLVLM, training_path, models["trl"], CHART_EPOCHS, "lora"),
        "ours": time_command(*PIXELVL, "train", "lora", *flags, "--out", models["ours"]),
    }
    options = {"scorer": "relaxed", "max_new_tokens": 16, "dtype": "bfloat16", "do_image_splitting": False}
    for name, model in models.items():
        results = evaluate_data(model, held_out_path, output_directory / f"scores-{name}", **options)
        print(f"{name}: {results['accuracy']:.1%} ({format_interval(results)}), {seconds[name]:.0f} s")
    change = compare_runs(output_directory / "scores-trl", output_directory / "scores-ours")
    print(f"PixelVL minus TRL: {change['difference']:+.1%} ({format_interval(change, '+')})", flush=True)


def run_pixel_supervision(data_directory: Path, output_directory: Path) -> None:
    photos, held_out_photos = copy_photos(data_directory, output_directory)
    for path in sorted(held_out_photos.iterdir())[HELD_OUT_PHOTO_COUNT:]:
        path.unlink()
    flags = ["--model", SMOLVLM2, "--data", photos, "--eval_data", held_out_photos, "--no-image-splitting"]
    flags += ["--max_steps", PIXEL_STEPS, "--eval_steps", PIXEL_STEPS // 4, "--eval_on_start", "false"]
    time_command(*PIXELVL, "train", "uvu-pretrain", *flags, "--out", output_directory / "pixels")
    print_image_losses(output_directory / "pixels")


EXPERIMENTS = {"charts": compare_with_trl, "pixels": run_pixel_supervision}

if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    for experiment_name in sys.argv[3:] or EXPERIMENTS:
        EXPERIMENTS[experiment_name](Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
