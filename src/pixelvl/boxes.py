"""Formats and parses boxes. Text gives fractions of the whole upright image, which resizing and tiling preserve."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

BOX_FORMAT = "[x1, y1, x2, y2], from 0 to 1"
_NUMBER = r"\s*(-?(?:\d+\.?\d*|\.\d+))\s*"
BOX_PATTERN = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:,|\)\s*,\s*\(){_NUMBER},{_NUMBER}[\])]")
MAX_FRACTION = 1.5  # a model may overshoot the edge a little


class Box(NamedTuple):
    """An axis-aligned box, by its corners."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return max(0.0, self.right - self.left) * max(0.0, self.bottom - self.top)

    def intersect(self, other: "Box") -> "Box":
        """Return the overlap with `other`, whose area is 0 if there is none."""
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def iou(self, other: "Box") -> float:
        """Return the intersection over union with `other`."""
        intersection = self.intersect(other).area
        return intersection / (self.area + other.area - intersection) if intersection else 0.0

    def scale(self, factors: tuple[float, float]) -> "Box":
        """Return the box with x and y multiplied by `factors`. An image's size converts fractions to pixels."""
        return Box(*(value * factor for value, factor in zip(self, factors * 2, strict=True)))

    def clip(self) -> "Box":
        """Return a box in fractions, limited to the image."""
        return Box(*(min(max(value, 0.0), 1.0) for value in self))


def format_box(box: Box, size: tuple[int, int]) -> str:
    """Format `box`, which is in the pixels of an image whose (width, height) is `size`, as clipped fractions."""
    fractions = (min(max(value / side, 0), 1) for value, side in zip(box, size * 2, strict=True))
    return f"[{', '.join(f'{fraction:.3f}' for fraction in fractions)}]"


def parse_boxes(text: str, size: tuple[int, int] = (1, 1)) -> list[Box]:
    """Parse all the boxes in a text.

    Args:
        text: A model's answer. A box with a coordinate above 1.5 is in pixels, and any other is in fractions.
        size: The image's (width, height).

    Returns:
        The boxes in pixels, without those whose corners are inverted.
    """
    boxes = []
    for match in BOX_PATTERN.finditer(text):
        values = [max(0.0, float(value)) for value in match.groups()]
        if max(values) <= MAX_FRACTION:
            values = [min(value, 1) * side for value, side in zip(values, size * 2, strict=True)]
        if values[0] <= values[2] and values[1] <= values[3]:
            boxes.append(Box(*values))
    return boxes


def draw_boxes(image: Image.Image, boxes: Sequence[Box], captions: Sequence[str] = ()) -> Image.Image:
    """Draw boxes on a copy of an image.

    Args:
        image: The image.
        boxes: The boxes, in pixels.
        captions: The text to write in the top left corner of each box.

    Returns:
        The copy.
    """
    canvas, line_width = image.copy(), max(2, max(image.size) // 200)
    draw = ImageDraw.Draw(canvas)
    for box, caption in zip_longest(boxes, captions):
        draw.rectangle(box, outline="lime", width=line_width)
        if caption:
            position, font = (box.left + 2 * line_width, box.top + line_width), ImageFont.load_default(8 * line_width)
            draw.text(position, caption, "white", font, stroke_width=line_width, stroke_fill="black")
    return canvas
