"""Configuration of HaploVL."""

from typing import Any, Literal

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from pixelvl_core.errors import InputError
from pixelvl_core.modeling.configuration import PixelConfig, SubConfig

_LLAMA_3_8B = {
    "vocab_size": 128258,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}


@strict
class HaploVLPreDecoderConfig(PreTrainedConfig):
    """The configuration of the pre-decoder: a ViT's blocks with RoPE. The defaults are the paper's CLIP-ViT-L/14.

    Args:
        hidden_size (`int`, *optional*, defaults to 1024):
            The size of the hidden states.
        intermediate_size (`int`, *optional*, defaults to 4096):
            The hidden size of the MLP.
        num_hidden_layers (`int`, *optional*, defaults to 24):
            The number of blocks.
        num_attention_heads (`int`, *optional*, defaults to 16):
            The number of query heads.
        num_key_value_heads (`int`, *optional*):
            The number of key and value heads. Defaults to `num_attention_heads`.
        head_dim (`int`, *optional*):
            The size of a head. Defaults to `hidden_size // num_attention_heads`.
        hidden_act (`str`, *optional*, defaults to `"quick_gelu"`):
            The MLP's activation function.
        attention_bias (`bool`, *optional*, defaults to `True`):
            Whether the attention projections have biases.
        attention_dropout (`float`, *optional*, defaults to 0.0):
            The dropout probability of the attention weights.
        mlp_bias (`bool`, *optional*, defaults to `True`):
            Whether a gated MLP has biases.
        gated_mlp (`bool`, *optional*, defaults to `False`):
            Whether the MLP is `down(act(gate(x)) * up(x))` instead of the ViT's two layers.
        norm_type (`str`, *optional*, defaults to `"layernorm"`):
            `"layernorm"` or `"rmsnorm"`.
        norm_eps (`float`, *optional*, defaults to 1e-5):
            The epsilon of the blocks' norms and the output norm.
        input_norm (`bool`, *optional*, defaults to `True`):
            Whether a LayerNorm precedes the blocks, as in CLIP.
        output_norm (`bool`, *optional*, defaults to `False`):
            Whether a norm follows the blocks, as in SigLIP.
        rope_parameters (`dict`, *optional*):
            The RoPE type and base.
        max_position_embeddings (`int`, *optional*, defaults to 32768):
            The maximum sequence length.
        initializer_range (`float`, *optional*, defaults to 0.02):
            The standard deviation of newly initialized weights.
        patch_size (`int`, *optional*, defaults to 14):
            The side of a patch, in pixels.
        patch_bias (`bool`, *optional*, defaults to `False`):
            Whether the patch projection has a bias.
        tile_size (`int`, *optional*, defaults to 336):
            The side, in pixels, that the position embeddings cover. They repeat for every tile of an image.
        image_newline (`bool`, *optional*, defaults to `True`):
            Whether a learned vector follows each row of an image, and each video.
        max_grid_patches (`int`, *optional*):
            A tiled image with over 1.21 times this many patches is downsampled to this many.
        gated_fusion (`bool`, *optional*, defaults to `False`):
            Enables the warm start. Patches attend within their view at one shared position, and receive the rest of the
            sequence through a gate. The post-decoder receives each text embedding plus a projection of its pre-decoder
            state. The gates and the projection are initialized to zero.
        merge_size (`int`, *optional*, defaults to 1):
            With `gated_fusion`, one token covers `merge_size` x `merge_size` patches.
    """

    model_type = "haplovl_pre_decoder"
    base_config_key = "pre_config"

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "quick_gelu"
    attention_bias: bool = True
    attention_dropout: float | int = 0.0
    mlp_bias: bool = True
    gated_mlp: bool = False
    norm_type: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = 1e-5
    input_norm: bool = True
    output_norm: bool = False
    rope_parameters: dict | None = None
    max_position_embeddings: int = 32768
    initializer_range: float = 0.02
    patch_size: int = 14
    patch_bias: bool = False
    tile_size: int = 336
    image_newline: bool = True
    max_grid_patches: int | None = None
    gated_fusion: bool = False
    merge_size: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.gated_fusion and self.image_newline:
            raise InputError("gated_fusion needs image_newline=False.")
        if not self.gated_fusion and self.merge_size != 1:
            raise InputError(f"merge_size={self.merge_size} needs gated_fusion=True.")
        super().__post_init__(**kwargs)

    @property
    def tile_patches(self) -> int:
        """The side of a tile, in patches."""
        return self.tile_size // self.patch_size

    @property
    def frame_tokens(self) -> int:
        """The number of tokens per video frame."""
        return (self.tile_patches // self.merge_size) ** 2


@strict
class HaploVLConfig(PixelConfig):
    """The configuration of HaploVL: a pre-decoder, a connector, and a language model as the post-decoder.

    The defaults have HaploVL-8B's sizes. `text_config` and the pixel head's settings are in `PixelConfig`.

    Args:
        pre_config (`HaploVLPreDecoderConfig` or `dict`, *optional*):
            The configuration of the pre-decoder.
        text_projector (`bool`, *optional*, defaults to `True`):
            Whether the language model's embeddings are projected to the pre-decoder's hidden size. If `False`, the
            embedding table itself has that size, as in the released checkpoints.
        causal_post_decoder (`bool`, *optional*, defaults to `False`):
            Whether the post-decoder is also causal within images, like the source model of a warm start.
        image_token_id (`int`, *optional*, defaults to 128256):
            The placeholder token that an image's patches and newlines replace.
        video_token_id (`int`, *optional*, defaults to 128257):
            The placeholder token that a video's patches and newline replace.
        suppress_placeholders (`bool`, *optional*, defaults to `True`):
            Whether `generate` always suppresses both placeholders. If `False`, it suppresses only those of the
            modalities in the prompt, to match the released models' code, which suppresses none.
    """

    model_type = "haplovl"
    keys_to_ignore_at_inference = ["cache", "pre_decoder_state"]
    sub_configs_defaults = {
        "pre_config": SubConfigSpec(HaploVLPreDecoderConfig),
        "text_config": SubConfigSpec(AutoConfig, "llama", _LLAMA_3_8B),
    }

    pre_config: SubConfig = None
    text_projector: bool = True
    causal_post_decoder: bool = False
    image_token_id: int = 128256
    video_token_id: int = 128257
    suppress_placeholders: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if window := getattr(self.text_config, "sliding_window", None):
            raise InputError(
                f"The language model has a sliding window of {window}, which HaploVL's mask does not support. "
                "Use a model without one."
            )
