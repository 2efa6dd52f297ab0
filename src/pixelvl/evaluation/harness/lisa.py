"""The functions of LISA-Grounding's task file. A row has `image`, `problem`, and `solution` as a box in pixels."""

from pathlib import Path
from typing import Any

import datasets
from PIL import Image

from pixelvl.boxes import BOX_FORMAT, Box, parse_boxes
from pixelvl.data.media import MediaFinder
from pixelvl_core.media.image_loading import load_image


def locate_images(rows: datasets.Dataset, directories: tuple[Path, ...] = (Path(),)) -> datasets.Dataset:
    """Return `rows` with each image's absolute `path`."""
    finder = MediaFinder(directories)
    return rows.add_column("path", [str(finder.locate(name).absolute()) for name in rows["image"]])


def load_images(row: dict[str, Any]) -> list[Image.Image]:
    """Return the row's image, in a list."""
    return [load_image(row["path"])]


def format_question(row: dict[str, Any]) -> str:
    """Return the row's question, with the box format."""
    return f"{row['problem'].strip()}\nAnswer with one box as {BOX_FORMAT}."


def score_answer(row: dict[str, Any], answers: list[str]) -> dict[str, float]:
    """Return whether the answer's first box has an IoU above 0.5 with the solution."""
    boxes = parse_boxes(answers[0], load_images(row)[0].size)
    return {"lisa_ACC@0.5": float(bool(boxes) and boxes[0].iou(Box(*row["solution"])) > 0.5)}
