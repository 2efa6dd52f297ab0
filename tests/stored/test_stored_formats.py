"""Each archive holds artifacts as a past version saved them, and that version's outputs. None is ever rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pixelvl.hub import push_to_hub
from pixelvl.training import train
from runs import QUIET, create_dataset, get_changed_parts, load_weights
from stored_outputs import compute_outputs


@pytest.mark.parametrize(
    ("archive", "names"),
    [
        ("0.1.0", {"codebook", "uvu", "adapter"}),
        ("0.2.0", {"codebook", "uvu", "adapter", "haplovl", "warm"}),
        ("0.2.0-imported", {"imported", "imported-adapter"}),
        ("0.3.0", {"uvu", "adapter", "warm", "imported", "imported-adapter"}),
    ],
)
def test_what_a_past_version_saved_gives_the_same_outputs(tmp_path, monkeypatch, archive, names):
    shutil.unpack_archive(Path(__file__).with_name(f"{archive}.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    assert expected.keys() == names
    for name in names:
        assert compute_outputs(name) == {
            key: pytest.approx(value, abs=1e-3) for key, value in expected[name].items()
        }, name
        assert "model.safetensors" in push_to_hub(name, "ada/old", merge="adapter" in name, dry_run=True).files


@pytest.mark.parametrize("name", ["imported", "imported-adapter"])
def test_an_old_model_trains_on_with_its_own_head(tmp_path, monkeypatch, name):
    shutil.unpack_archive(Path(__file__).with_name("0.2.0-imported.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    train("uvu-pretrain", model=name, data=create_dataset(8), output_dir="out", calibration_rows=0, **QUIET)
    old, new = load_weights(name), load_weights("out")
    assert get_changed_parts(old, new) == {"language_model", "pixel_head", "pixel_skip"}
    torch.testing.assert_close(new["pixel_head.weight"], old["pixel_head.weight"], atol=1e-3, rtol=0)
    assert json.loads(Path("out/config.json").read_text())["format_version"] == 2
