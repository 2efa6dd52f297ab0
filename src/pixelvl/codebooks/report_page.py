"""Renders the report as a self-contained HTML page."""

import base64
import io
import math
import re
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from torchvision.utils import make_grid

from tokenization_pixel import PixelCodebook
from tokenization_pixel.metrics import ReconstructedImage

_GRID_COLUMNS, _GRID_ROWS = 28, 10
_THUMBNAIL_SIZE = 640
_CURVE_POINTS = 300


class ReportExample(NamedTuple):
    name: str
    image: ReconstructedImage

    def get_psnr(self) -> float:
        """Return the PSNR, which is infinite for an exact reconstruction."""
        return math.inf if self.image.psnr is None else self.image.psnr


def render_page(
    report: dict[str, Any], codebook: PixelCodebook, counts: Tensor, examples: list[tuple[str, ReportExample]]
) -> str:
    """Return the HTML for `report`. `counts` has the patches per code, and `examples` has `(label, example)`."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "thumbnail_url": _make_thumbnail_url,
        "decibels": format_psnr,
        "grouped": "{:,.0f}".format,
        "abbreviated": _abbreviate_count,
        "percent": "{:.1%}".format,
    }
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    grid, grid_codeword_count = make_codeword_grid(codebook, counts)
    return template.render(
        **report,
        examples=examples,
        grid_codeword_count=grid_codeword_count,
        grid=_to_data_url(grid, "png"),
        curve=_compute_usage_curve(counts.sort(descending=True).values.numpy()),
    )


def format_psnr(psnr: float | None) -> str:
    return "exact" if psnr is None else f"{psnr:.2f} dB"


def make_codeword_grid(codebook: PixelCodebook, counts: Tensor) -> tuple[Image.Image, int]:
    """Return an image of codewords at evenly spaced frequency ranks, and the number of codewords in it."""
    codes = counts.argsort(descending=True, stable=True)
    cell_count = min(len(codes), _GRID_COLUMNS * _GRID_ROWS)
    grid_codes = codes[torch.linspace(0, len(codes) - 1, cell_count).round().long()]
    grid = make_grid(codebook.codewords[grid_codes].cpu().permute(0, 3, 1, 2), _GRID_COLUMNS, pad_value=255)
    return to_pil_image(grid), cell_count


def _compute_usage_curve(counts: np.ndarray) -> dict[str, Any]:
    """Return the points and ticks of a log-log plot of descending `counts` by rank. Positions are in [0, 1]."""
    width, height = math.log(max(len(counts), 10)), math.log(max(counts[0], 10))
    ranks = np.unique(np.geomspace(1, np.count_nonzero(counts), _CURVE_POINTS).round().astype(int))

    def compute_ticks(extent: float) -> list[tuple[int, float]]:
        max_power = int(extent / math.log(10) + 1e-9)
        return [(10**power, power * math.log(10) / extent) for power in range(max_power + 1)]

    points = list(zip(np.log(ranks) / width, np.log(counts[ranks - 1]) / height, strict=True))
    return {"points": points, "ranks": compute_ticks(width), "counts": compute_ticks(height)}


def _abbreviate_count(count: int) -> str:
    """Format 1000 as "1k" and 1000000 as "1M"."""
    return re.sub("000$", "k", re.sub("000000$", "M", str(count)))


def _make_thumbnail_url(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    return _to_data_url(image, "jpeg", quality=92, subsampling=0)


def _to_data_url(image: Image.Image, image_format: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
