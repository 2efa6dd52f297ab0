"""The files of a stock model's pixel head and codebook. They are in a subdirectory that other tools ignore."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from safetensors.torch import load_file, save_file
from torch import Tensor

from pixelvl.models.families import get_model_family
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl_core.errors import InputError
from pixelvl_core.modeling.pixel_prediction import PixelPredictionMixin
from pixelvl_core.pretrained.licenses import describe_source
from pixelvl_core.pretrained.loading import translate_weight_errors
from pixelvl_core.storage.adapter_records import read_record, resolve_optional_file
from pixelvl_core.storage.formats import check_format_version
from pixelvl_core.storage.stored_model import apply_umask

FORMAT_VERSION = 1
PIXEL_DIRECTORY = "pixel_supervision"
PIXEL_SETTINGS_NAME = f"{PIXEL_DIRECTORY}/settings.json"
PIXEL_WEIGHTS_NAME = f"{PIXEL_DIRECTORY}/head_and_codebook.safetensors"


@dataclass
class StockPixelConfig:
    """The fields that the configurations of UVU and HaploVL have, and a stock configuration lacks."""

    codebook_size: int = 0
    codebook_fingerprint: str | None = None
    pixel_head_type: str = "structured"
    image_loss_weight: float = 0.5
    sources: list[dict[str, str]] | None = None


def read_pixel_config(location: ModelLocation) -> StockPixelConfig:
    """Return the pixel head's settings and the sources of a stored model of any family, without loading it."""
    if not get_model_family(location.config).is_stock:
        return cast(StockPixelConfig, location.config)  # which has the same fields
    name, revision = _find_pixel_head(location)
    settings = read_record(name, PIXEL_SETTINGS_NAME, revision=revision)
    check_format_version("pixel head", settings.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    return StockPixelConfig(**settings, sources=[describe_source(location.weights, follow_base=True)])


def load_pixel_head(pixel_state: PixelPredictionMixin, source: ModelLocation | Path) -> None:
    """Load any pixel head stored with a model, an adapter or a checkpoint. An existing head is filled in place."""
    name, revision = _find_pixel_head(source) if isinstance(source, ModelLocation) else (str(source), None)
    settings = read_record(name, PIXEL_SETTINGS_NAME, revision=revision)
    if not settings:
        return
    file = resolve_optional_file(name, PIXEL_WEIGHTS_NAME, revision=revision)
    if file is None:
        raise InputError(f"{name!r} lacks {PIXEL_WEIGHTS_NAME}. Copy it again, or remove {PIXEL_DIRECTORY}/.")
    with translate_weight_errors(file):
        tensors = load_file(file)
    if pixel_state.pixel_head is None:
        codebook = pixel_state.codebook_class.from_codewords(tensors["codebook.codewords"], tensors["codebook.counts"])
        pixel_state.set_codebook(codebook, head_type=settings["pixel_head_type"])
    prefix = "pixel_head."
    head_tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    pixel_state.require_pixel_head().load_state_dict(head_tensors)


def save_pixel_head(pixel_state: PixelPredictionMixin, directory: Path, gathered_tensors: dict[str, Tensor]) -> None:
    """Write the pixel head, if there is one. Under FSDP its full weights are only in `gathered_tensors`."""
    if pixel_state.pixel_head is None:
        return
    gathered_tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in gathered_tensors.items()}
    tensors = pixel_state.pixel_head.state_dict(prefix="pixel_head.")
    tensors |= pixel_state.require_codebook().state_dict(prefix="codebook.")
    tensors = {name: gathered_tensors.get(name, tensor).contiguous() for name, tensor in tensors.items()}
    settings = asdict(pixel_state.pixel_config) | {"format_version": FORMAT_VERSION}
    del settings["sources"]
    (directory / PIXEL_DIRECTORY).mkdir(exist_ok=True)
    save_file(tensors, directory / PIXEL_WEIGHTS_NAME)
    (directory / PIXEL_SETTINGS_NAME).write_text(json.dumps(settings, indent=2) + "\n")
    apply_umask(directory / PIXEL_DIRECTORY)


def _find_pixel_head(location: ModelLocation) -> tuple[str, str | None]:
    """Return the `(repository, revision)` that stores the pixel head: the adapter if it has one, otherwise the base."""
    if location.base and resolve_optional_file(location.name, PIXEL_SETTINGS_NAME):
        return location.name, None
    return location.weights, location.revision
