"""Reads and writes a checkpoint's tensors incrementally, so that the model need not fit in memory."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import NOT_FOUND, Location
from pixelvl_core.storage.formats import read_json
from pixelvl_core.storage.stored_model import apply_umask

_WEIGHTS_NAME = "model.safetensors"
_INDEX_NAME = "model.safetensors.index.json"


def resolve_local_directory(location: Location, patterns: list[str], revision: str | None = None) -> Path:
    """Return `location` if it is a directory. Otherwise download its files that match `patterns` from the Hub."""
    if os.path.isdir(location):
        return Path(location)
    try:
        return Path(snapshot_download(str(location), revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(f"{str(location)!r} {NOT_FOUND}") from error


class StoredTensors:
    """Lazy access by name to a checkpoint's tensors. Each is read on request and not cached.

    Args:
        location: A directory or a Hub repository.
        revision: The Hub revision.

    Attributes:
        shapes: The shape of each tensor, by name.
        max_shard_bytes: The size of the largest file.
    """

    def __init__(self, location: Location, revision: str | None = None) -> None:
        directory = resolve_local_directory(location, ["model*.safetensors", _INDEX_NAME], revision)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        file = directory / _INDEX_NAME
        try:
            names = set(read_json(file)["weight_map"].values()) if file.exists() else {_WEIGHTS_NAME}
            for file in sorted(directory / name for name in names):
                with safe_open(file, "pt") as shard:
                    for name in shard.keys():  # noqa: SIM118
                        self._files[name] = file
                        self.shapes[name] = tuple(shard.get_slice(name).get_shape())
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise InputError(f"Cannot read {str(file)!r} ({error}). Copy or download it again.") from error
        self.max_shard_bytes = max(file.stat().st_size for file in set(self._files.values()))

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as shard:
            return shard.get_tensor(name)


def save_in_shards(
    model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]], directory: Path, max_bytes: int
) -> None:
    """Save a checkpoint while holding only one shard in memory.

    Args:
        model: The model whose configuration and code are saved. It may be on the meta device.
        tensors: The (name, tensor) pairs to save as its weights.
        directory: The output directory.
        max_bytes: The maximum size of a shard that has more than one tensor.
    """
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = pending_bytes = 0

    def write_shard() -> None:
        save_file(pending, directory / f"{len(shards)}.partial", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > max_bytes:
            write_shard()
            pending_bytes = 0
        pending[name] = tensor.contiguous()
        total_bytes += tensor.nbytes
        pending_bytes += tensor.nbytes
    write_shard()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else _WEIGHTS_NAME
        (directory / f"{index}.partial").rename(directory / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        metadata = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / _INDEX_NAME).write_text(json.dumps(metadata, indent=2))
    apply_umask(directory)
    model.config.architectures = [type(model).__name__]
    model.save_code(directory)
    model.generation_config.save_pretrained(directory)
    model.config.save_pretrained(directory)
