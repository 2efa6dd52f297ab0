"""Merges, exports and full fine-tuning results keep the tuned update and all of the source checkpoint."""

import logging
import re
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import tiny
from pixelvl.building import merge_adapter
from pixelvl.cli.main import main
from pixelvl.export import divergence
from pixelvl.export.run_sample import load_run_sample
from pixelvl.export.stock_checkpoint import export_model
from pixelvl.hub import push_to_hub
from pixelvl.loading import load_model, load_processor
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training import train
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset

SMALL_UPDATE = {"max_steps": 1, "learning_rate": 1e-5, "warmup_steps": 0, **QUIET}


@pytest.fixture(scope="module")
def adapter_directory(tmp_path_factory, stock_dir):
    """A LoRA run on a bfloat16 model, whose data file has four rows."""
    directory = tmp_path_factory.mktemp("lora")
    data_file = tiny.write_rows(directory / "rows.jsonl", tiny.create_colour_rows(4))
    train(
        "lora", model=stock_dir("gemma3", torch.bfloat16), data=data_file, output_dir=directory / "run", **SMALL_UPDATE
    )
    return directory / "run"


def flatten_weights(model):
    return torch.cat([parameter.detach().double().flatten() for parameter in model.parameters()])


def compute_retained_fraction(base_model, tuned_model, saved_model):
    """Project the saved update on the exact one: 1 if it is kept on average, and 0 if it is rounded away."""
    base, tuned, saved = map(flatten_weights, (base_model, tuned_model, saved_model))
    return float((saved - base) @ (tuned - base) / (tuned - base).square().sum())


@pytest.mark.parametrize("save", [merge_adapter, export_model])
def test_merge_keeps_small_update_and_is_reproducible(tmp_path, stock_dir, adapter_directory, save):
    for name in ("first", "second"):
        assert save(adapter_directory, tmp_path / name) < 1e-3
    assert (tmp_path / "first/model.safetensors").read_bytes() == (tmp_path / "second/model.safetensors").read_bytes()
    source = stock_dir("gemma3", torch.bfloat16)
    assert (tmp_path / "first/model.safetensors").stat().st_size == (source / "model.safetensors").stat().st_size
    base, saved = load_model(source), load_model(tmp_path / "first")
    tuned = load_model(adapter_directory, dtype="float32").merge_and_unload()
    assert compute_retained_fraction(base, tuned, saved) == pytest.approx(1, abs=0.15)
    assert compute_retained_fraction(base, tuned, load_model(adapter_directory).merge_and_unload()) < 0.3


def test_stock_sft_keeps_small_update(tmp_path, stock_dir):
    source = stock_dir("gemma3", torch.bfloat16)
    train("sft", model=source, data=create_dataset(4), output_dir=tmp_path, **SMALL_UPDATE | {"save_strategy": "epoch"})
    tuned, saved = load_model(tmp_path / "checkpoint-1", dtype="float32"), load_model(tmp_path)
    assert saved.dtype == torch.bfloat16
    assert compute_retained_fraction(load_model(source), tuned, saved) == pytest.approx(1, abs=0.15)


def test_native_model_keeps_small_update_in_bfloat16(tmp_path, imported_dir):
    base = load_model(imported_dir).to(torch.bfloat16)
    tuned = load_model(imported_dir).to(torch.bfloat16).float()
    for parameter in tuned.parameters():
        parameter.data *= 1.0005  # under half a unit in the last place
    expected = load_model(imported_dir)
    expected.load_state_dict(tuned.state_dict())
    VisionLanguageModel(tuned, load_processor(imported_dir)).save(tmp_path, torch.bfloat16)
    assert compute_retained_fraction(base, expected, load_model(tmp_path)) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("command", ["merge", "export"])
@torch.no_grad()
def test_printed_divergence_is_that_of_saved_weights_on_training_rows(tmp_path, capsys, adapter_directory, command):
    assert main([command, str(adapter_directory), "--out", str(tmp_path)]) == 0
    printed = re.search(r"original: (\S+) nats per token, on 4 training rows of \S+rows.jsonl", capsys.readouterr().out)
    processor = load_processor(adapter_directory)
    models = [load_model(directory, dtype="float32") for directory in (adapter_directory, tmp_path)]
    token_divergences = []
    for row in tiny.create_colour_rows(4):
        question, answer = (message["content"] for message in row["messages"])
        prompt_length = tiny.encode_conversations(processor, [tiny.create_conversation(question, row["images"])])[
            "input_ids"
        ].shape[1]
        inputs = tiny.encode_conversations(
            processor, [tiny.create_conversation(question, row["images"], answer)], prompt=False
        )
        expected, actual = (
            torch.distributions.Categorical(logits=model(**inputs).logits[0, prompt_length - 1 : -2].double())
            for model in models
        )
        token_divergences.append(torch.distributions.kl_divergence(expected, actual))
    assert float(printed[1]) == pytest.approx(float(torch.cat(token_divergences).mean()), rel=0.06)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (None, "has no recipe.yaml"),
        ("data: [a dataset]", "names no data"),
        ("data: [moved/rows.jsonl]", "does not exist"),
    ],
)
def test_sample_says_why_training_rows_are_unavailable(tmp_path, recipe, reason):
    if recipe:
        (tmp_path / "recipe.yaml").write_text(recipe)
    assert re.match(f"one generic photograph.*{reason}", load_run_sample(tmp_path).description)


@pytest.mark.parametrize("save", [merge_adapter, export_model])
@pytest.mark.parametrize(("value", "outcome"), [(0.0005, "silent"), (0.005, "warning"), (0.045, "error")])
def test_large_divergence_warns_or_fails(tmp_path, monkeypatch, caplog, adapter_directory, save, value, outcome):
    monkeypatch.setattr(divergence, "_compute_kl_divergence", lambda expected, actual: torch.tensor([value]))
    if outcome == "error":
        with pytest.raises(InputError, match=r"KL divergence of 0\.045 .* --dtype float32"):
            save(adapter_directory, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    else:
        with caplog.at_level(logging.WARNING):
            save(adapter_directory, tmp_path / "out")
        assert ("above the target" in caplog.text) == (outcome == "warning")


def add_tensors(directory, tensors):
    file = directory / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | tensors, file, {"format": "pt"})


def test_results_keep_unloaded_weights_and_vocabulary_files(tmp_path, stock_dir):
    source = shutil.copytree(stock_dir("gemma3"), tmp_path / "source")
    # transformers would rename the second while saving Gemma 3, if it took it for a loaded weight.
    extra_tensors = {"mtp.fc.weight": torch.rand(2, 2), "model.language_model.layers.9.draft.weight": torch.rand(3)}
    add_tensors(source, extra_tensors)
    vocabulary = b"\x00\xff SentencePiece model with the token /tmp/a/b"
    (source / "tokenizer.model").write_bytes(vocabulary)
    for recipe in ("sft", "lora"):
        train(recipe, model=source, data=create_dataset(4), output_dir=tmp_path / recipe, **SMALL_UPDATE)
    merge_adapter(tmp_path / "lora", tmp_path / "merged")
    export_model(tmp_path / "sft", tmp_path / "exported")
    for name in ("sft", "merged", "exported"):
        saved = load_file(tmp_path / name / "model.safetensors")
        assert saved.keys() == load_file(source / "model.safetensors").keys()
        assert all(saved[key].equal(tensor) for key, tensor in extra_tensors.items())
    for name in ("sft", "lora", "merged", "exported"):
        assert (tmp_path / name / "tokenizer.model").read_bytes() == vocabulary
    assert "tokenizer.model" in push_to_hub(tmp_path / "lora", "ada/model", export=True, dry_run=True).files


def test_mixture_of_experts_export_keeps_multi_token_prediction_experts(tmp_path, stock_dir):
    source = shutil.copytree(stock_dir("qwen3_5"), tmp_path / "source")
    settings = transformers.AutoConfig.from_pretrained(source).to_dict()
    for section in (settings, settings["text_config"], settings["vision_config"]):
        del section["model_type"]
    settings["text_config"] |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    settings["text_config"]["shared_expert_intermediate_size"] = 8
    AutoModelForImageTextToText.from_config(transformers.Qwen3_5MoeConfig(**settings)).save_pretrained(source)
    expert_tensors = {
        "mtp.layers.0.mlp.experts.0.gate_proj.weight": torch.rand(8, 4),
        "mtp.layers.1.mlp.experts.gate_up_proj": torch.rand(2, 16, 4),
    }
    add_tensors(source, expert_tensors)
    get_peft_model(load_model(source), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    export_model(tmp_path / "adapter", tmp_path / "exported")
    expected, actual = (load_file(directory / "model.safetensors") for directory in (source, tmp_path / "exported"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_save_warns_if_source_checkpoint_was_removed(tmp_path, caplog, stock_dir):
    source = shutil.copytree(stock_dir("qwen3_5"), tmp_path / "source")
    model = load_model(source)
    shutil.rmtree(source)
    model.save_pretrained(tmp_path / "saved")
    assert "Cannot read the source checkpoint" in caplog.text
    assert flatten_weights(load_model(tmp_path / "saved")).equal(flatten_weights(model))
