"""`train dpo` and `train grpo`, from the options to the saved result."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainerCallback

import tiny
from pixelvl.cli.main import main
from pixelvl.loading import load_model
from pixelvl.tasks import load_task
from pixelvl.training import train
from pixelvl_core.errors import InputError
from post_training import create_preference_rows, read_metrics
from runs import QUIET, get_changed_parts, load_weights, train_on_two_ranks

REWARDS = """
def parity(completion_ids, **kwargs):
    return [sum(token_id % 2 for token_id in token_ids) / len(token_ids) for token_ids in completion_ids]

async def bonus(completions, level, reference, **kwargs):
    assert completions[0][0]["role"] == "assistant" and set(reference) == {None}
    return level

def constant(completions, **kwargs):
    return [0] * len(completions)

def text(completions, **kwargs):
    return ["high"] * len(completions)

def broken(completions):
    return []
"""
GROUP_OPTIONS = {"num_generations": 2, "max_completion_length": 4, "per_device_eval_batch_size": 4}


@pytest.fixture
def pairs_file(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", create_preference_rows(8))


@pytest.fixture
def rewards_file(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return tmp_path / "rewards.py"


@pytest.fixture(params=["dpo", "grpo"])
def recipe(request):
    return request.param


@pytest.fixture
def options(recipe, vlm_dir, pairs_file, rewards_file):
    shared = {"model": vlm_dir, "data": pairs_file, "per_device_train_batch_size": 4, "logging_steps": 1, **QUIET}
    return shared | (GROUP_OPTIONS | {"reward": f"{rewards_file}:parity", "beta": 0.1} if recipe == "grpo" else {})


class InterruptAfterSave(TrainerCallback):
    def on_save(self, *args, **kwargs):
        raise KeyboardInterrupt


def test_interrupted_run_resumes_exactly(recipe, options, tmp_path):
    options |= {"num_train_epochs": 2, "learning_rate": 0.01, "save_strategy": "steps", "eval_data": options["data"]}
    # Step 3 is in DPO's second epoch, and between two passes over one batch of GRPO's completions.
    options |= {"save_steps": 3} | ({"num_iterations": 2} if recipe == "grpo" else {})
    train(recipe, output_dir=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, output_dir=tmp_path / "resumed", callbacks=[InterruptAfterSave()], **options)
    assert [path.name for path in (tmp_path / "resumed").glob("checkpoint-*")] == [
        "checkpoint-3" if recipe == "dpo" else "checkpoint-4"
    ]
    train(recipe, output_dir=tmp_path / "resumed", **options)
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "whole"), rtol=0, atol=0)
    assert get_changed_parts(load_weights(options["model"]), load_weights(tmp_path / "whole")) == {
        "text_model",
        "connector",
    }


def test_two_ranks_match_one(recipe, options, tmp_path):
    options |= {"optim": "sgd", "learning_rate": 0.05, "warmup_steps": 0, "num_train_epochs": 2, "eval_fraction": 0.5}
    options |= {"per_device_eval_batch_size": 4}
    expected = train(recipe, output_dir=tmp_path / "one", **options)
    options |= {"output_dir": tmp_path / "two", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    actual = train_on_two_ranks(["-m", "pixelvl"], recipe, options | {"per_device_eval_batch_size": 2})
    name = "eval_rewards/margins" if recipe == "dpo" else "eval_reward"
    assert actual[name] == pytest.approx(expected[name], rel=1e-2)
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-6, rtol=1e-5)


def test_dry_run_predicts_the_steps_and_the_saved_recipe_repeats_the_run(recipe, options, tmp_path):
    options["per_device_train_batch_size"] = 6
    estimate = train(recipe, output_dir=tmp_path / "first", dry_run=True, **options)
    assert "reference" in estimate["estimated_gb_a_rank"]
    assert not (tmp_path / "first").exists()
    train(recipe, output_dir=tmp_path / "first", **options)
    assert estimate["steps"] == read_metrics(tmp_path / "first")[-1]["step"] == (2 if recipe == "dpo" else 3)
    assert yaml.safe_load((tmp_path / "first/recipe.yaml").read_text())["method"] == recipe
    train(tmp_path / "first/recipe.yaml", output_dir=tmp_path / "second")
    torch.testing.assert_close(load_weights(tmp_path / "second"), load_weights(tmp_path / "first"), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["full", "qlora", "bf16"])
def test_training_modes(recipe, options, mode, tmp_path):
    if mode == "qlora":
        pytest.importorskip("bitsandbytes")
    modes = {"full": {"train_parts": ["language_model"]}, "qlora": {"load_in_4bit": True}, "bf16": {"bf16": True}}
    train(recipe, output_dir=tmp_path / "run", learning_rate=0.01, max_steps=3, **options, **modes[mode])
    assert (tmp_path / "run/adapter_config.json").exists() == (mode != "full")
    assert "text_model" in get_changed_parts(load_weights(options["model"]), load_weights(tmp_path / "run"))
    first_log = read_metrics(tmp_path / "run")[0]  # the policy starts at its reference
    assert first_log["rewards/chosen" if recipe == "dpo" else "kl"] == pytest.approx(0, abs=0.02)


def test_dpo_continues_an_sft_adapter_and_merges(tuned_dirs, pairs_file, tmp_path):
    run, options = tmp_path / "run", {"learning_rate": 0.003, "num_train_epochs": 3, "logging_steps": 1, **QUIET}
    metrics = train("dpo", model=tuned_dirs[1], data=pairs_file, eval_data=pairs_file, output_dir=run, **options)
    assert read_metrics(run)[0]["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics["eval_rewards/accuracies"] == 1
    assert list(load_model(run).peft_config) == ["default"]
    assert not (run / "ref").exists()
    main(["merge", str(run), "--out", str(tmp_path / "merged")])
    torch.testing.assert_close(load_weights(tmp_path / "merged"), load_weights(run))
    assert main(["push", str(tmp_path / "merged"), "owner/name", "--dry-run"]) == 0


def test_grpo_rewards_a_task_by_default_and_dpo_keeps_it(vlm_dir, pairs_file, tmp_path):
    rows = [{"images": row["images"], "label": "AB"[index % 2]} for index, row in enumerate(create_preference_rows(4))]
    data, run = tiny.write_rows(tmp_path / "labels.jsonl", rows), tmp_path / "run"
    metrics = train("grpo", model=vlm_dir, data=data, eval_data=data, output_dir=run, **GROUP_OPTIONS, **QUIET)
    assert {"eval_rewards/classification/mean", "eval_accuracy", "eval_reward"} <= metrics.keys()
    train("dpo", model=run, data=pairs_file, output_dir=tmp_path / "dpo", max_steps=1, **QUIET)
    assert main(["export", str(tmp_path / "dpo"), "--out", str(tmp_path / "exported")]) == 0
    assert list(load_task(tmp_path / "exported").classes) == ["A", "B"]


def test_grpo_weights_the_users_rewards_on_prompt_only_rows(vlm_dir, rewards_file, tmp_path, capsys):
    rows = [{"images": row["images"], "prompt": row["prompt"], "level": 3} for row in create_preference_rows(4)]
    data = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    flags = [f"--{name}={value}" for name, value in (GROUP_OPTIONS | QUIET).items()]
    flags += ["--reward", f"{rewards_file}:parity", "--reward", f"{rewards_file}:bonus", "--reward_weights", "1", "0.5"]
    flags += ["--eval_fraction=0.25", "--log_completions"]
    main(["train", "grpo", f"--model={vlm_dir}", f"--data={data}", "--out", str(tmp_path / "run"), *flags])
    metrics = json.loads((tmp_path / "run/train_results.json").read_text())
    assert metrics["eval_reward"] == pytest.approx(metrics["eval_rewards/parity/mean"] + 0.5 * 3)
    assert "Reward: 1 x parity + 0.5 x bonus" in capsys.readouterr().err
    with pytest.raises(InputError, match="prompt-only"):
        train("grpo", model=vlm_dir, data=data, output_dir=tmp_path / "default", **QUIET)


@pytest.mark.parametrize(("name", "expects_warning"), [("constant", True), ("parity", False)])
def test_grpo_reports_equal_rewards(vlm_dir, data_file, rewards_file, tmp_path, caplog, name, expects_warning):
    options = {"reward": f"{rewards_file}:{name}", "max_completion_length": 4, "max_steps": 1, **QUIET}
    train("grpo", model=vlm_dir, data=data_file, output_dir=tmp_path / "run", **options)
    assert ("100% of the groups have equal rewards" in caplog.text) == expects_warning


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("dpo", {"precompute_ref_log_probs": True}, "precompute_ref_log_probs=True is not supported by dpo"),
        ("dpo", {"pixel_supervision": True}, "pixel_supervision=True is not supported"),
        ("dpo", {"loss_type": "dapo"}, "loss_type is 'dapo'"),
        ("dpo", {"loss_type": "exo_pair"}, "Label smoothing"),
        ("dpo", {"num_generations": 2}, "no training option 'num_generations'"),
        ("dpo", {"max_length": 8}, "over --max_length 8"),
        ("grpo", {"use_vllm": True}, "use_vllm=True is not supported by grpo"),
        ("grpo", {"streaming": True}, "streaming=True is not supported"),
        ("grpo", {"temperature": 0}, "temperature is 0"),
        ("grpo", {"num_generations": 3}, "must be divisible"),
        ("grpo", {"reward": "accuracy"}, "reward is 'accuracy'"),
        ("grpo", {"reward": "REWARDS:text"}, "The reward text returned 'high'"),
        ("grpo", {"reward": "REWARDS:broken"}, "The reward broken raised TypeError"),
    ],
)
def test_bad_options_are_named(recipe, options, overrides, message, rewards_file, tmp_path):
    if "reward" in overrides:
        overrides = {"reward": overrides["reward"].replace("REWARDS", str(rewards_file))}
    with pytest.raises(InputError, match=message):
        train(recipe, output_dir=tmp_path / "run", **options | overrides)


def test_example_script_trains_an_sft_adapter(recipe, tuned_dirs, pairs_file, tmp_path, monkeypatch):
    script = Path(__file__).parents[4] / "training/dpo_grpo.py"
    monkeypatch.setattr("sys.argv", [script.name, recipe, *map(str, (tuned_dirs[1], pairs_file, tmp_path / "run"))])
    runpy.run_path(str(script), run_name="__main__")
    assert "language_model" in get_changed_parts(load_weights(tuned_dirs[1]), load_weights(tmp_path / "run"))


def test_batches_mix_images_videos_and_text(recipe, options, stock_dir, tmp_path):
    tiny.write_video(tmp_path / "clip.mp4", 3)
    tiny.create_image().save(tmp_path / "photo.png")
    media = [{"video": "clip.mp4"}, {"images": ["photo.png", "photo.png"]}, {}, {}]
    rows = [{"prompt": "What is it?", "chosen": "red", "rejected": "blue", **columns} for columns in media]
    (tmp_path / "mixed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options |= {"model": stock_dir("qwen3_vl"), "data": tmp_path / "mixed.jsonl", "per_device_train_batch_size": 8}
    options |= {"optim": "sgd", "learning_rate": 0.1, "warmup_steps": 0}
    for name, packing in (("shared", True), ("padded", False)):
        train(recipe, output_dir=tmp_path / name, packing=packing, **options)
    shared_log, padded_log = (read_metrics(tmp_path / name)[0] for name in ("shared", "padded"))
    assert shared_log["grad_norm"] == pytest.approx(padded_log["grad_norm"], rel=1e-4)
    assert shared_log["grad_norm"] > 0


def test_help_lists_the_options_of_the_recipe(recipe, capsys):
    with pytest.raises(SystemExit):
        main(["train", recipe, "--help-all"])
    assert ("--reward_weights" in capsys.readouterr().out) == (recipe == "grpo")


def test_dpo_refuses_rows_without_a_rejected_answer(vlm_dir, data_file, tmp_path):
    with pytest.raises(InputError, match="no rejected answer"):
        train("dpo", model=vlm_dir, data=data_file, output_dir=tmp_path / "run", **QUIET)
