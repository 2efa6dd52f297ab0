import math

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForImageTextToText
from trl import SFTConfig, SFTTrainer

import tiny
from modeling_haplovl import HaploVLConfig
from pixelvl.data.collator import ConversationCollator
from pixelvl.loading import load_model, load_processor
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl.training.options.recipes import resolve_recipe
from pixelvl_core.errors import InputError
from runs import (
    QUIET,
    TEXT_ROW,
    check_batching_invariance,
    create_dataset,
    get_changed_parts,
    has_loss_decreased,
    load_weights,
)

ALL_PARTS = {"language_model", "connector", "pre_decoder"}


@pytest.fixture(params=["haplo_dir", "warm_dir"])
def model_dir(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("recipe", "options", "parts"),
    [
        ("haplovl-align", {}, {"connector"}),
        ("sft", {"bf16": True}, ALL_PARTS),
        ("lora", {}, ALL_PARTS),
        ("lora", {"lora_parts": ["pre_decoder"], "activation_checkpointing": True}, {"pre_decoder"}),
        ("lora", {"lora_parts": ["language_model"], "train_parts": ["connector"]}, {"language_model", "connector"}),
        ("lora", {"lora_parts": ["connector"], "train_parts": ["pre_decoder"]}, {"pre_decoder", "connector"}),
    ],
)
@pytest.mark.slow
def test_train_updates_only_selected_parts(tmp_path, model_dir, recipe, options, parts):
    train(recipe, model=model_dir, data=create_dataset(8), output_dir=tmp_path, **options, **QUIET)
    assert get_changed_parts(load_weights(model_dir), load_weights(tmp_path)) == parts


@pytest.mark.parametrize("recipe", ["sft", "lora"])
@pytest.mark.slow
def test_train_makes_warm_start_image_states_depend_on_text(tmp_path, warm_dir, recipe):
    def measure_state_change(location):
        """Return the relative change in the connector's image outputs between two different preceding questions."""
        model, processor, outputs = AutoModelForImageTextToText.from_pretrained(location), load_processor(location), []
        model.model.connector.proj.register_forward_hook(lambda module, args, output: outputs.append(output))
        prompts = ["What colour is it?<image>", "Be helpful.<image>"]
        inputs = processor([tiny.create_image()] * 2, prompts, padding=True, return_tensors="pt")
        model(**inputs)
        first, second = outputs[0].chunk(2)
        return (first - second).norm() / first.norm()

    train(recipe, model=warm_dir, data=create_dataset(16), output_dir=tmp_path, gate_learning_rate=0.05, **QUIET)
    assert measure_state_change(warm_dir) < 1e-6
    assert measure_state_change(tmp_path) > 1e-3


@pytest.mark.parametrize("options", [{}, {"lora_parts": ["language_model", "connector"], "train_parts": []}])
@pytest.mark.slow
def test_pixel_supervision_lowers_eval_loss_below_frequency_baseline(tmp_path, model_dir, options):
    run_options = {
        "data": create_dataset(32),
        "eval_data": create_dataset(8, seed=1),
        "num_train_epochs": 8,
        "do_image_splitting": False,
    }
    run_options |= {"learning_rate": 1e-2}
    metrics = train("uvu-pretrain", model=model_dir, output_dir=tmp_path, **run_options, **options, **QUIET)
    assert metrics["eval_image_loss"] < 0.6 * metrics["eval_frequency_loss"] == pytest.approx(0.6 * math.log(4))
    assert not load_processor(tmp_path).image_processor.do_image_splitting


@pytest.mark.slow
def test_update_is_independent_of_accumulation_and_world_size(tmp_path, model_dir):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.create_colour_rows(3), TEXT_ROW, TEXT_ROW])
    is_warm_start = "warm" in model_dir.name
    assert check_batching_invariance("uvu-pretrain", model_dir, file, tmp_path) == {
        "pixel_head",
        *(("language_model", "pixel_skip") if is_warm_start else ALL_PARTS),
    }


@pytest.mark.slow
def test_saved_adapter_matches_trained_model(tmp_path, model_dir):
    args = PixelSFTConfig(
        tmp_path, pixel_supervision=True, lora_parts=["pre_decoder"], train_parts=["connector"], **QUIET
    )
    args.learning_rate, processor = 1e-2, load_processor(model_dir)
    trainer = PixelSFTTrainer(load_model(model_dir), args, processing_class=processor, train_dataset=create_dataset(16))
    trainer.train()
    trainer.save_model()
    inputs = tiny.encode_conversations(
        processor, tiny.create_conversation(images=[tiny.create_image()]), return_pixel_patches=True
    )
    inputs["pixel_labels"] = trainer.model.pixel_labels(**inputs)
    del inputs["pixel_patches"]
    expected = trainer.model.eval()(**inputs, logits_to_keep=0)
    for model in (AutoModelForImageTextToText.from_pretrained(tmp_path), load_model(tmp_path).merge_and_unload()):
        actual = model(**inputs, logits_to_keep=0)
        torch.testing.assert_close((actual.logits, actual.loss), (expected.logits, expected.loss), atol=1e-4, rtol=1e-4)


def test_collator_labels_answers_and_end_tokens(model_dir):
    processor = load_processor(model_dir)
    turns = tiny.create_conversation(images=[tiny.create_image(200, 90)], answer="red") + tiny.create_conversation(
        images=[tiny.create_image()], answer="blue"
    )
    labels = ConversationCollator(processor, 1000)([{"messages": turns}])["labels"]
    end = processor.tokenizer.eos_token
    assert processor.decode(labels[labels >= 0]).replace(" ", "") == f"red{end}blue{end}"


def test_train_reports_line_of_overlong_row_or_truncated_image(tmp_path, haplo_dir):
    data = tiny.create_colour_rows(3)
    data[1]["images"] *= 9
    file = tiny.write_rows(tmp_path / "rows.jsonl", data)
    with pytest.raises(InputError, match=r"line 2.*over --max_length 120"):
        train("sft", model=haplo_dir, data=file, output_dir=tmp_path / "out", max_length=120, **QUIET)
    tiny.create_image().save(image := tmp_path / "rows-2-0.png", "JPEG")
    image.write_bytes(image.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"line 3.*rows-2-0\.png"):
        train("haplovl-distill", model=haplo_dir, data=file, output_dir=tmp_path / "out", **QUIET)


@pytest.mark.parametrize("peft_config", [None, LoraConfig(target_modules="all-linear")])
@pytest.mark.slow
def test_trl_sft_trainer_matches_eval_loss_and_trains(tmp_path, model_dir, peft_config):
    shared_options = {
        "learning_rate": 1e-2,
        "num_train_epochs": 10,
        "assistant_only_loss": True,
        "bf16": False,
        **QUIET,
    }
    trl_trainer = SFTTrainer(
        str(model_dir), SFTConfig(tmp_path, **shared_options), train_dataset=create_dataset(8), peft_config=peft_config
    )
    args, processor = PixelSFTConfig(tmp_path, **shared_options), load_processor(model_dir)
    pixel_trainer = PixelSFTTrainer(
        load_model(model_dir), args, processing_class=processor, train_dataset=create_dataset(8)
    )
    before = trl_trainer.evaluate(create_dataset(8))["eval_loss"]
    assert before == pytest.approx(pixel_trainer.evaluate(create_dataset(8))["eval_loss"], rel=1e-5)
    trl_trainer.train()
    assert trl_trainer.evaluate(create_dataset(8))["eval_loss"] < before - 1


@pytest.mark.parametrize(("recipe", "global_batch_size"), [("haplovl-distill-paper", 256), ("haplovl-sft-paper", 128)])
@pytest.mark.slow
def test_paper_recipes_train_tiny_model(tmp_path, haplo_dir, recipe, global_batch_size):
    settings = resolve_recipe(recipe, {}, HaploVLConfig())
    assert 8 * settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] == global_batch_size
    short_run_options = {"max_steps": 2, "warmup_steps": 0, "dataloader_num_workers": 0}
    train(recipe, model=haplo_dir, data=create_dataset(4), output_dir=tmp_path, **short_run_options, **QUIET)
    assert "pre_decoder" in get_changed_parts(load_weights(haplo_dir), load_weights(tmp_path))
    assert "distill" in recipe or has_loss_decreased(haplo_dir, tmp_path, tiny.create_colour_rows(4))


def test_train_rejects_parts_of_other_architecture(tmp_path, haplo_dir, uvu_dir):
    with pytest.raises(InputError, match="no part 'connector'"):
        train("haplovl-align", model=uvu_dir, data=create_dataset(4), output_dir=tmp_path / "out", **QUIET)
    with pytest.raises(InputError, match="language_model, connector, pre_decoder"):
        train(
            "lora",
            model=haplo_dir,
            data=create_dataset(4),
            output_dir=tmp_path / "out",
            lora_parts="vision_tower",
            **QUIET,
        )
