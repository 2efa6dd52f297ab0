"""HaploVL, which has a pre-decoder instead of a vision tower."""

from typing import NoReturn

from torch import nn

from pixelvl.models.families.base import TowerSize
from pixelvl.models.families.native_family import NativeFamily
from pixelvl.models.protocols import Model, ModelConfig, Processor
from pixelvl_core.errors import InputError


class HaploVL(NativeFamily):
    model_types = ("haplovl",)
    processor_classes = ("HaploVLProcessor",)
    paths = {f"model.{part}": part for part in ("language_model", "connector", "pre_decoder")}
    tower = "pre_decoder"
    tower_reads_text = True

    def has_fusion_gates(self, config: ModelConfig) -> bool:
        return config.pre_config.gated_fusion

    def has_pixel_skip(self, config: ModelConfig) -> bool:
        return self.has_fusion_gates(config)  # a model initialized from a VLM has both, and any other has neither

    def get_recipe_sections(self, config: ModelConfig) -> list[str]:
        return ["haplovl", "from_vlm"] if self.has_fusion_gates(config) else ["haplovl"]

    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        pre_config = config.pre_config
        return TowerSize(
            layer_count=pre_config.num_hidden_layers,
            hidden_size=pre_config.hidden_size,
            intermediate_size=pre_config.intermediate_size,
            patches_per_token=pre_config.merge_size**2 + pre_config.gated_fusion,
        )

    def get_sharded_blocks(self, model: Model) -> list[nn.Module]:
        return [*super().get_sharded_blocks(model), model.model.pre_decoder.layers[0]]

    def require_exportable(self, config: ModelConfig, processor: Processor) -> NoReturn:
        raise InputError("It is a HaploVL, and no stock class has a pre-decoder.")

    def to_stock(self, model: Model, processor: Processor) -> NoReturn:
        self.require_exportable(model.config, processor)
