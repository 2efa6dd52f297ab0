import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from pixelvl.boxes import Box, format_box, parse_boxes
from pixelvl.cli.main import main
from pixelvl.data.sources import open_rows
from pixelvl.loading import load_processor
from pixelvl_core.media.patches import from_patches


def test_box_text_round_trips_within_rounding_error():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size = tuple(rng.integers(1, 5000, 2).tolist())
        box = Box(*np.sort(rng.uniform(0, size, (2, 2)), 0).flatten())
        assert parse_boxes(f"It is at {format_box(box, size)}.", size)[0] == pytest.approx(box, abs=max(size) / 2000)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[0.1, 0.2, .5, 1.02], [0,0,1,1]]", [(20, 20, 100, 100), (0, 0, 200, 100)]),
        ("(10, 20),(30, 40)", [(10, 20, 30, 40)]),
        ("[0.5, 0.5, 0.1, 0.9] [1, 2, 3] [0.1, 0.2, 0.3", []),
    ],
)
def test_parse_boxes_accepts_other_notations(text, expected):
    assert parse_boxes(text, (200, 100)) == expected


@pytest.mark.parametrize("budget", [64, 256])
def test_box_fractions_are_invariant_to_resizing(uvu_dir, budget):
    image = Image.new("RGB", (1120, 420))
    ImageDraw.Draw(image).rectangle(box := Box(700, 60, 980, 300), "white")
    inputs = load_processor(uvu_dir).image_processor(image, max_image_tokens=budget, return_tensors="pt")
    view = from_patches(inputs["pixel_values"].view(*inputs["image_grid_thw"][0, 1:], 16, 16, 3))[0]
    rows, cols = torch.nonzero(view > view.mean(), as_tuple=True)
    visible_box = Box(*map(float, (cols.min(), rows.min(), cols.max() + 1, rows.max() + 1)))
    assert parse_boxes(format_box(visible_box, view.shape[::-1]), image.size)[0].iou(box) > 0.93


def test_data_grounding_writes_referring_and_detection_questions(tmp_path):
    for directory in ("annotations", "val2017"):
        (tmp_path / directory).mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "val2017" / "a.png")
    objects = [(1, 150, 0), (1, 10, 0), (1, 20, 0), (2, 50, 0), (3, 0, 0), (3, 90, 1)]
    document = {
        "images": [{"id": 7, "file_name": "a.png", "width": 200, "height": 100}],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["dog", "cat", "person"], 1)],
        "annotations": [
            {"image_id": 7, "category_id": n, "bbox": [x, 10, 40, 50], "iscrowd": c} for n, x, c in objects
        ],
    }
    (file := tmp_path / "annotations" / "instances_val2017.json").write_text(json.dumps(document))
    output_file = tmp_path / "made" / "rows.jsonl"
    assert main(["data", "grounding", str(file), "--out", str(output_file)]) == 0
    rows = open_rows(output_file)
    answers = {row["question"].partition(".")[0]: parse_boxes(row["answer"], (200, 100)) for row in rows.rows}
    # No dog is clearly the leftmost, and the crowd means that some people have no box.
    lefts = {
        "Locate the rightmost dog": [150],
        "Locate the cat": [50],
        "Find every dog": [10, 20, 150],
        "Find every cat": [50],
    }
    assert answers == {question: [pytest.approx((x, 10, x + 40, 60)) for x in xs] for question, xs in lefts.items()}
    assert rows.finder.locate(rows.rows[0]["image"]).is_file()
    assert main(["data", "grounding", str(file), "--out", str(output_file)]) == 1


def test_data_grounding_asks_about_absent_objects(tmp_path):
    for name in ("0.png", "1.png"):
        Image.new("RGB", (200, 100)).save(tmp_path / name)
    document = {
        "images": [{"id": index, "file_name": f"{index}.png", "width": 200, "height": 100} for index in (0, 1)],
        "categories": [{"id": 0, "name": "dog"}, {"id": 1, "name": "cat"}],
        "annotations": [{"image_id": index, "category_id": index, "bbox": [0, 0, 40, 50]} for index in (0, 1)],
    }
    (tmp_path / "instances.json").write_text(json.dumps(document))
    assert main(["data", "grounding", str(tmp_path / "instances.json"), "--out", str(tmp_path / "rows.jsonl")]) == 0
    rows = open_rows(tmp_path / "rows.jsonl").rows
    assert [(row["image"], row["question"].partition(".")[0]) for row in rows if row["answer"] == "[]"] == [
        ("0.png", "Locate the cat"),
        ("0.png", "Find every cat"),
        ("1.png", "Locate the dog"),
        ("1.png", "Find every dog"),
    ]
