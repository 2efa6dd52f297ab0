"""DPO or GRPO with the trainers themselves, as in TRL: python training/dpo_grpo.py dpo|grpo MODEL ROWS.jsonl OUT

MODEL is a model or an SFT adapter. Image paths are relative to ROWS.jsonl. For GRPO, edit `reward_short_match`.
"""

import sys
from pathlib import Path

import datasets

from pixelvl.loading import load_model, load_processor
from pixelvl.outputs import require_unused
from pixelvl.training.dpo import PixelDPOConfig, PixelDPOTrainer
from pixelvl.training.grpo import PixelGRPOConfig, PixelGRPOTrainer


def reward_short_match(completions: list[list[dict]], reference: list[str], **kwargs: object) -> list[float]:
    """Give 1 for an answer that contains the row's reference, minus a small penalty for each character."""
    answers = [messages[0]["content"] for messages in completions]
    return [
        float(expected.lower() in answer.lower()) - 0.001 * len(answer)
        for answer, expected in zip(answers, reference, strict=True)
    ]


if __name__ == "__main__":
    method, location, rows_file, output_directory = sys.argv[1:]
    require_unused(output_directory)
    model = load_model(location, trainable_adapter=True, dtype="float32")
    inputs = {"processing_class": load_processor(location), "train_dataset": datasets.Dataset.from_json(rows_file)}
    options = {"lora_parts": ["language_model"], "learning_rate": 5e-5, "num_train_epochs": 1}
    options["media_root"] = str(Path(rows_file).parent)
    if method == "dpo":
        args = PixelDPOConfig(output_directory, per_device_train_batch_size=4, **options)
        trainer = PixelDPOTrainer(model, args, **inputs)
    elif method == "grpo":
        args = PixelGRPOConfig(output_directory, per_device_train_batch_size=32, max_completion_length=16, **options)
        trainer = PixelGRPOTrainer(model, args, reward_funcs=reward_short_match, **inputs)
    else:
        sys.exit(f"The method is {method!r}. Use dpo or grpo.")
    trainer.train()
    trainer.save_model()
