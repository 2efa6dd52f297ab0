"""Configuration of a pixel codebook."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from pixelvl_core.storage.bundling import PrivateHubMixin
from pixelvl_core.storage.formats import check_format_version

FORMAT_VERSION = 1


@strict
class PixelCodebookConfig(PrivateHubMixin, PreTrainedConfig):
    """Configuration of a `PixelCodebook`.

    Args:
        codebook_size: K, the number of codewords.
        fit: The settings and statistics of the fit that produced the codebook. It is informational only.
        ancestors: The fingerprints of the codebooks that this one was updated from, oldest first.
        format_version: The version of the stored format. A version newer than `FORMAT_VERSION` is rejected.
    """

    model_type = "pixel_codebook"

    codebook_size: int = 200_000
    fit: dict[str, Any] | None = None
    ancestors: list[str] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version("codebook", self.format_version, FORMAT_VERSION)
        super().__post_init__(**kwargs)
