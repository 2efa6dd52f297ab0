"""`PixelDPOTrainer` against stock TRL, on the same rows."""

import datasets
import pytest
from trl import DPOConfig, DPOTrainer

from pixelvl.loading import load_model, load_processor
from pixelvl.training.dpo import PixelDPOConfig, PixelDPOTrainer
from pixelvl_core.errors import InputError
from post_training import (
    NATIVE_MODELS,
    assert_equal_updates,
    create_preference_rows,
    get_model_directory,
    get_step_logs,
    get_trainable_weights,
    load_with_adapter,
)
from runs import QUIET
from tiny_families import BUILDERS, build_template

# Two epochs of one step each, so that the second step has a policy that differs from its cached reference.
OPTIONS = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant", "bf16": False}
OPTIONS |= {"num_train_epochs": 2, "per_device_train_batch_size": 3, "logging_steps": 1, "max_length": None, **QUIET}
METRICS = ("loss", "grad_norm", "entropy", "num_tokens", "mean_token_accuracy", "logits/chosen", "logits/rejected")
METRICS += ("logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected", "rewards/margins")


def compare_with_trl(directory, output_directory, load=load_with_adapter, pixelvl_options=None, **options):
    dataset, options = datasets.Dataset.from_list(create_preference_rows(3)), OPTIONS | options
    processor = load_processor(directory)
    if type(processor).__name__ == "LlavaProcessor":  # its template has no end token, which PixelVL would add
        turn_start = "{{ m.role | upper }}:"
        processor.chat_template = build_template(turn_start, "</s>", "<image>\n", "", "ASSISTANT:")
    args = PixelDPOConfig(output_directory, **options, **pixelvl_options or {})
    actual = PixelDPOTrainer(load(directory), args, train_dataset=dataset, processing_class=processor)
    expected = DPOTrainer(
        load(directory),
        args=DPOConfig(output_directory, activation_checkpointing=False, **options),
        train_dataset=dataset,
        processing_class=processor,  # which now has the run's thinking mode
    )
    initial_weights = get_trainable_weights(actual.model)
    expected.train()
    actual.train()
    for actual_log, expected_log in zip(get_step_logs(actual), get_step_logs(expected), strict=True):
        for name in METRICS:
            assert actual_log[name] == pytest.approx(expected_log[name], rel=1e-3, abs=1e-4), name
    assert get_step_logs(actual)[1]["rewards/margins"] != 0
    assert_equal_updates(actual.model, expected.model, initial_weights)


@pytest.mark.parametrize("name", [*NATIVE_MODELS, *BUILDERS, "qwen3_vl_moe"])
def test_continued_adapter_matches_trl(request, tmp_path, name):
    compare_with_trl(get_model_directory(request, name), tmp_path)


def test_full_training_matches_trl(stock_dir, tmp_path):
    compare_with_trl(stock_dir("smolvlm"), tmp_path, load_model, {"activation_checkpointing": True})


@pytest.mark.parametrize(("name", "packing"), [("qwen2_vl", False), ("llava_next", True)])
def test_loss_options_match_trl(stock_dir, tmp_path, name, packing):
    options = {"loss_type": ["ipo", "sft"], "loss_weights": [0.1, 1.0], "ld_alpha": 0.5, "use_weighting": True}
    compare_with_trl(stock_dir(name), tmp_path, pixelvl_options={"packing": packing}, **options)


def test_tower_and_reference_run_once_for_all_epochs(stock_dir, tmp_path):
    args = PixelDPOConfig(tmp_path, lora_parts=["language_model"], **OPTIONS)
    dataset = datasets.Dataset.from_list(create_preference_rows(3))
    trainer = PixelDPOTrainer(stock_dir("llava"), args, train_dataset=dataset)
    view_counts, policy_lengths, reference_lengths = [], [], []
    for vlm, lengths in ((trainer.vlm, policy_lengths), (trainer.reference, reference_lengths)):
        base_model = vlm.transformers_model.base_model
        base_model.vision_tower.register_forward_hook(lambda _, inputs, __: view_counts.append(len(inputs[0])))
        base_model.language_model.register_forward_hook(
            lambda _, __, output, lengths=lengths: lengths.append(output.last_hidden_state.shape[:2].numel())
        )
    trainer.train()
    assert (sum(view_counts), len(policy_lengths), len(reference_lengths)) == (3, 2, 1)
    assert policy_lengths[0] < 0.7 * get_step_logs(trainer)[0]["num_tokens"]  # which counts each prompt twice


def test_frozen_adapter_is_refused(tuned_dirs, tmp_path):
    dataset = datasets.Dataset.from_list(create_preference_rows(2))
    with pytest.raises(InputError, match="trainable_adapter=True"):
        PixelDPOTrainer(load_model(tuned_dirs[1]), PixelDPOConfig(tmp_path, **OPTIONS), train_dataset=dataset)


def test_stock_trl_trains_a_trainable_adapter(tuned_dirs, tmp_path):
    model = load_model(tuned_dirs[1], trainable_adapter=True)
    initial_weights = get_trainable_weights(model)
    dataset, args = datasets.Dataset.from_list(create_preference_rows(3)), DPOConfig(tmp_path, **OPTIONS)
    DPOTrainer(model, args=args, train_dataset=dataset, processing_class=load_processor(tuned_dirs[1])).train()
    assert all(not model.get_parameter(name).equal(weight) for name, weight in initial_weights.items())
