import json
import math

import pytest
import torch
from accelerate import Accelerator
from PIL import Image
from transformers import TrainerCallback
from transformers.integrations import integration_utils

import tiny
from pixelvl.data.collator import ConversationCollator
from pixelvl.models.batches import Batch
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training import train
from pixelvl.training.pixel_supervision.gradient_angles import compute_gradient_angles
from pixelvl.training.pixel_supervision.targets import add_pixel_labels
from pixelvl_core.errors import InputError
from runs import QUIET, create_dataset, load_weights


@pytest.mark.plots
def test_train_reports_summary_losses_throughput_and_plot(tmp_path, capsys, monkeypatch, uvu_dir):
    reported = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append({**logs, "step": state.global_step})

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    monkeypatch.setattr(integration_utils, "is_tensorboard_available", lambda: True)
    run_options = {"logging_steps": 1, "eval_steps": 2, "max_steps": 4, "report_to": "tensorboard", **QUIET}
    train(
        "uvu-pretrain",
        model=uvu_dir,
        data=create_dataset(8),
        eval_data=create_dataset(2),
        output_dir=tmp_path,
        **run_options,
    )
    assert "Data: 8 rows with" in capsys.readouterr().err
    entries = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert entries == reported
    assert [entry["step"] for entry in entries if "eval_image_loss" in entry] == [0, 2, 4]
    steps = [entry for entry in entries if "loss" in entry]
    assert all(
        step[name] > 0 for step in steps for name in ("text_loss", "image_loss", "tokens_per_second", "memory_gb")
    )
    assert steps[-1]["minutes_left"] == 0
    assert Image.open(tmp_path / "losses.png").width > 900


def test_gradient_angles_match_float64_reference(model, processor):
    batch = ConversationCollator(processor, None, return_pixel_patches=True)(tiny.create_colour_rows(3))
    add_pixel_labels(batch, model)
    actual = compute_gradient_angles(
        VisionLanguageModel(model, processor), [Batch.from_dict(batch)], Accelerator(cpu=True)
    )

    model.double()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    labels, codes = batch.pop("labels")[:, 1:], batch.pop("pixel_labels")[:, 1:]
    hidden = model.model(**batch).last_hidden_state[:, :-1]
    logits = torch.cat([model.lm_head(hidden), model.pixel_head(hidden)], -1).transpose(1, 2)
    codes = codes.where(codes < 0, codes + model.lm_head.out_features)
    losses = [torch.nn.functional.cross_entropy(logits, targets) for targets in (labels, codes)]
    layers = {
        "output": [model.lm_head.weight, model.pixel_head.weight],
        "middle": list(model.model.language_model.layers[1].parameters()),
        "embeddings": [model.get_input_embeddings().weight],
    }
    for name, layer in layers.items():
        text, image = (
            torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, layer, retain_graph=True)])
            for loss in losses
        )
        assert actual[f"angle_{name}"] == pytest.approx(
            math.degrees(torch.cosine_similarity(text, image, 0).acos()), abs=0.01
        )


@pytest.mark.slow
@pytest.mark.plots
def test_gradient_angle_logging_does_not_change_weights(tmp_path, uvu_dir):
    run_options = {
        "model": uvu_dir,
        "data": create_dataset(8),
        "lora_parts": ["language_model"],
        "lora_dropout": 0.3,
        "max_steps": 4,
    }
    run_options |= {"logging_steps": 1, "activation_checkpointing": True, **QUIET}
    for steps in (0, 2):
        train("uvu-pretrain", output_dir=tmp_path / str(steps), gradient_angle_steps=steps, **run_options)
    torch.testing.assert_close(load_weights(tmp_path / "2"), load_weights(tmp_path / "0"), atol=0, rtol=0)
    entries = map(json.loads, (tmp_path / "2" / "metrics.jsonl").read_text().splitlines())
    assert [entry["step"] for entry in entries if "angle_middle" in entry] == [1, 3]
    assert Image.open(tmp_path / "2" / "losses.png").width > Image.open(tmp_path / "0" / "losses.png").width


def test_streaming_reports_invalid_rows_and_enforces_max_bad_share(tmp_path, caplog, uvu_dir, data_file):
    (data_file.parent / "rows-2-0.png").unlink()
    run_options = {"model": uvu_dir, "data": data_file, "streaming": True, "max_steps": 3, **QUIET}
    with pytest.raises(InputError, match=r"line 3.*\n1 of 8 rows"):
        train("sft", output_dir=tmp_path / "a", **run_options)
    train("sft", output_dir=tmp_path / "a", max_bad_share=0.2, **run_options)
    assert "Skipped" in caplog.text and "rows-2-0.png" in caplog.text
