"""Reads Pascal VOC's XML annotations."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pixelvl.data.files import read_text
from pixelvl.data.media import MediaFinder
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.splits import SPLIT_NAMES, choose_split, get_split_in_name
from pixelvl_core.errors import InputError

_IMAGE_DIRECTORIES = ("JPEGImages", "images")


def is_voc_file(file: Path) -> bool:
    with file.open("rb") as stream:
        return bool(re.search(rb"<annotation[\s>]", stream.read(1024)))


def read_voc(root: Path, files: list[Path], images: list[Path], splits: Sequence[str]) -> tuple[Rows, str | None]:
    """Return a row for each XML file of the split, and the split's name."""
    images_by_stem = defaultdict[str, list[Path]](list)
    for image in images:
        images_by_stem[image.stem].append(image)
    notes = ["Format: Pascal VOC"]
    if unannotated_count := len(images_by_stem.keys() - {file.stem for file in files}):
        notes.append(f"{unannotated_count:,} image(s) without an XML file are left out.")
    files, split = _select_split(root, files, splits)
    rows: list[Any] = []
    for file in files:
        try:
            rows.append(_read_annotation(file, images_by_stem, root))
        except InputError as error:
            rows.append(error)
    locations = [str(file.relative_to(root)) for file in files]
    return Rows(rows, str(root), MediaFinder((root,)), locations, compute_fingerprint(rows), notes=tuple(notes)), split


def _select_split(root: Path, files: list[Path], splits: Sequence[str]) -> tuple[list[Path], str | None]:
    """Splits are the lists in `ImageSets/Main`, or else subdirectories such as `annotations/train`."""
    lists = {file.stem: file for file in root.glob("ImageSets/Main/*.txt") if file.stem in (*SPLIT_NAMES, "trainval")}
    if lists:
        split = choose_split(lists, [*splits, "trainval"] if "train" in splits else splits, root)
        stems = {line.strip() for line in read_text(lists[split]).splitlines()}
        return [file for file in files if file.stem in stems], split
    file_splits = [get_split_in_name(str(file.parent.relative_to(root))) for file in files]
    if not any(file_splits):
        return files, None
    split = choose_split({name or "train" for name in file_splits}, splits, root)
    return [file for file, name in zip(files, file_splits, strict=True) if (name or "train") == split], split


def _read_annotation(file: Path, images_by_stem: dict[str, list[Path]], root: Path) -> dict[str, Any]:
    try:
        annotation = ElementTree.parse(file).getroot()
        width, height = (float(annotation.findtext(f"size/{side}") or 0) for side in ("width", "height"))
        detections = [
            {
                "label": _get_text(element, "name"),
                "box": [float(_get_text(element, f"bndbox/{name}")) for name in ("xmin", "ymin", "xmax", "ymax")],
            }
            for element in annotation.findall("object")
        ]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"The file is not a valid Pascal VOC annotation ({error}). Correct or remove it.") from error
    candidates = images_by_stem.get(file.stem) or images_by_stem.get(
        Path(annotation.findtext("filename") or "").stem, []
    )
    # Masks and other splits may have an image of the same name.
    split = get_split_in_name(str(file.parent.relative_to(root)))
    for is_preferred in (
        lambda image: image.parent == file.parent,
        lambda image: get_split_in_name(str(image.parent.relative_to(root))) == split,
        lambda image: any(name in image.relative_to(root).parts for name in _IMAGE_DIRECTORIES),
    ):
        candidates = list(filter(is_preferred, candidates)) or candidates
    if len(candidates) != 1:
        raise InputError(f"{len(candidates)} images are named {file.stem!r}. Put exactly one beside the XML file.")
    return {"image": str(candidates[0].relative_to(root)), "width": width, "height": height, "detections": detections}


def _get_text(element: ElementTree.Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise ValueError(f"an object has no {path}")
    return text
