"""HaploVL's processor."""

import os
from typing import Any

import numpy as np
from transformers import BatchFeature, PreTrainedTokenizerBase
from transformers.image_utils import ImageInput
from transformers.video_utils import VideoInput

from modeling_haplovl.image_processing_haplovl import HaploVLImageProcessor
from modeling_haplovl.video_processing_haplovl import HaploVLVideoProcessor
from pixelvl_core.errors import InputError
from pixelvl_core.processing.processor import Prompts, ViewProcessor
from pixelvl_core.storage.bundling import build_auto_map
from pixelvl_core.video.loading import flatten_videos, is_frame_list


class HaploVLProcessor(ViewProcessor):
    """Converts text, images and videos to HaploVL's inputs. `<video>` expands like `<image>`, once per frame.

    Args:
        image_processor (`HaploVLImageProcessor`):
            The image processor.
        tokenizer (`PreTrainedTokenizerBase`):
            The tokenizer, which must have the tokens `<image>` and `<video>`.
        video_processor (`HaploVLVideoProcessor`):
            The video processor.
        chat_template (`str`, *optional*):
            The Jinja chat template.
        image_start (`str`, *optional*, defaults to `""`):
            The text before the placeholders of an image or a frame. Only a warm start uses such markers.
        image_end (`str`, *optional*, defaults to `""`):
            The text after the placeholders of an image or a frame.
        tile_start (`str`, *optional*, defaults to `""`):
            The text before a tile's placeholders. It may contain `{row}` and `{col}`.
    """

    video_token = "<video>"

    def __init__(
        self,
        image_processor: HaploVLImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        video_processor: HaploVLVideoProcessor,
        chat_template: str | None = None,
        image_start: str = "",
        image_end: str = "",
        tile_start: str = "",
        **kwargs: Any,
    ) -> None:
        self.image_start = image_start
        self.image_end = image_end
        self.tile_start = tile_start
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids([self.image_token, self.video_token])
        super().__init__(image_processor, tokenizer, video_processor, chat_template=chat_template)

    def __call__(
        self,
        images: ImageInput | None = None,
        text: Prompts | None = None,
        videos: VideoInput | None = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Tokenize the text, and preprocess the images and videos.

        Args:
            images: An image, a flat list of images, or one list per prompt.
            text: A prompt or a list of prompts, with one `<image>` per image and one `<video>` per video.
            videos: A video, a flat list of videos, or one list per prompt. A list of frames is always one video.
            **kwargs: Tokenizer, image processor and video processor arguments.

        Returns:
            The keyword arguments of the model's `forward`.
        """
        clips = [] if videos is None else flatten_videos(videos)
        if isinstance(text, list) and isinstance(videos, list) and len(videos) == len(text):
            is_grouped_by_prompt = all(isinstance(entry, list) and not is_frame_list(entry) for entry in videos)
            if is_grouped_by_prompt:
                self._check_marker_counts(text, [len(flatten_videos(entry)) for entry in videos], "video")
        return super().__call__(images, text, videos=clips or None, **kwargs)

    def validate_inputs(
        self,
        images: ImageInput | None = None,
        text: Prompts | None = None,
        videos: VideoInput | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("audio") is not None:
            raise InputError("HaploVL reads text, images and videos only. Omit the audio.")
        # The base class only counts the videos, but would count each path in a list of frames as one.
        dummy_videos = videos and [np.zeros((1, 1, 1, 3))] * len(videos)
        super().validate_inputs(images=images, text=text, videos=dummy_videos, **kwargs)

    def expand_video_token(self, frame_count: int) -> str:
        """Return the text that replaces the `<video>` of a video with `frame_count` frames."""
        placeholders = self.video_token * self.video_processor.get_layout((1, 1)).tokens_per_view
        newline = self.video_token if self.video_processor.image_newline else ""
        return (self.image_start + placeholders + self.image_end) * frame_count + newline

    def _process_videos(self, videos: list[Any], **kwargs: Any) -> tuple[BatchFeature, list[str]]:
        inputs = self.video_processor(videos, **kwargs)
        return inputs, [self.expand_video_token(frame_count) for frame_count, _, _ in inputs["video_grid_thw"].tolist()]

    def save_code(self, directory: str | os.PathLike[str]) -> None:
        self.video_processor.auto_map = build_auto_map(AutoVideoProcessor=HaploVLVideoProcessor)
        self._bundle_classes(HaploVLProcessor, HaploVLImageProcessor, directory)
