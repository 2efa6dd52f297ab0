"""Hashes that identify a model's weights or its processor."""

import hashlib
from pathlib import Path

import torch
import xxhash

from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.pretrained.shards import resolve_local_directory
from pixelvl_core.storage.adapter_records import (
    ADAPTER_WEIGHTS_NAME,
    compute_weights_fingerprint,
    resolve_optional_file,
    resolve_weight_files,
)

TRAIN_RESULTS_NAME = "train_results.json"  # a run's closing metrics, with the `quick_fingerprint` of its result
_WEIGHT_FILE_PATTERNS = ["model*.safetensors", ADAPTER_WEIGHTS_NAME]


def compute_file_fingerprints(location: ModelLocation) -> dict[str, str]:
    """Hash every byte of the weight files. Return `weights`, and for an adapter also `base_weights`."""
    model_fingerprint = _hash_weight_files(location.weights, location.revision)
    if not location.base:
        return {"weights": model_fingerprint}
    return {"weights": _hash_weight_files(location.name), "base_weights": model_fingerprint}


def compute_sampled_fingerprint(location: ModelLocation) -> str:
    """Hash a sample of a model's weights, or of an adapter's and its base's."""
    files = list(resolve_weight_files(location.weights, revision=location.revision))
    if location.base and (adapter_file := resolve_optional_file(location.name, ADAPTER_WEIGHTS_NAME)):
        files.append(adapter_file)
    return str(compute_weights_fingerprint(files))


def compute_state_fingerprint(model: Model) -> str:
    """Hash the state dict of a loaded model. The result differs from the fingerprints of its files."""
    digest = xxhash.xxh3_64()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_processor_fingerprint(processor: Processor) -> str:
    """Hash a processor's settings and chat template."""
    return xxhash.xxh3_64_hexdigest(f"{processor.to_json_string()} {processor.chat_template}".encode())


def _hash_weight_files(location: Location, revision: str | None = None) -> str:
    directory = resolve_local_directory(location, _WEIGHT_FILE_PATTERNS, revision)
    files = sorted(file for pattern in _WEIGHT_FILE_PATTERNS for file in directory.glob(pattern))
    return xxhash.xxh3_64_hexdigest(b"".join(_hash_file(file) for file in files))


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()
