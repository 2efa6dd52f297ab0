"""Writes the quickstart's data as ordinary files, which double as examples of the format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pixelvl.quickstart.mark_task import QUADRANTS, QUESTION, add_mark, format_answer
from pixelvl.utils.photographs import Photograph, sample_crop

Example = tuple[Image.Image, str, str]  # image, question, answer


def write_crops(directory: Path, photographs: Sequence[Photograph], count: int, rng: np.random.Generator) -> None:
    directory.mkdir()
    for index in range(count):
        sample_crop(photographs[index % len(photographs)].load(), rng).save(directory / f"{index:03}.jpg", quality=95)


def generate_mark_examples(
    photographs: Sequence[Photograph], count: int, rng: np.random.Generator
) -> Iterator[Example]:
    """Cycle through all quadrants for each photograph, so that the photograph does not predict the answer."""
    for index in range(count):
        cycle, quadrant_index = divmod(index, len(QUADRANTS))
        crop = sample_crop(photographs[cycle % len(photographs)].load(), rng)
        yield add_mark(crop, QUADRANTS[quadrant_index], rng), QUESTION, format_answer(QUADRANTS[quadrant_index])


def write_examples(file: Path, examples: Iterable[Example]) -> list[tuple[Path, str]]:
    """Write `messages` + `images` rows, and return each row's image and answer."""
    (file.parent / file.stem).mkdir(parents=True)
    image_answer_pairs = []
    with file.open("w", encoding="utf-8") as stream:
        for index, (image, question, answer) in enumerate(examples):
            name = f"{file.stem}/{index:03}.jpg"
            image.save(file.parent / name, quality=95)
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            stream.write(json.dumps({"messages": messages, "images": [name]}) + "\n")
            image_answer_pairs.append((file.parent / name, answer))
    return image_answer_pairs
