"""`PixelGRPOTrainer` against stock TRL, which replays the completions that the engine sampled."""

import pytest
from trl import GRPOConfig, GRPOTrainer

from pixelvl.loading import load_model
from pixelvl.training.grpo import PixelGRPOConfig, PixelGRPOTrainer
from pixelvl.training.grpo.groups import GroupBatchConfig
from post_training import (
    NATIVE_MODELS,
    assert_equal_updates,
    create_prompt_dataset,
    get_model_directory,
    get_step_logs,
    get_trainable_weights,
    load_with_adapter,
    reward_token_parity,
)
from runs import QUIET
from tiny_families import BUILDERS

OPTIONS = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "lr_scheduler_type": "constant", "bf16": False}
OPTIONS |= {"num_generations": 3, "per_device_train_batch_size": 6, "max_completion_length": 5, "temperature": 0.8}
OPTIONS |= {"num_train_epochs": 2, "logging_steps": 1, "shuffle_dataset": False, "beta": 0.1, **QUIET}
METRICS = ("loss", "grad_norm", "reward", "reward_std", "entropy", "kl", "num_tokens", "completions/mean_length")


class ReplayingTrainer(GRPOTrainer):
    """Stock TRL, except that its completions come from `generations`."""

    def _generate_single_turn(self, *args):
        return self.generations.pop(0), None, None


def compare_with_trl(
    directory, output_directory, load=load_with_adapter, pixelvl_options=None, metrics=METRICS, **options
):
    dataset, options, generations = create_prompt_dataset(2), OPTIONS | options, []

    def record_and_reward(completion_ids, **kwargs):
        generations.append(completion_ids)
        return reward_token_parity(completion_ids)

    args = PixelGRPOConfig(output_directory, **options, **pixelvl_options or {})
    actual = PixelGRPOTrainer(load(directory), args, train_dataset=dataset, reward_funcs=record_and_reward)
    initial_weights = get_trainable_weights(actual.model)
    actual.train()
    expected = ReplayingTrainer(
        load(directory),
        reward_token_parity,
        GRPOConfig(output_directory, activation_checkpointing=False, **options),
        train_dataset=dataset,
        processing_class=actual.processing_class,  # which has the run's thinking mode
    )
    expected.generations = generations
    expected.train()
    for actual_log, expected_log in zip(get_step_logs(actual), get_step_logs(expected), strict=True):
        for name in metrics:
            assert actual_log[name] == pytest.approx(expected_log[name], rel=1e-3, abs=1e-5), name
    assert_equal_updates(actual.model, expected.model, initial_weights)


@pytest.mark.parametrize("name", [*NATIVE_MODELS, *BUILDERS, "qwen3_vl_moe"])
def test_continued_adapter_matches_trl(request, tmp_path, name):
    compare_with_trl(get_model_directory(request, name), tmp_path)


def test_full_training_with_reused_completions_matches_trl(stock_dir, tmp_path):
    options = {"num_iterations": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
    # TRL shuffles the completions into batches. These metrics and this loss do not depend on that order.
    options |= {"metrics": ("loss", "grad_norm"), "loss_type": "grpo", "learning_rate": 0.01}
    compare_with_trl(stock_dir("smolvlm"), tmp_path, load_model, {"activation_checkpointing": True}, **options)


def test_entropy_bonus_matches_trl(stock_dir, tmp_path):
    compare_with_trl(stock_dir("qwen2_vl"), tmp_path, entropy_coef=0.1, top_entropy_quantile=0.5)


def test_tower_runs_once_for_each_image(stock_dir, tmp_path):
    args = PixelGRPOConfig(tmp_path, lora_parts=["language_model"], **OPTIONS)
    dataset = create_prompt_dataset(2)
    trainer = PixelGRPOTrainer(stock_dir("llava"), args, train_dataset=dataset, reward_funcs=reward_token_parity)
    view_counts = []
    for vlm in (trainer.vlm, trainer.reference):
        tower = vlm.transformers_model.base_model.vision_tower
        tower.register_forward_hook(lambda _, inputs, __: view_counts.append(len(inputs[0])))
    trainer.train()
    assert sum(view_counts) == 2


def test_fully_masked_completions_give_a_zero_gradient(stock_dir, tmp_path):
    options = OPTIONS | {"max_completion_length": 1, "mask_truncated_completions": True, "num_train_epochs": 1}
    args, dataset = PixelGRPOConfig(tmp_path, lora_r=2, **options), create_prompt_dataset(2)
    trainer = PixelGRPOTrainer(stock_dir("gemma3"), args, train_dataset=dataset, reward_funcs=reward_token_parity)
    trainer.train()
    log = get_step_logs(trainer)[0]
    assert (log["completions/clipped_ratio"], log["loss"], log["grad_norm"]) == (1, 0, 0)


def test_groups_span_ranks_and_the_last_generation_is_filled():
    config = GroupBatchConfig(3, world_size=2, num_generations=2, num_iterations=2)
    batches = ["".join(rows) for rank in (0, 1) for rows in config.iterate_batches(([row] for row in "abcd"), rank)]
    assert batches == ["aab", "aab", "dda", "dda", "bcc", "bcc", "abb", "abb"]
    assert config.count_steps(4) == 4
