"""Resolves a row's images and videos to files or bytes."""

import base64
import hashlib
import io
import os
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path
from PIL import ExifTags, Image, ImageSequence

from pixelvl.data.cells import format_value, is_base64, is_media_feature
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import URL_PREFIXES, fetch_url, load_image
from pixelvl_core.run_directories import write_atomically

_SUBDIRECTORIES = ("", "images", "videos", "png", "train_images")  # the last two are ChartQA's and TextVQA's
_ID_SUFFIXES = {"image": (".jpg", ".png", ".jpeg", ".webp"), "video": (".mp4", ".webm", ".mkv", ".avi")}
_MAX_PATH_LENGTH = 4096
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


@dataclass(frozen=True)
class MediaFinder:
    """Resolves media references.

    Args:
        directories: The roots of relative paths, in order. Each one's usual media subdirectories are searched too.
        allow_urls: Whether to download HTTP URLs.
    """

    directories: tuple[Path, ...] = (Path(),)
    allow_urls: bool = False

    def locate(self, item: Any, media_type: str = "image") -> Any:
        """Return a `Path`, bytes, a data URL, a PIL image, or a video's list of those. Such inputs are unchanged."""
        if media_type == "video" and isinstance(item, list):
            return [self.locate(frame) for frame in item]
        if is_media_feature(item):
            item = item["bytes"] or _read_dataset_file(item.get("path"))
        if isinstance(item, Path | bytes | Image.Image) or (isinstance(item, str) and item.startswith("data:")):
            return item
        if is_base64(item):
            try:
                return base64.b64decode(item + "==")
            except ValueError as error:
                raise InputError(f"The {media_type} {format_value(item)} is invalid base64. Replace it.") from error
        if not isinstance(item, str | int) or len(str(item)) > _MAX_PATH_LENGTH:
            raise InputError(f"Cannot read the {media_type} {format_value(item)}. Give a path.")
        name = str(item).strip().removeprefix("file://")
        if "://" not in name:
            return self.find_file(name, media_type) or self.directories[0] / name
        if not name.startswith(URL_PREFIXES):
            raise InputError(
                f"{media_type.title()} {name[:200]!r} is a URL, but not HTTP. Download it and give its path."
            )
        if not self.allow_urls:
            raise InputError(f"{media_type.title()} {name[:200]!r} is a URL. Download it, or add --allow_urls.")
        return _download_file(name)

    def find_file(self, name: str, media_type: str = "image") -> Path | None:
        """Return the existing file for a path or an id, or None."""
        candidates = list(dict.fromkeys([name, name.replace("\\", "/")]))
        if "." not in name[-5:]:  # an id, which COCO's file names pad with zeros
            stems = dict.fromkeys([name, name.zfill(12)])
            candidates += [stem + suffix for stem in stems for suffix in _ID_SUFFIXES[media_type]]
        for directory in self.directories:
            for subdirectory in _SUBDIRECTORIES:
                for candidate in candidates:
                    if os.path.isfile(path := os.path.join(directory, subdirectory, candidate)):
                        return Path(path)
        return None


class TimedFrames(list[Any]):
    """A video's frames. Indexing decodes one, and stores its timestamp in `info["seconds"]`."""

    def __init__(self, frames: list[Any], fps: float) -> None:
        super().__init__(frames)
        self.fps = fps

    def __getitem__(self, index: Any) -> Any:
        frame = load_image(super().__getitem__(index)).copy()
        frame.info["seconds"] = index / self.fps
        return frame


def read_image_size(image: Any) -> tuple[int, int]:
    """Return the upright (width, height) of a located image. For a JPEG file, only the header is read."""
    if isinstance(image, Path):
        with suppress(*_DECODER_ERRORS), Image.open(image, formats=["JPEG"]) as jpeg:
            is_rotated = jpeg.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (jpeg.height, jpeg.width) if is_rotated else jpeg.size
    return load_image(image).size


def require_single_page(image: Any) -> None:
    """Refuse a located TIFF image that has several pages, because only its first page would be decoded."""
    page_count = 1
    with suppress(*_DECODER_ERRORS):  # reported when the image is decoded
        if isinstance(image, str) and image.partition(",")[2].startswith(("SUkq", "TU0AK")):  # the encoded signatures
            image = base64.b64decode(image.partition(",")[2])
        if isinstance(image, bytes) and image.startswith(_TIFF_SIGNATURES):
            page_count = _count_pages(io.BytesIO(image))
        elif isinstance(image, Path) and image.suffix.lower() in (".tif", ".tiff", ""):
            page_count = _count_pages(image)
    if page_count > 1:
        name = repr(str(image)) if isinstance(image, Path) else "<bytes>"
        raise InputError(
            f"The TIFF image {name} has {page_count} pages. Save each as a file, and list them in `images`."
        )


def _count_pages(file: Path | io.BytesIO) -> int:
    with Image.open(file, formats=["TIFF"]) as tiff:
        # The lowest bit of NewSubfileType marks a thumbnail or a pyramid level.
        return sum(not page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1 for page in ImageSequence.Iterator(tiff))


def _read_dataset_file(path: str | None) -> str | bytes | None:
    """Read a file of a streamed Hub dataset or of an archive. Any other `path` is returned unchanged."""
    if not path or "://" not in path or path.startswith(URL_PREFIXES):
        return path
    outermost_url = path.rpartition("::")[2]
    if "://" in outermost_url and not outermost_url.startswith("hf://"):
        raise InputError(f"{path[:200]!r} is a URL. Download it and give its path.")
    from datasets.utils.file_utils import xopen  # imported here, so that a chat starts without it

    try:
        with xopen(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise InputError(f"{path[:200]!r} does not exist. Check the path.") from None


def _download_file(url: str) -> Path:
    """Download `url` once into the Hugging Face cache, so that later epochs do not depend on the network."""
    file = cached_assets_path("pixelvl", "media") / hashlib.sha256(url.encode()).hexdigest()
    if not file.exists():
        try:
            write_atomically(file, fetch_url(url))
        except (OSError, ValueError, HTTPException) as error:
            raise InputError(f"Cannot fetch {url[:200]!r} ({error}). Replace or remove it.") from error
    return file
