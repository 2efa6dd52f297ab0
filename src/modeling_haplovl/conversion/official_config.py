"""Reads the settings of a released HaploVL checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from modeling_haplovl.configuration_haplovl import HaploVLConfig, HaploVLPreDecoderConfig
from modeling_haplovl.conversion.assembly import build_processor
from modeling_haplovl.processing_haplovl import HaploVLProcessor
from modeling_haplovl.tiling import get_grid_pinpoints
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.backbones import build_generation_config
from pixelvl_core.pretrained.chat_format import create_chat_tokenizer, read_chat_format
from pixelvl_core.pretrained.loading import load_preprocessor
from pixelvl_core.storage.formats import read_json

# A nested config omits the values that equal these defaults. The defaults then override any top-level value.
_CONFIG_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": None,
    "hidden_act": "silu",
    "norm_mode": "rmsnorm",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "max_position_embeddings": 32768,
    "attention_rope": False,
    "attention_dropout": 0.0,
    "use_sliding_window": False,
    "patch_size": 14,
    "default_image_size": 336,
    "image_token_index": 151646,
    "video_token_index": 151647,
    "image_aspect_ratio": "anyres_max_6",
    "image_grid_pinpoints": get_grid_pinpoints(336, 6),
}
_IMAGE_DEFAULTS = {
    "image_mean": OPENAI_CLIP_MEAN,
    "image_std": OPENAI_CLIP_STD,
    "resample": 3,
    "rescale_factor": 1 / 255,
}


@dataclass(frozen=True)
class OfficialSettings:
    """The configuration of a released checkpoint, with its defaults filled in.

    Args:
        directory: The local directory with the checkpoint's JSON and tokenizer files.
        pre_config: The settings of the pre-decoder.
        base_config: The settings of the language model and the image layout.
    """

    directory: Path
    pre_config: dict[str, Any]
    base_config: dict[str, Any]

    @classmethod
    def from_directory(cls, directory: Path) -> "OfficialSettings":
        """Read and validate the `config.json` in `directory`."""
        config_dict = read_json(directory / "config.json")
        if config_dict.get("model_type") != "haplo" or not (
            config_dict.get("pre_config") and config_dict.get("base_config")
        ):
            raise InputError(
                f"{str(directory)!r} has no config.json of the type haplo, with a pre_config and a base_config. "
                "Name a released checkpoint, such as stevengrove/Haplo-7B-Pro."
            )
        settings = cls(
            directory,
            _CONFIG_DEFAULTS | config_dict["pre_config"],
            config_dict | _CONFIG_DEFAULTS | config_dict["base_config"],
        )
        settings._check_supported()
        return settings

    def build_model_config(self, *, gated_mlp: bool, extra_biases: bool) -> HaploVLConfig:
        """Build the model's configuration. `gated_mlp` and `extra_biases` are inferred from the weights."""
        pre, base = self.pre_config, self.base_config
        max_tiles_match = re.fullmatch(r"anyres_max_(\d+)", base["image_aspect_ratio"])
        patches_per_tile = (pre["default_image_size"] // pre["patch_size"]) ** 2
        pre_config = HaploVLPreDecoderConfig(
            **_convert_block_settings(pre, rope_config=pre if pre["attention_rope"] else base),
            gated_mlp=gated_mlp,
            norm_type=pre["norm_mode"],
            norm_eps=pre["rms_norm_eps"],
            patch_size=pre["patch_size"],
            tile_size=pre["default_image_size"],
            max_grid_patches=int(max_tiles_match[1]) * patches_per_tile if max_tiles_match else None,
        )
        # Qwen2 has biases on q, k and v only. Llama can have them everywhere.
        architecture: dict[str, Any] = {"model_type": "qwen2"}
        if extra_biases:
            architecture = {"model_type": "llama", "attention_bias": True, "mlp_bias": True}
        text_config = AutoConfig.for_model(
            **architecture,
            **_convert_block_settings(base, rope_config=base),
            **{key: base.get(key) for key in ("vocab_size", "rms_norm_eps", "bos_token_id", "eos_token_id")},
        )
        token_ids = {f"{modality}_token_id": base[f"{modality}_token_index"] for modality in ("image", "video")}
        return HaploVLConfig(
            pre_config=pre_config,
            text_config=text_config,
            text_projector=False,
            suppress_placeholders=False,
            **token_ids,
        )

    def build_processor_and_generation_config(self, config: HaploVLConfig) -> tuple[HaploVLProcessor, GenerationConfig]:
        """Build the processor and the generation config from the checkpoint's tokenizer and JSON files."""
        # Pass an empty config, because transformers does not know the checkpoint's `model_type`.
        source = load_preprocessor(AutoTokenizer, self.directory, config=PreTrainedConfig())
        for modality in ("image", "video"):
            actual_id = source.get_vocab().get(f"<{modality}>")
            expected_id = getattr(config, f"{modality}_token_id")
            if actual_id != expected_id:
                raise InputError(
                    f"The tokenizer in {str(self.directory)!r} gives <{modality}> the id {actual_id}, but "
                    f"config.json has {expected_id}. Use the checkpoint's original tokenizer files."
                )
        template = read_json(self.directory / "chat_template.json").get("chat_template")
        source.chat_template = template or source.chat_template
        chat_format = read_chat_format(source, str(self.directory), with_media=bool(template))
        tokenizer = create_chat_tokenizer(
            source, chat_format, [HaploVLProcessor.image_token, HaploVLProcessor.video_token]
        )

        image_settings = self._read_image_settings("preprocessor_config.json")
        image_settings |= {"image_grid_pinpoints": self.base_config["image_grid_pinpoints"], "do_image_splitting": True}
        video_settings = self._read_image_settings("video_processor/preprocessor_config.json")
        stored = read_json(self.directory / "generation_config.json")
        stored = stored or {"eos_token_id": self.base_config.get("eos_token_id")}
        generation = build_generation_config(GenerationConfig(**stored), tokenizer, chat_format)
        return build_processor(config.pre_config, tokenizer, image_settings, video_settings), generation

    def _read_image_settings(self, name: str) -> dict[str, Any]:
        stored = _IMAGE_DEFAULTS | read_json(self.directory / name)
        return {key: stored[key] for key in (*_IMAGE_DEFAULTS, "do_rescale", "do_normalize") if key in stored}

    def _check_supported(self) -> None:
        pre, base = self.pre_config, self.base_config
        unsupported_features = {
            "a language model with LayerNorm": base["norm_mode"] != "rmsnorm",
            "a sliding window": pre["use_sliding_window"] or base["use_sliding_window"],
            f"image_aspect_ratio {base['image_aspect_ratio']!r}": "any" not in base["image_aspect_ratio"],
            "two sizes of tile or patch": any(pre[key] != base[key] for key in ("patch_size", "default_image_size")),
        }
        for feature, is_present in unsupported_features.items():
            if is_present:
                raise InputError(
                    f"{str(self.directory)!r} has {feature}, which is not supported. Use a released checkpoint."
                )


def _convert_block_settings(stack_config: dict[str, Any], rope_config: dict[str, Any]) -> dict[str, Any]:
    """Convert the block settings in `stack_config`, and the RoPE settings in `rope_config`, to transformers' names."""
    shared_keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act")
    scaling = dict(rope_config["rope_scaling"] or {})
    rope_type = scaling.pop("type", "default")
    return {key: stack_config[key] for key in (*shared_keys, "attention_dropout")} | {
        "num_key_value_heads": stack_config["num_key_value_heads"] or stack_config["num_attention_heads"],
        "head_dim": stack_config["head_dim"] or stack_config["hidden_size"] // stack_config["num_attention_heads"],
        "rope_parameters": {"rope_type": rope_type, "rope_theta": float(rope_config["rope_theta"]), **scaling},
        "max_position_embeddings": rope_config["max_position_embeddings"],
    }
