"""Input files for the comparison table, generated from scikit-image's photographs."""

import json
from functools import cache
from pathlib import Path

import av
import numpy as np
from huggingface_hub import snapshot_download

from pixelvl.utils.photographs import HELD_OUT_PHOTOGRAPHS, TRAINING_PHOTOGRAPHS, sample_crop

# A local directory, so that no timing includes a request to the Hub.
SMOLVLM = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"])
_PHOTOGRAPHS = [*TRAINING_PHOTOGRAPHS, *HELD_OUT_PHOTOGRAPHS]


@cache
def write_crops(work_directory: Path, count: int, side: int = 512) -> Path:
    """Return a directory of `count` JPEG files. The sibling file DIRECTORY.jsonl has a caption row for each."""
    directory = work_directory / f"crops-{count}-{side}"
    directory.mkdir()
    rng = np.random.default_rng(count + side)
    images = [photograph.load() for photograph in _PHOTOGRAPHS]
    rows = []
    for index in range(count):
        source_index, path = index % len(images), directory / f"{index}.jpg"
        sample_crop(images[source_index], rng, side).save(path, quality=90)
        messages = [
            {"role": "user", "content": "Describe the image."},
            {"role": "assistant", "content": _PHOTOGRAPHS[source_index].caption},
        ]
        rows.append({"messages": messages, "images": [str(path)]})
    directory.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory


def write_image(work_directory: Path, side: int = 512) -> Path:
    return write_crops(work_directory, 1, side) / "0.jpg"


def write_questions(work_directory: Path, image_count: int) -> Path:
    """Return a JSONL file with four questions for each image."""
    rows = [
        {"image": str(image_path), "question": f"Is there a {class_name}? Answer yes or no.", "answer": "no"}
        for image_path in sorted(write_crops(work_directory, image_count).iterdir())
        for class_name in ("person", "cup", "rocket", "cat")
    ]
    path = work_directory / f"questions-{image_count}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_video(work_directory: Path, seconds: int) -> Path:
    """Return a horizontal pan in H.264, at 640 x 360 and 25 fps, with the default key frame interval of 250."""
    pixels = np.asarray(_PHOTOGRAPHS[1].load().resize((1280, 360)))
    path = work_directory / f"{seconds}.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"preset": "veryfast"}, width=640, height=360)
        for index in range(25 * seconds):
            left = abs(index % 1280 - 640)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels[:, left : left + 640].copy())))
        container.mux(stream.encode())
    return path
