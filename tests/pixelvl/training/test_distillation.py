import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

import tiny
from pixelvl.loading import load_model, load_processor
from pixelvl.training import train
from pixelvl.training.distillation import load_student
from pixelvl.training.distillation.interleaving import InterleavedSource
from pixelvl.training.distillation.student import compute_current_token_loss, compute_feature_loss, compute_vision_loss
from pixelvl.training.distillation.teacher import Teacher
from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import from_patches
from runs import QUIET, TEXT_ROW, check_batching_invariance, create_dataset, get_changed_parts, load_weights

HEADS_FILE_NAME = "distillation_heads.safetensors"


def test_distillation_losses_match_closed_form_values():
    states, targets = torch.tensor([[3.0, 4.0], [0.0, 2.0]]), torch.tensor([[3.0, 0.0], [0.0, -1.0]])
    assert compute_vision_loss(states, targets).tolist() == pytest.approx([1 - 0.6, 1 + 1])
    assert compute_feature_loss(states, targets).tolist() == pytest.approx([1 + 4 - 0.6, 1 + 3 + 1])
    # At tau = 2 the logits are (1.5, 2, 0) and (0, 1, 0).
    embeddings, tau = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]]), torch.tensor(math.log(2), requires_grad=True)
    losses, correct = compute_current_token_loss(states, torch.tensor([0, 1]), embeddings, tau)
    assert losses.tolist() == pytest.approx([math.log(1 + math.exp(0.5) + math.exp(-1.5)), math.log(1 + 2 / math.e)])
    assert correct.tolist() == [False, True]
    assert torch.autograd.grad(losses[1], tau)[0].item() == pytest.approx(2 / (math.e + 2))


def test_teacher_features_match_patch_order_of_tiled_image(haplo_dir, vit_dir):
    processor, student = load_processor(haplo_dir), load_student(haplo_dir)
    inputs = processor(tiny.create_image(128, 96), "<image>", return_tensors="pt")
    canvas, vit = from_patches(inputs["pixel_values"].view(8, 8, 16, 16, 3)), AutoModel.from_pretrained(vit_dir)
    tiles = [
        [vit.vision_model(tile[None])[0].view(4, 4, -1) for tile in row.split(64, 2)] for row in canvas.split(64, 1)
    ]
    expected = torch.cat([torch.cat(row, 1) for row in tiles])[1:7].flatten(0, 1)
    actual = Teacher(vit_dir, student, processor.image_processor)(inputs)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert student.find_patch_indices(inputs).tolist() == [9 * row + column for row in range(6) for column in range(8)]


def test_load_student_does_not_read_language_model_blocks(tmp_path, haplo_dir):
    shutil.copytree(haplo_dir, tmp_path, dirs_exist_ok=True)
    stored = load_file(haplo_dir / "model.safetensors")
    remaining = {name: tensor for name, tensor in stored.items() if "language_model.layers" not in name}
    save_file(remaining, tmp_path / "model.safetensors")
    assert len(remaining) < len(stored)
    assert load_student(tmp_path).state_dict().keys() == load_student(haplo_dir).state_dict().keys()


def test_save_full_model_keeps_small_updates_in_bfloat16(tmp_path, haplo_dir):
    """An update of a quarter of the bfloat16 spacing would be lost by rounding to the nearest value."""
    source = shutil.copytree(haplo_dir, tmp_path / "source")
    stored = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    save_file(stored, source / "model.safetensors")
    student, spacing = load_student(source, dtype="float32"), 2**-7
    for parameter in student.model.pre_decoder.parameters():
        parameter.data.fill_(1 + spacing / 4)
    (tmp_path / "saved").mkdir()
    student.save_full_model(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    values = torch.cat([tensor.flatten() for name, tensor in saved.items() if ".pre_decoder." in name])
    assert values.dtype == torch.bfloat16 and set(values.tolist()) == {1, 1 + spacing}
    assert (values > 1).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert all(torch.equal(saved[name], stored[name]) for name in stored if ".language_model." in name)


def test_interleaved_source_covers_both_orders_with_and_without_media():
    source = InterleavedSource(
        [{"messages": tiny.create_conversation(str(n), [f"{n}.png"], "Yes")} for n in range(50)], seed=0
    )
    combinations = set()
    for epoch in range(30):
        assert source.fetch(7, epoch) == source.fetch(7, epoch)
        first, _, second, _ = source.fetch(7, epoch)["messages"]
        is_row_first = first["content"][-1]["text"] == "7"
        combinations.add((is_row_first, len((second if is_row_first else first)["content"])))
    assert combinations == {(True, 1), (True, 2), (False, 1), (False, 2)}


@pytest.mark.slow
def test_distillation_lowers_eval_loss_and_updates_only_student_parts(tmp_path, haplo_dir):
    run_options = {
        "data": create_dataset(16),
        "eval_data": create_dataset(8, seed=1),
        "learning_rate": 3e-3,
        "num_train_epochs": 10,
        **QUIET,
    }
    last = train("haplovl-distill", model=haplo_dir, output_dir=tmp_path / "a", **run_options)
    first = json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[0])
    assert 1 - last["eval_teacher_cosine"] < (1 - first["eval_teacher_cosine"]) / 2
    assert last["eval_current_token_accuracy"] == 1 > first["eval_current_token_accuracy"]
    assert last["eval_temperature"] < first["eval_temperature"] == 1
    terms = ("eval_vision_loss", "eval_feature_loss", "eval_current_token_loss")
    assert last["eval_loss"] == pytest.approx(sum(last[name] for name in terms))
    assert get_changed_parts(load_weights(haplo_dir), load_weights(tmp_path / "a")) == {"pre_decoder", "connector"}
    assert load_model(tmp_path / "a").generation_config == load_model(haplo_dir).generation_config

    # A second run starts from the saved weights and heads, and its loss is independent of the batch size.
    run_options |= {
        "learning_rate": 0,
        "max_steps": 1,
        "per_device_eval_batch_size": 3,
        "activation_checkpointing": True,
    }
    reloaded_metrics = train("haplovl-distill", model=tmp_path / "a", output_dir=tmp_path / "b", **run_options)
    assert reloaded_metrics["eval_loss"] == pytest.approx(last["eval_loss"], rel=1e-5)


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(tmp_path, haplo_dir):
    run_options = {
        "model": haplo_dir,
        "data": create_dataset(8),
        "learning_rate": 1e-2,
        **QUIET,
        "save_strategy": "steps",
        "save_steps": 3,
    }
    train("haplovl-distill", output_dir=tmp_path, **run_options)
    uninterrupted = {
        name: tensor.clone()
        for name, tensor in (load_weights(tmp_path) | load_file(tmp_path / HEADS_FILE_NAME)).items()
    }
    (tmp_path / "model.safetensors").unlink()
    train("haplovl-distill", output_dir=tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-3"), **run_options)
    torch.testing.assert_close(
        load_weights(tmp_path) | load_file(tmp_path / HEADS_FILE_NAME), uninterrupted, atol=1e-7, rtol=0
    )


@pytest.mark.slow
def test_update_is_independent_of_accumulation_and_world_size(tmp_path, haplo_dir):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*tiny.create_colour_rows(1), TEXT_ROW, TEXT_ROW, TEXT_ROW])
    assert check_batching_invariance("haplovl-distill", haplo_dir, file, tmp_path) == {"pre_decoder", "connector"}


def test_distillation_rejects_incompatible_model_or_teacher(tmp_path, haplo_dir, warm_dir, uvu_dir, vit_dir):
    run_options = {"data": create_dataset(4), "output_dir": tmp_path / "out", **QUIET}
    for model in (warm_dir, uvu_dir):
        with pytest.raises(InputError, match="Distillation is for a model from"):
            train("haplovl-distill", model=model, **run_options)
    shutil.copytree(vit_dir, tmp_path / "other")
    (tmp_path / "other" / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0]}')
    with pytest.raises(InputError, match="Pass the ViT that the model was built from"):
        train("haplovl-distill", model=haplo_dir, teacher=str(tmp_path / "other"), **run_options)
