"""The time to the end of the first step on many rows: python large_data.py COCO OUTPUT [ROW_COUNT]

The rows are in LLaVA's format, with 1 to 7 turns of COCO's captions. Each image, a copy of one of COCO's, is in 4 rows.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from timing import PIXELVL, measure_command

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS_PER_IMAGE = 4


def write_images(coco_directory: Path, directory: Path, image_count: int) -> None:
    """Copy COCO's images once, and hard-link the copies until there are `image_count` files."""
    source_paths = sorted((coco_directory / "train2017").iterdir())
    directory.mkdir(parents=True)
    for index in range(image_count):
        if index < len(source_paths):
            shutil.copy(source_paths[index], directory / f"{index}.jpg")
        else:
            os.link(directory / f"{index % len(source_paths)}.jpg", directory / f"{index}.jpg")


def write_rows(coco_directory: Path, directory: Path, row_count: int) -> Path:
    document = json.loads((coco_directory / "annotations" / "captions_train2017.json").read_bytes())
    captions = [annotation["caption"] for annotation in document["annotations"]]
    write_images(coco_directory, directory / "images", row_count // ROWS_PER_IMAGE)
    path = directory / "rows.jsonl"
    with path.open("w") as stream:
        for row_index in range(row_count):
            turns = []
            for turn_index in range(1 + row_index % 7):
                marker = "<image>\n" if turn_index == 0 else ""
                question = f"{marker}What is in part {turn_index} of scene {row_index}?"
                answer = captions[(row_index * 7 + turn_index) % len(captions)]
                turns += [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
            row = {"id": row_index, "image": f"images/{row_index // ROWS_PER_IMAGE}.jpg", "conversations": turns}
            stream.write(json.dumps(row) + "\n")
    return path


def main(coco_directory: Path, output_directory: Path, row_count: int) -> None:
    small_path = write_rows(coco_directory, output_directory / "tiny", 8)
    large_path = write_rows(coco_directory, output_directory / "large", row_count)
    command = [*PIXELVL, "train", "lora", "--model", SOURCE, "--no-image-splitting"]
    command += ["--max_steps", 1, "--per_device_train_batch_size", 1]
    print("| Run | Time and memory |")
    for index, (name, path) in enumerate({"8 rows": small_path, "First": large_path, "Second": large_path}.items()):
        measurement = measure_command(*command, "--data", path, "--out", output_directory / f"run-{index}")
        print(f"| {name} | {measurement} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 200_000)
