"""Writes a model as GGUF files with llama.cpp's converter, beside the files that llama.cpp and Ollama start from."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from pixelvl.export.divergence import Divergence
from pixelvl.export.gguf.families import (
    LlamaCppSettings,
    get_llama_cpp_settings,
    get_stock_architecture,
    require_supported_family,
)
from pixelvl.export.gguf.llama_cpp import find_converter, find_quantizer, quantize_model
from pixelvl.export.gguf.quantization import (
    CONVERTER_QUANTIZATIONS,
    FLOAT_QUANTIZATIONS,
    QUANTIZATIONS,
    get_merge_dtype_name,
    get_projector_quantization,
)
from pixelvl.export.gguf.templates import build_llama_cpp_template, build_ollama_template, get_image_format
from pixelvl.export.stock_checkpoint import explain_export_errors, export_model, load_exportable_processor
from pixelvl.loading import load_processor, locate_vlm
from pixelvl.models.serialization.task_file import copy_task_file
from pixelvl.outputs import require_unused, write_directory_atomically
from pixelvl.utils.extras import require_extra
from pixelvl.utils.names import get_public_name
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.licenses import copy_license_files
from pixelvl_core.pretrained.loading import Location

logger = logging.getLogger(__name__)

MODEL_FILE, PROJECTOR_FILE, TEMPLATE_FILE = "model.gguf", "mmproj.gguf", "chat_template.jinja"
SERVER_SCRIPT = "serve.sh"


def export_gguf(
    model: Location,
    out: str | os.PathLike[str],
    *,
    quantization: str | None = None,
    dtype: torch.dtype | None = None,
    llama_cpp: str | os.PathLike[str] | None = None,
) -> Divergence:
    """Save `model` as `model.gguf` and `mmproj.gguf`, with its chat template, a server script and a Modelfile.

    Args:
        model: A stock model, a UVU imported from one, or an adapter on either.
        out: The output directory, which must be new or empty.
        quantization: The type of the language model's weights, one of `QUANTIZATIONS`. The default is the type of
            `dtype`, or `"f16"`.
        dtype: The dtype of the merged weights that the converter reads. The default suits `quantization`.
        llama_cpp: A checkout of llama.cpp. The default is `LLAMA_CPP_DIR`, or an installed converter.

    Returns:
        The KL divergence of the merged weights from the unmerged float32 model. It excludes the quantization error.
    """
    quantization = (quantization or FLOAT_QUANTIZATIONS.get(str(dtype).removeprefix("torch."), "f16")).lower()
    if quantization not in QUANTIZATIONS:
        raise InputError(f"quantization is {quantization!r}. Use one of {', '.join(QUANTIZATIONS)}.")
    require_unused(out)
    location = locate_vlm(model)
    processor = load_exportable_processor(location)
    with explain_export_errors(location):
        require_supported_family(location.config)
    converter = find_converter(llama_cpp)
    quantizer = None if quantization in CONVERTER_QUANTIZATIONS else find_quantizer(quantization, llama_cpp)
    require_extra("gguf", "sentencepiece")  # the converter imports it for every model
    architecture, supported_architectures = (
        get_stock_architecture(location.config),
        converter.list_vision_architectures(),
    )
    with explain_export_errors(location):
        if architecture not in supported_architectures:
            raise InputError(
                f"{converter.script} lacks {architecture}. Update llama.cpp, or use --format transformers."
            )
        settings = get_llama_cpp_settings(location.config, processor)

    name = get_public_name(location)
    with write_directory_atomically(out) as directory:
        checkpoint = directory / "checkpoint"
        divergence = export_model(
            location, checkpoint, dtype=dtype or getattr(torch, get_merge_dtype_name(quantization))
        )
        with explain_export_errors(location):
            _write_templates(checkpoint, directory, settings)
        _apply_settings(checkpoint, directory / TEMPLATE_FILE, settings)
        logger.info("Converting to GGUF with %s.", converter.script)
        projector_quantization = get_projector_quantization(quantization)
        converter.convert(checkpoint, directory / PROJECTOR_FILE, projector_quantization, name, is_projector=True)
        if quantizer is None:
            converter.convert(checkpoint, directory / MODEL_FILE, quantization, name, is_projector=False)
        else:
            converter.convert(checkpoint, checkpoint / MODEL_FILE, "f16", name, is_projector=False)
            quantize_model(quantizer, checkpoint / MODEL_FILE, directory / MODEL_FILE, quantization)
        _write_server_script(directory / SERVER_SCRIPT, settings)
        copy_license_files(checkpoint, directory)
        copy_task_file(checkpoint, directory)
        shutil.rmtree(checkpoint)
    return divergence


def _write_templates(checkpoint: Path, directory: Path, settings: LlamaCppSettings) -> None:
    """Write the chat template and the Modelfile. They derive from the stock processor, which differs from a UVU's."""
    processor = load_processor(checkpoint)
    image_format = get_image_format(processor, settings.image_separator)
    (directory / TEMPLATE_FILE).write_text(build_llama_cpp_template(processor, image_format), encoding="utf-8")
    lines = [
        f"FROM ./{MODEL_FILE}",
        f"FROM ./{PROJECTOR_FILE}",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f'TEMPLATE """{build_ollama_template(processor, image_format)}"""',
    ]
    if settings.image_token_range is not None:
        min_tokens, max_tokens = settings.image_token_range
        lines.insert(0, f"# Ollama cannot apply this model's range of {min_tokens} to {max_tokens} tokens per image.")
    (directory / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _apply_settings(checkpoint: Path, template_file: Path, settings: LlamaCppSettings) -> None:
    """Edit the temporary checkpoint, from which the converter copies these values into the GGUF metadata."""
    _update_json_file(checkpoint / "config.json", "text_config", settings.text_config)
    _update_json_file(checkpoint / "processor_config.json", "image_processor", settings.image_processor)
    template = template_file.read_text(encoding="utf-8")
    _update_json_file(checkpoint / "tokenizer_config.json", None, {"chat_template": template})


def _update_json_file(file: Path, section: str | None, values: dict[str, Any]) -> None:
    if values:
        content = json.loads(file.read_bytes())
        (content if section is None else content[section]).update(values)
        file.write_text(json.dumps(content), encoding="utf-8")


def _write_server_script(file: Path, settings: LlamaCppSettings) -> None:
    options = f'--model "$directory/{MODEL_FILE}" --mmproj "$directory/{PROJECTOR_FILE}" --temp 0'
    if settings.image_token_range is not None:
        min_tokens, max_tokens = settings.image_token_range
        options += f" --image-min-tokens {min_tokens} --image-max-tokens {max_tokens}"
    file.write_text(
        "#!/bin/sh\n"
        "# Serves this model with the image settings that it was trained with. Arguments go to llama-server.\n"
        'directory=$(dirname "$0")\n'
        f'exec llama-server {options} "$@"\n'
    )
    file.chmod(0o755)
