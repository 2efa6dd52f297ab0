"""Calls a stock processor on a rendered conversation."""

from typing import Any

import numpy as np

from pixelvl.models.chat.rendering import ChatRenderer
from pixelvl.models.families.base import EncodedSequence, Expansions
from pixelvl.models.families.stock_video import create_video_metadata
from pixelvl.models.messages import Conversation, get_media
from pixelvl_core.errors import InputError


def run_processor(
    renderer: ChatRenderer, text: str, conversation: Conversation, options: dict[str, Any], *, with_expansions: bool
) -> EncodedSequence:
    """Encode a text with its images and videos.

    Args:
        renderer: The renderer that produced `text`.
        text: The rendered conversation, with one marker for each image and video.
        conversation: The messages that hold those images and videos.
        options: Passed to the processor.
        with_expansions: Return the markers' expansions, and check that there is one for each image and video.

    Returns:
        The encoded sequence.
    """
    # A tokenizer keeps its last padding setting, and would save it. Some processors pad by default.
    options = {"padding": False} | options
    options |= {"add_special_tokens": renderer.needs_special_tokens(text), "return_tensors": "pt"}
    images, videos = get_media(conversation, "image"), get_media(conversation, "video")
    if images:
        options["images"] = [images]
    if videos:
        options["videos"] = [[np.stack([frame.resize(frames[0].size) for frame in frames]) for frames in videos]]
        options["video_metadata"] = [[create_video_metadata(frames) for frames in videos]]
        options["do_sample_frames"] = False
    try:
        inputs = dict(renderer.get_processor(text)(text=[text], return_text_replacement_offsets=True, **options))
    except (ValueError, StopIteration) as error:
        raise InputError(f"The model's processor cannot encode the conversation: {error}") from error
    inputs.pop("video_metadata", None)
    replacements = inputs.pop("text_replacement_offsets", [[]])[0]
    if not with_expansions:
        return EncodedSequence(inputs, None)

    expansions = Expansions(
        images=[entry["replacement"] for entry in replacements if entry["type"] == "image"],
        videos=[entry["replacement"] for entry in replacements if entry["type"] == "video"],
    )
    if len(expansions.images) != len(images) or len(expansions.videos) != len(videos):
        raise InputError(
            f"The chat template renders {len(expansions.images)} of {len(images)} images and {len(expansions.videos)} "
            f"of {len(videos)} videos. Put them in a user message."
        )
    return EncodedSequence(inputs, expansions)


def tokenize_expanded_text(renderer: ChatRenderer, text: str, expansions: Expansions) -> list[int]:
    """Return the ids that `run_processor` would give for `text`, from known `expansions` of its markers."""
    expanded_texts, _ = renderer.processor.get_text_with_replacements([text], *expansions)
    return renderer.tokenize_text(expanded_texts[0], renderer.needs_special_tokens(text))
