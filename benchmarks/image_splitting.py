"""Accuracy and time on charts for each image splitting setting: python image_splitting.py CHARTS OUTPUT [ROW_COUNT]

CHARTS contains ChartQA's rows in `questions.json`, and their images in `png`.
"""

import json
import sys
import time
from pathlib import Path
from statistics import fmean

from pixelvl.building import make_uvu
from pixelvl.evaluation.comparison import compare_runs
from pixelvl.evaluation.run import evaluate_data
from pixelvl.evaluation.tables import format_interval
from pixelvl.loading import load_for_inference
from pixelvl.models.image_options import count_views_and_tokens
from pixelvl_core.media.image_loading import load_image

IMAGE_SETTINGS = {
    "one-view": {"do_image_splitting": False},
    "no-upscaling": {"do_upscale": False},
    "source": {},
}
EVAL_OPTIONS = {
    "scorer": "relaxed",
    "instruction": "Answer with a single word or number.",
    "max_new_tokens": 16,
    "batch_size": 4,
}


def main(charts_directory: Path, output_directory: Path, row_count: int | None) -> None:
    model_path, data_path = output_directory / "uvu", output_directory / "rows.jsonl"
    if not model_path.exists():
        make_uvu(model_path, from_vlm="HuggingFaceTB/SmolVLM-256M-Instruct")
    rows = [
        {"image": str(charts_directory / "png" / row["imgname"]), "question": row["query"], "answer": row["label"]}
        for row in json.loads((charts_directory / "questions.json").read_bytes())[:row_count]
    ]
    data_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    image_sizes = [load_image(path).size[::-1] for path in {row["image"] for row in rows}]
    print("| Setting | Views | Accuracy | Difference from one view | Seconds per chart |")
    for name, options in IMAGE_SETTINGS.items():
        model, processor = load_for_inference(model_path, "bfloat16", **options)
        mean_view_count = fmean(view_count for view_count, _ in count_views_and_tokens(processor, image_sizes))
        start_time = time.perf_counter()
        results = evaluate_data((model, processor), data_path, output_directory / name, **EVAL_OPTIONS)
        seconds_per_chart = (time.perf_counter() - start_time) / len(image_sizes)
        change = compare_runs(output_directory / "one-view", output_directory / name)
        print(
            f"| {name} | {mean_view_count:.1f} | {results['accuracy']:.1%} ({format_interval(results)}) "
            f"| {change['difference']:+.1%} ({format_interval(change, '+')}) | {seconds_per_chart:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else None)
