"""Gemma 3: square views, whose tokens attend to each other in both directions."""

from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.views import View, create_square_views
from pixelvl.models.protocols import Inputs, ModelConfig, Processor


class Gemma3(StockFamily):
    model_types = ("gemma3",)
    processor_classes = ("Gemma3Processor",)

    def matches_config(self, config: ModelConfig) -> bool:
        """A Gemma 3 with a logit softcap is generic, since its conditional generation class ignores that setting."""
        return super().matches_config(config) and not config.text_config.final_logit_softcapping

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        return create_square_views(inputs["pixel_values"], processor.image_seq_length)

    def get_patches_per_token(self, config: ModelConfig) -> int:
        return (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // config.mm_tokens_per_image

    def get_placeholder_ids(self, processor: Processor) -> list[int]:
        return [processor.tokenizer.image_token_id]  # the processor's `image_token` is the begin-of-image token
