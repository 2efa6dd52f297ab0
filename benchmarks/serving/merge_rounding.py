"""Compare `pixelvl merge` with PEFT's merge in bfloat16: python merge_rounding.py CHARTS_DIRECTORY OUTPUT_DIRECTORY

`CHARTS_DIRECTORY` has ChartQA's `questions.json` and `png/`. SmolVLM-256M is LoRA-tuned on half of the charts, with one
view per image. Each saved merge is then loaded in float32 and compared with the unmerged float32 adapter on the answer
tokens of held-out charts. The comparison uses only transformers and PEFT. Finished stages are reused.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEP_COUNT, BATCH_SIZE, HELD_OUT_ROW_COUNT = 12, 2, 10


def split_rows(charts_directory: Path) -> tuple[list[dict], list[dict]]:
    """Return training rows and held-out rows, with one question per chart."""
    questions = json.loads((charts_directory / "questions.json").read_bytes())
    rows = []
    for image_name, question in {question["imgname"]: question for question in questions}.items():
        image = {"type": "image", "path": str(charts_directory / "png" / image_name)}
        prompt = {"type": "text", "text": f"{question['query']}\nAnswer with a single word or number."}
        answer = {"type": "text", "text": question["label"]}
        messages = [{"role": "user", "content": [image, prompt]}, {"role": "assistant", "content": [answer]}]
        rows.append({"messages": messages})
    random.Random(0).shuffle(rows)
    return rows[: len(rows) // 2], rows[-HELD_OUT_ROW_COUNT:]


def run_pixelvl(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pixelvl", *map(str, arguments)], check=True)


def train_adapter(rows: list[dict], adapter_directory: Path) -> None:
    data_file = adapter_directory.with_name("charts.jsonl")
    data_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--no-image-splitting", "--max_steps", STEP_COUNT, "--per_device_train_batch_size", BATCH_SIZE]
    run_pixelvl("train", "lora", "--model", MODEL, "--data", data_file, "--out", adapter_directory, *options)


def load_model(name: str | Path, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    return AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)


def encode_row(processor: ProcessorMixin, row: dict) -> tuple[dict, int]:
    """Return the model inputs and the prompt length."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    prompt = processor.apply_chat_template(row["messages"][:1], add_generation_prompt=True, **options)
    return processor.apply_chat_template(row["messages"], **options), prompt["input_ids"].shape[1]


@torch.no_grad()
def compute_log_probabilities(model: torch.nn.Module, examples: list[tuple[dict, int]]) -> torch.Tensor:
    """Return [token, vocabulary] for each answer and its end token. The newline after that is no target."""
    logits = [model(**inputs).logits[0, prompt_length - 1 : -2] for inputs, prompt_length in examples]
    return torch.cat(logits).double().log_softmax(-1)


def main(charts_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    adapter_directory = output_directory / "adapter"
    merges = {"PEFT merge_and_unload": output_directory / "peft", "pixelvl merge": output_directory / "pixelvl"}
    peft_directory, pixelvl_directory = merges.values()
    training_rows, held_out_rows = split_rows(charts_directory)
    if not (adapter_directory / "recipe.yaml").exists():
        train_adapter(training_rows, adapter_directory)
    if not peft_directory.exists():
        adapter = PeftModel.from_pretrained(load_model(MODEL, torch.bfloat16), adapter_directory)
        adapter.merge_and_unload().save_pretrained(peft_directory)
    if not pixelvl_directory.exists():
        run_pixelvl("merge", adapter_directory, "--out", pixelvl_directory)

    processor = AutoProcessor.from_pretrained(adapter_directory)
    examples = [encode_row(processor, row) for row in held_out_rows]
    expected = compute_log_probabilities(PeftModel.from_pretrained(load_model(MODEL), adapter_directory), examples)
    base_weights = load_model(MODEL, torch.bfloat16).state_dict()
    print(f"{len(examples)} held-out rows, {len(expected)} answer tokens")
    for label, directory in merges.items():
        actual = compute_log_probabilities(load_model(directory), examples)
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        weights = load_file(directory / "model.safetensors")
        changed = [weight != base_weights[name] for name, weight in weights.items()]
        unchanged_fraction = 1 - torch.cat([mask.flatten() for mask in changed if mask.any()]).float().mean()
        size = (directory / "model.safetensors").stat().st_size
        print(f"{label}: KL {divergence:.2g}, {unchanged_fraction:.0%} of tuned weights unchanged, {size:,} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
