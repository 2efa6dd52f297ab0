"""Mixtures of experts, models of no known family, and the choice of LoRA's layers."""

import json

import pytest
import torch
import transformers as hf
from datasets import Dataset
from safetensors.torch import load_file
from trl import SFTConfig, SFTTrainer

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_processor
from pixelvl.models.chat.thinking import set_thinking_mode
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl_core.errors import InputError
from runs import PLAIN_SGD, QUIET, create_dataset
from tiny_families import VARIANT_BUILDERS


def get_lora_layers(directory):
    names = load_file(directory / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model.model.").partition(".lora_")[0] for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe", "gemma4_unified"])
def test_update_matches_trl_sft_trainer(tmp_path, stock_dir, model_type):
    processor = load_processor(stock_dir(model_type))
    set_thinking_mode(processor, False)
    options = PLAIN_SGD | {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"train_sampling_strategy": "sequential", "logging_steps": 1}
    options |= {"router_aux_loss_coef": 0.5} if model_type.endswith("moe") else {}
    # For these classes TRL averages the batches' mean losses, which equals the token mean if each has as many targets.
    data = [row | {"messages": tiny.create_colour_rows(1)[0]["messages"]} for row in tiny.create_colour_rows(4)]
    models = [hf.AutoModelForImageTextToText.from_pretrained(stock_dir(model_type)) for _ in range(2)]
    trainer = PixelSFTTrainer(
        models[0], PixelSFTConfig(tmp_path, **options), train_dataset=data, processing_class=processor
    )
    stock_trainer = SFTTrainer(
        models[1],
        SFTConfig(tmp_path, bf16=False, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **options),
        data_collator=trainer.data_collator,
        train_dataset=Dataset.from_list(data),
        processing_class=processor,
    )
    assert trainer.train().training_loss == pytest.approx(stock_trainer.train().training_loss, rel=1e-5)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=2e-6, rtol=1e-5)
    for name in ("loss", "aux_loss") if model_type.endswith("moe") else ("loss",):
        actual, expected = (run.state.log_history[0][name] for run in (trainer, stock_trainer))
        assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", VARIANT_BUILDERS)
def test_default_recipe_trains_the_projector_and_exports_every_tensor(tmp_path, stock_dir, model_type):
    source, run, exported = stock_dir(model_type), tmp_path / "run", tmp_path / "exported"
    train("lora", model=source, data=create_dataset(2), output_dir=run, max_steps=2, learning_rate=0.01, **QUIET)
    layers = get_lora_layers(run)
    projector = "embed_vision.multimodal_embedder" if model_type == "gemma4_unified" else "visual.merger"
    assert any(name.startswith(projector) for name in layers)
    assert all(name.startswith((projector, "visual.deepstack", "language_model")) for name in layers)
    assert main(["export", str(run), "--out", str(exported)]) == 0
    assert load_file(exported / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    assert main(["chat", str(run), "--prompt", "Hi", "--max-new-tokens", "2"]) == 0


@pytest.mark.parametrize("recipe", ["lora", "sft"])
def test_gemma4_audio_tower_does_not_train(tmp_path, stock_dir, recipe):
    source = stock_dir("gemma4")
    counts = train(recipe, model=source, data=create_dataset(2), output_dir=tmp_path, dry_run=True)
    model = hf.AutoModelForImageTextToText.from_pretrained(source).model
    parts = torch.nn.ModuleList([model.language_model, model.embed_vision])
    layers = [module for module in parts.modules() if isinstance(module, torch.nn.Linear)]
    lora_count = sum(16 * (layer.in_features + layer.out_features) for layer in layers)
    full_count = sum(parameter.numel() for parameter in parts.parameters())
    assert counts["trained_parameters"] == (lora_count if recipe == "lora" else full_count)


def test_model_without_a_projector_trains_its_language_model(tmp_path, stock_dir, monkeypatch):
    paths = {"model.language_model": "language_model", "model.vision_tower": "vision_tower"}
    monkeypatch.setattr("pixelvl.models.families.generic._get_part_paths", lambda config: paths)
    train("lora", model=stock_dir("llava_next"), data=create_dataset(2), output_dir=tmp_path, max_steps=1, **QUIET)
    assert {name.partition(".")[0] for name in get_lora_layers(tmp_path)} == {"language_model"}


def test_lora_target_modules_and_rslora_reach_the_adapter(tmp_path, stock_dir):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.create_colour_rows(2))
    command = ["train", "lora", "--data", str(data), "--max_steps", "1"]
    first, second = tmp_path / "first", tmp_path / "second"
    options = ["--lora_target_modules", "q_proj", "v_proj", "--use_rslora"]
    assert main([*command, "--model", str(stock_dir("gemma3")), "--out", str(first), *options]) == 0
    assert main([*command, "--model", str(first), "--out", str(second)]) == 0
    expected = {f"language_model.layers.{index}.self_attn.{name}_proj" for index in (0, 1) for name in "qv"}
    for run in (first, second):
        assert get_lora_layers(run) == expected
        assert json.loads((run / "adapter_config.json").read_text())["use_rslora"]


@pytest.mark.parametrize(("name", "fix"), [("q_porj", "Choose from: .*q_proj"), ("qkv", "Add vision_tower")])
def test_lora_target_module_outside_lora_parts_is_refused(tmp_path, stock_dir, name, fix):
    with pytest.raises(InputError, match=f"'{name}'.*{fix}"):
        train(
            "lora", model=stock_dir("qwen3_vl"), data=create_dataset(2), output_dir=tmp_path, lora_target_modules=[name]
        )
