"""SmolVLM, SmolVLM2 and Idefics3: square tiles, and then the whole image."""

import math
from typing import Any

from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.views import View, create_square_views
from pixelvl.models.messages import Conversation, count_media
from pixelvl.models.protocols import Inputs, ModelConfig, Processor
from pixelvl_core.errors import InputError
from pixelvl_core.processing.view_layout import Size


class SmolVLM(StockFamily):
    model_types = ("idefics3", "smolvlm")
    processor_classes = ("Idefics3Processor", "SmolVLMProcessor")
    paths = {"model.text_model": "language_model", "model.connector": "projector", "model.vision_model": "vision_tower"}
    single_view_options = {"do_image_splitting": False}

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        """The processor puts a video's frames in `pixel_values` too. An all-zero view is padding."""
        views = create_square_views(inputs["pixel_values"], processor.image_seq_len)
        return [view for view in views if view.pixels.any()]

    def get_tile_grid(self, processor: Processor, size: Size) -> Size:
        return processor.image_processor.get_number_of_image_patches(*size, {})[1:]

    def get_patches_per_token(self, config: ModelConfig) -> int:
        return config.scale_factor**2

    def get_placeholder_ids(self, processor: Processor) -> list[int]:
        return [processor.image_token_id]

    def require_supported_media(self, conversation: Conversation) -> None:
        if count_media(conversation, "image") and count_media(conversation, "video"):
            raise InputError("SmolVLM2's processor takes images or videos in one conversation, and not both. Split it.")

    def set_image_option(self, processor: Processor, name: str, value: Any) -> None:
        image_processor = processor.image_processor
        if name == "max_tiles":  # the processor scales every image's longer side to `size`, and then tiles it
            longest_edge = math.isqrt(value) * image_processor.max_image_size["longest_edge"]
            name, value = "size", type(image_processor.size)(longest_edge=longest_edge)
        super().set_image_option(processor, name, value)
