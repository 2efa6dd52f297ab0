"""The server's resident memory over 10,000 requests: python memory.py MODEL

The requests cycle through 500 images, and alternate between streams, several samples and grammars.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

import servers
import tiny

REQUEST_COUNT, REPORT_INTERVAL, IMAGE_COUNT = 10_000, 1_000, 500


def send_request(client: Any, images: list[Path], index: int) -> None:
    variants = [
        {"stream": True},
        {"n": 2, "logprobs": True},
        {"extra_body": {"structured_outputs": {"regex": f"{index}[a-z]"}}},
    ]
    options = variants[index % len(variants)]
    result = servers.request_answer(client, "model", images[index % IMAGE_COUNT], f"Question {index}?", 2, **options)
    if options.get("stream"):
        list(result)


def read_resident_bytes(client: Any) -> float:
    text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return families["process_resident_memory_bytes"].samples[0].value


if __name__ == "__main__":
    command = [*servers.PIXELVL, sys.argv[1], "--served-name=model", "--port={port}"]
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.run_server(*command) as client,
        ThreadPoolExecutor(8) as threads,
    ):
        images = [Path(directory, f"{index}.png") for index in range(IMAGE_COUNT)]
        for index, file in enumerate(images):
            tiny.create_image(64, 64, index).save(file)
        print("| Requests | Resident memory, MB |")
        for start in range(0, REQUEST_COUNT, REPORT_INTERVAL):
            list(threads.map(partial(send_request, client, images), range(start, start + REPORT_INTERVAL)))
            print(f"| {start + REPORT_INTERVAL:,} | {read_resident_bytes(client) / 1e6:,.0f} |", flush=True)
