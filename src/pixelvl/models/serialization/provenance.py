"""Propagates a model's sources, licenses and vocabulary files to the models that derive from it."""

import os
import shutil
from pathlib import Path

from pixelvl.models.protocols import ModelConfig
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.serialization.pixel_head_files import StockPixelConfig
from pixelvl_core.pretrained.licenses import LICENSE_FILE_PATTERNS, copy_license_files, describe_source
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.pretrained.shards import resolve_local_directory
from pixelvl_core.storage.adapter_records import resolve_optional_file

INHERITED_LICENSE = "inherited"  # the license of a source whose card names none, but whose own sources are known
# Vocabularies that `save_pretrained` omits, since tokenizer.json replaces them. llama.cpp's converter reads them.
VOCABULARY_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
)


def copy_source_files(model: Location, output_directory: Path, label: str = "") -> None:
    """Copy a model's license and vocabulary files to the directory of a derived model.

    Args:
        model: The source model. For an adapter's `ModelLocation`, its base's files are copied.
        output_directory: The derived model's directory.
        label: The name of this source, if there are several. The derived model then has a new tokenizer, so only
            licenses are copied.
    """
    name, revision = (model.weights, model.revision) if isinstance(model, ModelLocation) else (model, None)
    # Most repositories have no license file, and the Hub client warns unless some file matches.
    source_directory = resolve_local_directory(name, ["config.json", *LICENSE_FILE_PATTERNS], revision)
    copy_license_files(source_directory, output_directory, label)
    if not label:
        _copy_vocabulary_files(name, revision, output_directory)


def _copy_vocabulary_files(source: Location, revision: str | None, output_directory: Path) -> None:
    """Offline, only cached files are copied. Files that the tokenizer has saved itself are kept."""
    for name in VOCABULARY_FILES:
        file = resolve_optional_file(source, name, revision=revision, _raise_exceptions_for_connection_errors=False)
        if file and not (output_directory / name).exists():
            shutil.copyfile(file, output_directory / name)


def get_derived_sources(location: Location, config: StockPixelConfig | ModelConfig) -> list[dict[str, str]] | None:
    """Build the `sources` of a derived model.

    Args:
        location: The parent model's directory or Hub id.
        config: The parent's `pixel_config`.

    Returns:
        The parent's sources, preceded by the parent itself if it is on the Hub.
    """
    if os.path.isdir(location):
        return config.sources
    parent = describe_source(location)
    ancestors = [source for source in config.sources or [] if source.get("id") != parent["id"]]
    if ancestors:
        parent.setdefault("license", INHERITED_LICENSE)
    return [parent, *ancestors]
