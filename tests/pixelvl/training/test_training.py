import json
import math

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForImageTextToText
from trl import SFTConfig, SFTTrainer

import tiny
from pixelvl.loading import load_model, load_processor
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl_core.errors import InputError
from runs import (
    PLAIN_SGD,
    QUIET,
    TEXT_ROW,
    check_batching_invariance,
    compute_answer_loss,
    create_dataset,
    get_changed_parts,
    has_loss_decreased,
    load_weights,
)
from tiny import generate_answer


@pytest.mark.parametrize("options", [{}, {"lora_parts": ["language_model"]}])
@pytest.mark.slow
def test_pretraining_lowers_eval_loss_below_frequency_baseline(tmp_path, uvu_dir, options):
    run_options = {"data": create_dataset(32), "eval_data": create_dataset(8, seed=1), "num_train_epochs": 8}
    run_options |= {"learning_rate": 1e-2, "pixel_head_learning_rate": 1e-2, "projector_learning_rate": 1e-2}
    metrics = train("uvu-pretrain", model=uvu_dir, output_dir=tmp_path, **run_options, **options, **QUIET)
    assert metrics["eval_frequency_loss"] == pytest.approx(math.log(4))
    assert metrics["eval_image_loss"] < 0.6 * math.log(4)
    assert metrics["eval_loss"] == pytest.approx(metrics["eval_text_loss"] + 0.5 * metrics["eval_image_loss"])
    steps = [
        entry for entry in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()) if "loss" in entry
    ]
    assert steps[-1]["loss"] == pytest.approx(steps[-1]["text_loss"] + 0.5 * steps[-1]["image_loss"], rel=0.2)

    # The saved model reproduces the evaluation loss.
    args = PixelSFTConfig(tmp_path / "again", pixel_supervision=True, per_device_eval_batch_size=3, **QUIET)
    model, processor = load_model(tmp_path, trainable_adapter=True), load_processor(tmp_path)
    reloaded_metrics = PixelSFTTrainer(
        model, args, processing_class=processor, train_dataset=create_dataset(1)
    ).evaluate(create_dataset(8, seed=1))
    assert reloaded_metrics["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-4)


@pytest.mark.slow
def test_calibration_lowers_image_loss_to_near_frequency_baseline(tmp_path, uvu_dir):
    frozen_options = {
        "learning_rate": 0,
        "projector_learning_rate": 0,
        "pixel_head_learning_rate": 0,
        "max_steps": 1,
        "eval_data": create_dataset(8, seed=1),
        **QUIET,
    }
    uncalibrated, calibrated = (
        train(
            "uvu-pretrain",
            model=uvu_dir,
            data=create_dataset(16),
            output_dir=tmp_path / str(n),
            calibration_rows=n,
            **frozen_options,
        )
        for n in (0, 16)
    )
    assert uncalibrated["eval_image_loss"] > math.log(4) + 5
    assert calibrated["eval_image_loss"] < math.log(4) + 1


@pytest.mark.slow
def test_update_is_independent_of_accumulation_and_world_size(tmp_path, uvu_dir):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.create_colour_rows(3), TEXT_ROW, TEXT_ROW])
    assert check_batching_invariance("uvu-pretrain", uvu_dir, file, tmp_path) == {
        "language_model",
        "projector",
        "pixel_head",
        "pixel_skip",
    }


@pytest.mark.parametrize(
    ("recipe", "options", "parts"),
    [
        ("sft", {}, {"language_model", "projector"}),
        ("sft", {"train_parts": ["vision_tower"], "activation_checkpointing": True}, {"vision_tower"}),
        ("lora", {}, {"language_model", "projector"}),
        ("lora", {"lora_parts": ["vision_tower"], "activation_checkpointing": True}, {"vision_tower"}),
        ("lora", {"lora_parts": ["language_model"], "train_parts": ["projector"]}, {"language_model", "projector"}),
        ("uvu-pretrain", {"learning_rate": 0, "projector_learning_rate": 0, "pixel_skip": False}, {"pixel_head"}),
        (
            "uvu-pretrain",
            {"learning_rate": 0, "projector_learning_rate": 0.1, "bf16": True},
            {"projector", "pixel_head", "pixel_skip"},
        ),
    ],
)
@pytest.mark.slow
def test_train_updates_only_selected_parts(tmp_path, uvu_dir, recipe, options, parts):
    train(recipe, model=uvu_dir, data=create_dataset(8), output_dir=tmp_path, **options, **QUIET)
    assert get_changed_parts(load_weights(uvu_dir), load_weights(tmp_path)) == parts


@pytest.mark.parametrize("model_dir", ["uvu_dir", "imported_dir", "haplo_dir", "warm_dir"])
def test_sgd_step_matches_reference_gradient(tmp_path, request, model_dir):
    model_dir, data = request.getfixturevalue(model_dir), tiny.create_colour_rows(4)
    options = {**PLAIN_SGD, "max_steps": 1, "train_parts": ["language_model"]}
    train("sft", model=model_dir, data=create_dataset(4), output_dir=tmp_path, **options)
    model = load_model(model_dir)
    compute_answer_loss(model, load_processor(model_dir), data).backward()
    for name, weight in model.model.language_model.named_parameters(prefix="model.language_model"):
        torch.testing.assert_close(load_weights(tmp_path)[name], weight - 0.03 * weight.grad, atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_trained_adapter_loads_with_auto_class_from_other_directory(tmp_path, monkeypatch, uvu_dir):
    monkeypatch.chdir(uvu_dir.parent)
    train(
        "lora",
        model=uvu_dir.name,
        data=create_dataset(32),
        output_dir=tmp_path,
        learning_rate=5e-3,
        max_steps=90,
        **QUIET,
    )
    monkeypatch.chdir(tmp_path)
    model, processor = AutoModelForImageTextToText.from_pretrained(tmp_path), load_processor(tmp_path)
    answers = [
        generate_answer(model, processor, "What colour is it?", row["images"], 1)
        for row in tiny.create_colour_rows(4, seed=1)
    ]
    assert answers == [processor.decode(processor.tokenizer.encode(name)[0]) for name in tiny.COLOURS]


@pytest.mark.parametrize("recipe", ["lora", "sft"])
@pytest.mark.slow
def test_train_continues_from_adapter(tmp_path, uvu_dir, recipe):
    train("lora", model=uvu_dir, data=create_dataset(8), output_dir=tmp_path / "first", learning_rate=1e-2, **QUIET)
    train(
        recipe,
        model=tmp_path / "first",
        data=create_dataset(8),
        output_dir=tmp_path / "next",
        learning_rate=1e-5,
        **QUIET,
    )
    first, second = load_weights(tmp_path / "first"), load_weights(tmp_path / "next")
    assert get_changed_parts(first, second) == {"language_model", "projector"}
    assert has_loss_decreased(tmp_path / "first", tmp_path / "next", tiny.create_colour_rows(8))
    torch.testing.assert_close(first, second, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(tmp_path, uvu_dir):
    run_options = {
        "model": uvu_dir,
        "data": create_dataset(8),
        "num_train_epochs": 3,
        "save_steps": 3,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    train("uvu-pretrain", output_dir=tmp_path, **run_options)
    uninterrupted = {name: tensor.clone() for name, tensor in load_weights(tmp_path).items()}
    (tmp_path / "model.safetensors").unlink()
    train("uvu-pretrain", output_dir=tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-3"), **run_options)
    torch.testing.assert_close(load_weights(tmp_path), uninterrupted, atol=1e-7, rtol=0)


@pytest.mark.slow
def test_custom_peft_config_trains_pixel_head(tmp_path, uvu_dir, model, processor):
    args = PixelSFTConfig(tmp_path, pixel_supervision=True, calibration_rows=0, **QUIET)
    peft_config = LoraConfig(target_modules="all-linear")
    trainer = PixelSFTTrainer(
        model, args, processing_class=processor, train_dataset=create_dataset(8), peft_config=peft_config
    )
    trainer.train()
    trainer.save_model()
    assert "pixel_head" in get_changed_parts(load_weights(uvu_dir), load_weights(tmp_path))


def test_non_finite_loss_raises_and_leaves_no_output(tmp_path, uvu_dir):
    with pytest.raises(InputError, match="The loss is nan"):
        train("sft", model=uvu_dir, data=create_dataset(16), output_dir=tmp_path / "out", learning_rate=1e38, **QUIET)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("peft_config", [None, LoraConfig(target_modules="all-linear")])
@pytest.mark.slow
def test_trl_sft_trainer_matches_eval_loss_and_trains(tmp_path, uvu_dir, model, processor, peft_config):
    shared_options = {
        "learning_rate": 1e-2,
        "num_train_epochs": 10,
        "assistant_only_loss": True,
        "bf16": False,
        **QUIET,
    }
    trl_trainer = SFTTrainer(
        str(uvu_dir), SFTConfig(tmp_path, **shared_options), train_dataset=create_dataset(8), peft_config=peft_config
    )
    pixel_trainer = PixelSFTTrainer(
        model, PixelSFTConfig(tmp_path, **shared_options), processing_class=processor, train_dataset=create_dataset(8)
    )
    before = trl_trainer.evaluate(create_dataset(8))["eval_loss"]
    assert before == pytest.approx(pixel_trainer.evaluate(create_dataset(8))["eval_loss"], rel=1e-5)
    trl_trainer.train()
    assert trl_trainer.evaluate(create_dataset(8))["eval_loss"] < before - 1


def test_evaluate_on_stream_is_unaffected_by_earlier_predict(tmp_path, uvu_dir, processor):
    args = PixelSFTConfig(tmp_path, pixel_supervision=True, **QUIET)
    trainer = PixelSFTTrainer(str(uvu_dir), args, processing_class=processor, train_dataset=tiny.create_colour_rows(2))
    trainer.train()
    expected = trainer.evaluate(create_dataset(3))["eval_loss"]
    trainer.predict(create_dataset(1, seed=5))
    assert trainer.evaluate(create_dataset(3).to_iterable_dataset())["eval_loss"] == pytest.approx(expected, rel=1e-5)
