"""Concurrent clients on SmolVLM-256M with one view an image, beside other servers. It prints Markdown tables."""

import argparse
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import servers
from engines import run_ollama

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLIENT_COUNT = 8
LONG_TOKENS, SHORT_TOKENS, SINGLE_TOKENS = 64, 4, 48
SUBJECTS = ("scene", "colours", "light", "background", "foreground", "mood", "shapes", "textures")
LONG_QUESTION = "Describe the picture in great detail, in several paragraphs, starting with the {}."
SCHEMA_KEYS = ("main_subject_of_the_photograph", "dominant_colour_of_the_background", "time_of_day_in_the_photograph")


def time_request(client: Any, image: Path, question: str, max_tokens: int, **options: Any) -> tuple[float, int]:
    """Return the latency in seconds and the number of generated tokens."""
    start_time = time.perf_counter()
    completion = servers.request_answer(client, MODEL, image, question, max_tokens, **options)
    return time.perf_counter() - start_time, completion.usage.completion_tokens


def run_clients(client: Any, images: Sequence[Path]) -> str:
    """Each client sends seven short requests, and a long one at its own index among them. Return the table's cells."""

    def run_client(client_index: int) -> list[tuple[float, int]]:
        results = []
        for index, subject in enumerate(SUBJECTS):
            if index == client_index:
                question, max_tokens = LONG_QUESTION.format(subject), LONG_TOKENS
            else:
                question, max_tokens = f"Question {client_index}: what about the {subject}?", SHORT_TOKENS
            results.append(time_request(client, images[client_index], question, max_tokens))
        return results

    start_time = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as threads:
        results = list(threads.map(run_client, range(CLIENT_COUNT)))
    seconds = time.perf_counter() - start_time
    token_count = sum(count for client_results in results for _, count in client_results)
    short_latencies = [
        row[index][0] for client_index, row in enumerate(results) for index in range(len(row)) if index != client_index
    ]
    return f"{seconds:.1f} | {token_count} | {token_count / seconds:.1f} | {statistics.median(short_latencies):.2f}"


def time_single_requests(client: Any, images: Iterator[Path]) -> str:
    results = [time_request(client, next(images), LONG_QUESTION.format("scene"), SINGLE_TOKENS) for _ in range(3)]
    seconds, token_count = min(results, key=lambda result: (-result[1], result[0]))
    return f"{seconds:.2f} | {token_count} | {token_count / seconds:.1f} |"


def compare_constrained_json(client: Any, image: Path) -> str:
    """Time JSON with long keys beside as many unconstrained tokens, with the image cached."""
    properties = {key: {"type": "string", "maxLength": 16} for key in SCHEMA_KEYS}
    schema = {"type": "object", "properties": properties, "required": SCHEMA_KEYS, "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "photograph", "schema": schema}}
    question = LONG_QUESTION.format("scene")
    seconds, token_count = min(
        time_request(client, image, question, 128, response_format=response_format) for _ in range(3)
    )
    free_seconds, free_count = min(time_request(client, image, question, token_count) for _ in range(3))
    return f"JSON: {token_count} tokens in {seconds:.2f} s. Unconstrained: {free_count} tokens in {free_seconds:.2f} s."


def iter_servers(args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """Yield each server's name, and a context manager that runs it."""
    options = [MODEL, "--no-image-splitting", "--port={port}"]
    yield "`pixelvl serve`", servers.run_server(*servers.PIXELVL, *options)
    if args.baseline:
        yield (
            "The baseline",
            servers.run_server("env", "-u", "PYTHONPATH", args.baseline, *servers.PIXELVL[1:], *options),
        )
    if args.gguf:
        llama_options = ["--parallel", CLIENT_COUNT, "--ctx-size", 1024 * CLIENT_COUNT, "--port", "{port}"]
        yield "`llama-server`", servers.run_server(args.gguf / "serve.sh", *llama_options)
        if shutil.which("ollama"):
            yield "Ollama", run_ollama(args.gguf, MODEL, CLIENT_COUNT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of at least 13 JPEG files")
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter that has another version of PixelVL")
    parser.add_argument("--gguf", type=Path, help="a one-view `export --format gguf`")
    args = parser.parse_args()
    print("| Server | Workload | Seconds | Tokens | Tokens per second | Short request, median seconds |", flush=True)
    for name, server in iter_servers(args):
        unseen_images = iter(sorted(args.photos.glob("*.jpg")))  # so that no workload gains from an earlier one
        with server as client:
            time_request(client, warm_image := next(unseen_images), "What is this?", SHORT_TOKENS)
            print(f"| {name} | One request | {time_single_requests(client, unseen_images)} |", flush=True)
            print(f"| {name} | One image | {run_clients(client, [next(unseen_images)] * CLIENT_COUNT)} |", flush=True)
            images = [next(unseen_images) for _ in range(CLIENT_COUNT)]
            print(f"| {name} | An image each | {run_clients(client, images)} |", flush=True)
            if name == "`pixelvl serve`":
                print(compare_constrained_json(client, warm_image), flush=True)
