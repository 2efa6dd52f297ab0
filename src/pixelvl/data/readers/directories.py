"""Reads a directory that is not a `datasets` repository, by its layout."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pixelvl.data.columns import Columns
from pixelvl.data.files import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    find_files,
    find_images,
    find_text_file,
    is_image_source,
    read_text,
)
from pixelvl.data.media import MediaFinder
from pixelvl.data.readers.tables import read_table, read_table_shards
from pixelvl.data.readers.voc import is_voc_file, read_voc
from pixelvl.data.readers.yolo import find_yolo_config, has_yolo_labels, read_yolo_config, read_yolo_directory
from pixelvl.data.rows import LazyRows, Rows, compute_fingerprint
from pixelvl.data.splits import HELD_OUT_SPLITS, SPLIT_NAMES, build_missing_split_error, choose_split, get_split_in_name
from pixelvl_core.errors import InputError

_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_EXPORT_FILES = (
    *(
        "annotations.jsonl",
        "_annotations.jsonl",
        "_annotations.coco.json",
        "_annotations.csv",
        "_classes.csv",
    ),  # Roboflow
    "result.json",  # Label Studio's COCO export
)
_TEXT_TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv")


def read_directory(
    root: Path, splits: Sequence[str], columns: Columns, use_annotations: bool
) -> tuple[Rows, str | None] | None:
    """Read `root` by the first layout that it has.

    Args:
        root: The directory.
        splits: The acceptable splits, in order of preference.
        columns: The user's roles for columns.
        use_annotations: If False, only metadata files and captions label the images.

    Returns:
        The rows and the name of their split, or None if `datasets` should read the directory.
    """
    table_names = (*_METADATA_FILES, *_EXPORT_FILES) if use_annotations else _METADATA_FILES
    if table := _find_file(root, table_names):
        return read_table(table, columns), None
    if use_annotations and (config_file := find_yolo_config(root)):
        return read_yolo_config(config_file, splits)
    split_tables = {name: table for name in (*SPLIT_NAMES, *splits) if (table := _find_file(root / name, table_names))}
    split = next((name for name in splits if (root / name).is_dir()), None)
    if split in split_tables:
        return read_table(split_tables[split], columns), split
    if split is None and split_tables:
        raise build_missing_split_error(split_tables, splits, root)
    if not is_image_source(root):
        is_repository = find_files(root, (".parquet", ".tar", ".arrow"))
        shards = [] if is_repository else find_files(root, (".jsonl",)) or find_files(root, (".csv", ".tsv"))
        return read_table_shards(root, shards, splits, columns) if shards else None
    if use_annotations and (shards := _find_shards(root)):
        return read_table_shards(root, shards, splits, columns)
    split = _select_split_directory(root, splits)
    directory = root / split if split else root
    images = find_images(directory)
    if split is None:  # exclude held-out directories that lie beside the training images
        images = [image for image in images if image.relative_to(root).parts[0] not in HELD_OUT_SPLITS]
    rows, inner_split = _read_images(directory, images, ["train"] if split else splits, columns, use_annotations)
    return rows, split or inner_split


def read_media_directory(root: Path) -> Rows | None:
    """Return a row for each image and video below `root`, or None if it has a metadata file or only shards."""
    if not (root.is_dir() and is_image_source(root)) or _find_shards(root):
        return None
    if any(_find_file(directory, (*_METADATA_FILES, *_EXPORT_FILES)) for directory in (root, *root.iterdir())):
        return None
    names = [file.relative_to(root).as_posix() for file in find_files(root, (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES))]
    rows = [{"video" if name.lower().endswith(VIDEO_SUFFIXES) else "image": name} for name in names]
    return Rows(rows, str(root), MediaFinder((root,)), names)


def _find_file(directory: Path, names: Sequence[str]) -> Path | None:
    return next((directory / name for name in names if (directory / name).is_file()), None)


def _find_shards(root: Path) -> list[Path]:
    """Return the JSONL files that lie beside the images, or in `data` or Roboflow's `dataset`."""
    for directory in (root, root / "data", root / "dataset"):
        if shards := sorted(file for file in directory.glob("*.jsonl") if not file.name.startswith(".")):
            return shards
    return []


def _list_subdirectories(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith(".")}


def _select_split_directory(root: Path, splits: Sequence[str]) -> str | None:
    """A `train` directory beside `bus` and `car` is a class, so it is a split only alone or beside a held-out one."""
    names = _list_subdirectories(root)
    if names != {"train"} and names.isdisjoint(HELD_OUT_SPLITS):
        return None
    if "train" in splits and "train" not in names and names.isdisjoint(splits):
        has_other_images = any(image.relative_to(root).parts[0] not in HELD_OUT_SPLITS for image in find_images(root))
        if has_other_images:
            return None
    return choose_split([name for name in sorted(names) if name in (*SPLIT_NAMES, *splits)], splits, root)


def _read_images(
    directory: Path, images: list[Path], splits: Sequence[str], columns: Columns, use_annotations: bool
) -> tuple[Rows, str | None]:
    side_files = find_files(directory, (".txt", ".xml"))
    may_have_labels = bool(side_files) or "images" in directory.absolute().parts  # `labels` may be a sibling
    is_yolo = may_have_labels and "caption" not in columns.by_role and has_yolo_labels(directory, images)
    if use_annotations and is_yolo:
        return read_yolo_directory(directory, images, splits)
    xml_files = [file for file in side_files if file.suffix.lower() == ".xml"]
    if use_annotations and any(map(is_voc_file, xml_files)):
        return read_voc(directory, xml_files, images, splits)
    names = [str(image.relative_to(directory)) for image in images]
    rows = Rows([], str(directory), MediaFinder((directory,)), names, notes=_describe_unread_tables(directory))
    items: list[Any]
    if side_files and not is_yolo and any(find_text_file(image.with_suffix("")) for image in images):
        caption_name = "txt" if "caption" in columns.by_role else "caption"
        items = list(LazyRows(images, lambda image: {"image": image, caption_name: _read_caption(image)}))
        rows = rows.add_note("Format: a caption beside each image")
    elif use_annotations and (classes := _find_classes(directory, images)):
        items = [{"image": name, "label": image.parent.name} for name, image in zip(names, images, strict=True)]
        rows = replace(rows, classes=classes).add_note("Format: one directory a class")
    else:
        items = [{"image": name} for name in names]
    return replace(rows, rows=items, fingerprint=compute_fingerprint(items)), None


def _read_caption(image: Path) -> str:
    file = find_text_file(image.with_suffix(""))
    if file is None:
        raise InputError(f"There is no {image.stem + '.txt'!r} beside the image. Write its caption there.")
    return read_text(file).strip()


def _find_classes(directory: Path, images: list[Path]) -> tuple[str, ...]:
    """Return the class names if every image is directly inside a subdirectory, and the dataset has two or more."""
    if any(image.parent.parent != directory for image in images):
        return ()
    classes = {image.parent.name for image in images}
    if "images" in classes or any(
        get_split_in_name(name) for name in classes if name != "train" and name[-1].isdigit()
    ):
        return ()  # `images` beside `masks`, or COCO's `train2017` beside `val2017`
    if directory.name in SPLIT_NAMES:  # a split may lack some classes
        for split in _list_subdirectories(directory.parent).intersection(SPLIT_NAMES):
            classes |= _list_subdirectories(directory.parent / split)
    return tuple(sorted(classes)) if len(classes) > 1 else ()


def _describe_unread_tables(directory: Path) -> tuple[str, ...]:
    files = [*directory.glob("*"), *directory.glob("annotations/*")]
    names = sorted(str(file.relative_to(directory)) for file in files if file.suffix.lower() in _TEXT_TABLE_SUFFIXES)
    return (f"These files are not read. To use one, pass it as the source: {', '.join(names[:8])}",) if names else ()
