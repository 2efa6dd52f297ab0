"""Prompts for unlabelled images. They vary, so that the KL anchor constrains many types of answer."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from pixelvl.data.conversations import Conversation, get_parts
from pixelvl_core.media.image_loading import load_image

ANCHOR_TOKENS = 16
_OPEN_PROMPTS = (
    "Describe the image.",
    "Can you describe this image in detail?",
    "Write a short caption for this picture.",
    "Describe the image in one sentence.",
    "What is in this picture?",
    "What is happening here?",
    "What is the main object? Answer with a single word or phrase.",
    "List the objects that you can see.",
    "Which colours stand out?",
    "Where was this taken?",
    "What is in the background?",
    "What is on the {side} of the image?",
    "Read any text in the image.",
    "What kind of image is this?",
)
_YES_NO_PROMPTS = (
    "Is there a {name} in the image?",
    "Is there a {name} in the image? Answer yes or no.",
    "Can you see a {name}? Answer yes or no.",
    "Does the picture show a {name}? Answer briefly.",
)
_OBJECT_PROMPTS = (
    "How many {name}s are there?",
    "What colour is the {name}?",
    "Where is the {name}? Answer left, right, top or bottom.",
    "What does the image show?\nA. A {name}\nB. A {other_name}\nAnswer with the letter.",
)
_RARE_OBJECTS = (
    *("car", "dog", "cat", "bird", "boat", "chair", "table", "cup", "bottle", "book", "sign", "flower", "window"),
    *("horse", "bag", "hat", "road", "mountain", "plate", "screen", "chart"),
)
# Most images have some of these. If every answer were no, the anchor would bias the model towards no.
_COMMON_OBJECTS = (
    *("person", "tree", "plant", "building", "wall", "living thing", "dark area", "shadow", "background", "sky"),
    *("line", "light colour", "head", "surface"),
)
_SIDES = ("left", "right", "top", "bottom")
# Rows are measured with this prompt, which has more tokens than any other in every tested tokenizer.
LONG_PROMPT = f"{_OBJECT_PROMPTS[-1].format(name='living thing', other_name='light colour')} {_OPEN_PROMPTS[0]}"


def add_anchor_prompt(conversation: Conversation, seed: int, epoch: int, prompt: str | None = None) -> Conversation:
    """Add `prompt` to an unlabelled row. The default depends only on `seed`, `epoch` and the row's first image.

    The returned answer is a placeholder for the model's generated one.
    """
    if prompt is None:
        rng = np.random.default_rng([seed, epoch, _compute_checksum(get_parts(conversation)[0]["image"])])
        name, other_name = rng.choice(_COMMON_OBJECTS if rng.random() < 0.7 else _RARE_OBJECTS, 2, replace=False)
        prompt = str(rng.choice([*_OPEN_PROMPTS, *_OBJECT_PROMPTS, *_YES_NO_PROMPTS * 3])).format(
            name=name, other_name=other_name, side=rng.choice(_SIDES)
        )
    question = {"role": "user", "content": [*conversation[0]["content"], {"type": "text", "text": prompt}]}
    return [question, {"role": "assistant", "content": [{"type": "text", "text": "."}]}]


def _compute_checksum(image: Any) -> int:
    if isinstance(image, Path):
        return zlib.crc32(ascii(image.name).encode())
    return zlib.crc32(image if isinstance(image, bytes) else load_image(image).tobytes())
