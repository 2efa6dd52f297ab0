"""Resolves a directory or a Hub id to a model, or to an adapter and its base."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

import modeling_haplovl  # noqa: F401
import modeling_uvu  # noqa: F401  (both register their classes)
from pixelvl.adapter_files import find_base, read_adapter_config
from pixelvl.models.protocols import ModelConfig
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location, load_config
from pixelvl_core.storage.stored_model import get_commit_hash

_OFFICIAL_HAPLOVL_TYPE = "haplo"


@dataclass(frozen=True)
class ModelLocation:
    """A resolved model or adapter. Any function that takes a directory or a Hub id also takes this.

    Attributes:
        name: The directory or Hub id of the model or the adapter.
        base: The directory or Hub id of an adapter's base model. None for a full model.
        revision: The revision of `weights`, if that is on the Hub.
        config: The configuration of `weights`.
        allow_different_base: Whether to load the adapter even if the base's fingerprint differs from its record.
    """

    name: str
    base: str | None
    revision: str | None
    config: ModelConfig
    allow_different_base: bool

    @property
    def weights(self) -> str:
        """The location of the full model: `base` for an adapter, and otherwise `name`."""
        return self.base or self.name

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name


def locate_model(
    location: Location, base: Location | None = None, allow_different_base: bool = False, revision: str | None = None
) -> ModelLocation:
    """Read the configuration of a model, or of an adapter and its base, without loading any weights.

    Args:
        location: The directory or Hub id of a model or an adapter.
        base: A base model to use instead of the one that the adapter records.
        allow_different_base: Accept a base whose weights differ from those that the adapter was trained on.
        revision: The Hub revision of the full model.

    Returns:
        The resolved location.
    """
    if isinstance(location, ModelLocation) and not (base or allow_different_base or revision):
        return location
    name = os.fspath(location)
    adapter_config = read_adapter_config(name)
    if not adapter_config:
        config = _load_config(name, revision)
        if base or allow_different_base:
            raise InputError(f"{name!r} is not an adapter, so it has no base. Drop --base and --allow-different-base.")
        return ModelLocation(name, None, revision, config, False)
    recorded_base = adapter_config["base_model_name_or_path"]
    base = os.fspath(base) if base else find_base(name, recorded_base)
    revision = revision or (adapter_config.get("revision") if base == recorded_base else None)
    try:
        config = load_config(base, revision)
    except InputError as error:
        raise InputError(f"The adapter {name!r} needs its base model, but {error}") from error
    commit = None if os.path.isdir(base) else get_commit_hash(Path(cached_file(base, "config.json", revision=revision)))
    return ModelLocation(name, base, commit, config, allow_different_base)


def _load_config(name: str, revision: str | None) -> Any:
    try:
        return load_config(name, revision)
    except InputError as error:
        # `AutoConfig` raises `ValueError` for a readable configuration whose model type it does not know.
        if not isinstance(error.__cause__, ValueError) or _read_model_type(name, revision) != _OFFICIAL_HAPLOVL_TYPE:
            raise
        fix = "Convert it with `pixelvl init haplovl --from-official`."
        raise InputError(f"{name!r} is a HaploVL in its authors' format. {fix}") from error


def _read_model_type(name: str, revision: str | None) -> str | None:
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
    except (OSError, ValueError):
        return None
    return settings.get("model_type")
