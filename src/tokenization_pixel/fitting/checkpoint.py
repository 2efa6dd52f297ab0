"""Saves and loads a fit's state after its latest round, as one safetensors file."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from pixelvl_core.errors import InputError
from pixelvl_core.run_directories import require_same_settings, write_atomically
from pixelvl_core.storage.formats import check_format_version
from tokenization_pixel.algorithm import FitState

FORMAT_VERSION = 1
CHECKPOINT_FILE_NAME = "checkpoint.safetensors"


def save_checkpoint(directory: Path, job: dict[str, Any], state: FitState) -> None:
    """Atomically replace the checkpoint in `directory`. `job` has every value that determines the result."""
    record = json.dumps({"format_version": FORMAT_VERSION, "job": job, "shifts": state.shifts})
    tensors = {"centres": state.centres.cpu(), "coefficients": state.coefficients.cpu().contiguous()}
    write_atomically(directory / CHECKPOINT_FILE_NAME, save(tensors, {"record": record}))


def load_checkpoint(directory: Path, job: dict[str, Any], device: torch.device) -> FitState | None:
    """Return the state saved in `directory`, or None. Raise `InputError` if it was saved for a different `job`."""
    path = directory / CHECKPOINT_FILE_NAME
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["record"])
            check_format_version("fit checkpoint", record["format_version"], FORMAT_VERSION)
            centres = file.get_tensor("centres").to(device)
            coefficients = file.get_tensor("coefficients").to(device)
    except SafetensorError as error:
        raise InputError(f"{str(path)!r} is corrupt ({error}). Delete it to restart the fit.") from error
    require_same_settings(directory, record["job"], job)
    return FitState(centres, coefficients, record["shifts"])
