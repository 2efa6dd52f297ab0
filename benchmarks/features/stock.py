"""Baselines in stock transformers and PEFT, as commands: python stock.py chat|evaluate|resave|merge ARGUMENT..."""

import json
import sys
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor


def load_model_and_processor(name: str, dtype: str = "bfloat16") -> tuple[Any, Any]:
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, padding_side="left")
    return AutoModelForImageTextToText.from_pretrained(name, dtype=dtype), processor


def create_conversation(image: Any, question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": str(image)}, {"type": "text", "text": question}]}]


def encode_conversations(processor: Any, conversations: list[Any]) -> Any:
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    return processor.apply_chat_template(conversations, add_generation_prompt=True, **options)


@torch.inference_mode()
def generate_answers(model: Any, processor: Any, conversations: list[Any], **options: Any) -> list[str]:
    return processor.batch_decode(model.generate(**encode_conversations(processor, conversations), **options))


def answer_question(name: str, image: str, question: str, max_new_tokens: str) -> None:
    print(
        generate_answers(
            *load_model_and_processor(name), [create_conversation(image, question)], max_new_tokens=int(max_new_tokens)
        )
    )


def answer_rows(name: str, data_path: str) -> None:
    model, processor = load_model_and_processor(name)
    rows = [json.loads(line) for line in Path(data_path).read_text().splitlines()]
    for batch in batched(rows, 8):
        conversations = [create_conversation(row["image"], row["question"]) for row in batch]
        print(generate_answers(model, processor, conversations, max_new_tokens=4))


def resave_model(name: str, output_directory: str) -> None:
    model, processor = load_model_and_processor(name, "float32")
    model.save_pretrained(output_directory)
    processor.save_pretrained(output_directory)


def merge_adapter(adapter: str, output_directory: str) -> None:
    from peft import PeftConfig, PeftModel  # here, so that the other baselines do not pay for the import

    model, processor = load_model_and_processor(PeftConfig.from_pretrained(adapter).base_model_name_or_path, "float32")
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output_directory)
    processor.save_pretrained(output_directory)


COMMANDS = {"chat": answer_question, "evaluate": answer_rows, "resave": resave_model, "merge": merge_adapter}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
