"""A tuned SmolVLM under each engine on PATH: python engines.py ADAPTER ROWS DIRECTORY [LIMIT]

ADAPTER and ROWS are `ours` and `held-out.jsonl` from evidence/stock_families.py.
"""

import base64
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import servers
from pixelvl.evaluation.scorers import SCORERS
from pixelvl.export.gguf.checkpoint import export_gguf
from pixelvl.export.stock_checkpoint import export_model

MAX_TOKENS = 16


@contextmanager
def run_ollama(directory: Path, model_name: str = "tuned", slot_count: int = 1) -> Iterator[Any]:
    file = directory / "Modelfile"
    settings = ["env", f"OLLAMA_MODELS={directory.parent / 'ollama'}", "OLLAMA_NO_CLOUD=1"]
    settings.append(f"OLLAMA_NUM_PARALLEL={slot_count}")
    with servers.run_server(*settings, "OLLAMA_HOST=127.0.0.1:{port}", "ollama", "serve") as client:
        host = f"OLLAMA_HOST=127.0.0.1:{client.base_url.port}"
        subprocess.run([*settings, host, "ollama", "create", model_name, "-f", file], check=True, capture_output=True)
        yield client


def request_row_answer(name: str, client: Any, model: Any, row: dict[str, Any]) -> tuple[str, int]:
    """Return the answer and the prompt's tokens. Ollama's OpenAI route would put two line breaks after the image."""
    image, question = row["images"][0], row["messages"][0]["content"]
    if not name.startswith("Ollama"):
        reply = servers.request_answer(client, model, image, question, MAX_TOKENS)
        return reply.choices[0].message.content.strip(), reply.usage.prompt_tokens
    message = {"role": "user", "content": question, "images": [base64.b64encode(Path(image).read_bytes()).decode()]}
    options = {"temperature": 0, "num_predict": MAX_TOKENS}
    body = {"model": model, "messages": [message], "stream": False, "options": options}
    reply = client.post(str(client.base_url.join("/api/chat")), body=body, cast_to=object)
    return reply["message"]["content"].strip(), reply["prompt_eval_count"]


def iter_servers(adapter: Path, directory: Path) -> Iterator[tuple[str, Any, Any]]:
    """Yield each engine's name, its name for the model, and its server."""
    export_model(adapter, export := directory / "export")
    yield (
        "`pixelvl serve`",
        "tuned",
        servers.run_server(*servers.PIXELVL, export, "--served-name=tuned", "--port={port}"),
    )
    yield "`transformers serve`", export, servers.run_server(*servers.TRANSFORMERS, export, "--port={port}")
    for quantization in ("f16", "q8_0") if shutil.which("llama-server") else ():
        export_gguf(adapter, directory / quantization, quantization=quantization)
        yield (
            f"llama.cpp, {quantization}",
            "tuned",
            servers.run_server(directory / quantization / "serve.sh", "--port", "{port}"),
        )
    if shutil.which("ollama") and shutil.which("llama-server"):
        yield "Ollama, q8_0", "tuned", run_ollama(directory / "q8_0")


if __name__ == "__main__":
    adapter, file, directory = (Path(argument).resolve() for argument in sys.argv[1:4])
    rows, first_answers = [json.loads(line) for line in file.read_text().splitlines()], []
    rows = rows[: int(sys.argv[4])] if sys.argv[4:] else rows
    references = [row["messages"][1]["content"] for row in rows]
    print("| Engine | Prompt tokens | Same answer | Accuracy |\n|---|---|---|---|")
    for name, model, server in iter_servers(adapter, directory):
        with server as client:
            answers, counts = zip(*(request_row_answer(name, client, model, row) for row in rows), strict=True)
        first_answers = first_answers or answers
        scores = SCORERS["relaxed"]().compute(predictions=[*answers], references=[[text] for text in references])
        tokens, same_count = fmean(counts), sum(map(str.__eq__, answers, first_answers))
        print(f"| {name} | {tokens:.1f} | {same_count} of {len(rows)} | {scores['accuracy']:.1%} |", flush=True)
