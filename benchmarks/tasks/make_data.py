"""Writes the data of the three task guides. Every label is made by a rule.

python benchmarks/tasks/make_data.py --photos PHOTO_DIRECTORY --coco COCO_DIRECTORY --out DIRECTORY
"""

import argparse
import json
import random
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

IMAGE_SIDE = 512
NAMES = ("Ada Byrne", "Omar Haddad", "Mei Tanaka", "Lars Nilsen", "Priya Rao", "Tom Okafor", "Eva Novak", "Luis Vega")
CITIES = ("Lisbon", "Oslo", "Nairobi", "Osaka", "Denver", "Lima", "Perth", "Leeds", "Graz", "Quebec")
SHAPE_COLORS = {"circle": "red", "square": "blue"}
SUPERCATEGORIES = ("animal", "vehicle", "food")


def write_rows(file: Path, rows: list[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_parcel_labels(directory: Path, rng: random.Random) -> None:
    """Draw 32 training and 16 test labels, each with three fields in a random order and position."""
    (directory / "images").mkdir(parents=True)
    for split, row_count in {"train": 32, "test": 16}.items():
        rows = []
        for index in range(row_count):
            first_name, last_name = rng.choice(NAMES).split()[0], rng.choice(NAMES).split()[1]
            record = {
                "recipient": f"{first_name} {last_name}",
                "city": rng.choice(CITIES),
                "weight_kg": rng.randint(11, 299) / 10,
            }
            lines = [f"To: {record['recipient']}", f"City: {record['city']}", f"Weight: {record['weight_kg']} kg"]
            rng.shuffle(lines)
            image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), tuple(rng.randint(215, 255) for _ in range(3)))
            position, font = (rng.randint(20, 80), rng.randint(30, 220)), ImageFont.load_default(rng.randint(34, 42))
            ImageDraw.Draw(image).multiline_text(position, "\n".join(lines), "black", font, spacing=40)
            image.save(directory / (name := f"images/{split}-{index}.png"))
            rows.append({"image": name, "answer": record})
        write_rows(directory / f"{split}.jsonl", rows)


def write_shapes(directory: Path, photos: list[Path], rng: random.Random) -> None:
    """Draw up to two shapes on each of 96 training and 32 test photographs. Every eighth has none."""
    (directory / "images").mkdir(parents=True)
    unused_photos = rng.sample(photos, len(photos))
    for split, row_count in {"train": 96, "test": 32}.items():
        rows = []
        for index in range(row_count):
            image = ImageOps.fit(Image.open(unused_photos.pop()).convert("RGB"), (IMAGE_SIDE, IMAGE_SIDE))
            draw, detections = ImageDraw.Draw(image), []
            for box in sample_disjoint_boxes(rng.choice([1, 1, 2]) if index % 8 else 0, rng):
                label = rng.choice(list(SHAPE_COLORS))
                (draw.ellipse if label == "circle" else draw.rectangle)(box, SHAPE_COLORS[label])
                detections.append({"label": label, "box": box})
            image.save(directory / (name := f"images/{split}-{index}.jpg"), quality=95)
            rows.append({"image": name, "detections": detections})
        write_rows(directory / f"{split}.jsonl", rows)


def sample_disjoint_boxes(box_count: int, rng: random.Random) -> list[list[int]]:
    """Return squares whose sides are 30% to 45% of the image's."""
    while True:
        boxes = []
        for _ in range(box_count):
            side = round(IMAGE_SIDE * rng.uniform(0.3, 0.45))
            left, top = rng.randint(0, IMAGE_SIDE - side), rng.randint(0, IMAGE_SIDE - side)
            boxes.append([left, top, left + side, top + side])
        if box_count < 2 or any(
            boxes[0][axis + 2] < boxes[1][axis] or boxes[1][axis + 2] < boxes[0][axis] for axis in (0, 1)
        ):
            return boxes


def write_classes(directory: Path, coco_directory: Path, rng: random.Random) -> None:
    """Label a COCO photograph with a supercategory if its boxes have exactly one of the three, and cover 5% of it."""
    files_by_class = defaultdict(list)
    for coco_split in ("train2017", "val2017"):
        document = json.loads((coco_directory / f"annotations/instances_{coco_split}.json").read_bytes())
        supercategories = {category["id"]: category["supercategory"] for category in document["categories"]}
        areas: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for annotation in document["annotations"]:
            if (name := supercategories[annotation["category_id"]]) in SUPERCATEGORIES:
                areas[annotation["image_id"]][name] += annotation["bbox"][2] * annotation["bbox"][3]
        for image in document["images"]:
            if len(areas[image["id"]]) == 1:
                [(name, area)] = areas[image["id"]].items()
                if area >= 0.05 * image["width"] * image["height"]:
                    files_by_class[name].append(coco_directory / coco_split / image["file_name"])
    for name, files in files_by_class.items():
        rng.shuffle(files)
        for split, split_files in {"train": files[:16], "test": files[16:26]}.items():
            (directory / split / name).mkdir(parents=True)
            for file in split_files:
                shutil.copy(file, directory / split / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="at least 128 JPEG photographs")
    parser.add_argument("--coco", type=Path, required=True, help="with annotations, train2017 and val2017")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    write_parcel_labels(args.out / "labels", random.Random(0))
    write_shapes(args.out / "shapes", sorted(args.photos.glob("*.jpg")), random.Random(0))
    write_classes(args.out / "subjects", args.coco, random.Random(0))


if __name__ == "__main__":
    main()
