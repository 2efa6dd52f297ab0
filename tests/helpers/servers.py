"""Starts a server on loopback, and sends it requests with the `openai` client. The benchmarks use this too."""

import base64
import mimetypes
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

PIXELVL = [sys.executable, "-m", "pixelvl", "serve"]
TRANSFORMERS = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1"]


@contextmanager
def run_server(*command):
    """Yield a client of the server. `{port}` in the command becomes a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(argument).replace("{port}", str(port)) for argument in command]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(openai.APIError):
                    client.models.list()
                    break
                time.sleep(0.3)
            else:
                raise RuntimeError(f"{arguments} ended with {server.returncode}.")
            yield client
        finally:
            server.terminate()


def request_answer(client, model, image, question, max_tokens, **options):
    url = f"data:{mimetypes.guess_type(image)[0]};base64,{base64.b64encode(Path(image).read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    messages = [{"role": "user", "content": content}]
    options |= {"temperature": 0, "max_tokens": max_tokens}
    return client.chat.completions.create(model=str(model), messages=messages, **options)
