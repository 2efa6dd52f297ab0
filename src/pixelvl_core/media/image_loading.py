"""Loads any image as upright 8-bit RGB on a white background. Models and codebooks both use it."""

import base64
import io
import os
import re
import urllib.request
from pathlib import Path
from typing import TypeGuard

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from pixelvl_core.errors import InputError
from pixelvl_core.media.limits import MAX_PIXELS

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | torch.Tensor

URL_PREFIXES = ("http://", "https://")
_BASE64_PATTERN = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")


def load_image(source: ImageSource) -> Image.Image:
    """Load an image, apply its EXIF orientation and composite any transparency on white.

    Args:
        source: A path, URL, base64 string, encoded bytes, PIL image or array.

    Returns:
        An 8-bit RGB image.
    """
    try:
        image = _open_image(source)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1  # avoids a copy
        return _to_rgb(image if is_upright else ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise InputError(f"Image {_describe_source(source)} does not exist. Check the path.") from None
    except Image.DecompressionBombError:
        raise InputError(f"Image {_describe_source(source)} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three
        is_heic = _describe_source(source).lower().endswith((".heic'", ".heif'"))
        format_cause = "HEIC is not read" if is_heic else "not an image file"
        cause = format_cause if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read image {_describe_source(source)} ({cause}). Replace or remove it.") from error


def load_pixels(source: ImageSource) -> torch.Tensor:
    """Load an image as uint8 [3, height, width]."""
    return pil_to_tensor(load_image(source))


def is_url(source: object) -> TypeGuard[str]:
    """Return whether `source` is an HTTP, HTTPS or data URL."""
    return isinstance(source, str) and source.startswith((*URL_PREFIXES, "data:"))


def fetch_url(url: str, max_bytes: int | None = None) -> bytes:
    """Download `url`, reading at most `max_bytes`."""
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read(max_bytes)


def _open_image(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray | torch.Tensor):
        return _from_array(torch.as_tensor(source.copy() if isinstance(source, np.ndarray) else source))
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source))
    if is_url(source):
        return _open_image(fetch_url(source))
    if isinstance(source, str) and _BASE64_PATTERN.fullmatch(source) and not os.path.exists(source):
        return _open_image(base64.b64decode(source))
    return _open_image(Path(source).read_bytes())


def _from_array(array: torch.Tensor) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] <= 4 and not (array.shape[0] == 3 and array.shape[-1] != 3):
        array = array.permute(2, 0, 1)
    if array.is_floating_point():
        array = (array.float() * (255 if array.max() <= 1 else 1)).round()
    if array.float().min() < 0 or array.float().max() > 255:
        raise ValueError("array values must lie in 0-1 or 0-255")
    return to_pil_image(array.to("cpu", torch.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        image = _from_array(torch.from_numpy(np.array(image)))
    elif image.mode.startswith("I"):  # 16-bit grayscale, which Pillow's own conversion would clip to white
        values = np.asarray(image)
        grayscale = (values.clip(0, 65535) / 257).round().astype(np.uint8)
        grayscale[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grayscale)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _describe_source(source: ImageSource) -> str:
    if isinstance(source, str | os.PathLike):
        return repr(os.fspath(source)[:300])
    return repr(getattr(source, "filename", "") or f"<{type(source).__name__}>")
