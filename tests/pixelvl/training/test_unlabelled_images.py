import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText

import tiny
from isolated_environment import run_script
from pixelvl.cli.main import main
from pixelvl.data.anchor_prompts import LONG_PROMPT, add_anchor_prompt
from pixelvl.data.sources import open_rows
from pixelvl.hub import push_to_hub
from pixelvl.loading import load_codebook, load_model, load_processor
from pixelvl.models.tower_cache import TowerCache
from pixelvl.training import PixelSFTConfig, PixelSFTTrainer, train
from pixelvl.training.pixel_supervision import codebook as run_codebook
from pixelvl_core.errors import InputError
from runs import QUIET, TEXT_ROW, check_batching_invariance, create_dataset, get_changed_parts, load_weights


def write_photos(directory, count, seed=0):
    """Write images of nearly uniform colour, in which each patch predicts the next."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.integers(20, 235, 3) + rng.integers(-15, 15, (64, 64, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    return directory


@pytest.fixture(params=["imported_dir", "warm_dir"])
def model_dir(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def photos(tmp_path):
    return {"data": write_photos(tmp_path / "photos", 48), "eval_data": write_photos(tmp_path / "other", 8, seed=1)}


@pytest.mark.slow
def test_pretraining_on_image_directory_beats_frequency_baseline(tmp_path, capsys, imported_dir, photos):
    flags = [f"--{name}={value}" for name, value in photos.items()]
    output_dir = tmp_path / "out"
    assert (
        main(["train", "uvu-pretrain", f"--model={imported_dir}", f"--out={output_dir}", "--max_steps=60", *flags]) == 0
    )
    printed = capsys.readouterr()
    metrics = json.loads(printed.out)
    gain = metrics["eval_frequency_loss"] - metrics["eval_image_loss"]
    assert gain > 0.5 and f"{gain:.2f} nats below" in printed.err and "has not learned" not in printed.err
    assert f"answers is {metrics['eval_drift']:.3f} nats per token" in printed.err
    assert load_model(output_dir).codebook.fingerprint == load_codebook(output_dir / "codebook").fingerprint
    assert load_model(output_dir).model.pixel_skip.weight.any()


@pytest.mark.slow
def test_summary_warns_when_image_loss_is_at_baseline(tmp_path, capsys, warm_dir, photos):
    train("uvu-pretrain", model=warm_dir, output_dir=tmp_path / "out", max_steps=1, pixel_skip=False, **photos, **QUIET)
    assert (
        "has not learned to predict patches. Train on more images" in (log := capsys.readouterr().err)
        and "--pixel_skip true" in log
    )


@pytest.mark.slow
def test_anchor_reduces_drift_and_drift_matches_reference_kl(tmp_path, model_dir, photos):
    run_options = {"model": model_dir, "max_steps": 24, "learning_rate": 1e-3, **photos, **QUIET}
    anchored, unanchored = (
        train("uvu-pretrain", output_dir=tmp_path / str(n), anchor_weight=n, **run_options) for n in (5, 0)
    )
    assert anchored["eval_drift"] < unanchored["eval_drift"] / 3

    source, model = load_model(model_dir).double(), load_model(tmp_path / "0").double()
    processor, divergences = load_processor(model_dir), []
    for file in photos["eval_data"].iterdir():
        message = add_anchor_prompt([{"role": "user", "content": [{"type": "image", "image": file}]}], 42, 0)[0]
        inputs = tiny.encode_conversations(
            processor, [tiny.create_conversation(message["content"][1]["text"], [Image.open(file)])]
        )
        start = inputs.pop("attention_mask").shape[1]
        inputs["input_ids"] = source.generate(**inputs, max_new_tokens=16, do_sample=False)
        source_log_probs, log_probs = (
            network(**inputs).logits[0, start - 1 : -1].log_softmax(1) for network in (source, model)
        )
        divergences += (source_log_probs.exp() * (source_log_probs - log_probs)).sum(1).tolist()
    assert unanchored["eval_drift"] == pytest.approx(np.mean(divergences), rel=1e-3)


def test_eval_drift_covers_labelled_conversations(tmp_path, warm_dir, photos):
    run_options = {"data": photos["data"], "eval_data": create_dataset(1), "max_steps": 4, "learning_rate": 1e-2}
    drift = train("uvu-pretrain", model=warm_dir, output_dir=tmp_path / "out", **run_options, **QUIET)["eval_drift"]
    processor, images = load_processor(warm_dir), create_dataset(1)[0]["images"]
    start = tiny.encode_conversations(processor, [tiny.create_conversation(images=images)])["input_ids"].shape[1]
    inputs = tiny.encode_conversations(processor, [tiny.create_conversation(images=images, answer="red")], prompt=False)
    source_log_probs, log_probs = (
        load_model(path)(**inputs).logits[0, start - 1 : -2].log_softmax(1) for path in (warm_dir, tmp_path / "out")
    )
    assert drift == pytest.approx(
        (source_log_probs.exp() * (source_log_probs - log_probs)).sum(1).mean().item(), rel=1e-3
    )


def test_anchor_prompts_vary_by_image_and_epoch_within_length_bound(tmp_path):
    def get_prompt(name, epoch):
        row = [{"role": "user", "content": [{"type": "image", "image": tmp_path / name}]}]
        return add_anchor_prompt(row, 0, epoch)[0]["content"][1]["text"]

    for prompts in ({get_prompt(f"{n}.png", 0) for n in range(200)}, {get_prompt("0.png", n) for n in range(200)}):
        assert len(prompts) > 50 and max(map(len, prompts)) < len(LONG_PROMPT)


@pytest.mark.slow
def test_mixed_data_update_is_independent_of_accumulation_and_world_size(tmp_path, model_dir):
    unlabelled_rows = [
        {"images": row["images"] * (1 + index % 2)} for index, row in enumerate(tiny.create_colour_rows(4, seed=1))
    ]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*unlabelled_rows, *tiny.create_colour_rows(2), TEXT_ROW])
    train("uvu-pretrain", model=model_dir, data=file, output_dir=tmp_path / "start", max_steps=1, **QUIET)
    assert check_batching_invariance("uvu-pretrain", tmp_path / "start", file, tmp_path) == {
        "language_model",
        "pixel_head",
        "pixel_skip",
    }


@pytest.mark.parametrize("options", [{}, {"lora_r": 4, "streaming": True, "pack_length": 400}])
@pytest.mark.slow
def test_resumed_run_keeps_anchor_source_and_codebook(tmp_path, imported_dir, photos, options):
    run_options = {
        "model": imported_dir,
        "data": photos["data"],
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-2,
        **options,
    }
    train("uvu-pretrain", output_dir=tmp_path / "a", **run_options)
    run_options["resume_from_checkpoint"] = tmp_path / "a/checkpoint-2"
    train("uvu-pretrain", output_dir=tmp_path / "b", **run_options)
    torch.testing.assert_close(load_weights(tmp_path / "b"), load_weights(tmp_path / "a"), atol=1e-6, rtol=0)
    shutil.rmtree(tmp_path / "a/codebook")
    with pytest.raises(InputError, match="trained with another codebook"):
        train("uvu-pretrain", output_dir=tmp_path / "c", **run_options, seed=1)


@pytest.mark.slow
def test_adapter_stores_codebook_pixel_head_and_pixel_skip(
    tmp_path, imported_dir, codebook_dir, photos, isolated_python
):
    args = PixelSFTConfig(
        tmp_path / "out", pixel_supervision=True, lora_r=2, codebook=str(codebook_dir), max_steps=4, **QUIET
    )
    trainer = PixelSFTTrainer(
        str(imported_dir), args, train_dataset=[{"image": file} for file in photos["data"].iterdir()]
    )
    trainer.train()
    trainer.save_model()
    inputs = tiny.encode_conversations(
        trainer.processing_class, [tiny.create_conversation(images=[tiny.create_image()])]
    )

    def compute_outputs(model):
        return [model.eval()(**inputs).logits, *model.iter_code_probabilities(**inputs)]

    assert main(["merge", str(tmp_path / "out"), "--out", str(tmp_path / "merged")]) == 0
    from_pretrained = AutoModelForImageTextToText.from_pretrained
    for model in (
        load_model(tmp_path / "out"),
        from_pretrained(tmp_path / "out"),
        from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(compute_outputs(model), compute_outputs(trainer.model), atol=1e-4, rtol=1e-4)
    script = (
        "import sys, transformers as t; model = t.AutoModelForImageTextToText.from_pretrained(sys.argv[1], "
        "trust_remote_code=True); print(model.codebook.fingerprint, bool(model.model.pixel_skip.weight.any()))"
    )
    printed = run_script(isolated_python, script, tmp_path / "out", cwd=tmp_path)
    assert printed.split()[-2:] == [load_codebook(codebook_dir).fingerprint, "True"]
    assert "model.safetensors" in push_to_hub(tmp_path / "out", "ada/merged", merge=True, dry_run=True).files

    train("lora", model=tmp_path / "out", data=create_dataset(4), output_dir=tmp_path / "tuned", **QUIET)
    assert get_changed_parts(load_weights(tmp_path / "out"), load_weights(tmp_path / "tuned")) == {
        "language_model",
        "projector",
    }


@pytest.mark.parametrize(
    ("recipe", "options", "parts"),
    [
        ("uvu-pretrain", {"lora_parts": ["vision_tower"]}, {"vision_tower", "language_model"}),
        (
            "uvu-pretrain-paper",
            {"dataloader_num_workers": 0, "pack_length": 400},
            {"vision_tower", "projector", "language_model"},
        ),
        ("sft", {"train_parts": None}, {"vision_tower", "projector", "language_model"}),
        ("lora", {"pixel_skip": True}, {"projector", "language_model", "pixel_skip"}),
    ],
)
@pytest.mark.slow
def test_pixel_skip_trains_only_with_frozen_tower_or_explicit_flag(tmp_path, imported_dir, recipe, options, parts):
    train(recipe, model=imported_dir, data=create_dataset(8), output_dir=tmp_path, max_steps=3, **options, **QUIET)
    assert get_changed_parts(load_weights(imported_dir), load_weights(tmp_path)) == parts
    assert (load_model(tmp_path).config.pixel_head_type == "structured") == (recipe == "uvu-pretrain")


def test_changing_pixel_head_type_requires_new_head(tmp_path, uvu_dir):
    run_options = {
        "model": uvu_dir,
        "data": create_dataset(4),
        "output_dir": tmp_path,
        "pixel_head_type": "structured",
        **QUIET,
    }
    with pytest.raises(InputError, match="--new-head"):
        train("uvu-pretrain", **run_options)
    train("uvu-pretrain", **run_options, new_head=True, lora_r=2)
    assert load_model(tmp_path).config.pixel_head_type == "structured"


def test_tower_cache_preserves_logits_of_warm_start_with_zero_gates(tmp_path, warm_dir):
    model = load_model(warm_dir).requires_grad_(False)
    model.model.pixel_skip.weight.normal_()
    inputs = tiny.encode_conversations(
        load_processor(warm_dir),
        [tiny.create_conversation(images=[tiny.create_image()], videos=[tiny.create_frames(2)])],
    )
    expected = model(**inputs).logits
    with model.model.reuse_tower_features(TowerCache()):
        torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    assert model.model.has_frozen_tower
    model.model.pre_decoder.layers[1].fusion_gate.weight[3] = 0.1
    assert not model.model.has_frozen_tower


def test_unlabelled_images_require_pixel_supervision_and_unread_fields_are_listed(
    tmp_path, capsys, imported_dir, photos
):
    run_options = {"model": imported_dir, "output_dir": tmp_path / "out"}
    with pytest.raises(InputError, match="Only `uvu-pretrain` takes images alone"):
        train("sft", data=photos["data"], **run_options)
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"images": [tiny.create_image()], "frage": "Was ist das?"}])
    train("uvu-pretrain", data=file, max_steps=1, **run_options, **QUIET)
    assert "Not read: frage" in capsys.readouterr().err
    write_photos(tmp_path / "splits/train", 3), write_photos(tmp_path / "splits/test", 2)
    assert main(["data", "check", str(tmp_path / "splits")]) == 0
    assert "3 row(s) are images without text" in capsys.readouterr().out


@pytest.mark.parametrize(("targets", "skip"), [(r".*language_model.*q_proj", True), (["q_proj"], False), (None, True)])
def test_pixel_skip_trains_if_caller_freezes_tower(tmp_path, imported_dir, targets, skip):
    (model := load_model(imported_dir)).model.vision_tower.requires_grad_(False)
    args, config = (
        PixelSFTConfig(tmp_path, pixel_supervision=True, **QUIET),
        targets and LoraConfig(target_modules=targets),
    )
    PixelSFTTrainer(model, args, train_dataset=create_dataset(4), peft_config=config)
    assert model.model.pixel_skip.weight.requires_grad == skip


def test_fitted_codebook_covers_all_sources_and_is_not_reused(tmp_path, monkeypatch, imported_dir):
    monkeypatch.setattr(run_codebook, "_MAX_VIEWS", 16)
    for name in ("red", "blue"):
        (tmp_path / name).mkdir()
        for index in range(8):
            Image.blend(Image.new("RGB", (64, 64), name), tiny.create_image(64, 64, index), 0.2).save(
                tmp_path / name / f"{index}.png"
            )
    run_options = {"data": [tmp_path / "red", tmp_path / "blue"], "max_steps": 1, "do_image_splitting": True, **QUIET}
    train("uvu-pretrain", model=imported_dir, output_dir=tmp_path / "out", **run_options)
    assert {*load_codebook(tmp_path / "out/codebook").codewords.float().mean((1, 2)).argmax(1).tolist()} == {0, 2}
    with pytest.raises(InputError, match="another run's codebook"):
        PixelSFTTrainer(
            str(imported_dir), PixelSFTConfig(tmp_path / "out", pixel_supervision=True), train_dataset=create_dataset(4)
        )


@pytest.mark.parametrize(("subdirectories", "count"), [(["bus", "train"], 4), (["", "val"], 2), (["train", "val"], 2)])
def test_open_rows_distinguishes_split_directories_from_classes(tmp_path, subdirectories, count):
    for name in subdirectories:
        write_photos(tmp_path / "photos" / name, 2)
    assert len(open_rows(tmp_path / "photos").rows) == count
