"""Renders an evaluation as a self-contained HTML page."""

import base64
import io
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from pixelvl.data.conversations import Conversation, get_parts
from pixelvl.evaluation.results import Sample
from pixelvl.evaluation.tables import format_interval, list_breakdown_rows, list_metric_rows, list_notes
from pixelvl.tasks.field_matching import align_fields
from pixelvl.tasks.json_text import format_json, format_path, parse_json
from pixelvl_core.media.image_loading import load_image

REPORT_FILE = "report.html"
_MAX_ERRORS = 24
_MAX_MATRIX_CLASSES = 30
_THUMBNAIL_SIZE = 640


def render_report(
    results: dict[str, Any], samples: Sequence[Sample], read_prompt: Callable[[int], Conversation]
) -> str:
    """Render the scores, the table by class or field, and the worst errors.

    Args:
        results: The content of results.json.
        samples: The scored samples.
        read_prompt: Returns the conversation for a row's index.

    Returns:
        A page that has no scripts and loads nothing.
    """
    # The lowest scores come first, and among equal ones the most confident.
    errors = sorted(
        (sample for sample in samples if sample["score"] < 1),
        key=lambda sample: (sample["score"], sample.get("partial_score", 0), -sample.get("confidence", 0)),
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"percent": "{:.1%}".format, "interval": format_interval}
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    accuracy_row = ("accuracy", f"{results['accuracy']:.1%}", format_interval(results))
    return template.render(
        results=results,
        metric_rows=[*list_metric_rows(results), accuracy_row],
        notes=list_notes(results),
        breakdown=list_breakdown_rows(results) if "task" in results else [],
        matrix_rows=_list_matrix_rows(results),
        error_count=len(errors),
        errors=[_describe_error(sample, results, read_prompt(sample["row"] - 1)) for sample in errors[:_MAX_ERRORS]],
    )


def _list_matrix_rows(results: dict[str, Any]) -> list[tuple[str, list[int]]]:
    """Return each class with its row of a single-label confusion matrix, if that is small enough to read."""
    matrix = results.get("confusion_matrix")
    if not matrix or len(matrix) > _MAX_MATRIX_CLASSES or isinstance(matrix[0][0], list):
        return []
    return list(zip(results["classes"], matrix, strict=True))


def _describe_error(sample: Sample, results: dict[str, Any], conversation: Conversation) -> dict[str, Any]:
    image_parts = get_parts(conversation)
    image = load_image(image_parts[-1]["image"]) if image_parts else None
    references = [sample["reference"]] if isinstance(sample["reference"], str) else sample["reference"]
    has_boxes, fields = "reference_boxes" in sample, []
    if results.get("task") == "extraction" and isinstance(sample["parsed"], dict | list):
        fields = [
            (format_path(pair.path), _format_field(pair.reference), _format_field(pair.predicted), pair.is_match)
            for pair in align_fields(sample["parsed"], parse_json(references[0]))
        ]
    predicted_boxes = [entry for entry in (sample["parsed"] or [] if has_boxes else []) if isinstance(entry, dict)]
    return {
        "sample": sample,
        "file_names": [Path(*Path(path).parts[-2:]).as_posix() for path in sample["media"]],
        "references": list(dict.fromkeys(references)),
        "image_url": image and _encode_thumbnail(image),
        "image_size": image and image.size,
        "has_boxes": has_boxes,
        "boxes": {"reference": sample.get("reference_boxes", []), "predicted": predicted_boxes},
        "fields": sorted(fields, key=lambda field: field[3]),
    }


def _format_field(value: Any) -> str:
    return "(absent)" if value is None else format_json(value)


def _encode_thumbnail(image: Image.Image) -> str:
    thumbnail, buffer = image.copy(), io.BytesIO()
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    thumbnail.save(buffer, "jpeg", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
