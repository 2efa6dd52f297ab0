"""The study's datasets.

DATA contains `photos`, `coco` in COCO's layout, `charts` in ChartQA's layout, and POPE's files in `pope`.
"""

import json
import random
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pixelvl.data.files import find_images
from pixelvl.data.grounding_file import write_grounding
from pixelvl_core.media.image_loading import load_image

PRETRAINING_PHOTO_COUNT = 320
HELD_OUT_PHOTO_COUNT = 80
LABELLED_IMAGE_COUNTS = {"photos": 96, "boxes": 40, "charts": 24}
HELD_OUT_BOX_IMAGE_COUNT = 64
_MIN_MARGIN = 8  # in pixel levels of 255. A question with a smaller margin is ambiguous, and is omitted.

Row = dict[str, Any]


class TaskFiles(NamedTuple):
    """JSONL files. No held-out image is trained on in any stage."""

    labels: Path
    held_out: dict[str, Path]  # by task
    captions: Path


def copy_photos(data_directory: Path, output_directory: Path) -> tuple[Path, Path]:
    """Return a directory of pre-training photographs, and one of held-out photographs."""
    paths = _shuffle_copy(find_images(data_directory / "photos"))
    training_directory, held_out_directory = output_directory / "photos", output_directory / "held-out-photos"
    splits = {
        training_directory: paths[:PRETRAINING_PHOTO_COUNT],
        held_out_directory: paths[PRETRAINING_PHOTO_COUNT : PRETRAINING_PHOTO_COUNT + HELD_OUT_PHOTO_COUNT],
    }
    for directory, split_paths in splits.items():
        directory.mkdir(parents=True, exist_ok=True)
        for path in split_paths:
            shutil.copy(path, directory)
    return training_directory, held_out_directory


def write_tasks(data_directory: Path, output_directory: Path) -> TaskFiles:
    """Write the tuning rows of all tasks, each task's held-out rows, and caption rows."""
    photos = _shuffle_copy(find_images(data_directory / "photos"))
    coco_directory = data_directory / "coco"
    training_boxes = _build_box_groups(coco_directory, "train2017", output_directory)[: LABELLED_IMAGE_COUNTS["boxes"]]
    held_out_boxes = _build_box_groups(coco_directory, "val2017", output_directory)[:HELD_OUT_BOX_IMAGE_COUNT]
    charts = _build_chart_groups(data_directory / "charts")
    labelled_groups = [
        *_group_by_image(_build_rule_rows(photos[: LABELLED_IMAGE_COUNTS["photos"]])),
        *(rows[:2] for rows in training_boxes),
        *charts[: LABELLED_IMAGE_COUNTS["charts"]],
    ]
    conversations = [
        {"image": rows[0]["image"], "texts": [{"user": row["question"], "assistant": row["answer"]} for row in rows]}
        for rows in labelled_groups
    ]
    held_out_rows = {
        "rules": _build_rule_rows(photos[PRETRAINING_PHOTO_COUNT:]),
        "boxes": [row for rows in held_out_boxes for row in rows[:3]],
        "charts": [row for rows in charts[LABELLED_IMAGE_COUNTS["charts"] :] for row in rows],
    }
    caption_rows = _build_caption_rows(coco_directory, [rows[0]["image"] for rows in training_boxes])
    return TaskFiles(
        labels=write_rows(output_directory / "labels.jsonl", conversations),
        held_out={name: write_rows(output_directory / f"{name}.jsonl", rows) for name, rows in held_out_rows.items()},
        captions=write_rows(output_directory / "captions.jsonl", caption_rows),
    )


def read_pope_rows(data_directory: Path) -> list[Row]:
    return [
        {
            "image": str((path.parent / row["image"]).resolve()),
            "question": f"{row['text']} Answer yes or no.",
            "answer": row["label"],
        }
        for path in sorted((data_directory / "pope").glob("*.jsonl"))
        for row in read_rows(path)
    ]


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _compute_margins(path: Path) -> dict[tuple[str, str, str], float]:
    """Map each `(question, first answer, second answer)` to a margin, which is positive if the first is correct."""
    pixels = np.asarray(load_image(path).resize((64, 64)), dtype=float)
    grey = pixels.mean(2)
    is_centre = np.pad(np.ones((32, 32), bool), 16)
    centre_margin = grey[is_centre].mean() - grey[~is_centre].mean()
    return {
        ("Which half is brighter, the top or the bottom?", "Top", "Bottom"): grey[:32].mean() - grey[32:].mean(),
        ("Which half is brighter, the left or the right?", "Left", "Right"): grey[:, :32].mean() - grey[:, 32:].mean(),
        ("Which is brighter, the centre or the border?", "Centre", "Border"): centre_margin,
        ("Is the image bright or dark overall?", "Bright", "Dark"): grey.mean() - 110,
        ("Is there more red or more blue in the image?", "Red", "Blue"): pixels[..., 0].mean() - pixels[..., 2].mean(),
    }


def _build_rule_rows(paths: list[Path]) -> list[Row]:
    """Each question has both of its answers equally often, so a constant prediction scores 50%."""
    rows_by_question: dict[str, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for path in paths:
        for (question, *answers), margin in _compute_margins(path).items():
            if abs(margin) < _MIN_MARGIN:
                continue
            answer_index = int(margin < 0)
            row = {
                "image": str(path),
                "question": f"{question} Answer with one word.",
                "category": "/".join(answers),
                "answer": f"{answers[answer_index]}.",
            }
            rows_by_question[question][answer_index].append(row)
    balanced_rows = []
    for first_rows, second_rows in rows_by_question.values():
        for pair in zip(first_rows, second_rows, strict=False):
            balanced_rows += pair
    return balanced_rows


def _build_box_groups(coco_directory: Path, split: str, output_directory: Path) -> list[list[Row]]:
    path = output_directory / f"{split}.jsonl"
    if not path.exists():
        write_grounding(coco_directory / f"annotations/instances_{split}.json", path, "referring")
    return _group_by_image(row | {"image": str((output_directory / row["image"]).resolve())} for row in read_rows(path))


def _build_chart_groups(charts_directory: Path) -> list[list[Row]]:
    return _group_by_image(
        {
            "image": str(charts_directory / "png" / row["imgname"]),
            "question": f"{row['query']}\nAnswer briefly.",
            "answer": row["label"],
        }
        for row in json.loads((charts_directory / "questions.json").read_bytes())
    )


def _build_caption_rows(coco_directory: Path, images: list[str]) -> list[Row]:
    annotations = json.loads((coco_directory / "annotations/captions_train2017.json").read_bytes())["annotations"]
    captions = {annotation["image_id"]: annotation["caption"].strip() for annotation in annotations}
    return [{"image": image, "caption": captions[int(Path(image).stem)]} for image in images]


def _group_by_image(rows: Iterable[Row]) -> list[list[Row]]:
    """Return the rows of each image. The groups and the rows within each are shuffled with fixed seeds."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["image"]].append(row)
    return _shuffle_copy([_shuffle_copy(group, seed) for seed, group in enumerate(groups.values())])


def _shuffle_copy(items: Iterable[Any], seed: int = 0) -> list[Any]:
    shuffled_items = list(items)
    random.Random(seed).shuffle(shuffled_items)
    return shuffled_items
