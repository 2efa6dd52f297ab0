"""Types for the transformers objects that the application uses.

transformers resolves its classes lazily and types their members loosely, so these declare what every model has. A
member that only some families have is reached through `__getattr__`, and is not checked.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from transformers import BatchEncoding, BatchFeature, GenerationConfig

Inputs = dict[str, Any]  # the outputs of a processor, and the arguments of a model


class ModelConfig(Protocol):
    """A `PreTrainedConfig`."""

    model_type: str
    dtype: torch.dtype | None
    is_encoder_decoder: bool

    def get_text_config(self) -> "ModelConfig": ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


class Tokenizer(Protocol):
    """A tokenizer with a `tokenizers` backend."""

    bos_token: str | None
    eos_token: str
    eos_token_id: int
    pad_token_id: int | None

    def __call__(self, text: str, **options: Any) -> BatchEncoding: ...

    def decode(self, token_ids: Sequence[int] | Tensor, **options: Any) -> str: ...

    def get_added_vocab(self) -> dict[str, int]: ...

    def __hash__(self) -> int: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


class Processor(Protocol):
    """The `ProcessorMixin` of an image-text-to-text model."""

    tokenizer: Tokenizer
    all_special_multimodal_tokens: list[str]

    def __call__(self, **inputs: Any) -> BatchFeature: ...

    def decode(self, token_ids: Sequence[int] | Tensor, **options: Any) -> str: ...

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> list[str]: ...

    def to_json_string(self) -> str: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None: ...


if TYPE_CHECKING:

    class Model(nn.Module):
        """A `PreTrainedModel`, or a `PeftModel`, which forwards these members to one."""

        config: ModelConfig
        generation_config: GenerationConfig
        name_or_path: str
        device: torch.device
        dtype: torch.dtype
        base_model: "Model"

        def generate(self, **inputs: Any) -> Tensor: ...

        def get_input_embeddings(self) -> nn.Embedding: ...

        def get_output_embeddings(self) -> nn.Linear: ...

        def __getattr__(self, name: str) -> Any: ...

else:
    Model = nn.Module


def unwrap_adapter(model: Model) -> Model:
    """Return the transformers model inside a `PeftModel`, or `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
