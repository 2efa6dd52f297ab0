"""The speed baseline, without PixelVL: python stock_trl.py dpo|grpo MODEL ROWS OUTPUT_DIRECTORY

It uses TRL's fastest settings for a CPU without bfloat16 instructions: float32, no activation checkpointing and no
accumulation. The adapter has the same layers and rank as PixelVL's recipes.
"""

import json
import sys
from pathlib import Path

import datasets
import trl
from peft import LoraConfig
from PIL import Image
from rewards import score_word_overlap
from transformers import AutoModelForImageTextToText, AutoProcessor

SHARED_OPTIONS = {
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "save_strategy": "no",
}


def convert_row(row: dict) -> dict:
    """Return the row in TRL's conversational format."""
    converted = row | {"image": Image.open(row["image"]).convert("RGB")}
    for name, role in (("prompt", "user"), ("chosen", "assistant"), ("rejected", "assistant")):
        if name in row:
            converted[name] = [{"role": role, "content": row[name]}]
    return converted


def main(method: str, model_name: str, rows_file: str, output_directory: str) -> None:
    processor = AutoProcessor.from_pretrained(model_name)
    processor.image_processor.do_image_splitting = False
    rows = [convert_row(json.loads(line)) for line in Path(rows_file).read_text().splitlines()]
    inputs = {
        "model": AutoModelForImageTextToText.from_pretrained(model_name, dtype="float32"),
        "processing_class": processor,
        "train_dataset": datasets.Dataset.from_list(rows),
        "peft_config": LoraConfig(r=16, lora_alpha=32, target_modules=r"model\.(text_model|connector)\..*proj"),
    }
    if method == "dpo":
        args = trl.DPOConfig(output_directory, per_device_train_batch_size=4, max_length=None, **SHARED_OPTIONS)
        trainer = trl.DPOTrainer(args=args, **inputs)
    else:
        group_options = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 16}
        args = trl.GRPOConfig(output_directory, **group_options, **SHARED_OPTIONS)
        trainer = trl.GRPOTrainer(args=args, reward_funcs=score_word_overlap, **inputs)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
