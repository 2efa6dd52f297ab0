"""The converter's peak memory, on a random checkpoint of 4 GB in the released format: python conversion.py"""

import json
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from timing import PIXELVL, PYTHON, measure_command

PRE_DECODER_HIDDEN_SIZE = 1024
LAYERS_PER_SHARD = 2

Shapes = dict[str, tuple[int, ...]]


def get_layer_shapes(layer_index: int, hidden_size: int, intermediate_size: int) -> Shapes:
    linear_shapes = {f"self_attn.{projection}_proj": (hidden_size, hidden_size) for projection in "qkvo"}
    linear_shapes |= {
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    shapes = {f"{name}.weight": shape for name, shape in linear_shapes.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in linear_shapes.items()}
    shapes |= {f"{name}_layernorm.weight": (hidden_size,) for name in ("input", "post_attention")}
    return {f"model.layers.{layer_index}.{name}": shape for name, shape in shapes.items()}


def get_first_shard_shapes(vocab_size: int, hidden_size: int) -> Shapes:
    """Return the shapes of the embeddings, the one pre-decoder layer, the connector and the head."""
    pre_size = PRE_DECODER_HIDDEN_SIZE
    return get_layer_shapes(0, pre_size, 4 * pre_size) | {
        "model.embed_tokens.weight": (vocab_size, pre_size),
        "model.patch_embed.proj.weight": (pre_size, 3, 14, 14),
        "model.pre_pos_embed": (1, 576, pre_size),
        "model.image_newline": (pre_size,),
        "model.pre_norm.weight": (pre_size,),
        "model.pre_norm.bias": (pre_size,),
        "model.pre_connector.weight": (hidden_size, pre_size),
        "model.norm.weight": (hidden_size,),
        "lm_head.weight": (vocab_size, hidden_size),
    }


def write_checkpoint(directory: Path, layer_count: int = 8, hidden_size: int = 3584) -> None:
    intermediate_size = hidden_size * 37 // 7  # the ratio of Qwen2.5-7B
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    vocab_size = len(tokenizer)
    config = {
        "model_type": "haplo",
        "pre_config": {
            "hidden_size": PRE_DECODER_HIDDEN_SIZE,
            "intermediate_size": 4 * PRE_DECODER_HIDDEN_SIZE,
            "num_hidden_layers": 1,
        },
        "base_config": {
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_hidden_layers": layer_count,
            "vocab_size": vocab_size,
            "image_token_index": vocab_size - 2,
            "video_token_index": vocab_size - 1,
        },
    }
    (directory / "config.json").write_text(json.dumps(config))

    shards = [get_first_shard_shapes(vocab_size, hidden_size)]
    for layer_indices in batched(range(1, layer_count + 1), LAYERS_PER_SHARD):
        shards.append({})
        for layer_index in layer_indices:
            shards[-1] |= get_layer_shapes(layer_index, hidden_size, intermediate_size)
    weight_map = {}
    for shard_index, shapes in enumerate(shards):
        file_name = f"model-{shard_index}.safetensors"
        save_file({name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}, directory / file_name)
        weight_map |= dict.fromkeys(shapes, file_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


if __name__ == "__main__":
    with TemporaryDirectory(dir=".") as temporary_directory:  # the system's temporary directory may be a tmpfs
        source, output_directory = Path(temporary_directory, "source"), Path(temporary_directory, "converted")
        write_checkpoint(source)
        shard_sizes = [path.stat().st_size / 1e9 for path in source.glob("*.safetensors")]
        print(f"Checkpoint: {sum(shard_sizes):.2f} GB, in shards of up to {max(shard_sizes):.2f} GB")
        print("Imports only:", measure_command(*PYTHON, "-c", "import pixelvl.building"))
        arguments = ["init", "haplovl", "--from-official", source, "--out", output_directory]
        print("Conversion:", measure_command(*PIXELVL, *arguments))
