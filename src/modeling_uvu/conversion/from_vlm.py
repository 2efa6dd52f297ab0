"""Converts a trained SmolVLM or Idefics3 to an equivalent UVU."""

import torch
from transformers import PreTrainedModel, SiglipVisionConfig, SiglipVisionModel

from modeling_uvu.configuration_uvu import UVUConfig
from modeling_uvu.conversion.from_backbones import assemble_model
from modeling_uvu.image_processing_uvu import UVUImageProcessor
from modeling_uvu.modeling_uvu import UVUForConditionalGeneration, UVUProjector
from modeling_uvu.processing_uvu import UVUProcessor
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.pretrained.smolvlm import SMOLVLM_MARKERS, load_smolvlm


def uvu_from_vlm(
    vlm: Location, *, dtype: torch.dtype = torch.float32
) -> tuple[UVUForConditionalGeneration, UVUProcessor]:
    """Build a UVU that has the source model's image settings and reproduces its logits.

    Args:
        vlm: The directory or Hub repository of a SmolVLM, SmolVLM2 or Idefics3 model.
        dtype: The dtype of the weights.

    Returns:
        The model and its processor.
    """
    source = load_smolvlm(vlm, dtype)
    base_model = source.model.model
    merge_size = source.image_settings["merge_size"]
    tokens_per_view = (source.tile_size // (source.image_settings["patch_size"] * merge_size)) ** 2
    image_processor = UVUImageProcessor(
        **source.image_settings,
        min_image_tokens=tokens_per_view,
        max_image_tokens=tokens_per_view,
        keep_aspect_ratio=False,
    )
    tower = _convert_to_siglip(base_model.vision_model)
    config = UVUConfig(
        **source.model_settings, vision_config=tower.config, merge_size=merge_size, projector_type="linear"
    )
    config.source_model_type = source.model.config.model_type
    projector = UVUProjector(config)
    projector.linear_1 = base_model.connector.modality_projection.proj
    model = assemble_model(config, tower, projector, base_model.text_model, source.model.lm_head)
    model.generation_config = source.model.generation_config
    return model, UVUProcessor(image_processor, source.tokenizer, source.tokenizer.chat_template, **SMOLVLM_MARKERS)


def _convert_to_siglip(tower: PreTrainedModel) -> SiglipVisionModel:
    """Convert the source's tower to `SiglipVisionModel`, which can interpolate its positions to other shapes."""
    fields = {key: value for key, value in tower.config.to_dict().items() if key in SiglipVisionConfig.__annotations__}
    siglip = SiglipVisionModel(SiglipVisionConfig(**fields | {"vision_use_head": False}))
    siglip.load_state_dict(tower.state_dict(), assign=True)
    return siglip
