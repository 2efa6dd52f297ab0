"""Stages the files of a model, an adapter or a codebook for upload. Other files in its directory are never uploaded."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from pixelvl.adapter_files import compute_local_fingerprint, read_adapter_config
from pixelvl.hub.privacy import remove_local_paths, remove_local_settings
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.serialization.pixel_head_files import PIXEL_DIRECTORY, PIXEL_SETTINGS_NAME, PIXEL_WEIGHTS_NAME
from pixelvl.models.serialization.provenance import VOCABULARY_FILES
from pixelvl.models.serialization.task_file import TASK_FILE
from pixelvl.models.serialization.teacher_record import TEACHER_FILE
from pixelvl.utils.names import is_path
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.licenses import find_license_files
from pixelvl_core.storage.adapter_records import (
    ADAPTER_CODEBOOK_NAME,
    ADAPTER_WEIGHTS_NAME,
    BASE_RECORD_NAME,
    CODEBOOK_RECORD_NAME,
    read_base_fingerprint,
    resolve_optional_file,
    write_base_fingerprint,
)
from pixelvl_core.storage.formats import read_json
from tokenization_pixel import PixelCodebookConfig

CARD_FILE = "README.md"
RECIPE_FILE = "recipe.yaml"
SCORES_FILE = "scores.json"
_INDEX_FILE = "model.safetensors.index.json"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "chat_template.json",
    *VOCABULARY_FILES,
)
_COPIED_FILES_BY_KIND = {
    "model": ("config.json", "generation_config.json", _INDEX_FILE, TEACHER_FILE, TASK_FILE, *_PROCESSOR_FILES),
    "adapter": ("adapter_config.json", "generation_config.json", CODEBOOK_RECORD_NAME, TASK_FILE, *_PROCESSOR_FILES),
    "codebook": ("config.json", _INDEX_FILE),
}
# A push deletes remote files that match and that it does not upload: they would change what loads, or describe other
# weights.
MANAGED_FILE_PATTERNS = (
    "config.json",
    "adapter_config.json",
    BASE_RECORD_NAME,
    CODEBOOK_RECORD_NAME,
    ADAPTER_CODEBOOK_NAME,
    RECIPE_FILE,
    SCORES_FILE,
    TASK_FILE,
    f"{PIXEL_DIRECTORY}/*",
    "*preprocessor_config.json",
    "chat_template.json",
    *VOCABULARY_FILES,
    "model*.safetensors*",
    ADAPTER_WEIGHTS_NAME,
)


@dataclass(frozen=True)
class Artifact:
    """A local directory that can be published."""

    kind: Literal["model", "adapter", "codebook"]
    location: ModelLocation

    @property
    def directory(self) -> Path:
        return Path(self.location)


def identify_artifact(location: ModelLocation) -> Artifact:
    """Determine the kind of artifact at `location`, and refuse one that others could not load from the Hub."""
    model_type = location.config.model_type
    if model_type == PixelCodebookConfig.model_type:
        return Artifact("codebook", location)
    if type(location.config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise InputError(
            f"{str(location)!r} has the unsupported model type {model_type!r}. Upload it with `hf upload`."
        )
    if not location.base:
        return Artifact("model", location)
    if is_path(location.base):
        raise InputError(
            f"The adapter's base is the local directory {location.base!r}, which other users cannot load. "
            "Push the base first and pass --base REPO_ID, or add --merge."
        )
    if "pixel_skip" in (read_adapter_config(location).get("modules_to_save") or []):
        modeling_file = resolve_optional_file(location.base, f"modeling_{model_type}.py", revision=location.revision)
        if not (modeling_file and b"pixel_skip" in modeling_file.read_bytes()):
            raise InputError(
                f"The modeling code in {location.base!r} has no pixel_skip module, which this adapter trains. "
                "Push that model again, or add --merge."
            )
    return Artifact("adapter", location)


def stage_artifact(artifact: Artifact, staging_directory: Path) -> None:
    """Copy the configuration files without local paths, copy the processor and licenses, and link the weights."""
    for name in _COPIED_FILES_BY_KIND[artifact.kind]:
        file = artifact.directory / name
        if not file.is_file() or (name == TEACHER_FILE and is_path(read_json(file)["teacher"])):
            continue
        if name.endswith("config.json"):
            config = remove_local_paths(read_json(file))
            if name == "adapter_config.json":
                config |= {"base_model_name_or_path": artifact.location.base, "revision": artifact.location.revision}
            (staging_directory / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        else:
            shutil.copyfile(file, staging_directory / name)
    for file in find_license_files(artifact.directory):
        shutil.copyfile(file, staging_directory / file.name)
    pixel_head_names = (
        [PIXEL_SETTINGS_NAME, PIXEL_WEIGHTS_NAME] if (artifact.directory / PIXEL_SETTINGS_NAME).exists() else []
    )
    for name in [*_list_weight_files(artifact), *pixel_head_names]:
        file = artifact.directory / name
        if not file.is_file():
            raise InputError(f"{str(file)!r} does not exist. Use a complete checkpoint in safetensors format.")
        (staging_directory / name).parent.mkdir(exist_ok=True)
        _link_or_copy_file(file.resolve(), staging_directory / name)
    if artifact.kind == "adapter":
        write_base_fingerprint(staging_directory, _find_base_fingerprint(artifact.directory))


def _find_base_fingerprint(adapter_directory: Path) -> str | None:
    """Return the recorded fingerprint, or else that of the base directory in adapter_config.json if it exists."""
    if fingerprint := read_base_fingerprint(adapter_directory):
        return fingerprint
    base = read_adapter_config(adapter_directory)["base_model_name_or_path"]
    return compute_local_fingerprint(base) if base and Path(base).is_dir() else None


def stage_recipe(run_directory: Path, staging_directory: Path) -> None:
    """Copy recipe.yaml, if there is one, without its machine-specific settings."""
    file = run_directory / RECIPE_FILE
    if not file.is_file():
        return
    try:
        settings = remove_local_settings(dict(yaml.safe_load(file.read_bytes())))
    except (TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"{str(file)!r} is not a YAML mapping of settings. Correct or remove it.") from error
    (staging_directory / RECIPE_FILE).write_text(yaml.safe_dump(settings), encoding="utf-8")


def _list_weight_files(artifact: Artifact) -> list[str]:
    directory = artifact.directory
    if artifact.kind == "adapter":
        return (
            [ADAPTER_WEIGHTS_NAME, ADAPTER_CODEBOOK_NAME]
            if (directory / ADAPTER_CODEBOOK_NAME).exists()
            else [ADAPTER_WEIGHTS_NAME]
        )
    if (directory / "model.safetensors").exists() or not (directory / _INDEX_FILE).exists():
        return ["model.safetensors"]
    shard_names = read_json(directory / _INDEX_FILE).get("weight_map", {}).values()
    return sorted({Path(name).name for name in shard_names})


def _link_or_copy_file(source: Path, destination: Path) -> None:
    try:
        destination.symlink_to(source)
    except OSError:  # Windows may not permit symbolic links
        shutil.copyfile(source, destination)


def list_files(directory: Path) -> dict[str, Path]:
    """Return every file below `directory`, keyed by its path in the repository."""
    return {file.relative_to(directory).as_posix(): file for file in sorted(directory.rglob("*")) if file.is_file()}
