"""Converts a COCO instances file to a file of grounding questions."""

import json
import os
import random
from pathlib import Path

from pixelvl.data.grounding import build_detection_turns, build_referring_turns
from pixelvl.data.readers.coco import build_coco_finder, group_complete_classes, is_coco, parse_annotations
from pixelvl.outputs import write_file_atomically
from pixelvl_core.errors import InputError

_TURN_BUILDERS = {"referring": build_referring_turns, "detection": build_detection_turns}


def write_grounding(annotations: str | os.PathLike[str], out: str | os.PathLike[str], task: str | None = None) -> int:
    """Write one question a line. Each image also gets a question about one class that it lacks.

    Args:
        annotations: A COCO instances file.
        out: A new JSONL file. Image paths are relative to it.
        task: "referring" or "detection". The default is both.

    Returns:
        The number of questions.
    """
    file = Path(annotations)
    try:
        document = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{str(file)!r} is not JSON ({error}). Pass an instances file in COCO's format.") from error
    other_rows, objects = parse_annotations(document, file) if is_coco(document) else ({}, {})
    for location, row in other_rows.items():
        if isinstance(row, InputError):
            raise InputError(f"{file}, {location}: {row}")
    finder, lines, rng = build_coco_finder(file), [], random.Random(0)
    # A category that has no box at all may not have been annotated, so its absence is not known.
    class_names = sorted({labeled_box.label for labeled_boxes in objects.values() for labeled_box in labeled_boxes})
    for image, labeled_boxes in objects.items():
        path = os.path.relpath(finder.locate(image.name).resolve(), Path(out).resolve().parent)
        boxes_by_class = group_complete_classes(labeled_boxes)
        present_names = {labeled_box.label for labeled_box in labeled_boxes}
        if absent_names := [name for name in class_names if name not in present_names]:
            boxes_by_class[rng.choice(absent_names)] = []
        for name in [task] if task else _TURN_BUILDERS:
            for turn in _TURN_BUILDERS[name](image.size, boxes_by_class):
                row = {"image": path, "question": turn["user"], "answer": turn["assistant"], "category": name}
                lines.append(json.dumps(row) + "\n")
    if not objects:
        raise InputError(f"{str(file)!r} has no boxes. Pass an instances file in COCO's format.")
    with write_file_atomically(out) as temporary_file:
        temporary_file.write_text("".join(lines), encoding="utf-8")
    return len(lines)
