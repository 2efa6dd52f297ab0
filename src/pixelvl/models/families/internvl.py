"""InternVL: square tiles with no marker between them, and then a thumbnail."""

from typing import Any

from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.families.views import View, create_square_views
from pixelvl.models.protocols import Inputs, ModelConfig, Processor
from pixelvl_core.processing.view_layout import Size

_DEFAULT_MAX_TILES = 12


class InternVL(StockFamily):
    model_types = ("internvl",)
    processor_classes = ("InternVLProcessor",)
    single_view_options = {"crop_to_patches": False}
    needs_fixed_frame_count = True
    normalizes_last_tower_layer = True

    def extract_views(self, processor: Processor, inputs: Inputs, kind: str) -> list[View]:
        """The processor puts a video's frames in `pixel_values` too."""
        return create_square_views(inputs["pixel_values"], processor.image_seq_length)

    def get_tile_grid(self, processor: Processor, size: Size) -> Size:
        image_processor = processor.image_processor
        tile_size = (image_processor.size["height"], image_processor.size["width"])
        tile_count_range = (image_processor.min_patches, image_processor.max_patches)
        column_count, row_count = get_optimal_tiled_canvas(tuple(size), tile_size, *tile_count_range)
        return row_count, column_count

    def get_patches_per_token(self, config: ModelConfig) -> int:
        return round(config.downsample_ratio**-2)

    def get_placeholder_ids(self, processor: Processor) -> list[int]:
        return [processor.image_token_id]

    def set_image_option(self, processor: Processor, name: str, value: Any) -> None:
        """The processor overrides `crop_to_patches`, so splitting is stored as a maximum number of tiles."""
        if name == "do_image_splitting":
            max_tiles = processor.image_processor.max_patches
            if not value:
                max_tiles = 1
            elif max_tiles <= 1:
                max_tiles = _DEFAULT_MAX_TILES
            name, value = "max_tiles", max_tiles
        super().set_image_option(processor, "max_patches" if name == "max_tiles" else name, value)
