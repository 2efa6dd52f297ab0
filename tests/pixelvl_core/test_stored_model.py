import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText

from pixelvl.cli.main import main
from pixelvl.loading import load_model
from pixelvl_core.errors import InputError


@pytest.fixture(params=["uvu", "haplovl", "codebook", "adapter"])
def checkpoint(request, tmp_path, uvu_dir, haplo_dir, codebook_dir, tuned_dirs):
    """Return the weights file of a copied checkpoint, and the functions that can load it."""
    source = {"uvu": uvu_dir, "haplovl": haplo_dir, "codebook": codebook_dir, "adapter": tuned_dirs[1]}[request.param]
    file = next(shutil.copytree(source, tmp_path / "copy").glob("*.safetensors"))
    auto_class = AutoModel if request.param == "codebook" else AutoModelForImageTextToText
    loaders = [auto_class.from_pretrained]
    if request.param != "codebook":
        loaders.append(load_model)
    return file, loaders


def test_loading_rejects_checkpoint_with_missing_weight(checkpoint):
    file, loaders = checkpoint
    tensors = load_file(file)
    del tensors[max(tensors)]
    save_file(tensors, file.with_name("new"))
    file.with_name("new").replace(file)
    for load in loaders:
        with pytest.raises(InputError, match="copy' lacks"):
            load(file.parent)


def test_loading_never_unpickles_weights(checkpoint, monkeypatch):
    file, loaders = checkpoint
    torch.save(load_file(file), file.with_name("adapter_model.bin" if "adapter" in file.name else "pytorch_model.bin"))
    file.unlink()
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    for load in loaders:
        with pytest.raises((InputError, OSError), match="safetensors"):
            load(file.parent)


@pytest.mark.parametrize("corruption", ["truncated", "lfs_pointer", "shape", "config", "base"])
def test_cli_reports_corrupt_checkpoint_in_one_line(uvu_dir, tuned_dirs, tmp_path, capsys, corruption):
    directory = shutil.copytree(tuned_dirs[1] if corruption == "base" else uvu_dir, tmp_path / "copy")
    weights = next(directory.glob("*.safetensors"))
    config = directory / ("adapter_config.json" if corruption == "base" else "config.json")
    if corruption in ("truncated", "lfs_pointer"):
        weights.write_bytes(weights.read_bytes()[:5000] if corruption == "truncated" else b"version git-lfs\n")
    changes = {"shape": {"merge_size": 3}, "base": {"base_model_name_or_path": str(tmp_path / "gone")}}
    config_text = json.dumps(json.loads(config.read_text()) | changes.get(corruption, {}))
    config.write_text(config_text[:50] if corruption == "config" else config_text)
    assert main(["chat", str(directory), "--prompt", "Hi"]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    causes = {"shape": "other shapes", "config": "config.json", "base": "needs its base model"}
    assert line.startswith("error: ") and str(directory) in line and causes.get(corruption, "download it again") in line
