"""UVU's processor."""

import os
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.image_utils import ImageInput

from modeling_uvu.image_processing_uvu import UVUImageProcessor
from pixelvl_core.errors import InputError
from pixelvl_core.processing.processor import Prompts, ViewProcessor


class UVUProcessor(ViewProcessor):
    """Converts text and images to UVU's inputs.

    Args:
        image_processor (`UVUImageProcessor`):
            The image processor.
        tokenizer (`PreTrainedTokenizerBase`):
            The tokenizer, which must have the token `<image>`.
        chat_template (`str`, *optional*):
            The Jinja chat template.
        image_start (`str`, *optional*, defaults to `"<image_start>"`):
            The text before an image's placeholders.
        image_end (`str`, *optional*, defaults to `"<image_end>"`):
            The text after an image's placeholders.
        tile_start (`str`, *optional*, defaults to `"<image_start>"`):
            The text before a tile's placeholders. It may contain `{row}` and `{col}`.
    """

    def __init__(
        self,
        image_processor: UVUImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None = None,
        image_start: str = "<image_start>",
        image_end: str = "<image_end>",
        tile_start: str = "<image_start>",
        **kwargs: Any,
    ) -> None:
        self.image_start = image_start
        self.image_end = image_end
        self.tile_start = tile_start
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def validate_inputs(self, images: ImageInput | None = None, text: Prompts | None = None, **kwargs: Any) -> None:
        if kwargs.get("videos") is not None or kwargs.get("audio") is not None:
            raise InputError("UVU reads text and images only. Pass a video's frames as images.")
        super().validate_inputs(images=images, text=text, **kwargs)

    def save_code(self, directory: str | os.PathLike[str]) -> None:
        self._bundle_classes(UVUProcessor, UVUImageProcessor, directory)
