"""Validates checkpoints, and selects the one to resume from."""

import logging
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pixelvl_core.errors import InputError
from pixelvl_core.storage.formats import read_json

logger = logging.getLogger(__name__)

TRAINER_STATE_NAME = "trainer_state.json"
# `pytorch_model_fsdp*` is FSDP's name, and `global_step*` is DeepSpeed's.
_WEIGHT_PATTERNS = ("model*.safetensors", "adapter_model.safetensors", "pytorch_model_fsdp*", "global_step*")
_STATE_PATTERNS = {
    "optimizer.pt": ("optimizer*", "global_step*"),
    "scheduler.pt": ("scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*",),
}


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the `checkpoint-N` paths in `directory`, sorted by step."""
    checkpoints = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(checkpoints, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def find_latest_valid_checkpoint(checkpoints: Sequence[Path]) -> Path:
    """Return the latest checkpoint without a defect, and log a warning for each that is skipped.

    Args:
        checkpoints: At least one checkpoint, sorted by step.

    Returns:
        That checkpoint, or the earliest one if all later ones have defects. The earliest is not validated.
    """
    for checkpoint in reversed(checkpoints[1:]):
        if (defect := find_defect(checkpoint)) is None:
            return checkpoint
        logger.warning("%r is damaged: %s. Resuming from the previous checkpoint.", str(checkpoint), defect)
    return checkpoints[0]


def resolve_checkpoint(resume_from_checkpoint: str | os.PathLike[str] | bool | None, directory: Path) -> Path | None:
    """Convert `Trainer.train`'s argument to a validated path.

    Args:
        resume_from_checkpoint: A path, True for the latest valid checkpoint, or a false value for none.
        directory: The run's output directory.

    Returns:
        The checkpoint, or None if the run starts at step 0.
    """
    if not resume_from_checkpoint:
        return None
    if resume_from_checkpoint is True:
        if not (checkpoints := list_checkpoints(directory)):
            raise InputError(f"{str(directory)!r} contains no checkpoint. Remove resume_from_checkpoint.")
        checkpoint = find_latest_valid_checkpoint(checkpoints)
    else:
        checkpoint = Path(resume_from_checkpoint)
    require_resumable(checkpoint)
    return checkpoint


def require_resumable(checkpoint: Path) -> None:
    """Raise `InputError` unless `checkpoint` has intact weights and optimizer, scheduler and RNG states."""
    if not checkpoint.is_dir():
        raise InputError(f"{str(checkpoint)!r} is not a complete checkpoint. Pass a checkpoint-N directory of the run.")
    if defect := find_defect(checkpoint):
        raise InputError(
            f"{str(checkpoint)!r} is not a complete checkpoint: {defect}. "
            "Resume from another checkpoint, or delete this one."
        )
    for file_name, patterns in _STATE_PATTERNS.items():
        if not _contains_match(checkpoint, patterns):
            raise InputError(
                f"{str(checkpoint)!r} has no {file_name}, which resuming requires and save_only_model omits. "
                "Resume from another checkpoint, delete this one, or start a new run with it as --model."
            )


def find_defect(checkpoint: Path) -> str | None:
    """Describe the first missing or truncated file. The states that `save_only_model` omits may be missing."""
    if not (checkpoint / TRAINER_STATE_NAME).is_file():
        return f"{TRAINER_STATE_NAME} is missing"
    if not _contains_match(checkpoint, _WEIGHT_PATTERNS):
        return "the weights are missing"
    for file in sorted(checkpoint.iterdir()):
        if not _is_complete(file):
            return f"{file.name} cannot be read"
    return None


def read_global_step(checkpoint: Path) -> int:
    """Return the number of optimizer steps that preceded `checkpoint`."""
    return read_json(checkpoint / TRAINER_STATE_NAME)["global_step"]


def _contains_match(directory: Path, patterns: Iterable[str]) -> bool:
    return any(any(directory.glob(pattern)) for pattern in patterns)


def _is_complete(file: Path) -> bool:
    """Detect truncation from the file's header or trailer, without reading tensors."""
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.name.endswith(".index.json"):
            return all((file.parent / shard_name).is_file() for shard_name in read_json(file)["weight_map"].values())
        elif file.suffix == ".json":
            read_json(file)
    except (OSError, ValueError, SafetensorError):
        return False
    return file.suffix not in (".pt", ".pth", ".bin") or zipfile.is_zipfile(file)
