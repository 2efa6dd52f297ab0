"""Chat rows from a directory in COCO's layout: `train2017`, `val2017` and `annotations`."""

import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import datasets

CAPTION_PROMPT = "Describe the image."


def build_chat_row(image: Path, turns: list[tuple[str, str]], question_first: bool = False) -> dict[str, Any]:
    """Return a row of `(question, answer)` turns. The image follows the first question if `question_first` is true."""
    messages = []
    for question, answer in turns:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    first_question = messages[0]["content"]
    messages[0]["content"] = f"{first_question}<image>" if question_first else f"<image>{first_question}"
    return {"messages": messages, "images": [str(image)]}


def read_annotations(coco_directory: Path, annotation_type: str, split: str) -> dict[Path, list[str]]:
    """Map each image to its captions, or to its class names if `annotation_type` is "instances"."""
    document = json.loads((coco_directory / "annotations" / f"{annotation_type}_{split}2017.json").read_bytes())
    class_names = {category["id"]: category["name"] for category in document.get("categories", [])}
    texts = defaultdict(list)
    for entry in document["annotations"]:
        text = entry["caption"].strip() if annotation_type == "captions" else class_names[entry["category_id"]]
        texts[entry["image_id"]].append(text)
    image_directory = coco_directory.resolve() / f"{split}2017"
    paths = {image["id"]: image_directory / image["file_name"] for image in document["images"]}
    return {paths[image_id]: texts[image_id] for image_id in sorted(paths) if texts[image_id]}


def build_caption_rows(
    coco_directory: Path, split: str, rows_per_image: int, image_count: int | None = None
) -> datasets.Dataset:
    captioned_images = list(read_annotations(coco_directory, "captions", split).items())[:image_count]
    rows = [
        build_chat_row(path, [(CAPTION_PROMPT, caption)])
        for path, captions in captioned_images
        for caption in captions[:rows_per_image]
    ]
    return datasets.Dataset.from_list(rows)


def build_instruction_rows(
    coco_directory: Path, split: str, rows_per_image: int, image_count: int | None = None, question_first: bool = False
) -> datasets.Dataset:
    """Each row asks about one present and one absent class, in random order, and then for a caption."""
    class_names = read_annotations(coco_directory, "instances", split)
    captions = read_annotations(coco_directory, "captions", split)
    all_class_names = [name for names in class_names.values() for name in names]
    paths = [path for path in class_names if path in captions][:image_count]
    rng, rows = random.Random(0), []
    for path in paths:
        for caption in captions[path][:rows_per_image]:
            absent_name = rng.choice([name for name in all_class_names if name not in class_names[path]])
            pairs = [(rng.choice(class_names[path]), "Yes."), (absent_name, "No.")]
            turns = [(f"Is there a {name} in the image?", answer) for name, answer in rng.sample(pairs, 2)]
            rows.append(build_chat_row(path, [*turns, (CAPTION_PROMPT, caption)], question_first))
    return datasets.Dataset.from_list(rows)
