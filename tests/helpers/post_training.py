"""Rows and model pairs for comparing the DPO and GRPO trainers with stock TRL's."""

import json

import datasets
import torch
from peft import LoraConfig, get_peft_model

import tiny
from pixelvl.loading import load_model

QUESTION = "What colour is it?"
NATIVE_MODELS = ("uvu_dir", "haplo_dir", "warm_dir")


def create_preference_rows(count):
    """Return rows in TRL's conversational format, whose images and answers differ in size."""
    rows = []
    for index, row in enumerate(tiny.create_colour_rows(count)):
        question, chosen = row["messages"]
        rejected = {"role": "assistant", "content": " ".join(["It is white"] * (1 + index % 2))}
        rows.append({"images": row["images"], "prompt": [question], "chosen": [chosen], "rejected": [rejected]})
    return rows


def create_prompt_dataset(count):
    return datasets.Dataset.from_list(create_preference_rows(count)).select_columns(["images", "prompt"])


def get_model_directory(request, name):
    """Return the directory of a fixture in `NATIVE_MODELS`, or of a stock family's tiny model."""
    return request.getfixturevalue(name) if name in NATIVE_MODELS else request.getfixturevalue("stock_dir")(name)


def load_with_adapter(directory):
    """Return the model with an adapter that changes its outputs, like one from SFT. Each call gives equal weights."""
    torch.manual_seed(0)
    pattern = r".*(language_model|text_model).*\.(v_proj|o_proj|down_proj|out_proj)"
    config = LoraConfig(r=2, target_modules=pattern, init_lora_weights=False)
    return get_peft_model(load_model(directory, dtype="float32"), config)


def get_trainable_weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def assert_equal_updates(actual_model, expected_model, initial_weights):
    """Under plain SGD, equal updates mean equal gradients. They are compared relative to the largest."""
    actual, expected = (
        {name: model.get_parameter(name).detach() - weight for name, weight in initial_weights.items()}
        for model in (actual_model, expected_model)
    )
    scale = max(float(update.abs().max()) for update in expected.values())
    assert scale > 1e-4
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * scale)


def get_step_logs(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def reward_token_parity(completion_ids, **kwargs):
    """A reward that varies between the samples of a random model."""
    return [sum(token_id % 2 for token_id in token_ids) / len(token_ids) for token_ids in completion_ids]
