"""LLaVA 1.5: one center crop, with a token for each of the tower's patches."""

from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.views import View, create_square_views
from pixelvl.models.protocols import Inputs, ModelConfig, Processor

_TOWER_TYPES = ("clip_vision_model", "siglip_vision_model")


class Llava(StockFamily):
    model_types = ("llava",)
    processor_classes = ("LlavaProcessor",)

    def matches_config(self, config: ModelConfig) -> bool:
        """Pixtral has this model type too."""
        return super().matches_config(config) and config.vision_config.model_type in _TOWER_TYPES

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        pixels, patch_size = inputs["pixel_values"], processor.patch_size
        class_tokens = processor.num_additional_image_tokens - (processor.vision_feature_select_strategy == "default")
        return create_square_views(
            pixels, (pixels.shape[-1] // patch_size) ** 2, patch_size, leading_tokens=class_tokens
        )
