import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import islice

import datasets
import pytest
import torch
from filelock import FileLock
from PIL import Image
from transformers import Trainer

import tiny
from fork_server import get_forking_python
from pixelvl.training import PixelSFTTrainer, train
from pixelvl_core.errors import InputError
from runs import TEXT_ROW, create_dataset, load_weights

RUN_OPTIONS = {"max_steps": 7, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "disable_tqdm": True}
RUN_OPTIONS |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
# Exits without cleanup, as under SIGKILL, just before the n-th call of a function.
KILL_SCRIPT = """
import os, sys, pkgutil
from pixelvl.cli.main import main
owner, name, calls = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], iter(range(int(sys.argv[3]) - 1))
original = getattr(owner, name)
setattr(owner, name, lambda *args, **kwargs: os._exit(9) if next(calls, None) is None else original(*args, **kwargs))
main(sys.argv[4:])
"""


def send_sigint_at_step(monkeypatch, step):
    original = Trainer.training_step

    def training_step(self, *args, **kwargs):
        if self.state.global_step == step - 1 and not self._checkpoint_callback.received_signal:
            os.kill(os.getpid(), signal.SIGINT)
        return original(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", training_step)


def read_metric(directory, name):
    entries = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return [(entry["step"], entry[name]) for entry in entries if name in entry]


@pytest.mark.parametrize(
    ("recipe", "model", "options"),
    [
        ("uvu-pretrain", "uvu_dir", {"lora_parts": ["language_model"], "lora_dropout": 0.3}),
        ("uvu-pretrain", "haplo_dir", {"pack_length": 200, "data_weights": [1, 1]}),
        ("lora", "warm_dir", {"streaming": True, "pack_length": 90, "lora_dropout": 0.3}),
        ("haplovl-distill", "haplo_dir", {"streaming": True, "dataloader_num_workers": 1}),
    ],
)
@pytest.mark.slow
def test_resume_after_sigint_matches_uninterrupted_run(tmp_path, monkeypatch, request, recipe, model, options):
    create_dataset(5).to_parquet(tmp_path / "images.parquet")
    sources = [tmp_path / "images.parquet", tiny.write_rows(tmp_path / "text.jsonl", [TEXT_ROW] * 2)]
    run_options = {"model": request.getfixturevalue(model), "data": sources, **RUN_OPTIONS, **options}
    train(recipe, output_dir=tmp_path / "uninterrupted", **run_options)
    output_dir = tmp_path / "out"
    for step in (3, 4):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            send_sigint_at_step(patch, step)
            train(recipe, output_dir=output_dir, **run_options)
        assert (output_dir / f"checkpoint-{step}").is_dir()
    train(recipe, output_dir=output_dir, **run_options)
    torch.testing.assert_close(load_weights(output_dir), load_weights(tmp_path / "uninterrupted"), atol=1e-7, rtol=0)
    assert read_metric(output_dir, "grad_norm") == read_metric(tmp_path / "uninterrupted", "grad_norm")
    assert not [path for path in output_dir.iterdir() if path.name.startswith((".", "unfinished"))]
    with pytest.raises(InputError, match="already exists"):
        train(recipe, output_dir=output_dir, **run_options)


@pytest.mark.slow
def test_resume_with_projector_dropout_matches_uninterrupted_run(tmp_path, stock_dir, data_file):
    """The resumed run misses the tower cache in the second epoch, where the uninterrupted one hits it."""
    options = {
        "model": stock_dir("qwen3_vl"),
        "data": data_file,
        **RUN_OPTIONS,
        "lora_dropout": 0.1,
        "save_total_limit": 4,
    }
    train("lora", output_dir=tmp_path / "uninterrupted", **options)
    checkpoint = tmp_path / "uninterrupted/checkpoint-4"
    train("lora", output_dir=tmp_path / "resumed", resume_from_checkpoint=str(checkpoint), **options)
    torch.testing.assert_close(
        load_weights(tmp_path / "resumed"), load_weights(tmp_path / "uninterrupted"), atol=1e-7, rtol=0
    )


@pytest.mark.slow
def test_resume_after_kill_during_save_matches_uninterrupted_run(tmp_path, uvu_dir, data_file):
    run_options = {"model": uvu_dir, "data": data_file, **RUN_OPTIONS, "save_total_limit": 1}
    train("uvu-pretrain", output_dir=tmp_path / "uninterrupted", **run_options)
    output_dir = tmp_path / "out"
    command = [
        "train",
        "uvu-pretrain",
        f"--output_dir={output_dir}",
        *(f"--{key}={value}" for key, value in run_options.items()),
    ]
    # Within the second checkpoint, and then between the final model's files.
    for kill_arguments, remaining_checkpoint in (
        (["torch", "save", "5"], "checkpoint-2"),
        (["pathlib:Path", "replace", "9"], "checkpoint-7"),
    ):
        process = subprocess.run(
            [get_forking_python(), "-c", KILL_SCRIPT, *kill_arguments, *command], capture_output=True
        )
        assert process.returncode == 9
        assert [path.name for path in output_dir.glob("checkpoint-*")] == [remaining_checkpoint]
        assert any(output_dir.glob(".partial-*/*")) and not (output_dir / "config.json").exists()
    train("uvu-pretrain", output_dir=output_dir, **run_options)
    torch.testing.assert_close(load_weights(output_dir), load_weights(tmp_path / "uninterrupted"), atol=1e-7, rtol=0)


def test_resume_requires_same_settings_data_and_free_lock(tmp_path, monkeypatch, uvu_dir):
    run_options = {"model": uvu_dir, "data": create_dataset(8), "output_dir": tmp_path, **RUN_OPTIONS}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        send_sigint_at_step(patch, 1)
        train("sft", **run_options)
    edited = tiny.create_colour_rows(8)
    edited[0]["messages"][0]["content"] = "What colour is it."
    for change, name in (
        ({"learning_rate": 0.5}, "learning_rate is 0.01, and not 0.5"),
        ({"data": datasets.Dataset.from_list(edited)}, "checksum"),
    ):
        with pytest.raises(InputError, match=name):
            train("sft", **run_options | change)
    with FileLock(tmp_path / ".partial-lock"), pytest.raises(InputError, match="Another run is writing"):
        train("sft", **run_options)
    train("sft", **run_options | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "save_steps": 5})
    assert (tmp_path / "checkpoint-5").is_dir()
    assert [step for step, _ in read_metric(tmp_path, "loss")] == list(range(1, 8))


@pytest.mark.parametrize("quantity", ["loss", "gradient"])
def test_non_finite_step_raises_and_keeps_last_checkpoint(tmp_path, monkeypatch, uvu_dir, quantity):
    original = PixelSFTTrainer.compute_loss

    def compute_loss(self, model, inputs, **kwargs):
        if self.state.global_step == 3 and quantity == "loss":
            model.lm_head.weight.data[0] = torch.nan
        loss = original(self, model, inputs, **kwargs)
        if self.state.global_step == 3:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    monkeypatch.setattr(PixelSFTTrainer, "compute_loss", compute_loss)
    with pytest.raises(InputError, match=f"The {quantity}.* at step 4"):
        train("sft", model=uvu_dir, data=create_dataset(8), output_dir=tmp_path, **RUN_OPTIONS, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path / "checkpoint-2").values())


@pytest.mark.slow
def test_save_minutes_saves_checkpoints_and_rotation_keeps_best(tmp_path, uvu_dir):
    run_options = {"model": uvu_dir, "data": create_dataset(8), **RUN_OPTIONS}
    train(
        "sft",
        output_dir=tmp_path / "a",
        **run_options | {"save_steps": 500, "save_minutes": 1e-9, "save_total_limit": 9},
    )
    assert len(list((tmp_path / "a").glob("checkpoint-*"))) == 7
    run_options |= {
        "eval_data": datasets.Dataset.from_list([TEXT_ROW]),
        "eval_steps": 2,
        "eval_on_start": False,
        "max_steps": 6,
    }
    train("sft", output_dir=tmp_path / "b", **run_options, load_best_model_at_end=True, save_total_limit=1)
    best = min(read_metric(tmp_path / "b", "eval_loss")[:3], key=lambda entry: entry[1])[0]
    torch.testing.assert_close(load_weights(tmp_path / "b"), load_weights(tmp_path / "b" / f"checkpoint-{best}"))


@pytest.mark.slow
def test_resume_from_checkpoint_uses_new_learning_rate(tmp_path, uvu_dir):
    run_options = {
        "model": uvu_dir,
        "data": create_dataset(8),
        **RUN_OPTIONS,
        "lr_scheduler_type": "constant",
        "save_total_limit": 9,
    }
    train("sft", output_dir=tmp_path / "a", **run_options)
    run_options |= {"learning_rate": 1e-5, "resume_from_checkpoint": tmp_path / "a" / "checkpoint-2"}
    train("sft", output_dir=tmp_path / "b", **run_options)
    assert [rate for _, rate in read_metric(tmp_path / "b", "learning_rate")] == pytest.approx([1e-2] * 2 + [1e-5] * 5)


@pytest.mark.slow
def test_sigterm_to_process_group_saves_checkpoint(tmp_path, uvu_dir, data_file):
    options = {
        "model": uvu_dir,
        "data": data_file,
        "output_dir": tmp_path / "out",
        "dataloader_num_workers": 2,
        **RUN_OPTIONS,
    }
    options |= {"streaming": True, "max_steps": 9999, "save_steps": 9999}
    command = [sys.executable, "-m", "pixelvl", "train", "sft", *(f"--{key}={value}" for key, value in options.items())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as job:
        next(islice((line for line in job.stderr if "grad_norm" in line), 4, None))
        os.killpg(job.pid, signal.SIGTERM)
        job.communicate(timeout=60)
    assert job.returncode == 130 and len(list(tmp_path.glob("out/checkpoint-*"))) == 1


@pytest.fixture
def interrupted_run(tmp_path, monkeypatch, uvu_dir, data_file):
    """Return the options of a run that was interrupted after saving checkpoint-2 and checkpoint-3."""
    run_options = {
        "model": shutil.copytree(uvu_dir, tmp_path / "base"),
        "data": data_file,
        "output_dir": tmp_path / "out",
    } | RUN_OPTIONS
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        send_sigint_at_step(patch, 3)
        train("lora", **run_options)
    return run_options


@pytest.mark.parametrize("passes_checkpoint", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [("base", "weights of .*base' have changed"), ("image", "images and videos of .*rows"), ("state", "optimizer.pt")],
)
@pytest.mark.slow
def test_resume_rejects_changed_base_changed_image_or_missing_optimizer(
    tmp_path, tuned_dirs, interrupted_run, passes_checkpoint, change, message
):
    checkpoint, image = tmp_path / "out/checkpoint-3", tmp_path / "rows-0-0.png"
    if change == "base":
        shutil.copy(tuned_dirs[0] / "model.safetensors", tmp_path / "base")
    elif change == "image":
        tiny.create_image(*Image.open(image).size).save(image)
    else:
        (checkpoint / "optimizer.pt").unlink()
    run_options = interrupted_run | ({"resume_from_checkpoint": checkpoint} if passes_checkpoint else {})
    with pytest.raises(InputError, match=message):
        train("lora", **run_options)
    if passes_checkpoint and change == "image":
        train("lora", **run_options, allow_changed_data=True)
        assert read_metric(tmp_path / "out", "loss")[-1][0] == 7


@pytest.mark.parametrize(
    "name", ["adapter_model.safetensors", "optimizer.pt", "trainer_state.json", "unfinished_run.json"]
)
@pytest.mark.slow
def test_resume_falls_back_from_truncated_checkpoint(tmp_path, caplog, interrupted_run, name):
    file = tmp_path / "out/checkpoint-3" / name
    file.write_bytes(file.read_bytes()[:-20])
    train("lora", **interrupted_run)
    assert f"checkpoint-3' is damaged: {name}" in caplog.text
    train("lora", **interrupted_run | {"output_dir": tmp_path / "uninterrupted"})
    torch.testing.assert_close(
        load_weights(tmp_path / "out"), load_weights(tmp_path / "uninterrupted"), atol=1e-7, rtol=0
    )


@pytest.mark.slow
def test_resume_from_final_checkpoint_takes_no_step_and_overwrites_nothing(tmp_path, uvu_dir):
    run_options = {"model": uvu_dir, "data": create_dataset(8), **RUN_OPTIONS, "lr_scheduler_type": "constant"}
    train("sft", output_dir=tmp_path / "a", **run_options)
    run_options["resume_from_checkpoint"] = tmp_path / "a/checkpoint-7"
    assert "train_loss" not in train("sft", output_dir=tmp_path / "b", **run_options)
    torch.testing.assert_close(load_weights(tmp_path / "b"), load_weights(tmp_path / "a"), atol=0, rtol=0)
    with pytest.raises(InputError, match="another model's"):
        train("sft", output_dir=tmp_path / "c", **run_options | {"model": tmp_path / "b"})
    with pytest.raises(InputError, match="already exists"):
        train("sft", output_dir=tmp_path / "a/checkpoint-7", **run_options)
    with pytest.raises(InputError, match="contains a finished model"):
        train("sft", output_dir=tmp_path / "a", **run_options)
