"""Builds questions that are answered with boxes, from an image's objects."""

import re
from typing import NamedTuple

from pixelvl.boxes import BOX_FORMAT, Box, format_box

BoxesByClass = dict[str, list[Box]]  # in pixels
Turn = dict[str, str]

_MIN_SEPARATION = 0.1  # between the centers of a class's outermost box and the next one, as a fraction of the width
_QUESTION = re.compile(
    rf"((?:Find every|Locate) (.+)\.) Answer with (?:boxes|one box) as {re.escape(BOX_FORMAT)}\.((?:\n.*)*)"
)
_EMPTY_ANSWER = "[]"


class GroundingQuestion(NamedTuple):
    """The parts of a question that this module builds."""

    request: str  # the first sentence
    phrase: str  # the class name or the referring expression
    suffix: str  # any lines that `--prompt` added


def parse_grounding_question(question: str) -> GroundingQuestion | None:
    """Return the parts of `question`, or None if this module did not build it."""
    match = _QUESTION.fullmatch(question)
    return GroundingQuestion(*match.groups()) if match else None


def build_detection_turns(image_size: tuple[int, int], boxes_by_class: BoxesByClass) -> list[Turn]:
    """Return a turn for each class, whose answer is all of its boxes from left to right, or an empty list."""
    return [
        {
            "user": f"Find every {name}. Answer with boxes as {BOX_FORMAT}.",
            "assistant": "\n".join(sorted(format_box(box, image_size) for box in boxes)) or _EMPTY_ANSWER,
        }
        for name, boxes in boxes_by_class.items()
    ]


def build_referring_turns(image_size: tuple[int, int], boxes_by_class: BoxesByClass) -> list[Turn]:
    """Return a turn for each object that is the only one of its class, or clearly the leftmost or the rightmost.

    A class without boxes gets a turn whose answer is an empty list.
    """
    answers_by_phrase = {}
    for name, boxes in boxes_by_class.items():
        ordered = sorted(boxes, key=_get_center_x)
        if len(ordered) <= 1:
            answers_by_phrase[f"the {name}"] = format_box(ordered[0], image_size) if ordered else _EMPTY_ANSWER
            continue
        for side, outer, inner in (("leftmost", ordered[0], ordered[1]), ("rightmost", ordered[-1], ordered[-2])):
            if abs(_get_center_x(outer) - _get_center_x(inner)) >= _MIN_SEPARATION * image_size[0]:
                answers_by_phrase[f"the {side} {name}"] = format_box(outer, image_size)
    return [
        {"user": f"Locate {phrase}. Answer with one box as {BOX_FORMAT}.", "assistant": answer}
        for phrase, answer in answers_by_phrase.items()
    ]


def _get_center_x(box: Box) -> float:
    return (box.left + box.right) / 2
