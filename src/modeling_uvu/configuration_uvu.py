"""Configuration of UVU."""

from typing import Literal

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from pixelvl_core.modeling.configuration import PixelConfig, SubConfig

_SIGLIP2_SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "vision_use_head": False,
}
_QWEN2_5_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
}


@strict
class UVUConfig(PixelConfig):
    """The configuration of UVU: a vision tower, a projector and a language model.

    The default backbones have the paper's sizes. `text_config` and the pixel head's settings are in `PixelConfig`.

    Args:
        vision_config (`PreTrainedConfig` or `dict`, *optional*):
            The configuration of the vision tower: SigLIP-2, SigLIP, CLIP or DINOv2.
        merge_size (`int`, *optional*, defaults to 2):
            One image token covers `merge_size` x `merge_size` tower patches.
        projector_type (`str`, *optional*, defaults to `"mlp"`):
            `"mlp"` for the paper's two-layer MLP, or `"linear"` for SmolVLM's single layer without a bias.
        image_token_id (`int`, *optional*, defaults to 151665):
            The placeholder token that image features replace.
        source_model_type (`str`, *optional*, defaults to `"idefics3"`):
            With a linear projector, the `model_type` of the imported model, which an export restores.
    """

    model_type = "uvu"
    keys_to_ignore_at_inference = ["cache", "image_outputs"]
    sub_configs_defaults = {
        "vision_config": SubConfigSpec(AutoConfig, "siglip2_vision_model", _SIGLIP2_SO400M),
        "text_config": SubConfigSpec(AutoConfig, "qwen2", _QWEN2_5_3B),
    }

    vision_config: SubConfig = None
    merge_size: int = 2
    projector_type: Literal["mlp", "linear"] = "mlp"
    image_token_id: int = 151665
    source_model_type: str = "idefics3"
