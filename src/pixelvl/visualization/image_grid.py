"""Draws a row of labelled images."""

from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

# In pixels.
_PANEL_EDGE = 512
_MARGIN = 8
_HEADER_HEIGHT = 32


def compute_panel_size(image: Image.Image) -> tuple[int, int]:
    """Return the `(width, height)` of `image` when its longer edge is scaled to a panel's."""
    width, height = (max(1, round(side * _PANEL_EDGE / max(image.size))) for side in image.size)
    return width, height


def draw_panels(panels: dict[str, Image.Image]) -> Image.Image:
    """Draw images side by side, each below its label.

    Args:
        panels: The images by label. All are resized to the aspect ratio of the first.

    Returns:
        An RGB image.
    """
    width, height = compute_panel_size(next(iter(panels.values())))
    font_file = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")  # Pillow's default font lacks accents
    font = ImageFont.truetype(font_file, 16)
    column_width = max(width, *(round(font.getlength(label)) for label in panels)) + _MARGIN
    grid = Image.new("RGB", (len(panels) * column_width + _MARGIN, _HEADER_HEIGHT + height + _MARGIN), "white")
    for index, (label, panel) in enumerate(panels.items()):
        left = _MARGIN + index * column_width
        grid.paste(panel.resize((width, height)), (left, _HEADER_HEIGHT))
        ImageDraw.Draw(grid).text((left, 6), label, fill="black", font=font)
    return grid
