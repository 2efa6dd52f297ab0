"""Runs every command on CPU tensors that report a CUDA device, and raise where CUDA tensors would."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import tiny
from fork_server import get_forking_python
from runs import TEXT_ROW

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.version.cuda, reason="needs torch's CUDA build")]
SIMULATOR_SCRIPT = Path(__file__).parents[1] / "helpers/simulated_gpu.py"
NO_VIOLATIONS = {"syncs": {}, "threads": {}, "hosts": []}
TRAINING_FLAGS = ["--max_steps=2", "--optim=adamw_torch", "--per_device_train_batch_size=3", "--warmup_steps=0"]


@pytest.fixture
def run_commands(test_data):
    def run_commands(*commands):
        commands_json = json.dumps([list(map(str, command)) for command in commands])
        environment = {name: value for name, value in os.environ.items() if "OFFLINE" not in name}
        command = [get_forking_python(), SIMULATOR_SCRIPT, test_data.parent / "tools", commands_json]
        process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
        assert process.returncode == 0, process.stderr[-9000:]
        return json.loads(process.stdout.rpartition("\n")[2])

    return run_commands


@pytest.mark.parametrize("model_name", ["uvu_dir", "haplo_dir", "warm_dir", "idefics3", "qwen3_vl"])
def test_commands_run_offline_and_steps_do_not_synchronize(run_commands, request, stock_dir, tmp_path, model_name):
    model = request.getfixturevalue(model_name) if model_name.endswith("_dir") else stock_dir(model_name)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.create_colour_rows(5), TEXT_ROW])
    unlabelled_rows = [{"images": [tiny.create_image()]}] * 2
    mixed_rows = tiny.write_rows(tmp_path / "mixed.jsonl", [*tiny.create_colour_rows(2), *unlabelled_rows])
    image, token_limit = tmp_path / "rows-0-0.png", "--max-new-tokens=3"

    def build_train_command(recipe, name, *flags, data=rows):
        return ["train", recipe, "--model", model, "--data", data, "--out", tmp_path / name, *TRAINING_FLAGS, *flags]

    commands = [
        build_train_command("uvu-pretrain", "pixels", "--anchor_tokens=3", "--eval_data", mixed_rows, data=mixed_rows),
        build_train_command("sft", "sft", "--gradient_accumulation_steps=2"),
        build_train_command("lora", "lora"),
        build_train_command("lora", "qlora", "--load_in_4bit"),
        ["chat", tmp_path / "lora", "--image", image, "--prompt=Hi", token_limit],
        ["eval", tmp_path / "qlora", "--data", rows, "--out", tmp_path / "scores", token_limit],
        ["predict", tmp_path / "sft", "--data", rows, "--out", tmp_path / "answers.csv", token_limit],
        ["serve", tmp_path / "lora", "--port=0"],
        ["reconstruct", tmp_path / "pixels", image, "--out", tmp_path / "reconstruction.png"],
    ]
    if model_name == "haplo_dir":
        commands += [build_train_command(recipe, recipe) for recipe in ("haplovl-distill", "haplovl-align")]
    assert run_commands(*commands) == NO_VIOLATIONS


def test_codebook_commands_run_offline(run_commands, photos_dir, tmp_path):
    violations = run_commands(
        ["codebook", "fit", photos_dir, "--size=8", "--out", tmp_path / "fitted"],
        ["codebook", "update", tmp_path / "fitted", photos_dir, "--grow=2", "--out", tmp_path / "grown"],
        ["codebook", "report", tmp_path / "grown", photos_dir, "--out", tmp_path / "report"],
    )
    assert violations == NO_VIOLATIONS


def test_non_finite_loss_is_detected_before_saving(run_commands, uvu_dir, data_file, tmp_path):
    command = ["train", "sft", "--model", uvu_dir, "--data", data_file, "--out", tmp_path / "out", *TRAINING_FLAGS]
    flags = ["--learning_rate=1e30", "--max_steps=4", "--logging_steps=100", "--save_strategy=steps", "--save_steps=3"]
    with pytest.raises(AssertionError, match=r"error: .*at step 2\b"):
        run_commands([*command, *flags])
    assert not [*tmp_path.glob("out/**/*.safetensors")]
