"""A save that fails or is killed leaves nothing that loads, and the same command then succeeds."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from pixelvl.cli.main import main
from pixelvl.outputs import write_directory_atomically
from pixelvl.training import train
from pixelvl.training.checkpointing.saving import TimedCheckpointCallback
from pixelvl_core.errors import InputError
from runs import QUIET, load_weights

resource = pytest.importorskip("resource")


@contextmanager
def simulate_full_disk(max_file_size):
    """Make writes beyond `max_file_size` bytes fail, in every library."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("command", ["init", "merge", "attach"])
@pytest.mark.parametrize("max_file_size", [3_000, 100_000])
def test_full_disk_is_reported_and_rerun_succeeds(
    command, max_file_size, vlm_dir, uvu_dir, codebook_dir, tuned_dirs, tmp_path, capsys
):
    arguments_by_command = {
        "init": ["init", "haplovl", "--from-vlm", vlm_dir],
        "merge": ["merge", tuned_dirs[1]],
        "attach": ["codebook", "attach", codebook_dir, uvu_dir],
    }
    arguments = [*map(str, arguments_by_command[command]), "--out", str(tmp_path / "模型 [1] مع")]
    with simulate_full_disk(max_file_size):
        status = main(arguments)
    assert status == 1 and "the disk or its quota is full" in capsys.readouterr().err and not os.listdir(tmp_path)
    assert main(arguments) == 0 and load_weights(arguments[-1])


@pytest.mark.slow
def test_training_resumes_after_full_disk(uvu_dir, data_file, tmp_path, monkeypatch):
    options = {"model": uvu_dir, "data": data_file, **QUIET, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    options["train_parts"] = ["language_model", "projector", "vision_tower"]
    train("sft", output_dir=tmp_path / "complete", **options)
    limit = simulate_full_disk((uvu_dir / "model.safetensors").stat().st_size + 1000)  # the optimizer state is larger
    with monkeypatch.context() as patch:
        patch.setattr(TimedCheckpointCallback, "on_save", lambda *args, **kwargs: limit.__enter__())
        try:
            with pytest.raises(InputError, match="checkpoint-2': the disk"):
                train("sft", output_dir=tmp_path / "out", **options)
        finally:
            limit.__exit__(None, None, None)
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["checkpoint-1"]
    train("sft", output_dir=tmp_path / "out", **options)
    torch.testing.assert_close(load_weights(tmp_path / "out"), load_weights(tmp_path / "complete"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("max_file_size", [100, 800, 5_000, 30_000])
def test_train_reports_full_disk_at_each_stage(max_file_size, uvu_dir, data_file, tmp_path):
    """The limits are exceeded by the run's record, by its metrics, by its plot and by its weights."""
    options = {"model": uvu_dir, "data": data_file, "max_steps": 4, "logging_steps": 1, **QUIET}
    with pytest.raises(InputError, match="the disk or its quota is full"), simulate_full_disk(max_file_size):
        train("lora", output_dir=tmp_path / "out", **options)
    train("lora", output_dir=tmp_path / "out", **options)
    assert load_weights(tmp_path / "out")


def test_other_errors_that_mention_disk_space_are_not_converted(tmp_path):
    with pytest.raises(FileNotFoundError), write_directory_atomically(tmp_path / "out"):
        (tmp_path / "No space left on device").read_text()


def test_rerun_removes_partial_output_of_killed_save(tmp_path):
    script = "import os, sys\nfrom pixelvl.outputs import write_directory_atomically\n"
    script += "with write_directory_atomically(sys.argv[1]) as directory:\n"
    script += "    (directory / 'partial').touch(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists() and any(tmp_path.glob("*/partial"))
    with write_directory_atomically(tmp_path / "out") as directory:
        (directory / "complete").touch()
        with pytest.raises(InputError, match="Another run"), write_directory_atomically(tmp_path / "out"):
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "complete"]
