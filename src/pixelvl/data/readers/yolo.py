"""Reads YOLO's text labels, in Ultralytics' and Darknet's layouts."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pixelvl.data.files import find_images, find_text_file, read_text
from pixelvl.data.media import MediaFinder
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.splits import SPLIT_NAMES, choose_split, get_split_in_name
from pixelvl_core.errors import InputError

_CLASS_FILES = ("classes.txt", "obj.names", "_darknet.labels", "labels/classes.txt")
# A class index, and at least four fractions.
_LABEL_LINE = re.compile(r"\s*\d+(?:\.0*)?(?:[ \t]+-?(?:[0-2](?:\.\d*)?|\.\d+|\d\.?\d*e-\d+)){4,}\s*", re.IGNORECASE)


def find_yolo_config(directory: Path) -> Path | None:
    """Return the YAML file in `directory` that has `names`, preferring `data.yaml`."""
    files = sorted([*directory.glob("*.yaml"), *directory.glob("*.yml")], key=lambda file: (file.stem != "data", file))
    return next(
        (file for file in files if re.search(rb"^(\xef\xbb\xbf)?names *:", file.read_bytes(), re.MULTILINE)), None
    )


def has_yolo_labels(directory: Path, images: list[Path]) -> bool:
    """Return whether the text file of any of `images` consists of YOLO's label lines."""
    for image in images:
        if label_file := _find_label_file(image, directory):
            lines = label_file.read_bytes().decode("utf-8-sig", errors="replace").strip().splitlines()
            if lines and all(map(_LABEL_LINE.fullmatch, lines)):
                return True
    return False


def read_yolo_config(config_file: Path, splits: Sequence[str]) -> tuple[Rows, str | None]:
    """Read the split that a `data.yaml` lists, and also return its name."""
    config, root = _load_config(config_file), config_file.parent
    available = [split for split in SPLIT_NAMES if config.get(split)]
    if not available:
        return read_yolo_directory(root, find_images(root), splits)
    # Roboflow's directory for `val` is named `valid`.
    split = choose_split(
        available, ["val" if split == "valid" and "val" in available else split for split in splits], config_file
    )
    entries = config[split] if isinstance(config[split], list) else [config[split]]
    images = [image for entry in entries for image in _list_images(str(entry), config, config_file)]
    return _build_rows(root, images, config), split


def read_yolo_directory(directory: Path, images: list[Path], splits: Sequence[str]) -> tuple[Rows, str | None]:
    """Read labels without a list of splits. Subdirectories such as `images/train` are splits."""
    images_by_split = defaultdict[str, list[Path]](list)
    for image in images:
        images_by_split[get_split_in_name(str(image.parent.relative_to(directory))) or ""].append(image)
    split = None
    if any(images_by_split):
        if unsplit_images := images_by_split.pop("", None):
            images_by_split["train"] += unsplit_images
        split = choose_split(images_by_split, splits, directory)
        images = images_by_split[split]
    return _build_rows(directory, images, _find_class_names(directory)), split


def _load_config(file: Path) -> dict[str, Any]:
    try:
        config = yaml.load(read_text(file), yaml.BaseLoader)  # every scalar stays text, so a class may be named `no`
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML ({' '.join(str(error).split())[:200]}). Correct it.") from error
    if not (isinstance(config, dict) and isinstance(config.get("names"), list | dict)):
        raise InputError(f"{file} has no list of class `names`. Pass a YOLO data.yaml, or another data file.")
    return {key: value for key, value in config.items() if value not in ("null", "~")}


def _find_class_names(directory: Path) -> dict[str, Any]:
    """The source may be `images/train` or `train` inside a dataset, so two parent directories are searched too."""
    directory = directory.absolute()
    for parent in (directory, *directory.parents[:2]):
        if config_file := find_yolo_config(parent):
            return _load_config(config_file)
        for file in (parent / name for name in (*_CLASS_FILES, "images/classes.txt")):
            if file.is_file():
                return {"names": [line.strip() for line in read_text(file).strip().splitlines()]}
        if parent.name not in ("images", "obj_train_data") and not get_split_in_name(parent.name):
            break
    return {}


def _list_images(entry: str, config: dict[str, Any], config_file: Path) -> list[Path]:
    """`path` is often another machine's, and Roboflow's entries start with a spurious `../`."""
    root = config_file.parent
    candidates = [root / entry.removeprefix("../"), root / entry, root / str(config.get("path", "")) / entry]
    path = next((candidate for candidate in candidates if candidate.exists()), None)
    if path is None:
        raise InputError(f"{config_file} lists {entry!r}, which does not exist in {str(root)!r}. Correct the path.")
    if path.suffix.lower() != ".txt":
        return find_images(path)
    return [path.parent / line.strip() for line in read_text(path).splitlines() if line.strip()]


def _find_label_file(image: Path, root: Path) -> Path | None:
    """The label is beside the image, or under `labels` in place of the last `images`, or under `root/labels`."""
    name = os.path.splitext(os.path.abspath(image))[0]
    prefix, separator, suffix = name.rpartition(f"{os.sep}images{os.sep}")
    candidates = [os.path.join(prefix, "labels", suffix)] if separator else []
    candidates += [name, os.path.join(root, "labels", os.path.basename(name))]
    return next(filter(None, map(find_text_file, candidates)), None)


def _build_rows(root: Path, images: list[Path], config: dict[str, Any]) -> Rows:
    names = config.get("names", [])
    class_names = names if isinstance(names, dict) else {str(index): name for index, name in enumerate(names)}
    locations = [os.path.relpath(image, root) for image in images]
    rows: list[Any] = []
    missing_count = 0
    for image, location in zip(images, locations, strict=True):
        label_file = _find_label_file(image, root)
        missing_count += label_file is None
        try:
            detections = _read_labels(label_file, class_names, "kpt_shape" in config) if label_file else []
            rows.append({"image": location, "detections": detections})
        except InputError as error:
            rows.append(error)
    if images and missing_count == len(images):
        # Without any label file the images are unlabelled, and are not all background.
        rows = [{"image": location} for location in locations]
    notes = ["Format: YOLO"]
    if missing_count:
        notes.append(f"{missing_count:,} image(s) have no label file, which in YOLO means no objects.")
    if not class_names:
        notes.append("The classes are numbers. To name them, add classes.txt or data.yaml.")
    classes = tuple(map(str, class_names.values()))
    finder = MediaFinder((root,))
    return Rows(rows, str(root), finder, locations, compute_fingerprint(rows), classes=classes, notes=tuple(notes))


def _read_labels(file: Path, class_names: dict[str, str], has_keypoints: bool) -> list[dict[str, Any]]:
    """A line is a class index and either a box's center and size, or a polygon, which gives its enclosing box."""
    detections = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        if not _LABEL_LINE.fullmatch(line):
            raise InputError(
                f"Line {number} of {file.name!r} is not a YOLO label: {line[:60]!r}. Give a class index and four "
                "fractions, or add --columns caption=txt if the files are captions."
            )
        class_index, *values = map(float, line.split())
        label = str(int(class_index))
        if class_names and label not in class_names:
            raise InputError(f"Line {number} of {file.name!r} has the class {label}, which has no name. Add its name.")
        if len(values) <= 5 or has_keypoints:  # a fifth value is a confidence
            x, y, width, height = values[:4]
            box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        else:
            xs, ys = values[0:-1:2], values[1::2]
            box = [min(xs), min(ys), max(xs), max(ys)]
        detections.append({"label": class_names.get(label, label), "relative_box": box})
    return detections
