"""Parses JSON in a model's answer, and finds the position of each value."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from pixelvl.tasks.confidence import Span

JsonPath = tuple[str | int, ...]  # object keys and list indices

_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL | re.IGNORECASE)
_SEPARATORS = re.compile(r"[\s,:]*")


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value


_DECODER = json.JSONDecoder(parse_constant=_parse_finite_float, parse_float=_parse_finite_float)


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or list that is all of `text` or of its code fence. Return None for invalid JSON."""
    try:
        value = _DECODER.decode(text[slice(*_find_json_span(text))])
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def format_json(value: Any) -> str:
    """Return the canonical text of `value`, which is also the style of constrained output."""
    return json.dumps(value, ensure_ascii=False, default=str)


def find_value_spans(text: str) -> dict[JsonPath, Span]:
    """Return the span of each scalar and empty container in `text`, or nothing if it is not valid JSON."""
    if parse_json(text) is None:
        return {}
    spans: dict[JsonPath, Span] = {}
    _scan_value(text, _find_json_span(text)[0], (), spans)
    return spans


def iterate_leaves(value: Any, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    """Yield the path and the value of each scalar in `value`, except null."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_leaves(child, (*path, key))
    elif value is not None:
        yield path, value


def format_path(path: JsonPath, *, with_indices: bool = True) -> str:
    """Return a name such as `items[0].price`, or without indices `items[].price`."""
    parts = [f".{key}" if isinstance(key, str) else f"[{key if with_indices else ''}]" for key in path]
    return "".join(parts).removeprefix(".")


def _find_json_span(text: str) -> Span:
    fence = None if text.lstrip().startswith(("{", "[")) else _CODE_FENCE.search(text)
    return fence.span(1) if fence else (0, len(text))


def _skip_separators(text: str, offset: int) -> int:
    match = _SEPARATORS.match(text, offset)
    return match.end() if match else offset


def _scan_value(text: str, offset: int, path: JsonPath, spans: dict[JsonPath, Span]) -> int:
    """Add the spans of the value at `offset` in valid JSON, and return the offset after it."""
    start = _skip_separators(text, offset)
    if text[start] not in "{[":
        end = _DECODER.raw_decode(text, start)[1]
        spans[path] = (start, end)
        return end
    offset, child_count = _skip_separators(text, start + 1), 0
    while text[offset] not in "}]":
        key: str | int = child_count
        if text[start] == "{":
            key, offset = _DECODER.raw_decode(text, offset)
        offset = _skip_separators(text, _scan_value(text, offset, (*path, key), spans))
        child_count += 1
    if not child_count:
        spans[path] = (start, offset + 1)
    return offset + 1
