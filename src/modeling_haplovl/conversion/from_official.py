"""Converts a released HaploVL checkpoint, one shard at a time."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import ModelCard, ModelCardData
from torch import Tensor, nn

from modeling_haplovl.conversion.assembly import flatten_patch_kernel
from modeling_haplovl.conversion.official_config import OfficialSettings
from modeling_haplovl.modeling_haplovl import HaploVLForConditionalGeneration
from pixelvl_core.errors import InputError
from pixelvl_core.loss.codebook_protocol import Codebook
from pixelvl_core.pretrained.licenses import LICENSE_FILE_PATTERNS, copy_license_files, describe_source
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.pretrained.shards import StoredTensors, resolve_local_directory, save_in_shards

OFFICIAL_LICENSE_FIELDS = {"license": "other", "license_name": "haplovl"}
OFFICIAL_NOTICE_NAME = "NOTICE-weights.md"
_PATCH_KERNEL_KEY = "model.patch_embed.proj.weight"
_NON_LAYER_NAME_MAP = {
    "model.embed_tokens.weight": "model.language_model.embed_tokens.weight",
    _PATCH_KERNEL_KEY: "model.pre_decoder.patch_embedding.patch_proj.weight",
    "model.pre_pos_embed": "model.pre_decoder.patch_embedding.position_table.weight",
    "model.image_newline": "model.pre_decoder.patch_embedding.newline.weight",
    "model.pre_norm.weight": "model.pre_decoder.input_norm.weight",
    "model.pre_norm.bias": "model.pre_decoder.input_norm.bias",
    "model.pre_connector.weight": "model.connector.proj.weight",
    "model.norm.weight": "model.language_model.norm.weight",
    "lm_head.weight": "lm_head.weight",
}
_LINEAR_NAMES = [
    *(f"self_attn.{prefix}_proj" for prefix in "qkvo"),
    *(f"mlp.{prefix}_proj" for prefix in ("gate", "up", "down")),
]
_CARD_TEXT = """
# HaploVL, converted for PixelVL

These weights derive from a checkpoint released by HaploVL's authors. They keep that checkpoint's licence, and
not PixelVL's. **That licence excludes use in the European Union.** Read it before you use or share them.
"""


def convert_official(
    source: Location,
    output_directory: str | os.PathLike[str],
    *,
    codebook: Codebook | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Convert a released checkpoint, and save the model, its processor and a model card.

    Args:
        source: The directory or Hub repository of the released checkpoint.
        output_directory: The directory to write to.
        codebook: A `PixelCodebook` to attach, with a new pixel head.
        dtype: The dtype of the weights. Defaults to that of the checkpoint.
    """
    settings = OfficialSettings.from_directory(
        resolve_local_directory(source, ["*.json", "*.txt", "*.jinja", *LICENSE_FILE_PATTERNS])
    )
    stored = StoredTensors(source)
    name_map = _build_name_map(settings)
    _check_names(source, name_map, stored)
    # A plain MLP is stored as a GLU whose `up` is the constant 1, and Qwen's missing biases as zeros.
    up_proj_keys = [old for old, new in name_map.items() if re.search(r"pre_decoder.*up_proj", new)]
    extra_bias_keys = [old for old, new in name_map.items() if re.search(r"language_model.*(o_proj|mlp.*)\.bias", new)]
    is_gated = not all((stored[name] == name.endswith("bias")).all() for name in up_proj_keys)
    has_extra_biases = any(stored[name].any() for name in extra_bias_keys)
    if not is_gated:
        name_map = {old: _rename_for_plain_mlp(new) for old, new in name_map.items() if old not in up_proj_keys}
    if not has_extra_biases:
        name_map = {old: new for old, new in name_map.items() if old not in extra_bias_keys}

    config = settings.build_model_config(gated_mlp=is_gated, extra_biases=has_extra_biases)
    config.sources = [describe_source(source) | OFFICIAL_LICENSE_FIELDS]
    config.dtype = dtype or stored["model.norm.weight"].dtype
    with torch.device("meta"):
        model = HaploVLForConditionalGeneration(config)
    processor, model.generation_config = settings.build_processor_and_generation_config(config)
    _check_shapes(source, name_map, stored, model.state_dict())
    output_directory = Path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    save_in_shards(
        model, _iter_converted_tensors(model, name_map, stored, codebook), output_directory, stored.max_shard_bytes
    )
    processor.save_pretrained(output_directory)
    _write_card(source, settings.directory, output_directory)


def _build_name_map(settings: OfficialSettings) -> dict[str, str]:
    """Map the name of every required tensor to its new name. The checkpoint has one layer list for both halves."""
    name_map = dict(_NON_LAYER_NAME_MAP)
    source_layer = 0
    for stack_config, module_name in ((settings.pre_config, "pre_decoder"), (settings.base_config, "language_model")):
        norms = ["input_layernorm", "post_attention_layernorm"]
        with_bias = _LINEAR_NAMES + norms if stack_config["norm_mode"] == "layernorm" else _LINEAR_NAMES
        suffixes = [*(f"{name}.weight" for name in _LINEAR_NAMES + norms), *(f"{name}.bias" for name in with_bias)]
        for layer in range(stack_config["num_hidden_layers"]):
            for suffix in suffixes:
                name_map[f"model.layers.{source_layer}.{suffix}"] = f"model.{module_name}.layers.{layer}.{suffix}"
            source_layer += 1
    return name_map


def _rename_for_plain_mlp(name: str) -> str:
    return name.replace("gate_proj", "fc1").replace("down_proj", "fc2") if "pre_decoder" in name else name


def _check_names(source: Location, name_map: dict[str, str], stored: StoredTensors) -> None:
    missing_keys = name_map.keys() - stored.shapes
    unexpected_keys = stored.shapes.keys() - name_map
    for problem, keys in (("lacks", missing_keys), ("has unknown", unexpected_keys)):
        if keys:
            raise InputError(
                f"{str(source)!r} {problem} tensors: {len(keys)}, such as {min(keys)}. Use an unchanged checkpoint."
            )


def _check_shapes(
    source: Location, name_map: dict[str, str], stored: StoredTensors, expected: dict[str, Tensor]
) -> None:
    for old, new in name_map.items():
        converted_shape = _reshape_tensor(old, torch.empty(stored.shapes[old], device="meta")).shape
        if converted_shape != expected[new].shape:
            raise InputError(
                f"{old} in {str(source)!r} has the shape {list(stored.shapes[old])}, which converts to "
                f"{list(converted_shape)}, but its config.json requires {list(expected[new].shape)}. "
                "Use a complete, unchanged checkpoint."
            )


def _reshape_tensor(name: str, tensor: Tensor) -> Tensor:
    if name == _PATCH_KERNEL_KEY:
        return flatten_patch_kernel(tensor)
    return tensor.view(-1, tensor.shape[-1]) if name in ("model.pre_pos_embed", "model.image_newline") else tensor


def _iter_converted_tensors(
    model: HaploVLForConditionalGeneration, name_map: dict[str, str], stored: StoredTensors, codebook: Codebook | None
) -> Iterator[tuple[str, Tensor]]:
    for old, new in name_map.items():
        yield new, _reshape_tensor(old, stored[old]).to(model.config.dtype)
    if codebook is not None:
        model.lm_head.weight = nn.Parameter(stored["lm_head.weight"].to(model.config.dtype))
        model.set_codebook(codebook)
        for module_name in ("pixel_head", "codebook"):
            yield from getattr(model, module_name).state_dict(prefix=f"{module_name}.").items()


def _write_card(source: Location, source_directory: Path, output_directory: Path) -> None:
    copy_license_files(source_directory, output_directory)
    (output_directory / OFFICIAL_NOTICE_NAME).write_text(_CARD_TEXT.lstrip())
    data = ModelCardData(
        license="other",
        library_name="transformers",
        pipeline_tag="image-text-to-text",
        base_model=None if os.path.isdir(source) else str(source),
        extra_gated_eu_disallowed=True,
    )
    ModelCard(f"---\n{data.to_yaml()}\n---\n{_CARD_TEXT}").save(output_directory / "README.md")
