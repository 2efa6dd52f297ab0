"""Aligns the fields of a predicted JSON record with those of its reference."""

import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pixelvl.tasks.json_text import JsonPath, iterate_leaves


class FieldPair(NamedTuple):
    """A scalar field. A side that lacks it, or has null, is None."""

    path: JsonPath
    predicted: Any
    reference: Any

    @property
    def is_match(self) -> bool:
        return _normalize_scalar(self.predicted) == _normalize_scalar(self.reference)


def align_fields(predicted: Any, reference: Any, path: JsonPath = ()) -> Iterator[FieldPair]:
    """Yield a pair for each scalar field of either record.

    Objects are aligned by key, and lists of numbers by index. The items of other lists are assigned one to one so that
    the most fields match.
    """
    if isinstance(predicted, dict) and isinstance(reference, dict):
        for key in reference | predicted:
            yield from align_fields(predicted.get(key), reference.get(key), (*path, key))
    elif isinstance(predicted, list) and isinstance(reference, list):
        for index, (predicted_item, reference_item) in enumerate(_pair_items(predicted, reference)):
            yield from align_fields(predicted_item, reference_item, (*path, index))
    elif isinstance(predicted, dict | list) or isinstance(reference, dict | list):
        yield from (FieldPair(leaf_path, None, value) for leaf_path, value in iterate_leaves(reference, path))
        yield from (FieldPair(leaf_path, value, None) for leaf_path, value in iterate_leaves(predicted, path))
    elif predicted is not None or reference is not None:
        yield FieldPair(path, predicted, reference)


def _pair_items(predicted: list[Any], reference: list[Any]) -> list[tuple[Any, Any]]:
    """Return a pair for each reference item, and then one for each surplus predicted item."""
    from scipy.optimize import linear_sum_assignment

    if not predicted or all(isinstance(item, int | float) for item in reference):  # such as coordinates
        assignment = {index: index for index in range(min(len(predicted), len(reference)))}
    else:
        match_counts = np.array(
            [
                [sum(pair.is_match for pair in align_fields(item, reference_item)) for item in predicted]
                for reference_item in reference
            ]
        )
        assignment = dict(zip(*linear_sum_assignment(match_counts, maximize=True), strict=True))
    pairs = [
        (predicted[assignment[index]] if index in assignment else None, item) for index, item in enumerate(reference)
    ]
    assigned_indices = set(assignment.values())
    return pairs + [(item, None) for index, item in enumerate(predicted) if index not in assigned_indices]


def _normalize_scalar(value: Any) -> tuple[bool, Any]:
    """Strings ignore Unicode composition and runs of whitespace. `true` differs from 1, and 1 equals 1.0."""
    if isinstance(value, str):
        value = " ".join(unicodedata.normalize("NFC", value).split())
    return isinstance(value, bool), value
