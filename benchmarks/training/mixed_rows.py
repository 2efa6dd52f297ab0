"""Rows of mixed length from COCO's captions, in a format that the stock trainer also reads."""

import json
from collections import defaultdict
from pathlib import Path

_CAPTION_COUNTS = (1, 5, 2, 12, 1, 30, 3)  # per answer, cyclically: about 12 to 360 tokens


def write_rows(coco_directory: Path, path: Path, row_count: int) -> Path:
    """Write `row_count` rows to `path`. Of every eight rows, one has no image and one has two."""
    document = json.loads((coco_directory / "annotations" / "captions_train2017.json").read_bytes())
    captions = defaultdict(list)
    for annotation in document["annotations"]:
        captions[annotation["image_id"]].append(annotation["caption"].strip())
    unused_images = iter(document["images"])
    image_directory = coco_directory.resolve() / "train2017"
    with path.open("w") as stream:
        for index in range(row_count):
            images = [next(unused_images) for _ in range(2 if index % 8 == 3 else 1)]
            caption_count = _CAPTION_COUNTS[index % len(_CAPTION_COUNTS)]
            repeated_captions = captions[images[0]["id"]] * caption_count
            answer = " ".join(repeated_captions[:caption_count])
            image_paths = [] if index % 8 == 6 else [str(image_directory / image["file_name"]) for image in images]
            messages = [{"role": "user", "content": "Describe the scene."}, {"role": "assistant", "content": answer}]
            stream.write(json.dumps({"messages": messages, "images": image_paths}) + "\n")
    return path
