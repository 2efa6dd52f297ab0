"""Finds the media and data files in a directory."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pyarrow.parquet import read_schema

from pixelvl_core.errors import InputError

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *(".heic", ".heif", ".jxl"),  # not decoded: listed so that they are reported as bad rows
)
VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm")
DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".tar", ".yaml", ".yml")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_images(source: str | os.PathLike[str]) -> list[Path]:
    """Return the image file `source`, or the sorted images in the directory `source` and its subdirectories."""
    root = Path(source)
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise InputError(f"{str(root)!r} does not exist. Pass a directory of images, a data file or a Hub dataset.")
    images = find_files(root, IMAGE_SUFFIXES)
    if not images:
        raise InputError(f"{str(root)!r} holds no images. Pass a directory with {', '.join(IMAGE_SUFFIXES)} files.")
    return images


def is_image_source(source: str | os.PathLike[str]) -> bool:
    """Return False for a data file, a Hub id, and a directory whose shards embed the images or that has only shards."""
    root = Path(source)
    if not root.is_dir():
        is_hub_id = not root.exists() and _HUB_ID.fullmatch(os.fspath(source))
        return not (root.suffix.lower() in DATA_SUFFIXES or is_hub_id)
    if is_saved_dataset(root):
        return False
    shards = find_files(root, {".parquet", ".tar", ".jsonl", ".csv", ".tsv"})
    parquet_shards = [shard for shard in shards if shard.suffix.lower() == ".parquet"]
    if parquet_shards:
        with suppress(OSError, ValueError):  # a damaged file is skipped like any other file that is not an image
            if "struct<bytes: " in str(read_schema(max(parquet_shards, key=os.path.getsize))):
                return False
    has_binary_shards = any(shard.suffix.lower() in (".parquet", ".tar") for shard in shards)
    media_suffixes = IMAGE_SUFFIXES if has_binary_shards else (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    return not shards or bool(find_files(root, media_suffixes))


def is_saved_dataset(path: Path) -> bool:
    """Return whether `save_to_disk` wrote the directory `path`."""
    return (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow")))


def find_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the sorted files below `root` that have one of `suffixes`. Hidden files and directories are skipped."""
    files, visited = [], set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:  # symbolic links can form a cycle
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in names:
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes:
                files.append(Path(directory, name))
    return sorted(files)


def find_text_file(path_without_suffix: str | os.PathLike[str]) -> Path | None:
    """Return the existing file with the suffix `.txt` or `.TXT`, or None."""
    candidates = (os.fspath(path_without_suffix) + suffix for suffix in (".txt", ".TXT"))
    return next((Path(candidate) for candidate in candidates if os.path.isfile(candidate)), None)


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without its byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_table_text(path: Path) -> str:
    """Return the text of a JSON or CSV file."""
    text = read_text(path)
    if re.match(r"\s*```", text):
        raise InputError(f"{path} is inside a Markdown code fence. Remove the lines that start with ```.")
    return text
