"""Reads COCO's annotation files."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from pixelvl.boxes import Box
from pixelvl.data.examples import LabeledBox
from pixelvl.data.grounding import BoxesByClass, build_detection_turns
from pixelvl.data.media import MediaFinder
from pixelvl.data.rows import Rows
from pixelvl_core.errors import InputError


class CocoImage(NamedTuple):
    name: str
    size: tuple[int, int]  # width, height


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in ("images", "annotations"))


def build_coco_finder(file: Path) -> MediaFinder:
    """`annotations/captions_train2017.json` has its images in `train2017`, beside `annotations` or in `images`."""
    split, root = file.stem.rpartition("_")[2], file.absolute().parent.parent
    return MediaFinder((file.parent, root / split, root / "images" / split, file.parent / split, root))


def read_coco(document: dict[str, Any], file: Path, fingerprint: str) -> Rows:
    """Return a row for each caption, and one for each image's boxes, in which each turn asks for one class."""
    rows, objects = parse_annotations(document, file)
    for image, labeled_boxes in objects.items():
        if boxes_by_class := group_complete_classes(labeled_boxes):
            rows[f"the boxes of {image.name}"] = {
                "image": image.name,
                "texts": build_detection_turns(image.size, boxes_by_class),
                "detections": [labeled_box._asdict() for labeled_box in labeled_boxes],
                "width": image.size[0],
                "height": image.size[1],
            }
    if objects:
        rows |= {
            f"the boxes of {name}": {"image": name, "detections": []} for name in _list_background_images(document)
        }
    notes = ["Format: COCO"]
    used_images = {row["image"] for row in rows.values() if isinstance(row, dict)}
    if unused_count := len(document["images"]) - len(used_images):
        notes.append(f"{unused_count:,} image(s) without a usable annotation are left out.")
    # Roboflow adds the project's name as an unused category, which is the supercategory of the others.
    categories = document.get("categories", [])
    used_classes = {labeled_box.label for labeled_boxes in objects.values() for labeled_box in labeled_boxes}
    unused_parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]} - used_classes
    classes = tuple(dict.fromkeys(c["name"] for c in categories if c["name"] not in unused_parents or c["id"] != 0))
    finder = build_coco_finder(file)
    return Rows(list(rows.values()), str(file), finder, list(rows), fingerprint, classes=classes, notes=tuple(notes))


def _list_background_images(document: dict[str, Any]) -> list[str]:
    """Return the file names of the images without any annotation, which in a file of boxes contain no object."""
    annotations = [annotation for annotation in document["annotations"] if isinstance(annotation, dict)]
    annotated_ids = {str(annotation.get("image_id")) for annotation in annotations}
    return [
        image["file_name"]
        for image in document["images"]
        if str(image["id"]) not in annotated_ids and "file_name" in image
    ]


def parse_annotations(document: dict[str, Any], file: Path) -> tuple[dict[str, Any], dict[CocoImage, list[LabeledBox]]]:
    """Return the rows of captions and invalid annotations by their location, and each image's boxes in pixels."""
    try:
        images = {image["id"]: image for image in document["images"]}
        class_names = {category["id"]: category["name"] for category in document.get("categories", [])}
    except (KeyError, TypeError) as error:
        raise InputError(f"An image or a category in {file} lacks {error}. Use COCO's format.") from error
    rows: dict[str, Any] = {}
    objects = defaultdict[CocoImage, list[LabeledBox]](list)
    crowds = []
    for number, annotation in enumerate(document["annotations"], 1):
        try:
            image = images[annotation["image_id"]]
            if "caption" in annotation:
                rows[f"annotation {number}"] = {"image": image["file_name"], "caption": annotation["caption"].strip()}
                continue
            is_crowd = bool(annotation.get("iscrowd"))
            if is_crowd and annotation.get("category_id") not in class_names:
                continue
            coco_image = CocoImage(image["file_name"], (image["width"], image["height"]))
            if min(coco_image.size) <= 0:
                raise ValueError(f"the image's size is {coco_image.size}")
            x, y, width, height = map(float, annotation["bbox"])
            labeled_box = LabeledBox(class_names[annotation["category_id"]], Box(x, y, x + width, y + height), is_crowd)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            message = (
                f"The annotation's image, category or box is missing or invalid ({error!r}). Correct or remove it."
            )
            rows[f"annotation {number}"] = InputError(message)
            continue
        if is_crowd:
            crowds.append((coco_image, labeled_box))
        else:
            objects[coco_image].append(labeled_box)
    for coco_image, labeled_box in crowds:  # added last, so that they do not affect the order of the images
        objects[coco_image].append(labeled_box)
    return rows, objects


def group_complete_classes(labeled_boxes: list[LabeledBox]) -> BoxesByClass:
    """A class with a crowd region is omitted, because not all of its objects have a box."""
    crowded_classes = {label for label, _, is_crowd in labeled_boxes if is_crowd}
    boxes_by_class: BoxesByClass = {}
    for label, box, _ in labeled_boxes:
        if label not in crowded_classes:
            boxes_by_class.setdefault(label, []).append(box)
    return boxes_by_class
