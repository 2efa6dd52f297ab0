"""Reads the pretrained vision towers and language models that a new model starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    ImageProcessingMixin,
    PreTrainedConfig,
    PreTrainedModel,
    TokenizersBackend,
)

from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import ChatFormat, create_chat_tokenizer, read_chat_format
from pixelvl_core.pretrained.loading import Location, load_config, load_preprocessor, load_pretrained


def load_tower_config(vision: Location, model_types: tuple[str, ...], description: str) -> PreTrainedConfig:
    """Load the configuration of a vision tower.

    Args:
        vision: The directory or Hub repository of a vision model or an image-text model.
        model_types: The supported values of the tower's `model_type`.
        description: The supported towers in words, for the error message.

    Returns:
        The tower's configuration, without any pooling head.
    """
    full_config = load_config(vision)
    config = full_config.vision_config if full_config.model_type in ("siglip", "siglip2", "clip") else full_config
    if config.model_type not in model_types:
        raise InputError(
            f"{str(vision)!r} is a {full_config.model_type} model. The vision tower must be {description}."
        )
    if config.model_type.startswith("siglip"):
        config.vision_use_head = False
    return config


def load_tower_image_settings(vision: Location) -> dict[str, Any]:
    """Return the normalization and resampling settings of the tower's image processor."""
    try:
        source, _ = ImageProcessingMixin.get_image_processor_dict(vision)
    except OSError as error:
        raise InputError(f"{str(vision)!r} lacks preprocessor_config.json. Save its image processor there.") from error
    return {key: source[key] for key in ("image_mean", "image_std", "resample") if key in source}


def load_language_model(
    llm: Location, model_types: tuple[str, ...], new_tokens: list[str], dtype: torch.dtype
) -> tuple[PreTrainedModel, TokenizersBackend]:
    """Load a language model and its chat tokenizer, and add special tokens to both.

    Args:
        llm: The model's directory or Hub repository.
        model_types: The supported values of `model_type`.
        new_tokens: The special tokens to add.
        dtype: The dtype of the weights.

    Returns:
        The model and the tokenizer.
    """
    model_type = load_config(llm).model_type
    if model_type not in model_types:
        raise InputError(
            f"{str(llm)!r} is a {model_type} model. The language model must be one of: {', '.join(model_types)}."
        )
    source = load_preprocessor(AutoTokenizer, llm)
    chat_format = read_chat_format(source, str(llm))
    tokenizer = create_chat_tokenizer(source, chat_format, new_tokens)
    model = load_pretrained(AutoModelForCausalLM, llm, dtype=dtype)
    match_tokenizer(model, tokenizer, chat_format)
    return model, tokenizer


def match_tokenizer(model: PreTrainedModel, tokenizer: TokenizersBackend, chat_format: ChatFormat) -> None:
    """Extend the embeddings of `model` to cover `tokenizer`, and set its EOS and padding tokens for generation."""
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    model.generation_config = build_generation_config(model.generation_config, tokenizer, chat_format)


def build_generation_config(
    source: GenerationConfig, tokenizer: TokenizersBackend, chat_format: ChatFormat
) -> GenerationConfig:
    """Return a copy of `source` whose EOS tokens include the one that ends an assistant turn."""
    settings = source.to_diff_dict()
    eos_token_ids = settings.get("eos_token_id", [])
    eos_token_ids = [eos_token_ids] if isinstance(eos_token_ids, int) else list(eos_token_ids)
    eos_token_ids += tokenizer.encode(chat_format.answer_end, add_special_tokens=False)[-1:]
    settings.pop("_from_model_config", None)
    settings |= {"eos_token_id": list(dict.fromkeys(eos_token_ids)), "pad_token_id": tokenizer.pad_token_id}
    return GenerationConfig(**settings)


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed the CPU generator within the block, and restore the caller's RNG state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
