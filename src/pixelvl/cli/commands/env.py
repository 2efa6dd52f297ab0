"""`pixelvl env`."""

import argparse
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pixelvl import __version__

_PACKAGES = (
    *("torch", "torchvision", "transformers", "tokenizers", "huggingface-hub", "accelerate", "peft", "trl"),
    *("datasets", "evaluate", "numba", "faiss-cpu", "faiss-gpu", "av", "bitsandbytes", "gradio", "lmms-eval"),
)


def add_parser(commands: Any) -> None:
    commands.add_parser("env", help="print versions and hardware, for a bug report").set_defaults(run=run)


def run(args: argparse.Namespace) -> str:
    import torch

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    properties = {
        "pixelvl": __version__,
        "Python": platform.python_version(),
        "Platform": platform.platform(),
        **{name: _get_package_version(name) for name in _PACKAGES},
        "CPU": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)",
        "GPU": ", ".join(gpus) or "none",
    }
    return "\n".join(f"- {name}: {value}" for name, value in properties.items())


def _get_package_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
