"""The comparison table's rows for start-up, loading, media, generation, the demo and evaluation."""

import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gradio_client import Client, handle_file
from transformers import pipeline
from transformers.video_utils import load_video

import stock
from inputs import SMOLVLM, write_image, write_questions, write_video
from pixelvl.generation.chat import Chat
from pixelvl.loading import load_for_inference, load_processor
from pixelvl_core.video.loading import load_frames
from timing import PIXELVL, PYTHON, Measurement, measure_call, measure_command, print_comparison

STOCK_COMMAND = [*PYTHON, stock.__file__]
QUESTION = "Describe the picture in great detail."
TOKEN_COUNTS = (16, 160)


def benchmark_startup(work_directory: Path) -> None:
    help_seconds = min(measure_command(*PIXELVL, "--help").seconds for _ in range(3))
    baseline = min(measure_command(*PYTHON, "-c", "pass") for _ in range(3))
    print_comparison("`pixelvl --help`", "", [Measurement(help_seconds)], "Python alone", [baseline])

    result = measure_call(load_for_inference, work_directory / "uvu-bf16")
    baseline = measure_call(stock.load_model_and_processor, SMOLVLM)
    print_comparison("Load a model and its processor", "256M", [result], "SmolVLM", [baseline])


def benchmark_media(work_directory: Path) -> None:
    batches = [[stock.create_conversation(write_image(work_directory, side), QUESTION)] for side in (1500, 4750)]
    _, stock_processor = stock.load_model_and_processor(SMOLVLM)
    baselines = [measure_call(stock.encode_conversations, stock_processor, batch) for batch in batches]
    for name, directory_name in (("UVU", "uvu"), ("HaploVL", "warm")):
        processor = load_processor(work_directory / directory_name)
        results = [measure_call(stock.encode_conversations, processor, batch) for batch in batches]
        print_comparison(f"Process an image, {name}", "2.3, 23 megapixels", results, "SmolVLM's processor", baselines)

    paths = [str(write_video(work_directory, seconds)) for seconds in (60, 600)]
    results = [measure_call(load_frames, path, 16, repeat_count=2) for path in paths]
    baselines = [measure_call(load_video, path, num_frames=16, backend="pyav", repeat_count=2) for path in paths]
    print_comparison("Read 16 frames of a video", "1, 10 minutes", results, "transformers with PyAV", baselines)


def benchmark_generation(work_directory: Path) -> None:
    image, model_directory = write_image(work_directory), work_directory / "uvu-bf16"
    conversation = stock.create_conversation(image, QUESTION)
    model, processor = load_for_inference(model_directory, device="cpu")
    stock_model, stock_processor = stock.load_model_and_processor(SMOLVLM)

    def run_chat(**options: Any) -> None:
        Chat(model, processor, **options).ask(QUESTION, [image])

    baselines = _measure_token_counts(partial(stock.generate_answers, stock_model, stock_processor, [conversation]))
    results_by_interface = {
        "`generate`": _measure_token_counts(partial(stock.generate_answers, model, processor, [conversation])),
        "`Chat`": _measure_token_counts(run_chat),
        "the demo": [_measure_demo(model_directory, image, token_count) for token_count in TOKEN_COUNTS],
    }
    for name, results in results_by_interface.items():
        print_comparison(f"Answer through {name}", "16, 160 tokens", results, "SmolVLM's `generate`", baselines)

    results = _measure_pipeline(model, processor, conversation)
    baselines = _measure_pipeline(stock_model, stock_processor, conversation)
    print_comparison("Answer through `pipeline`", "16, 160 tokens", results, "SmolVLM's `pipeline`", baselines)

    command = [*PIXELVL, "chat", model_directory, "--image", image, "--prompt", QUESTION, "--max-new-tokens"]
    results = [measure_command(*command, count) for count in TOKEN_COUNTS]
    baselines = [measure_command(*STOCK_COMMAND, "chat", SMOLVLM, image, QUESTION, count) for count in TOKEN_COUNTS]
    print_comparison("`pixelvl chat`", "up to 16, 160 tokens", results, "A stock script", baselines)


def benchmark_evaluation(work_directory: Path) -> None:
    paths = [write_questions(work_directory, image_count) for image_count in (2, 20)]
    input_sizes, baseline_name = "8, 80 rows, 4 per image", "A stock batched loop"
    baselines = [measure_command(*STOCK_COMMAND, "evaluate", SMOLVLM, path) for path in paths]
    options = ["--no-image-splitting", "--max-new-tokens", 4]
    for name, model in (("stock", SMOLVLM), ("HaploVL", work_directory / "warm")):
        command = [*PIXELVL, "eval", model, *options, "--dtype", "bfloat16"]
        results = [
            measure_command(*command, "--data", path, "--out", work_directory / f"{name}-{path.stem}") for path in paths
        ]
        print_comparison(f"`pixelvl eval`, {name}", input_sizes, results, baseline_name, baselines)

    command = [*PIXELVL, "predict", SMOLVLM, *options]
    results = [measure_command(*command, "--data", path, "--out", path.with_suffix(".csv")) for path in paths]
    print_comparison("`pixelvl predict`", input_sizes, results, baseline_name, baselines)


def _measure_token_counts(generate: Callable[..., Any]) -> list[Measurement]:
    """Time `generate` for an answer of exactly each of `TOKEN_COUNTS`."""
    return [
        measure_call(generate, max_new_tokens=count, min_new_tokens=count, repeat_count=2) for count in TOKEN_COUNTS
    ]


def _measure_pipeline(model: Any, processor: Any, conversation: list[Any]) -> list[Measurement]:
    generator = pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    return _measure_token_counts(
        lambda **options: generator(text=conversation, generate_kwargs=options | {"do_sample": False})
    )


def _measure_demo(model_directory: Path, image: Path, max_new_tokens: int) -> Measurement:
    """Time one HTTP request to the demo, from the upload to the last streamed update."""
    command = [*PIXELVL, "demo", model_directory, "--max-new-tokens", str(max_new_tokens)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        url = next(line.split()[1] for line in server.stderr if line.startswith("Open "))
        client = Client(url, verbose=False, download_files=False)

        def send_request() -> None:
            client.reset_session()
            client.predict({"text": QUESTION, "files": [handle_file(image)]}, [], api_name="/chat")

        try:
            return measure_call(send_request, repeat_count=2)
        finally:
            client.close()
            server.terminate()
