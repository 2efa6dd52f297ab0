"""Recipe syntax, lists of rows, trackers and loader workers."""

import json
import subprocess
import sys

import pytest
import torch
from transformers.integrations import integration_utils

import tiny
from pixelvl.cli.main import main
from pixelvl.training import train
from pixelvl.utils.recipe_files import read_recipe, write_recipe
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset, load_weights


@pytest.mark.parametrize(
    ("scalar", "expected"),
    [
        ("010", 10),
        ("-08", -8),
        ("200_000", 200000),
        ("0o10", 8),
        ("0x10", 16),
        ("1e-4", 0.0001),
        (".5", 0.5),
        ("1:30", "1:30"),
        ("1:30.5", "1:30.5"),
        ("2026_01", "2026_01"),
        ("0b11", "0b11"),
        ("2026-01-08", "2026-01-08"),
        ("'010'", "010"),
        ("no", False),
        ("~", None),
    ],
)
def test_read_recipe_parses_scalars(tmp_path, scalar, expected):
    (tmp_path / "recipe.yaml").write_text(f"value: {scalar}\n")
    actual = read_recipe(tmp_path / "recipe.yaml")["value"]
    assert actual == expected and type(actual) is type(expected)


def test_write_recipe_round_trips_numeric_strings(tmp_path):
    settings = {"names": ["089", "1e3", "0o7", "1:30", "no", "2026-01-08"], "numbers": [1e-5, 10, -0.5, 1e20]}
    write_recipe(tmp_path / "recipe.yaml", settings)
    assert read_recipe(tmp_path / "recipe.yaml") == settings


@pytest.mark.parametrize("text", ["\nseed: 1\n'seed': 2\n", "lora:\n  seed: 1\n  seed: 2\n"])
def test_read_recipe_refuses_duplicate_key(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match="'seed' occurs twice, on lines 2 and 3"):
        read_recipe(tmp_path / "recipe.yaml")


def test_read_recipe_allows_overriding_merged_key(tmp_path):
    (tmp_path / "recipe.yaml").write_text("uvu: &shared {seed: 1, lora_r: 2}\nstock: {<<: *shared, seed: 3}\n")
    assert read_recipe(tmp_path / "recipe.yaml")["stock"] == {"seed": 3, "lora_r": 2}


def test_train_parses_recipe_numbers_like_flags(tmp_path, uvu_dir, data_file):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("seed: 010\nmax_length: 1_000\nrun_name: 1:30\nmax_steps: 1\n")
    train(recipe, model=uvu_dir, data=data_file, output_dir=tmp_path / "out", **QUIET)
    saved = read_recipe(tmp_path / "out/recipe.yaml")
    assert (saved["seed"], saved["max_length"], saved["run_name"]) == (10, 1000, "1:30")
    recipe.write_text("max_steps: 1:30\n")
    with pytest.raises(InputError, match=r"^max_steps is '1:30': invalid int value: '1:30'\. Correct it\.$"):
        train(recipe, model=uvu_dir, data=data_file, output_dir=tmp_path / "other")


def test_train_on_row_list_matches_dataset(tmp_path, uvu_dir):
    options = {"model": uvu_dir, "max_steps": 2, "learning_rate": 0.01, **QUIET}
    expected = train(
        "lora", data=create_dataset(4), eval_data=create_dataset(2, 1), output_dir=tmp_path / "dataset", **options
    )
    row_lists = {"data": tiny.create_colour_rows(4), "eval_data": tiny.create_colour_rows(2, 1)}
    actual = train("lora", output_dir=tmp_path / "list", **row_lists, **options)
    assert actual["eval_loss"] == expected["eval_loss"]
    torch.testing.assert_close(load_weights(tmp_path / "list"), load_weights(tmp_path / "dataset"), atol=0, rtol=0)


def test_train_reads_row_list_with_mixed_schemas(tmp_path, uvu_dir, data_file, capsys):
    row_list = [{"prompt": "Hi", "completion": "Hello"}, *tiny.create_colour_rows(2)]
    train("lora", model=uvu_dir, data=[row_list, data_file], output_dir=tmp_path / "out", max_steps=1, **QUIET)
    assert "11 rows with 10 images" in capsys.readouterr().err


@pytest.mark.parametrize("data", [[], [[]], {"prompt": "Hi"}, [{"prompt": "Hi"}, "rows.jsonl"], 3])
def test_train_refuses_invalid_data(tmp_path, uvu_dir, data):
    with pytest.raises(InputError, match=r"^data (is an empty list|has a source of type)"):
        train("lora", model=uvu_dir, data=data, output_dir=tmp_path / "out")


@pytest.mark.parametrize(("tracker", "expected"), [("wandb", "pip install wandb"), ("wand", "unknown tracker 'wand'")])
def test_unavailable_tracker_gives_one_line_error(tmp_path, monkeypatch, capsys, uvu_dir, data_file, tracker, expected):
    monkeypatch.setattr(integration_utils, "is_wandb_available", lambda: False)
    arguments = [f"--model={uvu_dir}", f"--data={data_file}", f"--out={tmp_path / 'out'}", f"--report_to={tracker}"]
    assert main(["train", "lora", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line and not (tmp_path / "out").exists()


UNGUARDED_SCRIPT = """
import json, multiprocessing, os, sys
from pixelvl.training import train
from pixelvl.data.data_loader import CollatedBatches

collate = CollatedBatches.__getitem__

def record_pid_and_collate(self, key):
    with open(f"{output_dir}.pids", "a") as file:
        print(os.getpid(), file=file)
    return collate(self, key)

CollatedBatches.__getitem__ = record_pid_and_collate
for output_dir, options in json.loads(sys.argv[1]).items():
    train("lora", output_dir=output_dir, **options)
    assert not multiprocessing.active_children()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_script_without_main_guard_keeps_workers_across_epochs(tmp_path, uvu_dir, data_file):
    options = {"model": str(uvu_dir), "data": str(data_file), "max_steps": 5, **QUIET}  # stops within the third epoch
    runs = {
        "no_workers": options,
        "persistent": options | {"dataloader_num_workers": 2},
        "restarted": options | {"dataloader_num_workers": 2, "dataloader_persistent_workers": False},
    }
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "script.py", json.dumps(runs)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    process_counts = {name: len(set((tmp_path / f"{name}.pids").read_text().split())) for name in runs}
    assert process_counts == {"no_workers": 1, "persistent": 2, "restarted": 6}
    for name in ("persistent", "restarted"):
        torch.testing.assert_close(
            load_weights(tmp_path / name), load_weights(tmp_path / "no_workers"), atol=1e-6, rtol=0
        )
