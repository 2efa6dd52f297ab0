"""Any other image-text-to-text model with a chat template. It supports LoRA and SFT, without optimizations."""

import re
from collections.abc import Sequence
from functools import cached_property

import torch
from transformers import AutoModelForImageTextToText, Cache, DynamicCache, PreTrainedConfig, PreTrainedModel

from pixelvl.models.families.base import TowerSize
from pixelvl.models.families.stock_family import StockFamily
from pixelvl.models.protocols import ModelConfig, Processor
from pixelvl_core.processing.view_layout import Size

_AUDIO_MODULE = re.compile("audio|speech")
_TOWER_MODULE = re.compile("(vision|visual|image|video)_(model|tower|encoder|tokenizer)$|^(visual|vqmodel)$")
_PROJECTOR_MODULE = re.compile("merger|project|connector|aligner|adapter|resampler")

_paths_by_architecture: dict[tuple[str, ...], dict[str, str]] = {}


class GenericFamily(StockFamily):
    """The fallback for an unknown architecture, whose parts are found by inspecting its modules.

    Args:
        config: The model's configuration. Without it, only the methods that take a processor work.
    """

    has_plain_head = False  # an unknown model may scale or cap its logits, so the loss uses its forward pass
    supports_pixel_targets = False
    supports_packing = False
    cache_layout = None
    supports_tower_cache = False

    def __init__(self, config: ModelConfig | None = None) -> None:
        self.config = config

    @cached_property
    def paths(self) -> dict[str, str]:  # type: ignore[override]
        return _get_part_paths(self.config)

    def get_tower_size(self, config: ModelConfig) -> TowerSize:
        tower = getattr(config, "vision_config", None)
        hidden_size = getattr(tower, "hidden_size", 0)
        intermediate_size = getattr(tower, "intermediate_size", 4 * hidden_size)
        return TowerSize(getattr(tower, "num_hidden_layers", 0), hidden_size, intermediate_size, patches_per_token=1)

    def create_cache(self, config: ModelConfig) -> Cache:
        return DynamicCache(config=config)

    def count_views_and_tokens(self, processor: Processor, sizes: Sequence[Size]) -> list[tuple[int, int]]:
        return []


def _get_part_paths(config: PreTrainedConfig) -> dict[str, str]:
    sub_model_types = (getattr(getattr(config, name), "model_type", "") for name in config.sub_configs)
    architecture = (config.model_type, *sub_model_types)
    if architecture not in _paths_by_architecture:
        with torch.device("meta"):
            _paths_by_architecture[architecture] = _find_part_paths(AutoModelForImageTextToText.from_config(config))
    return _paths_by_architecture[architecture]


def _find_part_paths(model: PreTrainedModel) -> dict[str, str]:
    """Assign the model's modules to parts. A module of no part, such as an audio tower, stays frozen.

    transformers names the language model and the tower. The projector is every other child of the base model, and
    any child of the tower with a projector's name.
    """
    names = {module: name for name, module in model.named_modules()}
    base_model, tower = model.base_model, model.get_encoder(modality="image")
    paths = {names[model.get_decoder()]: "language_model"}
    if tower is not model:
        paths[names[tower]] = "vision_tower"
        for name, module in tower.named_children():
            if _PROJECTOR_MODULE.search(name) and any(True for _ in module.parameters()):
                paths[f"{names[tower]}.{name}"] = "projector"
    # If the base model is itself the decoder, the longer paths below take precedence over it.
    base_is_decoder = model.get_decoder() in (model, base_model)
    for name, child in [*base_model.named_children(), *base_model.named_parameters(recurse=False)]:
        path = f"{names[base_model]}.{name}".lstrip(".")
        is_assigned = any(f"{assigned}.".startswith(f"{path}.") for assigned in paths)
        if is_assigned or child is model.get_output_embeddings() or _AUDIO_MODULE.search(name):
            continue
        if _TOWER_MODULE.search(name):
            paths[path] = "vision_tower"
        elif not base_is_decoder or _PROJECTOR_MODULE.search(name) or re.search("vision|image", name):
            paths[path] = "projector"
        else:
            paths[path] = "language_model"
    return {path: part for path, part in paths.items() if path not in ("", names[base_model])}
