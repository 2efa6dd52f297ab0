import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import launch_command, launch_command_parser

import tiny
from fork_server import get_forking_python
from pixelvl.cli.main import main
from pixelvl.loading import load_model
from pixelvl.training import train
from runs import (
    PLAIN_SGD,
    QUIET,
    TEXT_ROW,
    create_dataset,
    get_changed_parts,
    has_loss_decreased,
    load_weights,
    train_on_two_ranks,
)
from tensor_memory import estimate_and_measure_memory

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("model", "options"),
    [("uvu_dir", {"train_parts": "vision_tower"}), ("warm_dir", {"pixel_skip_learning_rate": 0.003})],
)
@pytest.mark.slow
def test_fsdp_update_matches_single_process(tmp_path, request, model, options):
    model = request.getfixturevalue(model)
    data = [
        *tiny.create_colour_rows(2),
        TEXT_ROW,
        TEXT_ROW,
        {**TEXT_ROW, "images": [tiny.create_image(), tiny.create_image(40, 200)]},
    ]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*data, {"images": [tiny.create_image(seed=1)]}])
    run_options = {"model": model, "data": file, "eval_data": file, **PLAIN_SGD, **options}
    expected = train("uvu-pretrain", output_dir=tmp_path / "one", per_device_train_batch_size=2, **run_options)
    run_options |= {"output_dir": tmp_path / "two", "per_device_train_batch_size": 1}
    actual = train_on_two_ranks([ROOT / "tests/helpers/sharded_run.py"], "uvu-pretrain", run_options)
    assert actual["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    assert "pixel_head" in get_changed_parts(load_weights(model), load_weights(tmp_path / "two"))
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "machine_count", "is_sharded"), [("ddp", 1, False), ("fsdp2", 1, True), ("multi_node", 2, True)]
)
def test_accelerate_configs_set_process_counts_and_fsdp_environment(monkeypatch, name, machine_count, is_sharded):
    launched = []
    monkeypatch.setattr("torch.distributed.run.run", lambda args: launched.append((args, dict(os.environ))))
    flags = ["--config_file", str(ROOT / f"training/accelerate/{name}.yaml"), "--main_process_ip", "127.0.0.1"]
    launch_command(launch_command_parser().parse_args([*flags, "--machine_rank", "0", "-m", "pixelvl"]))
    ((args, environment),) = launched
    assert (int(args.nnodes.partition(":")[0]), int(args.nproc_per_node)) == (machine_count, 8)
    fsdp_environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}
    assert (fsdp_environment.items() <= environment.items()) == is_sharded


@pytest.mark.slow
@pytest.mark.parametrize(("name", "machine_count"), [("ddp", 1), ("fsdp2", 1), ("multi_node", 2)])
def test_accelerate_launch_matches_single_process(tmp_path, uvu_dir, data_file, name, machine_count):
    run_options = {"model": uvu_dir, "data": data_file, **PLAIN_SGD, "learning_rate": 0.003}
    train("uvu-pretrain", output_dir=tmp_path / "one", per_device_train_batch_size=4, **run_options)
    run_options |= {"output_dir": tmp_path / "two", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address_flags = ["--main_process_ip=127.0.0.1", f"--main_process_port={probe.getsockname()[1]}"]
    python = sys.executable if name == "ddp" else get_forking_python()  # new interpreters have different hash seeds
    launch = [python, "-m", "accelerate.commands.launch", "--num_processes=2", *address_flags]
    launch.append(f"--config_file={ROOT}/training/accelerate/{name}.yaml")
    program = ["-m", "pixelvl"] if name == "ddp" else [ROOT / "tests/helpers/sharded_run.py"]
    arguments = [*program, "train", "uvu-pretrain", *(f"--{key}={value}" for key, value in run_options.items())]
    launchers = [subprocess.Popen([*launch, f"--machine_rank={rank}", *arguments]) for rank in range(machine_count)]
    assert [launcher.wait(200) for launcher in launchers] == [0] * machine_count
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("recipe", "model"), [("lora", "uvu_dir"), ("uvu-pretrain", "warm_dir")])
@pytest.mark.slow
def test_dry_run_without_weights_matches_run_summary(tmp_path, capsys, request, data_file, recipe, model):
    model = request.getfixturevalue(model)
    weightless_dir = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--data", data_file, data_file, "--output_dir", tmp_path / "out", "--gradient_accumulation_steps", 3]
    assert main([*map(str, ["train", recipe, "--model", weightless_dir, *flags, "--dry-run"])]) == 0
    estimate = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "out").exists()
    assert main([*map(str, ["train", recipe, "--model", model, *flags])]) == 0
    summary = capsys.readouterr().err
    assert all(line in summary for line in estimate["summary"])
    assert estimate["parameters"] == sum(parameter.numel() for parameter in load_model(tmp_path / "out").parameters())


@pytest.mark.parametrize(("recipe", "model"), [("uvu-pretrain-paper", "uvu_dir"), ("haplovl-video-paper", "haplo_dir")])
def test_paper_recipes_train_tiny_model_on_mixed_rows(tmp_path, request, recipe, model):
    video = {**TEXT_ROW, "videos": [str(tiny.write_video(tmp_path / "a.mp4", 3))]}
    sources, model = (
        [create_dataset(4), tiny.write_rows(tmp_path / "a.jsonl", [video, TEXT_ROW])],
        request.getfixturevalue(model),
    )
    short_run_options = {"warmup_steps": 0, "dataloader_num_workers": 0}
    train(recipe, model=model, data=sources, output_dir=tmp_path / "out", **short_run_options, **QUIET)
    assert has_loss_decreased(model, tmp_path / "out", tiny.create_colour_rows(4))


@pytest.mark.slow
def test_dry_run_memory_estimate_is_close_to_measured_peak(tmp_path, stock_dir):
    options = {
        "model": stock_dir("idefics3"),
        "data": create_dataset(96),
        "per_device_train_batch_size": 96,
        "max_steps": 2,
    }
    estimate, peak = estimate_and_measure_memory("lora", output_dir=tmp_path / "out", **options)
    assert estimate == pytest.approx(peak, rel=0.25)
