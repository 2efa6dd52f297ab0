"""Each command on each stock family."""

import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoProcessor, TrainerCallback

import tiny
from isolated_environment import run_script
from pixelvl.cli.main import main
from pixelvl.hub import push_to_hub
from pixelvl.loading import create_probe_inputs, load_model, load_processor
from pixelvl.models.families import get_model_family
from pixelvl.models.image_options import count_views_and_tokens
from pixelvl.models.serialization.pixel_head_files import PIXEL_WEIGHTS_NAME
from pixelvl.training import PixelSFTTrainer, train
from pixelvl_core.errors import InputError
from runs import PLAIN_SGD, QUIET, TEXT_ROW, create_dataset, load_weights, train_on_two_ranks
from tiny_families import BUILDERS, KNOWN_MODEL_TYPES

LOAD_WITHOUT_PACKAGE_SCRIPT = """
import importlib.util, json, sys, torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText as Auto

assert not any(map(importlib.util.find_spec, ["pixelvl", "pixelvl_core", "tokenization_pixel"]))
for directory in sys.argv[1:]:
    base = json.load(open(f"{directory}/run/adapter_config.json"))["base_model_name_or_path"]
    merged, report = Auto.from_pretrained(f"{directory}/merged", output_loading_info=True)
    assert not any(report.values()), report
    inputs, expected = torch.load(f"{directory}/probe.pt")
    peft_model = PeftModel.from_pretrained(Auto.from_pretrained(base), f"{directory}/run")
    for model in (merged, Auto.from_pretrained(f"{directory}/run"), peft_model):
        assert torch.allclose(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4), directory
    assert not torch.allclose(Auto.from_pretrained(base)(**inputs).logits, expected, atol=1e-2)
"""


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def write_mixed_rows(directory, with_unlabelled_row=True):
    rows = [
        *tiny.create_colour_rows(2),
        TEXT_ROW,
        {**TEXT_ROW, "images": [tiny.create_image(), tiny.create_image(40, 200)]},
        {**TEXT_ROW, "videos": [str(tiny.write_video(directory / "clip.mp4", 3))]},
    ]
    if with_unlabelled_row:
        rows.append({"images": [tiny.create_image(seed=1)]})
    return tiny.write_rows(directory / "rows.jsonl", rows)


def read_normalized_config(directory):
    """Return config.json with the model's dtype in each sub-configuration, as transformers writes it."""
    config = json.loads((directory / "config.json").read_text())
    dtype = {"dtype": config.get("dtype") or config["text_config"]["dtype"]}
    sub_configs = {name: dtype | value for name, value in config.items() if name.endswith("_config") and value}
    return dtype | config | sub_configs


def find_changed_parts(source, result):
    family = get_model_family(load_model(source).config)
    before, after = load_weights(source), load_weights(result)
    return {family.get_part(name) for name in before if not before[name].equal(after[name])} - {None}


@pytest.mark.slow
def test_commands_from_data_check_to_push_keep_checkpoint_stock(tmp_path, capsys, model_type, model_directory):
    recipe, image = "uvu-pretrain" if model_type in KNOWN_MODEL_TYPES else "lora", tmp_path / "rows-0-0.png"
    file, adapter, merged = (
        write_mixed_rows(tmp_path, model_type in KNOWN_MODEL_TYPES),
        tmp_path / "run",
        tmp_path / "merged",
    )
    run_command("data", "check", file, "--model", model_directory, "--num_frames", 2)
    assert re.search(r"\[\[[^\]]*red<\S+>\]\]", capsys.readouterr().out)
    command = ["train", recipe, "--model", model_directory, "--out", adapter]
    command += ["--data", file, "--eval_data", file, "--num_frames", 2]
    run_command(*command, "--dry-run")
    dry_run_result = json.loads(capsys.readouterr().out)
    run_command(
        *command,
        "--learning_rate",
        0.01,
        "--warmup_steps",
        0,
        *["--codebook_size", 4] * (model_type in KNOWN_MODEL_TYPES),
    )
    assert dry_run_result["summary"][-1] in capsys.readouterr().err
    run_command("merge", adapter, "--out", merged)
    assert find_changed_parts(model_directory, merged) == {
        "language_model",
        "projector",
        *["vision_tower"] * (model_type in KNOWN_MODEL_TYPES),
    }
    assert load_file(merged / "model.safetensors").keys() == load_file(model_directory / "model.safetensors").keys()
    for name in ("generation_config.json", "tokenizer.json", "LICENSE"):
        assert (
            not (model_directory / name).exists() or (merged / name).read_text() == (model_directory / name).read_text()
        ), name
    assert (merged / "chat_template.jinja").read_text().endswith((model_directory / "chat_template.jinja").read_text())
    assert read_normalized_config(merged) == read_normalized_config(model_directory)
    assert not [*merged.rglob("*.py"), *adapter.glob("*.py")]

    for model in (adapter, merged):
        for media in (("--image", image), ("--video", tmp_path / "clip.mp4")):
            run_command("chat", model, *media, "--prompt", "Hi", "--max-new-tokens", 2)
        run_command("eval", model, "--data", file, "--limit", 5, "--max-new-tokens", 2, "--out", model / "scores")
        if model_type in KNOWN_MODEL_TYPES:
            run_command("reconstruct", model, image, "--out", tmp_path / f"{model.name}.png")
    assert (adapter / "scores/samples.jsonl").read_text() == (merged / "scores/samples.jsonl").read_text()
    pushed = push_to_hub(merged, "ada/tuned", dry_run=True)
    assert (PIXEL_WEIGHTS_NAME in pushed.files) == (
        model_type in KNOWN_MODEL_TYPES
    ) and "trust_remote_code" not in pushed.card
    assert ModelCard(pushed.card).data.license == "gemma"


@pytest.mark.slow
def test_adapters_and_merged_models_load_without_the_package(tmp_path, stock_dir, codebook_dir, isolated_python):
    for model_type in BUILDERS:
        directory = tmp_path / model_type
        options = {"learning_rate": 0.02, "warmup_steps": 0, "max_steps": 2, **QUIET}
        if model_type in KNOWN_MODEL_TYPES:
            options |= {"pixel_supervision": True, "codebook": str(codebook_dir)}
        train("lora", model=stock_dir(model_type), data=create_dataset(4), output_dir=directory / "run", **options)
        run_command("merge", directory / "run", "--out", directory / "merged")
        inputs = dict(create_probe_inputs(load_processor(directory / "run")))
        torch.save((inputs, load_model(directory / "run")(**inputs).logits.detach()), directory / "probe.pt")
    run_script(isolated_python, LOAD_WITHOUT_PACKAGE_SCRIPT, *BUILDERS, cwd=tmp_path, HF_HUB_OFFLINE="1")


class InterruptOnSaveCallback(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("model_type", KNOWN_MODEL_TYPES)
@pytest.mark.parametrize(
    "parts", [{}, {"lora_parts": [], "train_parts": ["language_model", "projector", "vision_tower"]}]
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch, model_directory, codebook_dir, parts):
    options = {
        "model": model_directory,
        "data": write_mixed_rows(tmp_path),
        "codebook": str(codebook_dir),
        "num_frames": 2,
        **parts,
    }
    options |= QUIET | {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2, "warmup_steps": 0}
    train("uvu-pretrain", output_dir=tmp_path / "uninterrupted", **options)
    original_train = PixelSFTTrainer.train

    def train_until_save(trainer, **kwargs):
        trainer.add_callback(InterruptOnSaveCallback)
        return original_train(trainer, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PixelSFTTrainer, "train", train_until_save)
        train("uvu-pretrain", output_dir=tmp_path / "resumed", **options)
    train("uvu-pretrain", output_dir=tmp_path / "resumed", **options)
    expected = load_weights(tmp_path / "uninterrupted")
    assert expected["pixel_head.weight"].any()
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "strategy", "uses_lora"),
    [("qwen3_vl", "ddp", True), ("qwen3_vl", "fsdp", False), ("gemma3", "fsdp", True), ("qwen3_5", "ddp", False)],
)
def test_two_ranks_match_single_process_update(tmp_path, model_directory, codebook_dir, strategy, uses_lora):
    options = {
        "model": model_directory,
        "data": write_mixed_rows(tmp_path),
        "codebook": str(codebook_dir),
        "num_frames": 2,
        **PLAIN_SGD,
    }
    recipe = "lora" if uses_lora else "sft"
    options |= {"pixel_supervision": True, "learning_rate": 0.003, "num_train_epochs": 1}
    train(recipe, output_dir=tmp_path / "one", per_device_train_batch_size=2, **options)
    command = ["-m", "pixelvl"] if strategy == "ddp" else [Path(tiny.__file__).with_name("sharded_run.py")]
    train_on_two_ranks(command, recipe, options | {"output_dir": tmp_path / "two", "per_device_train_batch_size": 1})
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_qlora_quantizes_only_language_model_and_reduces_loss(tmp_path, monkeypatch, model_directory):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    models, original_train = [], PixelSFTTrainer.train

    def record_model(trainer, **kwargs):
        models.append(trainer.vlm.transformers_model)
        return original_train(trainer, **kwargs)

    monkeypatch.setattr(PixelSFTTrainer, "train", record_model)
    options = {"load_in_4bit": True, "learning_rate": 0.01, "max_steps": 3, "warmup_steps": 0, **QUIET}
    train(
        "lora",
        model=model_directory,
        data=create_dataset(4),
        eval_data=create_dataset(4),
        output_dir=tmp_path,
        **options,
    )
    quantized = [name for name, module in models[0].named_modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]
    assert {get_model_family(models[0].config).get_part(name) for name in quantized} == {"language_model"}
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    losses = [record["eval_loss"] for record in records if "eval_loss" in record]
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("recipe", ["lora", "sft"])
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_result_keeps_source_dtype(tmp_path, stock_dir, model_type, recipe):
    source, result = stock_dir(model_type, torch.bfloat16), tmp_path / "run"
    train(
        recipe,
        model=source,
        data=create_dataset(4),
        output_dir=result,
        max_steps=2,
        learning_rate=0.01,
        bf16=True,
        **QUIET,
    )
    if recipe == "lora":
        run_command("merge", result, "--out", result := tmp_path / "merged")
    before, after = (load_file(directory / "model.safetensors") for directory in (source, result))
    assert {name: tensor.dtype for name, tensor in after.items()} == {
        name: tensor.dtype for name, tensor in before.items()
    }
    assert read_normalized_config(result) == read_normalized_config(source)
    assert not all(before[name].equal(after[name]) for name in before)


@pytest.mark.slow
def test_pixel_supervision_reduces_loss_and_later_runs_restore_pixel_head(tmp_path, stock_dir, codebook_dir):
    options = {"data": create_dataset(16), "eval_data": create_dataset(8, 1), "per_device_train_batch_size": 2, **QUIET}
    first_metrics = train(
        "uvu-pretrain",
        model=stock_dir("qwen3_vl"),
        codebook=str(codebook_dir),
        output_dir=tmp_path / "a",
        num_train_epochs=4,
        **options,
    )
    assert first_metrics["eval_image_loss"] < first_metrics["eval_frequency_loss"] - 0.5
    train("lora", model=tmp_path / "a", output_dir=tmp_path / "b", max_steps=1, learning_rate=0, **options)
    run_command("merge", tmp_path / "b", "--out", tmp_path / "c")
    zero_rates = {"learning_rate": 0, "vision_tower_learning_rate": 0, "pixel_head_learning_rate": 0, "max_steps": 1}
    later_metrics = train("uvu-pretrain", model=tmp_path / "c", output_dir=tmp_path / "d", **zero_rates, **options)
    assert later_metrics["eval_image_loss"] == pytest.approx(first_metrics["eval_image_loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("model_type", "option", "view_count", "token_count"),
    [
        ("smolvlm", {"do_image_splitting": False}, 1, 4),
        ("idefics3", {"max_tiles": 5}, 5, 20),
        ("qwen3_vl", {"max_image_tokens": 9}, 1, 9),
        ("internvl", {"do_image_splitting": False}, 1, 4),
        ("internvl", {"max_tiles": 4}, 5, 20),
    ],
)
def test_result_keeps_image_options_of_run(tmp_path, model_directory, option, view_count, token_count):
    train("lora", model=model_directory, data=create_dataset(2), output_dir=tmp_path, max_steps=1, **option, **QUIET)
    processor = AutoProcessor.from_pretrained(tmp_path)
    conversation = tiny.create_conversation(images=[tiny.create_image(400, 400)])
    input_ids = tiny.encode_conversations(processor, conversation)["input_ids"]
    assert (input_ids == processor.image_token_id).sum() == token_count
    assert count_views_and_tokens(processor, [(400, 400)])[0][0] == view_count


@pytest.mark.parametrize(
    ("model_type", "recipe", "options", "message"),
    [
        ("llava_next", "uvu-pretrain", {}, "Pixel supervision does not support this llava_next"),
        ("qwen3_5", "lora", {"pack_length": 512}, "cannot be packed"),
        ("qwen3_vl", "lora", {"max_tiles": 2}, "has no max_tiles"),
        ("qwen3_vl", "uvu-pretrain", {"pixel_skip": True}, "this model has none"),
        ("gemma3", "haplovl-distill", {}, "Distillation is for"),
    ],
)
def test_unsupported_option_raises_input_error(tmp_path, model_directory, recipe, options, message):
    with pytest.raises(InputError, match=message):
        train(recipe, model=model_directory, data=create_dataset(2), output_dir=tmp_path / "out", **options, **QUIET)


@pytest.mark.parametrize("method", ["uvu", "haplovl"])
def test_init_from_smolvlm2_matches_source_logits(tmp_path, stock_dir, method):
    run_command("init", method, "--from-vlm", source := stock_dir("smolvlm"), "--out", tmp_path)
    conversation = tiny.create_conversation(images=[tiny.create_image(150, 70)])
    expected, actual = (
        load_model(directory)(**tiny.encode_conversations(load_processor(directory), conversation)).logits
        for directory in (source, tmp_path)
    )
    torch.testing.assert_close(actual[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)
