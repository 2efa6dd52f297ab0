"""A stock model's adapter and an unfinished run, as stored artifacts. Run as a script, it writes their archive:

python tests/helpers/stored_runs.py tests/stored/NAME.zip
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image
from transformers import AutoProcessor, Trainer

import tiny
from pixelvl.loading import load_model, load_processor
from pixelvl.models.model_state import get_pixel_state
from pixelvl.training import train
from stored_outputs import PIXELS
from tiny_families import save_family

# Replaces the absolute path of the archive's directory in its JSON files.
ROOT_PLACEHOLDER = "ARCHIVE_ROOT"
PUBLISHED_QWEN_IMAGE_SIZE = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
INTERRUPTED_STEP = 2
RUN_ARGUMENTS = {
    "model": "qwen3_5",
    "data": "data/rows.jsonl",
    "max_steps": 5,
    "learning_rate": 0.01,
    "lora_r": 2,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "use_cpu": True,
    "disable_tqdm": True,
}


@torch.no_grad()
def compute_adapter_outputs(adapter_directory):
    """Return the token ids, the last text logits and the last pixel logits of an adapter on a fixed prompt."""
    model, processor = load_model(adapter_directory), load_processor(adapter_directory)
    inputs = tiny.encode_conversations(processor, [tiny.create_conversation(images=[Image.fromarray(PIXELS)])])
    outputs = model(**inputs, output_hidden_states=True)
    return {
        "input_ids": inputs["input_ids"][0].tolist(),
        "logits": outputs.logits[0, -1].tolist(),
        "pixel_logits": get_pixel_state(model).pixel_head(outputs.hidden_states[-1][0, -1]).tolist(),
    }


def read_losses(run_directory):
    """Return the training loss of each step."""
    entries = [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]
    return [entry["loss"] for entry in entries if "loss" in entry]


def replace_in_json_files(directory, old_text, new_text):
    for file in Path(directory).rglob("*.json"):
        content = file.read_text(encoding="utf-8")
        if old_text in content:
            file.write_text(content.replace(old_text, new_text), encoding="utf-8")


def save_qwen_with_published_limits(name):
    save_family(Path(name), name)
    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.size = PUBLISHED_QWEN_IMAGE_SIZE
    processor.save_pretrained(name)


def train_until_interrupted(output_directory):
    training_step = Trainer.training_step

    def interrupt_and_step(trainer, *args, **kwargs):
        if trainer.state.global_step == INTERRUPTED_STEP - 1:
            os.kill(os.getpid(), signal.SIGINT)
        return training_step(trainer, *args, **kwargs)

    with patch.object(Trainer, "training_step", interrupt_and_step), suppress(KeyboardInterrupt):
        train("lora", output_dir=output_directory, **RUN_ARGUMENTS)


def write_archive(archive):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("data").mkdir()
        tiny.write_rows(Path(RUN_ARGUMENTS["data"]), tiny.create_colour_rows(6))
        for name in ("qwen3_vl", "qwen3_5"):
            save_qwen_with_published_limits(name)

        adapter_arguments = RUN_ARGUMENTS | {"model": "qwen3_vl", "pixel_supervision": True, "codebook_size": 4}
        train("lora", output_dir="adapter", save_strategy="no", **adapter_arguments)

        train_until_interrupted("run")
        shutil.copytree("run", "unfinished")
        train("lora", output_dir="run", **RUN_ARGUMENTS)
        expected = {"adapter": compute_adapter_outputs("adapter"), "losses": read_losses("run")}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.move("run/adapter_model.safetensors", "expected_adapter_model.safetensors")
        shutil.rmtree("run")
        shutil.move("unfinished", "run")

        # These files are not read back, and some hold absolute paths.
        for pattern in ("training_args.bin", "README.md", "losses.png", "recipe.yaml"):
            for file in Path().rglob(pattern):
                file.unlink()
        replace_in_json_files(".", os.getcwd(), ROOT_PLACEHOLDER)
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).absolute())
