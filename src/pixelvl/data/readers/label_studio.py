"""Reads Label Studio's JSON and JSON-MIN exports."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pixelvl.data.columns import Columns, normalize_name
from pixelvl.data.media import MediaFinder
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.schemas import get_schema
from pixelvl_core.errors import InputError

_REGION_TYPES = ("rectanglelabels", "polygonlabels", "labels")
_VALUE_KEYS = {"choices": "choices", "textarea": "text", "number": "number", "rating": "rating", "datetime": "datetime"}
_TEMPLATE_IMAGE_KEYS = ("captioning", "ocr")  # in Label Studio's own templates


def is_label_studio(document: Any) -> bool:
    if not (isinstance(document, list) and document and isinstance(task := document[0], dict)):
        return False
    is_full_export = isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)
    return is_full_export or {"annotation_id", "annotator", "lead_time"} <= task.keys()


def read_label_studio(tasks: list[Any], file: Path, columns: Columns) -> Rows:
    """Return a row for each task: its `data` fields, with its annotation as `detections`, a label or an answer."""
    finder = MediaFinder((file.parent,))
    rows: list[Any] = []
    empty_rows = []
    for task in tasks:
        try:
            if "data" in task:
                row, results = _resolve_media(task["data"], finder), _get_results(task)
                if results:
                    _add_results(row, results, columns)
                elif results is not None:
                    empty_rows.append(row)
            else:
                row = _convert_minimal_task(_resolve_media(task, finder))
        except InputError as error:
            rows.append(error)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            rows.append(InputError(f"The task is not in Label Studio's format ({error!r}). Export it again as JSON."))
        else:
            rows.append(row)
    if any(isinstance(row, dict) and "detections" in row for row in rows):
        for row in empty_rows:  # submitted without a region, so it is a background image
            row["detections"] = []
    if any(isinstance(row, dict) and isinstance(row.get("label"), list) for row in rows):
        for row in rows:  # the source is multi-label, so every row's answer is a list
            if isinstance(row, dict) and isinstance(row.get("label"), str):
                row["label"] = [row["label"]]
    locations = [f"task {number}" for number in range(1, len(tasks) + 1)]
    return Rows(rows, str(file), finder, locations, compute_fingerprint(rows), notes=("Format: Label Studio",))


def _resolve_media(data: dict[str, Any], finder: MediaFinder) -> dict[str, Any]:
    """Replace the server's paths, `/data/upload/1/HASH-NAME` and `/data/local-files/?d=PATH`, with local ones."""
    row = {}
    for key, value in data.items():
        if isinstance(value, str) and value.startswith(("/data/upload/", "/data/local-files/")):
            url = urlsplit(value)
            path = parse_qs(url.query).get("d", [unquote(url.path).removeprefix("/data/")])[0]
            name = PurePosixPath(path).name
            candidates = [path, name, re.sub(r"^[0-9a-f]{8}-", "", name)]
            value = next((candidate for candidate in candidates if finder.find_file(candidate)), name)
        row["image" if key in _TEMPLATE_IMAGE_KEYS and "image" not in data else key] = value
    return row


def _get_results(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the results of the task's annotation, or None if it has none."""
    annotations = [annotation for annotation in task.get("annotations", []) if not annotation.get("was_cancelled")]
    annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
    values = [[result.get("value") for result in annotation["result"]] for annotation in annotations]
    if any(value != values[0] for value in values):
        raise InputError(f"The task has {len(values)} annotations that differ. Keep one, or mark one as ground truth.")
    return annotations[0]["result"] if annotations else None


def _add_results(row: dict[str, Any], results: list[dict[str, Any]], columns: Columns) -> None:
    detections, values, result_types = [], {}, set()
    for result in results:
        result_type, control = result["type"], result.get("from_name", result["type"])
        if normalize_name(control) in columns.ignored or result_type in ("rectangle", "polygon"):
            continue  # a bare region's geometry is repeated in its `labels` result
        if result_type in _REGION_TYPES:
            detections += _convert_region(result["value"], result_type)
        elif result_type in _VALUE_KEYS and control not in values:
            value = result["value"][_VALUE_KEYS[result_type]]
            values[control] = value[0] if isinstance(value, list) and len(value) == 1 else value
            result_types.add(result_type)
        else:
            raise InputError(f"The {result_type} results of {control!r} are not read. Add --columns ignore={control}.")
    if detections and values:
        controls = ",".join(values)
        raise InputError(f"The task has boxes, and also {controls!r}. Keep one, as with --columns ignore={controls}.")
    mapped_names = {name for names in columns.by_role.values() for name in names}
    if detections:
        row["detections"] = detections
    elif mapped_names.intersection(map(normalize_name, values)):
        row |= values
    elif len(values) > 1:
        row["answer"] = dict(sorted(values.items()))
    elif values:
        (value,) = values.values()
        if result_types == {"choices"}:
            row["label"] = value
        elif "question" in get_schema(row, columns).fields:
            row["answer"] = "\n".join(value) if isinstance(value, list) else value
        else:
            row["caption"] = "\n".join(value) if isinstance(value, list) else value


def _convert_minimal_task(task: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN has a field for each control, in which only regions are recognizable."""
    row: dict[str, Any] = {}
    for key, value in task.items():
        first_item = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
        if region_type := next((name for name in _REGION_TYPES if name in first_item), None):
            row.setdefault("detections", []).extend(box for item in value for box in _convert_region(item, region_type))
        else:
            is_multi_label = isinstance(value, dict) and value.keys() == {"choices"}
            row["label" if key == "choice" and "label" not in task else key] = (
                value["choices"] if is_multi_label else value
            )
    return row


def _convert_region(region: dict[str, Any], region_type: str) -> list[dict[str, Any]]:
    """Return the enclosing box of a rectangle or a polygon, whose coordinates are percentages, for each label."""
    points = region.get("points")
    if points is None:
        if region.get("rotation"):
            raise InputError(f"A box is rotated by {region['rotation']:g} degrees. Only upright boxes are read.")
        points = [(region["x"], region["y"]), (region["x"] + region["width"], region["y"] + region["height"])]
    xs, ys = zip(*points, strict=True)
    box = [percentage / 100 for percentage in (min(xs), min(ys), max(xs), max(ys))]
    if not region[region_type]:
        raise InputError("A region has no label. Add one, or remove the region.")
    return [{"label": label, "relative_box": box} for label in region[region_type]]
