"""Visualizes the attention between a word and an image's patches in HaploVL's pre-decoder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import matplotlib
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import BatchFeature

from modeling_haplovl import HaploVLConfig
from modeling_haplovl.layers.patch_indices import get_patch_indices
from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import Model, Processor, unwrap_adapter
from pixelvl.visualization.image_grid import compute_panel_size, draw_panels
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import ImageSource, load_image

_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese


@dataclass(frozen=True)
class WordMap:
    """The attention probabilities between a word and an image, averaged over heads and layers.

    Attributes:
        image: The input image.
        word: The word as the text spells it.
        word_to_patches: [rows, columns], the fraction of the word's attention that goes to each patch.
        patches_to_word: [rows, columns], the fraction of each patch's attention that goes to the word.
    """

    image: Image.Image
    word: str
    word_to_patches: Tensor
    patches_to_word: Tensor

    def get_panels(self) -> dict[str, Image.Image]:
        """Return the image and both heat maps by label. A map's label gives the range of its colour scale."""
        image = self.image.resize(compute_panel_size(self.image))
        maps = {f'"{self.word}" to patches': self.word_to_patches, f'Patches to "{self.word}"': self.patches_to_word}
        panels = {"Image": image}
        for name, attention in maps.items():
            low, high = attention.min(), attention.quantile(0.97)  # a few patches are attention sinks
            normalized = (attention - low) / (high - low).clamp(min=1e-12)
            panels[f"{name}: {low:.2%} to {high:.2%}"] = _draw_heat_map(image, normalized)
        return panels

    def side_by_side(self) -> Image.Image:
        """Join the three labelled images.

        Returns:
            One image.
        """
        return draw_panels(self.get_panels())


def _draw_heat_map(image: Image.Image, values: Tensor) -> Image.Image:
    """Overlay `values`, from 0 to 1, on `image`, with a colour scale along the bottom."""

    def apply_colormap(levels: Tensor, size: tuple[int, int]) -> Image.Image:
        colours = matplotlib.colormaps["inferno"](levels.clamp(0, 1).numpy(), bytes=True)[..., :3]
        return Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR)

    result = Image.blend(image.convert("L").convert("RGB"), apply_colormap(values, image.size), 0.65)
    scale_height = max(1, min(14, image.height // 8))
    scale = apply_colormap(torch.linspace(0, 1, 256)[None], (image.width, scale_height))
    result.paste(scale, (0, image.height - scale_height))
    return result


@torch.no_grad()
def word_map(
    model: Model,
    processor: Processor,
    image: ImageSource,
    text: str,
    word: str,
    layers: Sequence[int] | int | None = None,
) -> WordMap:
    """Compute the pre-decoder's attention between a word and an image.

    Text attends only to earlier tokens, so the prompt has `text` both before and after the image. In a warm start, a
    patch is one token's merged patches, and the probabilities do not include the gate.

    Args:
        model: A HaploVL, or an adapter of one.
        processor: The model's processor.
        image: The image, which is not split into tiles.
        text: The text that contains `word`.
        word: A word or a phrase. Its first occurrence is used.
        layers: The indices of the pre-decoder's layers to average. Defaults to all.

    Returns:
        The attention in both directions.
    """
    if not get_model_family(model.config).tower_reads_text:
        raise InputError(f"A {model.config.model_type} model has no pre-decoder. Use a HaploVL.")
    # A letter of a script without spaces counts as a word boundary.
    whole_word = rf"(?<![^\W{_UNSPACED_SCRIPTS}]){re.escape(word.strip())}(?![^\W{_UNSPACED_SCRIPTS}])"
    match = re.search(whole_word, text) or re.search(whole_word, text, re.IGNORECASE)
    if not (word.strip() and match):
        raise InputError(f"{word!r} is not a word in {text!r}. Choose one of its words.")
    image = load_image(image)
    inputs, indices_before, indices_after = _encode_prompt(processor, image, text, match.span())
    patch_indices = get_patch_indices(cast(HaploVLConfig, model.config), **inputs)[0]
    to_patches, to_word = [], []

    def record_attention(module: nn.Module, args: Any, kwargs: dict[str, Any], output: tuple[Tensor, Tensor]) -> None:
        if kwargs.get("is_causal", True):  # excludes a warm start's attention within a view
            probabilities = output[1][0].float().mean(0).cpu()  # [queries, keys]
            to_patches.append(probabilities[indices_after].mean(0)[patch_indices])
            to_word.append(probabilities[:, indices_before].sum(1)[patch_indices])

    pre_decoder = unwrap_adapter(model).model.pre_decoder
    layer_count = len(pre_decoder.layers)
    layers = [layers] if isinstance(layers, int) else layers
    if layers is not None and not (len(layers) and all(-layer_count <= index < layer_count for index in layers)):
        raise InputError(f"layers is {list(layers)}. Choose from 0 to {layer_count - 1}.")
    with _use_eager_attention(model), ExitStack() as hooks:
        for index in range(layer_count) if layers is None else layers:
            attention = pre_decoder.layers[index].self_attn
            hooks.enter_context(attention.register_forward_hook(record_attention, with_kwargs=True))
        model(**inputs.to(model.device), use_cache=False, logits_to_keep=1)
    return WordMap(image, match[0], torch.stack(to_patches).mean(0), torch.stack(to_word).mean(0))


def _encode_prompt(
    processor: Processor, image: Image.Image, text: str, span: tuple[int, int]
) -> tuple[BatchFeature, Tensor, Tensor]:
    """Return the inputs, and the indices of the tokens of `span` in the text before and in the text after the image."""

    def render_prompt(user_text: str) -> str:
        content = [{"type": "text", "text": user_text}, {"type": "image"}, {"type": "text", "text": user_text}]
        return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    # Two noncharacters mark the word through the template, which may change the text's length.
    prefix, word, suffix = text[: span[0]], text[span[0] : span[1]], text[span[1] :]
    segments = re.split("[\ufdd1\ufdd2]", render_prompt(f"{prefix}\ufdd1{word}\ufdd2{suffix}"))
    prompt = render_prompt(text)
    if "".join(segments) != prompt:
        raise InputError(f"{word!r} is part of a special token's name. Choose another word.")
    options = {"do_image_splitting": False, "add_special_tokens": False, "return_offsets_mapping": True}
    inputs = processor(images=image, text=prompt, return_tensors="pt", **options)
    token_starts, token_ends = inputs.pop("offset_mapping")[0].T
    layout = processor.image_processor.get_layout(image.size[::-1], do_image_splitting=False)
    segments[2] = segments[2].replace(processor.image_token, processor.expand_image_token(layout))
    segment_ends = torch.tensor([len(segment) for segment in segments]).cumsum(0)

    def find_token_indices(segment_index: int) -> Tensor:
        start, end = segment_ends[segment_index - 1], segment_ends[segment_index]
        return ((token_starts < end) & (token_ends > start)).nonzero()[:, 0]

    return inputs, find_token_indices(1), find_token_indices(3)


@contextmanager
def _use_eager_attention(model: Model) -> Iterator[None]:
    """Only eager attention returns its probabilities."""
    backend = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(backend)
