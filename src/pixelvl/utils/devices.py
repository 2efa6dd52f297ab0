"""The devices and processes that a job runs on."""

from datetime import timedelta
from functools import cache
from typing import Any

import torch

# One rank may be downloading a dataset or reading slower rows. NCCL's default is 10 minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_cpu_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@cache
def is_amd_cpu() -> bool:
    """Return whether to use `cpu_kernels`: they are measured only on AMD, and torch's defaults are tuned for Intel."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkldnn.is_available()


def get_search_device() -> str:
    """Return the device for codebook search, which needs float64 and so runs only on CUDA or the CPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def init_process_state(*, cpu: bool = False) -> Any:
    """Initialize the process group, if launched with several processes, and return Accelerate's `PartialState`."""
    from accelerate import PartialState

    return PartialState(cpu=cpu or not torch.accelerator.is_available(), timeout=_COLLECTIVE_TIMEOUT)
