"""The metadata that an adapter stores about its base model, and its validation at load time."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from pixelvl_core.errors import InputError
from pixelvl_core.storage.formats import PathLike, check_format_version, read_json

ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
BASE_RECORD_NAME = "base_record.json"
CODEBOOK_RECORD_NAME = "codebook_record.json"
ADAPTER_CODEBOOK_NAME = (
    "codebook.safetensors"  # saved with an adapter if its base model lacks the pixel head's codebook
)
FORMAT_VERSION = 1
_SAMPLED_BLOCK_COUNT = 16
_SAMPLED_BLOCK_BYTES = 4096
_VOCABULARY_LAYERS = {"embed_tokens", "lm_head"}


def resolve_optional_file(location: Any, name: str, **download_kwargs: Any) -> Path | None:
    """Return the local path of the file `name` of a directory or Hub repository, or `None` if it does not exist."""
    path = cached_file(location, name, **download_kwargs | {"_raise_exceptions_for_missing_entries": False})
    return Path(path) if path else None


def read_record(location: PathLike, name: str, **download_kwargs: Any) -> dict[str, Any]:
    """Return the JSON file `name` of a directory or Hub repository, or an empty dict if it does not exist."""
    file = resolve_optional_file(location, name, **download_kwargs)
    return read_json(file) if file else {}


def resolve_weight_files(location: PathLike, **download_kwargs: Any) -> list[Path]:
    """Return the local paths of a checkpoint's safetensors files, downloading them if needed."""
    if single_file := resolve_optional_file(location, "model.safetensors", **download_kwargs):
        return [single_file]
    index = read_record(location, "model.safetensors.index.json", **download_kwargs)
    shards = set(index.get("weight_map", {}).values())
    return [Path(cached_file(location, name, **download_kwargs)) for name in sorted(shards)]


def compute_weights_fingerprint(files: list[Path]) -> str | None:
    """Hash each tensor's name, dtype, shape and up to 64 KB of its values, independently of the sharding.

    Training changes an entire matrix, so a sample detects it. In an embedding table it may change only some rows, so
    one value from every row is hashed too.

    Args:
        files: The checkpoint's safetensors files.

    Returns:
        16 hexadecimal digits, or `None` if there are no tensors.
    """
    digests = sorted(digest for file in files for digest in _iter_tensor_digests(file))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else None


def _iter_tensor_digests(file: Path) -> Iterator[bytes]:
    with safe_open(file, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118
            tensor = tensors.get_tensor(name)  # memory-mapped, so only the sampled bytes are read
            digest = hashlib.sha256(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            values = tensor.reshape(-1).view(torch.uint8)
            if len(values) > _SAMPLED_BLOCK_COUNT * _SAMPLED_BLOCK_BYTES:
                stride = (len(values) - _SAMPLED_BLOCK_BYTES) // (_SAMPLED_BLOCK_COUNT - 1)
                values = values.unfold(0, _SAMPLED_BLOCK_BYTES, stride)
            digest.update(values.contiguous().numpy().data)
            if tensor.ndim == 2 and _VOCABULARY_LAYERS.intersection(name.split(".")):
                digest.update(tensor[:, :1].flatten().contiguous().view(torch.uint8).numpy().data)
            yield digest.digest()


def read_base_fingerprint(adapter: PathLike, **download_kwargs: Any) -> str | None:
    """Return the fingerprint of the weights that `adapter` was trained on, or `None` if PEFT alone saved it."""
    record = read_record(adapter, BASE_RECORD_NAME, **download_kwargs)
    check_format_version("adapter", record.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return record.get("fingerprint")


def write_base_fingerprint(directory: PathLike, fingerprint: str | None) -> None:
    """Write the base model's `fingerprint` to the adapter in `directory`."""
    record = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint}
    Path(directory, BASE_RECORD_NAME).write_text(json.dumps(record) + "\n")


def write_adapter_records(directory: PathLike, model: PreTrainedModel) -> None:
    """Write the base fingerprint, the generation config and any codebook metadata of `model`'s adapter."""
    write_base_fingerprint(directory, model.stored_fingerprint)
    if model.can_generate():
        model.generation_config.save_pretrained(directory)
    if hasattr(getattr(model, "pixel_head", None), "modules_to_save"):
        record = {"fingerprint": model.config.codebook_fingerprint, "pixel_head_type": model.config.pixel_head_type}
        Path(directory, CODEBOOK_RECORD_NAME).write_text(json.dumps(record) + "\n")
        if model.config.codebook_fingerprint != model.stored_codebook:
            save_file(model.codebook.state_dict(), Path(directory, ADAPTER_CODEBOOK_NAME))


def check_base_fingerprint(adapter: PathLike, model: PreTrainedModel, hint: str, **download_kwargs: Any) -> None:
    """Raise an `InputError` that ends with `hint` if `adapter` was trained on weights other than those of `model`."""
    expected = read_base_fingerprint(adapter, **download_kwargs)
    actual = getattr(model, "stored_fingerprint", None)
    if expected and actual and expected != actual:
        raise InputError(
            f"The adapter {str(adapter)!r} was trained on weights with the fingerprint {expected}, and its base model "
            f"{model.name_or_path!r} has {actual}. {hint}"
        )


def prepare_for_adapter(
    model: PreTrainedModel, adapter: PathLike, allow_different_base: bool = False, **download_kwargs: Any
) -> None:
    """Validate an adapter, and apply its codebook, vocabulary size and generation config to `model`.

    Args:
        model: The base model, which is modified in place.
        adapter: The adapter's directory or Hub repository.
        allow_different_base: Skip the check of the base model's fingerprint.
        **download_kwargs: Arguments of `transformers.utils.cached_file`.
    """
    weights_path = resolve_optional_file(adapter, ADAPTER_WEIGHTS_NAME, **download_kwargs)
    if not weights_path:
        raise InputError(f"{str(adapter)!r} lacks {ADAPTER_WEIGHTS_NAME}. Copy it again, or save it in safetensors.")
    if not allow_different_base:
        check_base_fingerprint(
            adapter, model, "Load it on the matching base model, or pass allow_different_base=True.", **download_kwargs
        )
    record = read_record(adapter, CODEBOOK_RECORD_NAME, **download_kwargs)
    if record and hasattr(model, "set_codebook"):
        _prepare_pixel_head(
            model, adapter, record, resolve_optional_file(adapter, ADAPTER_CODEBOOK_NAME, **download_kwargs)
        )
    vocab_size = _read_vocab_size(weights_path)
    if vocab_size not in (None, model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(vocab_size, mean_resizing=False)  # the adapter overwrites every row
    # The adapter may use different EOS tokens.
    if settings := read_record(adapter, "generation_config.json", **download_kwargs):
        model.generation_config = GenerationConfig.from_dict(settings)


def _prepare_pixel_head(
    model: PreTrainedModel, adapter: PathLike, record: dict[str, str], codebook_path: Path | None
) -> None:
    codebook = model.codebook_class.from_codewords(**load_file(codebook_path)) if codebook_path else model.codebook
    base_fingerprint = model.config.codebook_fingerprint
    head_type = record.get("pixel_head_type", "free")
    if (codebook.fingerprint if codebook_path else base_fingerprint) != record["fingerprint"]:
        raise InputError(
            f"The pixel head in {str(adapter)!r} was trained with codebook {record['fingerprint']}, and its base model "
            f"{model.name_or_path!r} has {base_fingerprint or 'none'}. Restore the base that it was trained on."
        )
    if (base_fingerprint, model.config.pixel_head_type) != (record["fingerprint"], head_type):
        model.set_codebook(codebook, new_head=True, head_type=head_type)


def _read_vocab_size(weights_path: Path) -> int | None:
    """Return the row count of the adapter's full embedding or head weight, or `None` if it stores neither."""
    with safe_open(weights_path, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118
            if "lora_" not in name and name.endswith(".weight") and _VOCABULARY_LAYERS.intersection(name.split(".")):
                return tensors.get_slice(name).get_shape()[0]
    return None
