import json

import pytest

from pixelvl.boxes import BOX_FORMAT
from pixelvl.data.examples import CLASSIFICATION_PROMPT
from pixelvl.data.sources import ReadOptions, open_rows
from pixelvl.tasks import BoxFormat, load_task
from pixelvl.tasks.example_text import get_message_text
from pixelvl.tasks.inference import build_task, detect_task_name
from pixelvl.tasks.storage import serialize_task
from pixelvl_core.errors import InputError
from scripted_answers import write_image_rows

CAT = {"label": "cat", "box": [20, 20, 100, 100]}
FIND_CAT = f"Find every cat. Answer with boxes as {BOX_FORMAT}."


def open_image_rows(tmp_path, rows, prompt=None):
    return open_rows(write_image_rows(tmp_path / "rows.jsonl", rows), options=ReadOptions(prompt=prompt))


def format_first_row(task, rows):
    return [get_message_text(message) for message in task.format_example(rows.parser.parse(rows.rows[0])).messages]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"label": "cat"}, {"label": ["cat", "dog"]}], "classification"),
        ([{"question": "Pet?", "label": "cat"}, {"question": "Pet?", "label": "dog"}], "text"),
        ([{"question": CLASSIFICATION_PROMPT.format(media_type="image"), "answer": "cat"}], "classification"),
        ([{"question": "A cat?", "label": "yes"}, {"question": "A dog?", "label": "no"}], "text"),
        ([{"answer": {"total": 7}}, {"question": "Read.", "answer": '<think>Hm</think>{"total": 8}'}], "extraction"),
        ([{"answer": {"total": 7}}, {"question": "Colour?", "answer": "red"}], "text"),
        ([{"question": "Where?", "answer": [0.1, 0.1, 0.5, 0.5]}], "text"),
        ([{"question": "Read.", "answer": {"total": 7, "box": [0.1, 0.1, 0.5, 0.5]}}], "extraction"),
        ([{"detections": [CAT]}, {"detections": []}], "detection"),
        ([{"question": "Where?", "answer": [CAT]}], "detection"),
        ([{"question": FIND_CAT, "answer": "[0.1, 0.2, 0.5, 1]"}, {"question": FIND_CAT, "answer": "[]"}], "detection"),
        ([{"caption": "A cat."}], "text"),
    ],
)
def test_task_is_detected_from_rows(tmp_path, rows, expected):
    assert detect_task_name([open_image_rows(tmp_path, rows)]) == expected


def test_annotations_are_formatted_in_the_models_box_format(tmp_path):
    rows = open_image_rows(tmp_path, [{"detections": [CAT]}])
    task = build_task("detection", [rows], get_box_format=lambda: BoxFormat("qwen3_vl"))
    assert format_first_row(task, rows) == [task.prompt, '[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}]']
    assert "from 0 to 1" not in task.prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fractions", [FIND_CAT, "[0.100, 0.200, 0.500, 1.000]"]),
        (
            "qwen3_vl",
            [
                "Find every cat. Report bbox coordinates in JSON format.",
                '[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}]',
            ],
        ),
    ],
)
def test_grounding_question_is_formatted_in_the_models_box_format(tmp_path, name, expected):
    rows = open_image_rows(tmp_path, [{"question": FIND_CAT, "answer": "[0.100, 0.200, 0.500, 1.000]"}])
    task = build_task("detection", [rows], get_box_format=lambda: BoxFormat(name))
    assert format_first_row(task, rows) == expected and task.prompt is task.grammar is None


def test_answer_that_violates_a_given_schema_is_refused(tmp_path):
    rows = open_image_rows(tmp_path, [{"answer": {"total": "7"}}])
    task = build_task("extraction", [rows], schema={"properties": {"total": {"type": "number"}}})
    with pytest.raises(InputError, match="violates the schema at total"):
        format_first_row(task, rows)


@pytest.mark.parametrize("row", [{"label": ["b", "a"]}, {"answer": {"total": 7}}, {"detections": [CAT]}])
def test_saved_task_loads_unchanged(tmp_path, row):
    rows = open_image_rows(tmp_path, [row], prompt="Look.")
    task = build_task(detect_task_name([rows]), [rows])
    assert load_task(tmp_path) is None and task.prompt == "Look."
    (tmp_path / "task.json").write_text(json.dumps(serialize_task(task)))
    assert load_task(tmp_path) == task
    (tmp_path / "task.json").write_text(json.dumps(serialize_task(task) | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version 2"):
        load_task(tmp_path)
