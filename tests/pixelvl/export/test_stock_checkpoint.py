import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from pixelvl.building import make_uvu
from pixelvl.cli.main import main
from pixelvl.export import divergence
from pixelvl.export.stock_checkpoint import export_model
from pixelvl.hub import push_to_hub
from pixelvl.loading import load_model, load_processor
from pixelvl.training import train
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset

CHAT = tiny.create_conversation("First?", [tiny.create_image(150, 70)], "red") + tiny.create_conversation()


def assert_matches_stock_model(source, exported, model_type):
    assert not [path.name for path in exported.iterdir() if path.suffix == ".py" or path.is_dir()]
    assert not [name for name in load_file(exported / "model.safetensors") if "pixel" in name or "codebook" in name]
    assert "\\ufdd0" not in json.dumps(json.loads((exported / "tokenizer.json").read_bytes()))
    model = AutoModelForImageTextToText.from_pretrained(exported)
    assert model.config.model_type == model_type and not hasattr(model.config, "auto_map")
    expected = load_model(source)(**tiny.encode_conversations(load_processor(source), CHAT)).logits
    actual = model(**tiny.encode_conversations(AutoProcessor.from_pretrained(exported), CHAT)).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
def test_export_converts_adapter_on_imported_uvu_to_source_class(tmp_path, stock_dir, codebook_dir, kind, split):
    make_uvu(tmp_path / "uvu", from_vlm=stock_dir(kind), codebook=codebook_dir)
    options = {"do_image_splitting": split, "learning_rate": 0.01, "max_steps": 2, **QUIET}
    train("lora", model=tmp_path / "uvu", data=create_dataset(4), output_dir=tmp_path / "run", **options)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    assert_matches_stock_model(tmp_path / "run", tmp_path / "out", kind)
    assert "license: gemma" in (tmp_path / "out/README.md").read_text() and [*(tmp_path / "out").glob("LICENSE*")]


@pytest.mark.parametrize("name", ["imported", "imported-adapter"])
def test_export_accepts_uvu_imported_by_old_version(tmp_path, monkeypatch, name):
    shutil.unpack_archive(Path(__file__).parents[2] / "stored/0.2.0-imported.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert export_model(name, "out") < 1e-6
    assert_matches_stock_model(name, tmp_path / "out", "idefics3")


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_export_and_push_export_omit_pixel_head(tmp_path, stock_dir, codebook_dir, kind):
    options = {"codebook": str(codebook_dir), "learning_rate": 0.01, "max_steps": 2, **QUIET}
    train("uvu-pretrain", model=stock_dir(kind), data=create_dataset(4), output_dir=tmp_path / "run", **options)
    export_model(tmp_path / "run", tmp_path / "out")
    assert_matches_stock_model(tmp_path / "run", tmp_path / "out", kind)
    files = push_to_hub(tmp_path / "run", "ada/plain", export=True, dry_run=True).files
    assert "model.safetensors" in files and not [name for name in files if "adapter" in name or "/" in name]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("warm_dir", "HaploVL"),
        ("uvu_dir", "two backbones"),
        ({"max_tiles": 2}, "max_tiles"),
        ({"do_upscale": False}, "do_upscale"),
        ({"max_image_tokens": 9}, "max_image_tokens"),
        ({"keep_aspect_ratio": True}, "keep_aspect_ratio"),
        ({}, "pixel skip"),
    ],
)
def test_export_refuses_model_without_stock_equivalent(tmp_path, request, vlm_dir, change, reason):
    model = request.getfixturevalue(change) if isinstance(change, str) else tmp_path / "uvu"
    if isinstance(change, dict):
        make_uvu(model, from_vlm=vlm_dir, **change)
    if not change:
        train(
            "sft",
            model=model,
            data=create_dataset(4),
            output_dir=(model := tmp_path / "skip"),
            pixel_skip=True,
            max_steps=2,
            **QUIET,
        )
    with pytest.raises(InputError, match=f"{reason}.*pixelvl serve"):
        export_model(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_discards_result_with_large_divergence(tmp_path, monkeypatch, imported_dir):
    def load_corrupted_model(*args, **kwargs):
        (model := load(*args, **kwargs)).model.connector.modality_projection.proj.weight.data.neg_()
        return model

    load = divergence.load_pretrained
    monkeypatch.setattr(divergence, "load_pretrained", load_corrupted_model)
    with pytest.raises(InputError, match="has a KL divergence of"):
        export_model(imported_dir, tmp_path / "out")
    assert not (tmp_path / "out").exists()
