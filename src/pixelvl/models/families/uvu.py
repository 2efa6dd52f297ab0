"""UVU: a vision tower, a projector with a pixel skip, and a language model."""

from typing import cast

from modeling_uvu import UVUConfig, UVUForConditionalGeneration, UVUProcessor
from modeling_uvu.conversion.to_vlm import convert_uvu_to_vlm, require_stock_geometry
from pixelvl.models.families.base import TowerSize
from pixelvl.models.families.native_family import NativeFamily
from pixelvl.models.protocols import Model, ModelConfig, Processor


class UVU(NativeFamily):
    model_types = ("uvu",)
    processor_classes = ("UVUProcessor",)
    paths = {f"model.{part}": part for part in ("language_model", "projector", "vision_tower")}

    def has_pixel_skip(self, config: ModelConfig) -> bool:
        return True

    def get_recipe_sections(self, config: ModelConfig) -> list[str]:
        return ["uvu", "from_vlm"] if config.projector_type == "linear" else ["uvu"]

    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        tower = config.vision_config
        intermediate_size = getattr(tower, "intermediate_size", 4 * tower.hidden_size)
        return TowerSize(tower.num_hidden_layers, tower.hidden_size, intermediate_size, config.merge_size**2)

    def require_exportable(self, config: ModelConfig, processor: Processor) -> None:
        require_stock_geometry(cast(UVUConfig, config), cast(UVUProcessor, processor))

    def to_stock(self, model: Model, processor: Processor) -> tuple[Model, Processor]:
        return convert_uvu_to_vlm(cast(UVUForConditionalGeneration, model), cast(UVUProcessor, processor))
