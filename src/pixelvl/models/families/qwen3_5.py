"""Qwen3.5 and Qwen4: Qwen3-VL's tower and processor, with a language model that uses linear attention."""

from typing import Literal

from transformers import Cache, DynamicCache

from pixelvl.models.families.qwen_vl import QwenVL
from pixelvl.models.protocols import ModelConfig


class Qwen35(QwenVL):
    model_types: tuple[str, ...] = ("qwen3_5", "qwen3_5_moe")
    # Linear attention has a recurrent state, which would carry over between packed sequences.
    supports_packing = False
    cache_layout: Literal["recurrent"] | None = "recurrent"

    def create_cache(self, config: ModelConfig) -> Cache:
        return DynamicCache(config=config)


class Qwen4(Qwen35):
    model_types = ("qwen4", "qwen4_moe", "qwen4_exp")
    cache_layout = None  # its sparse attention caches compressed groups of tokens
