"""Compares HaploVL's warm start with its source, then tunes it: python warm_start.py COCO OUTPUT [--bf16]"""

import sys
from pathlib import Path
from typing import Any

import skimage.data
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from coco_rows import CAPTION_PROMPT, build_instruction_rows, read_annotations
from pixelvl.building import make_haplovl
from pixelvl.early_fusion import word_map
from pixelvl.loading import load_model, load_processor
from pixelvl_core.media.image_loading import load_image
from stages import run_stage

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def encode_prompt(processor: Any, *parts: str | Image.Image) -> Any:
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_image_splitting": False},
    )


@torch.no_grad()
def compute_log_probs(model: Any, processor: Any, parts: tuple[str | Image.Image, ...]) -> torch.Tensor:
    return model(**encode_prompt(processor, *parts)).logits.double().log_softmax(-1)


def print_divergences(model_path: Path, images: list[Image.Image], long_text: str) -> None:
    """Print the maximum KL divergence from `SOURCE` at any position, for three prompt layouts."""
    source_model = AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=torch.float32)
    source_processor = AutoProcessor.from_pretrained(SOURCE)
    model, processor = load_model(model_path), load_processor(model_path)
    prompts_by_layout = {
        "One image": [(image, CAPTION_PROMPT) for image in images],
        "After long text": [(long_text, image, CAPTION_PROMPT) for image in images],
        "Two images": [(image, images[index - 1], CAPTION_PROMPT) for index, image in enumerate(images)],
    }
    print("| Prompt | Tokens | Maximum KL |")
    for layout, prompts in prompts_by_layout.items():
        max_divergence = 0.0
        for parts in prompts:
            expected = compute_log_probs(source_model, source_processor, parts)
            actual = compute_log_probs(model, processor, parts)
            divergences = (expected.exp() * (expected - actual)).sum(-1)
            max_divergence = max(max_divergence, divergences.max().item())
        print(f"| {layout} | {actual.shape[1]} | {max_divergence:.1e} |", flush=True)


@torch.no_grad()
def compute_question_dependence(model_path: Path, images: list[Image.Image]) -> float:
    """Return the mean relative distance between an image's pre-decoder states after two different questions."""
    model, processor = load_model(model_path), load_processor(model_path)
    distances = []
    for image in images:
        states = []
        for question in ("Is there a dog in the image?", "Is there a car in the image?"):
            inputs = encode_prompt(processor, question, image)
            states.append(model.model(**inputs).pre_decoder_state[inputs["input_ids"] == processor.image_token_id])
        distances.append((states[0] - states[1]).norm() / states[0].norm())
    return float(torch.stack(distances).mean())


def main(coco_directory: Path, output_directory: Path) -> None:
    warm_start = output_directory / "warm"
    if not warm_start.exists():
        make_haplovl(warm_start, from_vlm=SOURCE, do_image_splitting=False)
    held_out_captions = read_annotations(coco_directory, "captions", "val")
    images = [load_image(path) for path in list(held_out_captions)[:6]]
    long_text = " ".join(captions[0] for captions in list(held_out_captions.values())[:80])
    print_divergences(warm_start, images, long_text)

    rows = {
        "data": build_instruction_rows(coco_directory, "train", 1, question_first=True),
        "eval_data": build_instruction_rows(coco_directory, "val", 1, 16, question_first=True),
    }
    tuned = run_stage("sft", warm_start, output_directory / "warm-sft", ["text_loss"], **rows)
    before, after = (compute_question_dependence(model_path, images) for model_path in (warm_start, tuned))
    print("Dependence on the question, before and after:", before, after)
    attention_map = word_map(
        load_model(tuned), load_processor(tuned), skimage.data.coffee(), "Is there a spoon in the image?", "spoon"
    )
    attention_map.side_by_side().save(output_directory / "word_map.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
