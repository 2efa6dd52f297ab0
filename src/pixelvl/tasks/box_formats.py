"""The notations in which model families write boxes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from pixelvl.boxes import BOX_FORMAT, BOX_PATTERN, MAX_FRACTION, Box, format_box
from pixelvl.data.examples import DETECTION_PROMPT, LabeledBox
from pixelvl.models.protocols import Processor
from pixelvl.tasks.confidence import Span
from pixelvl.tasks.json_text import format_json
from pixelvl_core.errors import InputError

ImageSize = tuple[int, int]  # width, height

_JSON_INSTRUCTION = "Report bbox coordinates in JSON format."
# The sentence that asks for the format, by its name.
INSTRUCTIONS = {
    "fractions": f"Answer with boxes as {BOX_FORMAT}.",
    "qwen3_vl": _JSON_INSTRUCTION,
    "qwen2_5_vl": _JSON_INSTRUCTION,
    "qwen2_vl": "Answer with bounding boxes.",
}
_GRID_SIZE = 1000
_JSON_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}')
_LABEL_KEYS = ("label", "name", "class", "category")
_OBJECT_REFERENCE = re.compile(r"<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>")
_PLAIN_LABEL = re.compile(r"(?:^|[\n,;])[\s*-]*((?:[^\W\d][\w-]* ){0,2}[^\W\d][\w-]*)\**\s*[:=]?\s*\Z")


class ResizeLimits(NamedTuple):
    """The arguments with which Qwen's image processor resizes an image."""

    factor: int
    min_pixels: int
    max_pixels: int


class ParsedBox(NamedTuple):
    """A box in an answer.

    Attributes:
        label: The label, or None.
        box: The corners, in pixels of the original image.
        span: The position of the box and its label in the answer.
        has_explicit_label: Whether the label is a JSON field or between markers, and not only the preceding words.
    """

    label: str | None
    box: Box
    span: Span
    has_explicit_label: bool = False


@dataclass(frozen=True)
class BoxFormat:
    """Writes and reads labeled boxes.

    Attributes:
        name: `fractions`, `qwen3_vl`, `qwen2_5_vl` or `qwen2_vl`.
        resize_limits: If set, `bbox_2d` is in pixels of the resized image. Otherwise it is from 0 to 1000.
    """

    name: str = "fractions"
    resize_limits: ResizeLimits | None = None

    @classmethod
    def from_name(cls, name: str, processor: Processor, family_format_name: str = "fractions") -> Self:
        """Return the format `name` for a model with `processor`, whose family has `family_format_name`."""
        if name not in INSTRUCTIONS:
            raise InputError(f"box_format is {name!r}. Use one of: {', '.join(INSTRUCTIONS)}.")
        if (family_format_name if name == "fractions" else name) != "qwen2_5_vl":
            return cls(name)
        images = processor.image_processor
        try:
            factor = images.patch_size * images.merge_size
            return cls(name, ResizeLimits(factor, images.size["shortest_edge"], images.size["longest_edge"]))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"box_format {name} needs Qwen's image processor. Choose another format.") from error

    @property
    def detection_prompt(self) -> str:
        """The question that asks for all objects."""
        return DETECTION_PROMPT if self.name == "fractions" else f"Detect all the objects. {INSTRUCTIONS[self.name]}"

    def format_objects(self, objects: Sequence[LabeledBox], image_size: ImageSize) -> str:
        """Return the text for `objects`, whose boxes are in fractions of an image of `image_size`."""
        entries = []
        for label, box, _ in objects:
            if self.name == "fractions":
                entries.append(f'{{"label": {format_json(label)}, "box": {format_box(box, (1, 1))}}}')
                continue
            corners = [round(value) for value in box.scale(self._get_grid_size(image_size))]
            if self.name == "qwen2_vl":
                points = "({},{}),({},{})".format(*corners)
                entries.append(f"<|object_ref_start|>{label}<|object_ref_end|><|box_start|>{points}<|box_end|>")
            else:
                entries.append(format_json({"bbox_2d": corners, "label": label}))
        return "".join(entries) if self.name == "qwen2_vl" and entries else f"[{', '.join(entries)}]"

    def build_regex(self, label_pattern: str, max_objects: int) -> str | None:
        """Return a pattern for the texts of `format_objects`. It cannot express Qwen2-VL's special tokens."""
        if self.name == "qwen2_vl":
            return None
        if self.name == "fractions":
            corners = ", ".join([r"(?:0\.[0-9]{3}|1\.000)"] * 4)
            entry = rf'\{{"label": {label_pattern}, "box": \[{corners}\]\}}'
        else:
            coordinate = "(?:0|[1-9][0-9]{0,4})" if self.resize_limits else "(?:0|[1-9][0-9]{0,2}|1000)"
            entry = rf'\{{"bbox_2d": \[{", ".join([coordinate] * 4)}\], "label": {label_pattern}\}}'
        return rf"\[(?:{entry}(?:, {entry}){{0,{max_objects - 1}}})?\]"

    def parse(self, text: str, image_size: ImageSize) -> list[ParsedBox]:
        """Parse the boxes in a model's answer.

        `bbox_2d` and Qwen2-VL's markers are recognized in every format, and so are decimal fractions. Other numbers
        are on the format's own scale, which for `fractions` is the pixels of the original image.

        Args:
            text: The answer.
            image_size: The original image's (width, height).

        Returns:
            The boxes, clipped to the image, without those whose corners are inverted.
        """
        object_spans = [match.span() for match in _JSON_OBJECT.finditer(text)]
        boxes: list[ParsedBox] = []
        previous_end = 0
        for match in BOX_PATTERN.finditer(text):
            prefix = text[previous_end : match.start()]
            span = next((span for span in object_spans if span[0] < match.start() < span[1]), None)
            if span:
                label, is_explicit = _read_json_label(text[slice(*span)]), True
            elif reference := _OBJECT_REFERENCE.search(prefix):
                label, is_explicit, span = reference[1], True, (previous_end + reference.start(), match.end())
            elif boxes and prefix.strip() == "<|box_end|><|box_start|>":  # several boxes for one phrase
                label, is_explicit = boxes[-1].label, boxes[-1].has_explicit_label
            else:
                plain_label = _PLAIN_LABEL.search(prefix[-200:])
                label, is_explicit = plain_label[1] if plain_label else None, False
            previous_end = match.end()
            width, height = self._get_source_size(match, prefix, image_size)
            fractions = Box(*map(float, match.groups())).scale((1 / width, 1 / height)).clip()
            if fractions.left <= fractions.right and fractions.top <= fractions.bottom:
                has_label = is_explicit and label is not None
                boxes.append(ParsedBox(label, fractions.scale(image_size), span or match.span(), has_label))
        return boxes

    def _get_source_size(self, match: re.Match[str], prefix: str, image_size: ImageSize) -> ImageSize:
        """Return the coordinates that the image's bottom right corner has in the notation of the box `match`."""
        is_small = max(map(float, match.groups())) <= MAX_FRACTION
        if is_small and "." in match[0]:
            return 1, 1
        if prefix.rstrip().endswith("<|box_start|>"):
            return _GRID_SIZE, _GRID_SIZE
        if self.name != "fractions" or "bbox_2d" in prefix:
            return self._get_grid_size(image_size)
        return (1, 1) if is_small else image_size

    def _get_grid_size(self, image_size: ImageSize) -> ImageSize:
        if self.resize_limits is None:
            return _GRID_SIZE, _GRID_SIZE
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        try:
            height, width = smart_resize(image_size[1], image_size[0], *self.resize_limits)
        except ValueError as error:
            raise InputError(f"The image of size {image_size} cannot be resized ({error}). Crop it.") from error
        return width, height


def _read_json_label(text: str) -> str | None:
    with suppress(ValueError):
        record = json.loads(text)
        return next((str(record[key]) for key in _LABEL_KEYS if key in record), None)
    return None
