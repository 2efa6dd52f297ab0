import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from pixelvl.building import make_haplovl
from pixelvl.loading import load_model, load_processor
from pixelvl.training import train
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<' + p.type + '>\n' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("kind", ["plain", "gated"])
def test_converted_reference_checkpoints_match_official_outputs(tmp_path, test_data, kind):
    reference = test_data.parent / "haplo_reference" / kind
    make_haplovl(tmp_path, from_official=reference / "checkpoint")
    model, processor = load_model(tmp_path), AutoProcessor.from_pretrained(tmp_path)
    assert model.config.pre_config.gated_mlp == (kind == "gated")
    assert model.config.text_config.model_type == {"plain": "qwen2", "gated": "llama"}[kind]
    expected, cases = load_file(reference / "expected.safetensors"), json.loads((reference / "cases.json").read_text())
    assert len(cases) == 5
    for name, case in cases.items():
        images, frames = ([str(reference / path) for path in case.get(key, [])] for key in ("images", "video_frames"))
        inputs = processor(images, case["text"], frames, return_tensors="pt")
        assert inputs["input_ids"].flatten().tolist() == expected[f"{name}.input_ids"].flatten().tolist()
        torch.testing.assert_close(model(**inputs).logits[0, -16:], expected[f"{name}.last_logits"], atol=1e-3, rtol=0)
        for cache in ("dynamic", "static"):
            output = model.generate(**inputs, min_new_tokens=8, max_new_tokens=8, cache_implementation=cache)
            assert output[0, -8:].tolist() == expected[f"{name}.greedy"].tolist()


@pytest.fixture
def official_checkpoint(tmp_path):
    """Return a directory in the released format without weights, and random tensors that match its config."""
    directory, tokenizer = tmp_path / "official", tiny.create_tokenizer(None, ["<image>", "<video>"])
    tokenizer.save_pretrained(directory)
    shared = {"default_image_size": 28, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": None}
    ids = {f"{kind}_token_index": tokenizer.convert_tokens_to_ids(f"<{kind}>") for kind in ("image", "video")}
    base = {
        "hidden_size": 12,
        "intermediate_size": 20,
        "vocab_size": len(tokenizer),
        "image_grid_pinpoints": [[28, 56]],
    }
    pre = {"hidden_size": 8, "intermediate_size": 16, "norm_mode": "layernorm", "hidden_act": "relu"}
    config = {"model_type": "haplo", "rope_theta": 5.0, "pre_config": shared | pre, "base_config": shared | base | ids}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (directory / "LICENSE").write_text("Terms.")

    shapes = {"embed_tokens.weight": (len(tokenizer), 8), "patch_embed.proj.weight": (8, 3, 14, 14)}
    shapes |= {"pre_pos_embed": (1, 4, 8), "image_newline": (8,), "pre_norm.weight": (8,), "pre_norm.bias": (8,)}
    shapes |= {"pre_connector.weight": (12, 8), "norm.weight": (12,)}
    for layer, (width, inner) in enumerate([(8, 16), (12, 20)]):
        linears = {f"self_attn.{kind}_proj": (width, width) for kind in "qkvo"}
        linears |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
        for name, shape in (linears | dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))).items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
            if name in linears or layer == 0:
                shapes[f"layers.{layer}.{name}.bias"] = shape[:1]
    torch.manual_seed(0)
    tensors = {f"model.{name}": torch.randn(shape) / 3 for name, shape in shapes.items()}
    return directory, tensors | {"lm_head.weight": torch.randn(len(tokenizer), 12)}


def write_shards(directory, tensors):
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return directory


def test_converted_checkpoint_matches_reference_equations_and_keeps_license(
    tmp_path, official_checkpoint, codebook_dir
):
    directory, weights = official_checkpoint
    make_haplovl(tmp_path / "out", from_official=write_shards(directory, weights), codebook=codebook_dir)
    model, processor = load_model(tmp_path / "out"), load_processor(tmp_path / "out")

    def apply_linear(name, x):
        return weights[f"model.{name}.weight"] @ x + weights.get(f"model.{name}.bias", 0)

    def apply_norm(name, x, eps=1e-6):
        x = x - x.mean() if f"model.{name}.bias" in weights else x
        return x / (x.square().mean() + eps).sqrt() * weights[f"model.{name}.weight"] + weights.get(
            f"model.{name}.bias", 0
        )

    def apply_block(prefix, x, activation):  # a single token attends only to itself
        value = apply_linear(f"{prefix}.self_attn.v_proj", apply_norm(f"{prefix}.input_layernorm", x))
        x = x + apply_linear(f"{prefix}.self_attn.o_proj", value)
        normalized = apply_norm(f"{prefix}.post_attention_layernorm", x)
        gate = activation(apply_linear(f"{prefix}.mlp.gate_proj", normalized))
        return x + apply_linear(f"{prefix}.mlp.down_proj", gate * apply_linear(f"{prefix}.mlp.up_proj", normalized))

    x = apply_block("layers.0", apply_norm("pre_norm", weights["model.embed_tokens.weight"][7], 1e-5), torch.relu)
    x = apply_norm("norm", apply_block("layers.1", apply_linear("pre_connector", x), torch.nn.functional.silu))
    torch.testing.assert_close(
        model(torch.tensor([[7]])).logits[0, 0], weights["lm_head.weight"] @ x, atol=1e-4, rtol=1e-4
    )

    assert model.config.text_config.rope_parameters["rope_theta"] == 10000  # the nested default takes precedence
    assert model.pixel_head(torch.zeros(model.lm_head.in_features)).exp().tolist() == pytest.approx([0.25] * 4)
    prompt = processor.apply_chat_template(tiny.create_conversation("Hi", videos=["a.mp4"]))
    assert prompt == "<|im_start|>user\n<video>\nHi<|im_end|>\n"
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert "European Union" in (tmp_path / "out" / "README.md").read_text()
    train("lora", model=tmp_path / "out", data=create_dataset(2), output_dir=tmp_path / "tuned", **QUIET)
    assert (tmp_path / "tuned" / "LICENSE").read_text() == "Terms."
    assert "European Union" in (tmp_path / "tuned" / "NOTICE-weights.md").read_text()


def test_conversion_preserves_dtype_by_default(tmp_path, official_checkpoint):
    directory = write_shards(
        official_checkpoint[0], {name: tensor.bfloat16() for name, tensor in official_checkpoint[1].items()}
    )
    for name, options in {"bfloat16": {}, "float32": {"dtype": torch.float32}}.items():
        make_haplovl(tmp_path / name, from_official=directory, **options)
        assert AutoModelForImageTextToText.from_pretrained(tmp_path / name).dtype == getattr(torch, name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.extra": torch.zeros(1)}, "has unknown tensors: 1, such as model.extra"),
        ({"model.image_newline": None}, "lacks tensors: 1, such as model.image_newline"),
        ({"model.norm.weight": torch.zeros(3)}, r"model.norm.weight .* has the shape \[3\]"),
    ],
)
def test_conversion_rejects_mismatched_tensors_before_writing(tmp_path, official_checkpoint, change, message):
    directory = write_shards(
        official_checkpoint[0],
        {name: tensor for name, tensor in (official_checkpoint[1] | change).items() if tensor is not None},
    )
    with pytest.raises(InputError, match=message):
        make_haplovl(tmp_path / "out", from_official=directory)
    assert [path.name for path in tmp_path.iterdir()] == ["official"]


def test_errors_identify_missing_shard_and_unconverted_checkpoint(tmp_path, official_checkpoint):
    (write_shards(*official_checkpoint) / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-1\.safetensors"):
        make_haplovl(tmp_path / "out", from_official=official_checkpoint[0])
    with pytest.raises(InputError, match="--from-official"):
        load_model(official_checkpoint[0])
