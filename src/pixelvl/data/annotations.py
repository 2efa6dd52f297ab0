"""Parses structured answers: class labels, detections, JSON records, and lists of alternatives."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pixelvl.boxes import Box
from pixelvl.data.cells import format_value, parse_container, to_list, to_text
from pixelvl.data.examples import ClassLabels, Detections, JsonRecord, LabeledBox
from pixelvl_core.errors import InputError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def parse_alternatives(value: Any) -> list[str]:
    """Return the texts of an `answers` or `captions` field, whose items may be VQA's or SQuAD's records."""
    container = parse_container(value)
    if isinstance(container, dict) and isinstance(container.get("text"), list):
        container = container["text"]
    if not isinstance(container, list):
        return [to_text(value)]
    return [
        to_text(item.get("answer", item) if isinstance(item, dict) else item) for item in container if item is not None
    ]


def parse_record(answer: Any) -> JsonRecord | None:
    """Return the record of an answer that is an object or a list, or is the JSON text of one."""
    if isinstance(answer, str) and answer.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    return JsonRecord(answer) if isinstance(answer, dict | list) else None


def parse_labels(value: Any) -> ClassLabels:
    container = parse_container(value)
    names = container if isinstance(container, list) else [container]
    if any(isinstance(name, dict | list) for name in names):
        raise InputError(
            f"The label {format_value(value)} is not a class name or a list of them. "
            "To train on it as JSON, add --columns answer=NAME."
        )
    return ClassLabels(tuple(map(_parse_class_name, names)), isinstance(container, list))


def _parse_class_name(value: Any) -> str:
    name = to_text(value).strip()
    if not name or _CONTROL_CHARACTER.search(name):
        raise InputError(
            f"The class name {format_value(value)} is empty or has a control character. Correct it, or add "
            "--columns answer=NAME if it is free text."
        )
    return name


def parse_detections(value: Any, get_image_size: Callable[[], tuple[float, float]]) -> Detections:
    """Parse a `detections` field.

    Args:
        value: A list of objects, each with a `label`, and corners as `box` (pixels) or `relative_box` (fractions).
        get_image_size: Returns (width, height). It is called only if a box is in pixels.

    Returns:
        The objects, with their boxes clipped to the image.
    """
    objects, image_size = [], None
    for item in to_list(value):
        try:
            is_relative = item.get("box") is None
            corners = Box(*map(float, item["relative_box" if is_relative else "box"]))
            raw_label = item["label"]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot read the detection {format_value(item)}. Give a `label`, and a `box` as [x1, y1, x2, y2]."
            ) from error
        label = _parse_class_name(raw_label)
        if not is_relative:
            image_size = image_size or get_image_size()
        width, height = (1, 1) if is_relative or image_size is None else image_size
        fractions = Box(corners.left / width, corners.top / height, corners.right / width, corners.bottom / height)
        is_ordered = fractions.left <= fractions.right and fractions.top <= fractions.bottom
        is_visible = max(fractions[:2]) <= 1 and min(fractions[2:]) >= 0
        if not (all(map(math.isfinite, fractions)) and is_ordered and is_visible):
            raise InputError(
                f"The box {list(corners)} of {label!r} is inverted or outside the image of {width:g} x {height:g}. "
                "Give its corners as x1, y1, x2, y2."
            )
        clipped = Box(*(min(max(fraction, 0.0), 1.0) for fraction in fractions))
        objects.append(LabeledBox(label, clipped, bool(item.get("is_crowd"))))
    return Detections(tuple(objects))


def unwrap_donut(ground_truth: Any) -> dict[str, Any] | None:
    """Return the values, by role, in Donut's `ground_truth`. Return None if it has no `gt_parse` or `gt_parses`."""
    record = parse_record(ground_truth)
    if record is None or not isinstance(record.value, dict):
        return None
    parses = record.value.get("gt_parses") or [record.value.get("gt_parse")]
    if not isinstance(parses, list) or parses == [None]:
        return None
    if not all(isinstance(parse, dict) and parse.keys() == {"question", "answer"} for parse in parses):
        return {"answer": parses[0], "references": parses}
    answers_by_question: dict[str, list[Any]] = {}
    for parse in parses:
        answers_by_question.setdefault(to_text(parse["question"]), []).append(parse["answer"])
    *earlier_turns, (question, answers) = answers_by_question.items()
    history = [[earlier_question, alternatives[0]] for earlier_question, alternatives in earlier_turns]
    return {"history": history, "question": question, "answers": answers}
