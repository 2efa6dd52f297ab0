"""The base class of both models' configurations."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from pixelvl_core.storage.bundling import PrivateHubMixin
from pixelvl_core.storage.formats import check_format_version

FORMAT_VERSION = 2

# The constructor also accepts a dict or `None`, and `__post_init__` converts it, so readers always see a config.
if TYPE_CHECKING:
    SubConfig: TypeAlias = PreTrainedConfig
else:
    SubConfig = dict | PreTrainedConfig | None


@strict
class PixelConfig(PrivateHubMixin, PreTrainedConfig):
    """The settings shared by `UVUConfig` and `HaploVLConfig`.

    Args:
        text_config (`PreTrainedConfig` or `dict`, *optional*):
            The configuration of the language model.
        marker_token_ids (`list[int]`, *optional*):
            The tokens that delimit images and tiles. `generate` suppresses them.
        codebook_size (`int`, *optional*, defaults to 0):
            The number of codes, K. If 0, the model has no codebook and no pixel head.
        codebook_fingerprint (`str`, *optional*):
            The fingerprint of the codebook whose codes the pixel head predicts.
        pixel_head_type (`str`, *optional*, defaults to `"free"`):
            `"free"` for the paper's independent row per code, or `"structured"`, the default of `set_codebook`.
        image_loss_weight (`float`, *optional*, defaults to 0.5):
            The weight of L_image in the loss. L_text has the weight 1.
        tie_word_embeddings (`bool`, *optional*, defaults to `False`):
            Whether the text head shares its weight with the input embeddings.
        sources (`list[dict[str, str]]`, *optional*):
            The Hub `id` and the `license` of each source model, for the model card.
        format_version (`int`, *optional*, defaults to 2):
            The version of the checkpoint format. A newer version than this code supports raises an error.
    """

    text_config: SubConfig = None
    marker_token_ids: list[int] | None = None
    codebook_size: int = 0
    codebook_fingerprint: str | None = None
    pixel_head_type: Literal["free", "structured"] = "free"
    image_loss_weight: float = 0.5
    tie_word_embeddings: bool = False
    sources: list[dict[str, str]] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version(f"{type(self).__name__.removesuffix('Config')} model", self.format_version, FORMAT_VERSION)
        super().__post_init__(**kwargs)

    @property
    def vocab_size(self) -> int:
        """The text vocabulary size. PEFT compares it with the base model's to detect resized embeddings."""
        return self.text_config.vocab_size
