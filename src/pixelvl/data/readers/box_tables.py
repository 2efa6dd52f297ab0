"""Groups a table that has one box a row into one row an image, and reads a table of one column a class."""

from dataclasses import replace
from typing import Any

from pixelvl.data.cells import format_value, is_null
from pixelvl.data.columns import normalize_name
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.schemas import get_schema
from pixelvl_core.errors import InputError

_CORNERS, _TOP_LEFT, _CENTER = "two corners", "the top left corner and the size", "the center and the size"
_LAYOUTS = {
    ("xmin", "ymin", "xmax", "ymax"): _CORNERS,
    ("x_min", "y_min", "x_max", "y_max"): _CORNERS,
    ("x1", "y1", "x2", "y2"): _CORNERS,
    ("left", "top", "right", "bottom"): _CORNERS,
    ("bbox_x", "bbox_y", "bbox_width", "bbox_height"): _TOP_LEFT,
    ("left", "top", "width", "height"): _TOP_LEFT,
    ("x", "y", "w", "h"): _TOP_LEFT,
    ("x", "y", "width", "height"): _TOP_LEFT,
    ("x_center", "y_center", "width", "height"): _CENTER,
    ("cx", "cy", "w", "h"): _CENTER,
}
_LABEL_NAMES = ("label", "class", "class_name", "label_name", "category", "name", "class_id")


def group_box_rows(rows: Rows) -> Rows:
    """Return one row an image if the table has an image, a class and four box columns, or else `rows` unchanged."""
    first_row = rows.rows[0] if len(rows.rows) else None
    if not isinstance(first_row, dict):
        return rows
    names = {normalize_name(key) for key in first_row}.difference(rows.columns.ignored)
    coordinate_names = next((layout for layout in _LAYOUTS if names.issuperset(layout)), None)
    label_name = next((name for name in rows.columns.by_role.get("label", _LABEL_NAMES) if name in names), None)
    if coordinate_names is None or label_name is None:
        return rows
    schema = get_schema(first_row, rows.columns)
    if len(schema.media_columns) != 1 or schema.fields.keys() & {"messages", "question", "answer", "caption"}:
        return rows
    image_name, layout = schema.media_columns[0], _LAYOUTS[coordinate_names]
    size_names = (
        ("image_width", "image_height")
        if "width" in coordinate_names or "image_width" in names
        else ("width", "height")
    )
    images: dict[str, dict[str, Any]] = {}
    locations = []
    for index, raw_row in enumerate(rows.rows):
        if not isinstance(raw_row, dict):  # skipping it would leave an object without its box
            raise InputError(f"{rows.format_location(index)}: {raw_row}")
        row = {normalize_name(key): value for key, value in raw_row.items()}
        try:
            key = compute_fingerprint([row[image_name]])
            if key not in images:
                size = [_parse_number(row.get(name) or 0) for name in size_names]
                images[key] = {image_name: row[image_name], "width": size[0], "height": size[1], "detections": []}
                locations.append(rows.get_location(index))
            cells = [row[name] for name in coordinate_names]
            if not all(map(is_null, cells)):  # a row without a box marks a background image
                box = _to_corners([_parse_number(cell) for cell in cells], layout)
                if is_null(row[label_name]):
                    raise ValueError(f"{label_name} is empty")
                images[key]["detections"].append({"label": row[label_name], "box": box})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{rows.format_location(index)}: Cannot read the box ({error}). Give {label_name}, and numbers in "
                f"{', '.join(coordinate_names)}."
            ) from error
    detections = [detection for image in images.values() for detection in image["detections"]]
    # No box of a table in pixels lies within the first pixel.
    is_relative = all(max(detection["box"]) < 1.5 for detection in detections)
    for detection in detections if is_relative else ():
        detection["relative_box"] = detection.pop("box")
    notes = [f"Format: a table of boxes, as {layout} in {'fractions' if is_relative else 'pixels'}"]
    if unread_names := sorted(names - {image_name, label_name, *coordinate_names, *size_names, "split", "row_index"}):
        notes.append(f"Not read: {', '.join(unread_names)}")
    grouped_rows = list(images.values())
    columns = replace(rows.columns, assignments=(("image", (image_name,)),))
    fingerprint = rows.fingerprint and compute_fingerprint([rows.fingerprint, rows.columns])
    return replace(
        rows,
        rows=grouped_rows,
        locations=locations,
        fingerprint=fingerprint,
        columns=columns,
        notes=(*rows.notes, *notes),
    )


def convert_class_columns(rows: Rows) -> Rows:
    """Convert Roboflow's `_classes.csv`, which has a column of 0 or 1 for each class, to rows with `labels`."""
    converted_rows, classes = [], []
    for row in rows.rows:
        if isinstance(row, dict):
            image_name, *classes = row
            labels = [name for name in classes if row[name].strip() == "1"]
            is_valid = all(row[name].strip() in ("0", "1") for name in classes)
            row = {"image": row[image_name], "labels": labels} if is_valid else InputError("Use 0 or 1 for each class.")
        converted_rows.append(row)
    return replace(rows, rows=converted_rows, classes=tuple(classes)).add_note("Format: one column a class")


def _parse_number(cell: Any) -> float:
    try:
        return float(cell)
    except ValueError:
        raise ValueError(f"{format_value(cell)} is not a number") from None


def _to_corners(coordinates: list[float], layout: str) -> list[float]:
    if layout == _CORNERS:
        return coordinates
    x, y, width, height = coordinates
    if layout == _CENTER:
        x, y = x - width / 2, y - height / 2
    return [x, y, x + width, y + height]
