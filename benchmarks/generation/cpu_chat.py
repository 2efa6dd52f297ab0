"""A conversation beside stock SmolVLM-256M, on the same weights and dtype: python cpu_chat.py [--compile]

Only the tiled rows split images. Times run from the image and the text to the token, and are the best of 5, or 2.
With llama.cpp on PATH, `--gguf FILE` adds its decoding.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import skimage.data
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache
from transformers.generation import BaseStreamer

from pixelvl.building import make_haplovl
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference
from pixelvl_core.media.image_loading import load_image

SOURCE, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 48
QUESTIONS = ("Describe the picture.", "What colours do you see?")
OPTIONS = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
IMAGES = [
    load_image(load_sample()) for load_sample in (skimage.data.coffee, skimage.data.rocket, skimage.data.astronaut)
]


class TurnTimer(BaseStreamer):
    """Records when the text of one answer arrives: as `generate`'s streamer, or as `Chat`'s callback."""

    def __init__(self) -> None:
        self.start_time, self.times, self.has_prompt = time.perf_counter(), [], False

    def record_time(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def put(self, value: Any) -> None:
        if self.has_prompt:  # which `generate` passes first
            self.record_time(value)
        self.has_prompt = True

    def end(self) -> None:
        self.record_time(None)
        self.first_token_seconds = self.times[0] - self.start_time
        self.tokens_per_second = (TOKENS - 1) / (self.times[-1] - self.times[0])


def prepare_generate(model: Any, processor: Any, *, keep_cache: bool = False) -> Callable[[Any], list[TurnTimer]]:
    """As the model's card does it. With `keep_cache`, as an expert would: the pixels go in only once."""

    def run_conversation(image: Any) -> list[TurnTimer]:
        messages, timers, cache = [], [], DynamicCache() if keep_cache else None
        for question in QUESTIONS:
            timers.append(TurnTimer())
            media = [] if messages else [{"type": "image", "image": image}]
            messages.append({"role": "user", "content": [*media, {"type": "text", "text": question}]})
            inputs = processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            if keep_cache and not media:
                inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
            with torch.inference_mode():
                output = model.generate(**inputs, **OPTIONS, cache=cache, streamer=timers[-1])
            answer = processor.decode(output[0, -TOKENS:], skip_special_tokens=True).strip()
            messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        return timers

    return run_conversation


def prepare_chat(model: Any, processor: Any, **options: Any) -> Callable[[Any], list[TurnTimer]]:
    conversation = Chat(model, processor, **OPTIONS, **options)

    def run_conversation(image: Any) -> list[TurnTimer]:
        conversation.clear()
        timers = []
        for question, images in zip(QUESTIONS, ([image], []), strict=True):
            timers.append(timer := TurnTimer())
            conversation.ask(question, images, on_text=timer.record_time)
            timer.end()
        return timers

    return run_conversation


def print_timings(methods: dict[str, Callable[[Any], list[TurnTimer]]], rounds: int) -> None:
    """The methods are interleaved, so that a transient load affects all of them."""
    timers: dict[str, list[list[TurnTimer]]] = {name: [] for name in methods}
    for round_index in range(rounds):
        for name, run_conversation in methods.items():
            timers[name].append(run_conversation(IMAGES[round_index % len(IMAGES)]))
    for name, rounds_timers in timers.items():
        first_turns, second_turns = zip(*rounds_timers, strict=True)
        times = (
            f"{1000 * min(timer.first_token_seconds for timer in turn):,.0f} ms |"
            for turn in (first_turns, second_turns)
        )
        print(f"| {name} |", *times, f"{max(timer.tokens_per_second for timer in second_turns):.1f} |", flush=True)


def load_stock(dtype: str, tiled: bool = False) -> tuple[Any, Any]:
    model = AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=dtype)
    return model, AutoProcessor.from_pretrained(SOURCE, do_image_splitting=tiled)


if __name__ == "__main__":
    print("| bfloat16 | First token | A follow-up's first token | Tokens a second |")
    methods = {"Stock SmolVLM": prepare_generate(*load_stock("bfloat16"), keep_cache=True)}
    for int8 in (False, True):
        ours, name = load_for_inference(SOURCE, "bfloat16", "cpu", False, int8=int8), "`Chat`" + ", int8" * int8
        methods[name] = prepare_chat(*ours)
        if "--compile" in sys.argv:
            methods[f"{name}, compiled"] = prepare_chat(*ours, compile=True)
    with tempfile.TemporaryDirectory() as directory:
        make_haplovl(haplovl := Path(directory, "haplovl"), from_vlm=SOURCE, do_image_splitting=False)
        print_timings(
            methods | {"HaploVL's warm start": prepare_chat(*load_for_inference(haplovl, "bfloat16", "cpu"))}, 5
        )
    for name, dtype, tiled in (("Tiled", "bfloat16", True), ("float32", "float32", False)):
        stock, ours = load_stock(dtype, tiled), load_for_inference(SOURCE, dtype, "cpu", tiled)
        print_timings(
            {f"{name}: stock": prepare_generate(*stock, keep_cache=True), f"{name}: `Chat`": prepare_chat(*ours)}, 2
        )
    if "--gguf" in sys.argv:
        command = ["llama-bench", "-m", sys.argv[sys.argv.index("--gguf") + 1], "-t", torch.get_num_threads()]
        command += ["-p", 0, "-n", TOKENS, "-d", 128, "-r", 3, "-o", "json"]
        (result,) = json.loads(subprocess.check_output([*map(str, command)]))
        print(f"| llama.cpp | | | {max(result['samples_ts']):.1f} |")
