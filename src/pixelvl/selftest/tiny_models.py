"""Creates tiny random models in the Hub's layout, and training rows for them. Nothing is downloaded."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers as hf
from PIL import Image
from tokenizers import decoders, models, pre_tokenizers, trainers

from pixelvl.models.protocols import ModelConfig, Tokenizer

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe helpful.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (40, 60, 220), "white": (240, 240, 240)}


def create_tokenizer(template: str | None = CHATML, extra: Sequence[str] = (), eos: str = "<|im_end|>") -> Tokenizer:
    """Return a byte-level BPE tokenizer with the chat `template`, the `extra` special tokens and the token `eos`."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>", *extra],
        show_progress=False,
    )
    backend.train_from_iterator(["system user assistant Be helpful. What colour is it? red green blue white"], trainer)
    return hf.TokenizersBackend(
        tokenizer_object=backend, bos_token="<|im_start|>", eos_token=eos, pad_token="<pad>", chat_template=template
    )


def create_text_config(
    model_type: str, tokenizer: Tokenizer, layers: dict[str, int] = LAYERS, **kwargs: Any
) -> ModelConfig:
    """Return a language model's config with the sizes in `layers` and the vocabulary of `tokenizer`."""
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return hf.AutoConfig.for_model(
        model_type,
        **layers,
        **ids,
        num_key_value_heads=2,
        vocab_size=len(tokenizer.get_vocab()),
        initializer_range=0.1,
        **kwargs,
    )


def save_llm(directory: Path, model_type: str = "qwen2", tied: bool = True, layers: dict[str, int] = LAYERS) -> Path:
    """Save a causal language model and its tokenizer to `directory`, and return `directory`."""
    torch.manual_seed(0)
    tokenizer = create_tokenizer()
    config = create_text_config(model_type, tokenizer, layers, tie_word_embeddings=tied)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def save_tower(directory: Path, model_type: str = "siglip2", layers: dict[str, int] = LAYERS) -> Path:
    """Save a vision encoder and its normalization settings to `directory`, and return `directory`."""
    torch.manual_seed(0)
    if model_type == "dinov2":
        config = hf.Dinov2Config(**layers, image_size=56, patch_size=14)
    else:
        size = {"num_patches": 16} if model_type == "siglip2" else {"image_size": 64}
        config = hf.AutoConfig.for_model(
            model_type, vision_config={**layers, **size, "patch_size": 16}, text_config=layers
        )
    hf.AutoModel.from_config(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.3] * 3}))
    return directory


def save_qwen3_vl(directory: Path, layers: dict[str, int]) -> Path:
    """Save a Qwen3-VL model and its processor to `directory`, and return `directory`."""
    torch.manual_seed(0)
    markers = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    markers |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokenizer, width = create_tokenizer(None, [*markers.values()]), layers["hidden_size"]
    text = create_text_config("qwen3_vl_text", tokenizer, layers, head_dim=16)
    text.rope_parameters["mrope_section"] = [4, 2, 2]
    vision = {"depth": 2, "num_heads": 4, "hidden_size": width, "intermediate_size": width, "out_hidden_size": width}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()}
    config = hf.Qwen3VLConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}, **ids)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    sizes = {"patch_size": 16, "size": {"shortest_edge": 4 * 32**2, "longest_edge": 30 * 32**2}}
    template = files("trl").joinpath("chat_templates/qwen3_vl.jinja").read_text(encoding="utf-8")
    parts = (hf.Qwen2VLImageProcessor(**sizes), tokenizer, hf.Qwen3VLVideoProcessor(**sizes))
    hf.Qwen3VLProcessor(*parts, chat_template=template).save_pretrained(directory)
    return directory


def create_image(width: int = 96, height: int = 64, seed: int = 0) -> Image.Image:
    """Return a smooth random image, whose spectrum resembles a photograph's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def create_colour_rows(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Return `count` chat rows that ask for the colour of a noisy image. Image sizes and answer lengths vary."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        name = list(COLOURS)[index % 4]
        noise = rng.integers(-15, 15, (32 * rng.integers(2, 4), 32 * rng.integers(2, 5), 3))
        messages = [
            {"role": "user", "content": "What colour is it?"},
            {"role": "assistant", "content": " ".join([name] * (1 + index % 3))},
        ]
        rows.append({"messages": messages, "images": [Image.fromarray((noise + COLOURS[name]).astype(np.uint8))]})
    return rows
