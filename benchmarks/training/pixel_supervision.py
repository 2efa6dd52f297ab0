"""The step time of full tuning, with and without pixel supervision: python pixel_supervision.py COCO"""

import math
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import torch
from transformers import TrainerCallback

from mixed_rows import write_rows
from modeling_uvu import uvu_from_vlm
from pixelvl.data.files import find_images
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer
from pixelvl.training.options.recipes import resolve_recipe
from pixelvl_core.media.image_loading import load_pixels
from tokenization_pixel import PixelCodebook


class StepTimerCallback(TrainerCallback):
    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_times.append(time.perf_counter())


def sample_codebook(image_directory: Path, size: int) -> PixelCodebook:
    """Return a codebook of `size` random patches. A training step takes as long with it as with a fitted one."""
    paths = find_images(image_directory)
    patches_per_image = math.ceil(size / len(paths))
    patches = []
    for path in paths:
        windows = load_pixels(path).unfold(1, 32, 1).unfold(2, 32, 1).permute(1, 2, 3, 4, 0)
        rows, columns = (torch.randint(length, (patches_per_image,)) for length in windows.shape[:2])
        patches.append(windows[rows, columns])
    return PixelCodebook.from_codewords(torch.cat(patches)[:size])


def measure_step_seconds(coco_directory: Path, codebook_size: int) -> float:
    """Return the mean step time of a first epoch, after two warm-up steps. A size of 0 disables pixel supervision."""
    model, processor = uvu_from_vlm("HuggingFaceTB/SmolVLM-256M-Instruct")
    if codebook_size:
        model.set_codebook(sample_codebook(coco_directory / "val2017", codebook_size))
    options = {"pixel_supervision": codebook_size > 0, "save_strategy": "no", "do_image_splitting": False}
    timer = StepTimerCallback()
    with TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        rows = datasets.Dataset.from_json(str(write_rows(coco_directory, Path(directory, "rows.jsonl"), 24)))
        args = PixelSFTConfig(directory, **resolve_recipe("uvu-pretrain", options, model.config))
        PixelSFTTrainer(model, args, processing_class=processor, train_dataset=rows, callbacks=[timer]).train()
    return (timer.end_times[-1] - timer.end_times[1]) / (len(timer.end_times) - 2)


if __name__ == "__main__":
    torch.manual_seed(0)
    baseline_seconds, seconds = (measure_step_seconds(Path(sys.argv[1]), size) for size in (0, 200_000))
    overhead = seconds / baseline_seconds - 1
    print(f"A step takes {baseline_seconds:.2f} s, and {seconds:.2f} s with 200,000 codewords: {overhead:+.0%}")
