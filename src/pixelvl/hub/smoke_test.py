"""Loads the staged files and runs the model once before they are uploaded."""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from pixelvl.hub.artifact import Artifact
from pixelvl.loading import create_probe_inputs, load_codebook, load_model, load_processor
from pixelvl.models.model_state import get_pixel_state
from pixelvl.models.protocols import Model, Processor
from pixelvl.outputs import write_directory_atomically
from pixelvl.utils.devices import get_default_device
from pixelvl_core.errors import InputError
from pixelvl_core.storage.adapter_records import write_base_fingerprint
from pixelvl_core.storage.formats import read_json


def run_smoke_test(artifact: Artifact, staging_directory: Path) -> Any:
    """Load, run and return the model or codebook in `staging_directory`, and add its code and processor there."""
    model: Any
    try:
        if artifact.kind == "codebook":
            model, processor = load_codebook(staging_directory), None
        else:
            model = load_model(staging_directory, allow_different_base=artifact.location.allow_different_base)
            processor = load_processor(staging_directory)
    except InputError as error:  # name the user's directory, not the temporary one
        raise InputError(str(error).replace(str(staging_directory), str(artifact.directory))) from error
    if processor is None:
        model.decode(model.encode(Image.radial_gradient("L")))
    else:
        if not _compute_probe_logits(model, processor, get_default_device()).isfinite().all():
            raise InputError(
                f"{str(artifact.directory)!r} gives logits that are not finite. Use an earlier checkpoint."
            )
        with write_directory_atomically(
            staging_directory
        ) as directory:  # an adapter without a processor gets its base's
            processor.save_pretrained(directory)
    if artifact.kind == "adapter":
        write_base_fingerprint(staging_directory, get_pixel_state(model).stored_fingerprint)
    elif hasattr(model, "save_code"):  # a stock model has no custom code
        model.save_code(staging_directory)
        config_file = staging_directory / "config.json"
        config = read_json(config_file) | {"auto_map": model.config.auto_map}
        config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return model


@torch.no_grad()
def _compute_probe_logits(model: Model, processor: Processor, device: torch.device) -> Tensor:
    try:
        inputs = create_probe_inputs(processor).to(device)
        return model.to(device)(**inputs, use_cache=False, logits_to_keep=1).logits.cpu()
    except torch.OutOfMemoryError:  # a trainer may still hold the GPU's memory
        return _compute_probe_logits(model, processor, torch.device("cpu"))
    finally:
        model.cpu()
