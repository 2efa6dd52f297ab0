"""Runs short training jobs, and compares their weights."""

import json
import subprocess

import datasets
import pytest
import torch

import tiny
from fork_server import get_forking_python
from pixelvl.loading import load_model, load_processor
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training import train

QUIET = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.03, "warmup_steps": 0, "max_grad_norm": 0, "num_train_epochs": 2}
PLAIN_SGD |= {"activation_checkpointing": True, **QUIET}
TEXT_ROW = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}], "images": []}


def create_dataset(count, seed=0):
    return datasets.Dataset.from_list(tiny.create_colour_rows(count, seed))


def load_weights(location):
    """Return the state dict at `location`, with any adapter merged and with the pixel head."""
    model = load_model(location)
    model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
    with VisionLanguageModel(model, None).expose_pixel_head():
        return model.state_dict()


def get_changed_parts(before, after):
    """Return the names of the top-level modules whose weights differ between two state dicts."""
    names = [name for name in before if not torch.equal(before[name], after[name]) and name != "lm_head.weight"]
    return {name.removeprefix("model.").split(".")[0] for name in names}


def run_on_two_ranks(*arguments):
    """Run `python ARGUMENTS` under torchrun, require success, and return the completed process."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = subprocess.run([get_forking_python(), *launcher, *arguments], capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    return process


def train_on_two_ranks(program, recipe, options):
    """Run the `train` command of `program`, a list of Python's arguments, and return its metrics."""
    flags = [f"--{name}={value}" for name, value in options.items()]
    stdout = run_on_two_ranks(*program, "train", recipe, *flags).stdout
    return json.loads(stdout[stdout.index("{") :])


def check_batching_invariance(recipe, model, data_file, directory):
    """Check that padded, accumulated and two-rank steps of four rows give equal weights. Return the changed parts."""
    options = {"model": model, "data": data_file, "eval_data": data_file, **PLAIN_SGD}
    options["learning_rate"] = 0.003  # with a pixel head, a higher rate diverges and amplifies rounding errors
    expected = train(recipe, output_dir=directory / "padded", per_device_train_batch_size=4, packing=False, **options)
    options["gradient_accumulation_steps"] = 2
    train(recipe, output_dir=directory / "accumulated", per_device_train_batch_size=2, **options)
    options |= {"output_dir": directory / "ranks", "per_device_train_batch_size": 1}
    actual = train_on_two_ranks(["-m", "pixelvl"], recipe, options)
    assert actual["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    expected_weights = load_weights(directory / "padded")
    for name in ("accumulated", "ranks"):
        torch.testing.assert_close(load_weights(directory / name), expected_weights, atol=1e-5, rtol=1e-5)
    return get_changed_parts(load_weights(model), expected_weights)


def compute_answer_loss(model, processor, data):
    """Return the cross-entropy over the answers of `tiny.create_colour_rows`, one unpadded row at a time."""
    losses = []
    for row in data:
        question, answer = (message["content"] for message in row["messages"])
        prompt_inputs = tiny.encode_conversations(processor, [tiny.create_conversation(question, row["images"])])
        prompt_length = prompt_inputs["input_ids"].shape[1]
        conversation = tiny.create_conversation(question, row["images"], answer)
        inputs = tiny.encode_conversations(processor, [conversation], False)
        logits, input_ids = model(**inputs).logits[0], inputs["input_ids"][0]
        # The newline after the end token is not a target.
        answer_logits, answer_ids = logits[prompt_length - 1 : -2], input_ids[prompt_length:-1]
        losses.append(torch.nn.functional.cross_entropy(answer_logits, answer_ids, reduction="none"))
    return torch.cat(losses).mean()


@torch.no_grad()
def has_loss_decreased(before, after, data):
    """Return whether the model saved at `after` has a lower loss on `data` than the one at `before`."""
    loss_before, loss_after = (
        compute_answer_loss(load_model(location), load_processor(location), data) for location in (before, after)
    )
    return loss_after < loss_before
