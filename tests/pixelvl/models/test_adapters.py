import datasets
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForImageTextToText
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_model, load_processor
from pixelvl.training import train
from runs import QUIET, create_dataset, get_changed_parts, load_weights


@pytest.fixture(params=["uvu_dir", "haplo_dir", "warm_dir"])
def model_directory(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"pixel_supervision": True, "bf16": True}])
@pytest.mark.slow
def test_merged_checkpoint_matches_adapter_logits(tmp_path, model_directory, options):
    train(
        "lora",
        model=model_directory,
        data=create_dataset(8),
        output_dir=tmp_path / "run",
        learning_rate=1e-2,
        save_steps=5,
        **options,
    )
    adapter = tmp_path / "run" / "checkpoint-5"
    assert main(["merge", str(adapter), "--out", str(tmp_path / "merged")]) == 0
    inputs = tiny.encode_conversations(
        load_processor(tmp_path / "merged"), tiny.create_conversation(images=[tiny.create_image()])
    )
    base, tuned, merged = (
        AutoModelForImageTextToText.from_pretrained(directory)
        for directory in (model_directory, adapter, tmp_path / "merged")
    )
    torch.testing.assert_close(merged(**inputs).logits, tuned(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert (merged(**inputs).logits - base(**inputs).logits).abs().max() > 0.1
    assert torch.equal(merged.pixel_head.weight, tuned.pixel_head.weight)
    assert any("magnitude" in name for name, _ in tuned.named_parameters()) == ("use_dora" in options)


@pytest.mark.slow
def test_qlora_quantizes_model_and_reduces_loss(tmp_path, model_directory):
    pytest.importorskip("bitsandbytes")
    options = {
        "data": create_dataset(8),
        "eval_data": create_dataset(4),
        "learning_rate": 1e-2,
        "load_in_4bit": True,
        **QUIET,
    }
    before = train(
        "lora", model=model_directory, output_dir=tmp_path / "a", **options | {"learning_rate": 0, "max_steps": 1}
    )
    unquantized = train(
        "lora",
        model=model_directory,
        output_dir=tmp_path / "b",
        **options | {"learning_rate": 0, "max_steps": 1, "load_in_4bit": False},
    )
    assert 1e-4 < abs(before["eval_loss"] - unquantized["eval_loss"]) < 0.5
    assert (
        train("lora", model=model_directory, output_dir=tmp_path / "c", **options)["eval_loss"]
        < before["eval_loss"] - 0.5
    )
    assert "language_model" in get_changed_parts(load_weights(model_directory), load_weights(tmp_path / "c"))


@pytest.mark.parametrize("part", ["language_model", "vision_tower", "projector"])
@pytest.mark.slow
def test_part_learning_rate_updates_only_that_part(tmp_path, uvu_dir, part):
    options = {"train_parts": ["language_model", "vision_tower", "projector"], f"{part}_learning_rate": 1e-3}
    train("sft", model=uvu_dir, data=create_dataset(8), output_dir=tmp_path, learning_rate=0, **options, **QUIET)
    assert get_changed_parts(load_weights(uvu_dir), load_weights(tmp_path)) == {part}


def create_preference_dataset():
    rejected = [{"role": "assistant", "content": "Be helpful."}]
    rows = [
        {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": rejected, "images": row["images"]}
        for row in tiny.create_colour_rows(4)
    ]
    return datasets.Dataset.from_list(rows)


@pytest.mark.slow
def test_trl_dpo_trainer_reduces_preference_loss(tmp_path, model_directory):
    args = DPOConfig(tmp_path, learning_rate=1e-2, max_steps=4, bf16=False, max_length=None, **QUIET)
    trainer = DPOTrainer(
        str(model_directory),
        args=args,
        train_dataset=create_preference_dataset(),
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    assert trainer.evaluate(create_preference_dataset())["eval_loss"] == pytest.approx(0.6931, abs=1e-3)
    trainer.train()
    assert trainer.evaluate(create_preference_dataset())["eval_loss"] < 0.6


@pytest.mark.slow
def test_trl_grpo_trainer_updates_language_model_and_tower(tmp_path, model_directory):
    def compute_length_rewards(completions, **kwargs):
        return [float(len(completion[0]["content"])) for completion in completions]

    sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 6, "max_steps": 2}
    args = GRPOConfig(tmp_path, learning_rate=1e-2, bf16=False, **sizes, **QUIET)
    prompts = create_preference_dataset().select_columns(["prompt", "images"])
    trainer = GRPOTrainer(
        load_model(model_directory),
        compute_length_rewards,
        args,
        train_dataset=prompts,
        processing_class=load_processor(model_directory),
    )
    trainer.train()
    changed = get_changed_parts(load_weights(model_directory), trainer.model.state_dict())
    assert "language_model" in changed and changed & {"vision_tower", "pre_decoder"}
