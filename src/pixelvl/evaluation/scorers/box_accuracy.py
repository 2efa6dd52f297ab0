"""Scores answers that are bounding boxes."""

import re
from dataclasses import replace
from typing import Any

from pixelvl.boxes import BOX_PATTERN, Box
from pixelvl.data.examples import LabeledBox
from pixelvl.evaluation.scorers.answer_text import strip_reasoning
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext
from pixelvl.tasks.box_formats import BoxFormat, ParsedBox
from pixelvl.tasks.detection_metrics import Detection, match_boxes
from pixelvl.tasks.json_text import iterate_leaves, parse_json

_Entry = tuple[Any, ...]  # x1, y1, x2 and y2 in pixels, and the label if the row has labels

_ASKS_FOR_BOXES = re.compile("box|locat|coordinat|region|where|find|detect", re.IGNORECASE)
_BOX_RECORD_KEYS = {"label", "name", "class", "category", "box", "bbox", "bbox_2d"}


class BoxAccuracy(Scorer):
    """The number of one-to-one matches at IoU >= 0.5, divided by the larger of the two box counts.

    Labels must match too, if the reference has JSON labels, or different words before its boxes.
    """

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        reference = strip_reasoning(context.references[0])
        record, asks_for_boxes = parse_json(reference), bool(_ASKS_FOR_BOXES.search(context.question))
        if record == []:
            return asks_for_boxes
        keys = {key for path, _ in iterate_leaves(record) for key in path if isinstance(key, str)}
        if not keys <= _BOX_RECORD_KEYS:  # a record that has a box among other fields
            return False
        # Unless the question asks for boxes, four numbers above 1 may be a plain list.
        match = BOX_PATTERN.search(reference)
        return match is not None and (asks_for_boxes or bool(keys) or max(map(float, match.groups())) <= 1)

    def parse(self, text: str, context: ScoringContext) -> list[_Entry] | None:
        entries = _parse_entries(text, context, context.box_format)
        is_absent = parse_json(context.references[0]) == []  # then an answer in words, without a box, is correct
        return [] if entries is None and is_absent and strip_reasoning(text) else entries

    def parse_reference(self, text: str, context: ScoringContext) -> list[_Entry] | None:
        """A reference without Qwen's markup is in fractions or pixels, whatever the model's format is."""
        return _parse_entries(text, context, replace(context.box_format, name="fractions"))

    def score(self, answer: list[_Entry], references: list[list[_Entry] | None]) -> float:
        rates = [_compute_match_rate(answer, reference) for reference in references if reference is not None]
        return max(rates, default=0.0)


def _parse_entries(text: str, context: ScoringContext, box_format: BoxFormat) -> list[_Entry] | None:
    """Return the distinct boxes of `text`, or None if it has none and is not an empty list."""
    text = strip_reasoning(text)
    has_labels = _has_labels(BoxFormat().parse(strip_reasoning(context.references[0]), context.image_size))
    entries = [
        (*parsed.box, (parsed.label or "").casefold()) if has_labels else tuple(parsed.box)
        for parsed in box_format.parse(text, context.image_size)
    ]
    return list(dict.fromkeys(entries)) if entries or parse_json(text) == [] else None


def _has_labels(boxes: list[ParsedBox]) -> bool:
    labels = {parsed.label for parsed in boxes}
    return any(parsed.has_explicit_label for parsed in boxes) or (len(labels) > 1 and None not in labels)


def _compute_match_rate(answer: list[_Entry], reference: list[_Entry]) -> float:
    detections = [Detection("".join(entry[4:]), Box(*entry[:4])) for entry in answer]
    objects = [LabeledBox("".join(entry[4:]), Box(*entry[:4])) for entry in reference]
    box_count = max(len(answer), len(reference))
    return match_boxes(detections, objects).count(True) / box_count if box_count else 1.0
