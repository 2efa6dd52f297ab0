"""The run directory and `PixelTrainerMixin` with a trainer and arguments that know nothing of `PixelSFTConfig`."""

import json
import os
import signal

import datasets
import pytest
import torch
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer

import tiny
from pixelvl.loading import load_model, load_processor
from pixelvl.models.serialization.locations import locate_model
from pixelvl.training.checkpointing.run_directory import lock_run_directory, require_available_run_directory
from pixelvl.training.checkpointing.run_record import build_run_record
from pixelvl.training.options.arguments import build_arguments
from pixelvl.training.run_results import save_results, train_and_evaluate
from pixelvl.training.trainer_mixin import PixelTrainerMixin
from pixelvl_core.errors import InputError
from runs import load_weights

SETTINGS = {"max_steps": 3, "per_device_train_batch_size": 1, "logging_steps": 1, "learning_rate": 1e-3}
SETTINGS |= {"use_cpu": True, "bf16": False, "disable_tqdm": True}


class ResumableDPOTrainer(PixelTrainerMixin, DPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_run_callbacks()


class SigintCallback(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        os.kill(os.getpid(), signal.SIGINT)


def run_dpo(model_dir, output_dir, callbacks=None, **overrides):
    settings, location = SETTINGS | overrides, locate_model(model_dir)
    args = build_arguments(DPOConfig, settings, output_dir, has_eval_data=False)
    require_available_run_directory(args)
    settings |= {"model": str(model_dir), "data": []}
    record = build_run_record(settings, args, location, processor_fingerprint="", row_sizes=[])
    rows = [
        {
            "prompt": [{"role": "user", "content": "What colour is it?"}],
            "chosen": [{"role": "assistant", "content": colour}],
            "rejected": [{"role": "assistant", "content": "Yes"}],
            "images": [tiny.create_image(seed=index)],
        }
        for index, colour in enumerate(tiny.COLOURS)
    ]
    with lock_run_directory(args, record) as checkpoint:
        trainer = ResumableDPOTrainer(
            load_model(model_dir),
            ref_model=load_model(model_dir),
            args=args,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=load_processor(model_dir),
            callbacks=callbacks,
        )
        save_results(trainer, location, settings, train_and_evaluate(trainer, checkpoint))


@pytest.mark.slow
def test_dpo_run_resumes_after_sigint_and_matches_uninterrupted_run(tmp_path, capsys, uvu_dir):
    expected_dir, resumed_dir = tmp_path / "uninterrupted", tmp_path / "resumed"
    run_dpo(uvu_dir, expected_dir)
    with pytest.raises(KeyboardInterrupt):
        run_dpo(uvu_dir, resumed_dir, [SigintCallback()])
    with pytest.raises(InputError, match=r"whose beta is None, and not 0\.5"):
        run_dpo(uvu_dir, resumed_dir, beta=0.5)
    run_dpo(uvu_dir, resumed_dir)

    assert "Resuming from step 1" in capsys.readouterr().err
    torch.testing.assert_close(load_weights(resumed_dir), load_weights(expected_dir), atol=1e-7, rtol=0)
    entries = map(json.loads, (resumed_dir / "metrics.jsonl").read_text().splitlines())
    assert [entry["step"] for entry in entries if "rewards/margins" in entry] == [1, 2, 3]
    assert not (resumed_dir / "unfinished_run.json").exists()
    with pytest.raises(InputError, match="already exists"):
        run_dpo(uvu_dir, resumed_dir)
