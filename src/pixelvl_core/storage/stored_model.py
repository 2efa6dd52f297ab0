"""Saving, loading and uploading of models and codebooks."""

import os
from collections.abc import Collection
from contextvars import ContextVar
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from pixelvl_core.errors import InputError
from pixelvl_core.storage.adapter_records import (
    compute_weights_fingerprint,
    prepare_for_adapter,
    read_record,
    resolve_weight_files,
    write_adapter_records,
)
from pixelvl_core.storage.bundling import pop_push_options
from pixelvl_core.storage.formats import PathLike

UNSAVED_FINGERPRINT = "of no saved model"  # the fingerprint of weights that have changed since they were loaded
_DOWNLOAD_OPTIONS = ("cache_dir", "token", "local_files_only", "proxies")
# On a GPU, transformers would by default download kernel code from the Hub and run it.
NO_HUB_KERNELS: dict[str, Any] = {"use_kernels": False}
# `from_pretrained` calls `load_adapter` without forwarding custom keyword arguments.
_ALLOWS_DIFFERENT_BASE = ContextVar("allows_different_base", default=False)


class StoredModel(PreTrainedModel):
    """A model that saves its code, loads only safetensors, and rejects missing weights and mismatched adapters.

    Attributes:
        stored_fingerprint: The fingerprint of the checkpoint that it was loaded from, or saved to after training.
        stored_revision: That checkpoint's commit hash, if it is on the Hub.
        stored_codebook: The fingerprint of that checkpoint's codebook.
    """

    stored_fingerprint: str | None = None
    stored_revision: str | None = None
    stored_codebook: str | None = None

    def save_code(self, directory: PathLike) -> None:
        """Write the code to `directory`, and point the configuration's `auto_map` at it."""
        raise NotImplementedError

    def save_pretrained(self, save_directory: PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the model, or its adapter if it has one, together with its code."""
        push_options = pop_push_options(kwargs, save_directory)
        is_main_process = kwargs.get("is_main_process", True)
        if is_main_process:
            self.save_code(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)
        if is_main_process:
            if getattr(self, "peft_config", None):  # only the adapter was saved
                write_adapter_records(save_directory, self)
            elif self.stored_fingerprint == UNSAVED_FINGERPRINT:
                self.stored_fingerprint = compute_weights_fingerprint(resolve_weight_files(save_directory))
            apply_umask(save_directory)
            if push_options:
                self.push_to_hub(**push_options)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> Any:
        """Upload the model, privately unless `private=False`. With PixelVL installed, this equals `pixelvl push`."""
        for publisher in entry_points(group="pixelvl", name="push_to_hub"):
            return publisher.load()(self, repo_id, public=private is False, **kwargs)
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike | None,
        *args: Any,
        allow_different_base: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load a model, or an adapter together with its base model.

        Args:
            pretrained_model_name_or_path: A directory or a Hub repository.
            allow_different_base: Load an adapter even if it was trained on different base weights.
            **kwargs: Arguments of `PreTrainedModel.from_pretrained`.

        Returns:
            The model, with the loading report if `output_loading_info=True`.
        """
        kwargs["adapter_kwargs"] = dict(kwargs.get("adapter_kwargs") or {})
        location = _pin_base_revision(pretrained_model_name_or_path, kwargs)
        context_token = _ALLOWS_DIFFERENT_BASE.set(allow_different_base)
        try:
            return super().from_pretrained(location, *args, **NO_HUB_KERNELS | kwargs | {"use_safetensors": True})
        finally:
            _ALLOWS_DIFFERENT_BASE.reset(context_token)

    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> Any:
        report = PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
        location = load_config.pretrained_model_name_or_path
        if not load_config.ignore_mismatched_sizes:  # that option explicitly requests newly initialized weights
            require_no_missing_keys(location, report.missing_keys)
        if location:
            record_checkpoint_identity(model, location, **load_config.download_kwargs | {"force_download": False})
        return report

    def load_adapter(
        self, peft_model_id: str | None = None, *args: Any, allow_different_base: bool = False, **kwargs: Any
    ) -> Any:
        """Load an adapter, after checking its base model's fingerprint unless `allow_different_base` is set."""
        load_config = kwargs.get("load_config")
        # transformers expects a different key for DoRA's magnitude vectors, and would keep their initial values.
        weight_mapping = kwargs.get("weight_mapping") or getattr(load_config, "weight_mapping", None)
        magnitude_renaming = WeightRenaming(r"(lora_magnitude_vector\.[^.]+)$", r"\1.weight")
        kwargs["weight_mapping"] = [*(weight_mapping or get_model_conversion_mapping(self)), magnitude_renaming]
        if peft_model_id is not None and kwargs.get("adapter_state_dict") is None:
            download_kwargs = {**getattr(load_config, "download_kwargs", {}), **(kwargs.get("adapter_kwargs") or {})}
            prepare_for_adapter(
                self, peft_model_id, allow_different_base or _ALLOWS_DIFFERENT_BASE.get(), **download_kwargs
            )
        report = super().load_adapter(peft_model_id, *args, **kwargs)
        require_no_missing_keys(peft_model_id, report.missing_keys)
        return report


def _pin_base_revision(location: PathLike | None, kwargs: dict[str, Any]) -> PathLike | None:
    """Update `kwargs` to load an adapter's base model at the recorded `revision`, and return the location to load.

    transformers would otherwise load the base model from its main branch.
    """
    adapter_kwargs = kwargs["adapter_kwargs"]
    # An Auto class sets `_adapter_model_path`, and passes the base model as `location`.
    adapter = adapter_kwargs.get("_adapter_model_path", location)
    if not adapter:
        return location
    download_kwargs = {name: kwargs[name] for name in _DOWNLOAD_OPTIONS if name in kwargs}
    revision = adapter_kwargs.get("revision", kwargs.get("revision"))
    config = read_record(adapter, "adapter_config.json", revision=revision, **download_kwargs)
    if not config.get("revision"):
        return location
    base = config["base_model_name_or_path"]
    if os.path.isdir(base):
        return location
    adapter_kwargs |= {"_adapter_model_path": adapter, "revision": revision}
    if adapter != location:
        loaded_config = read_record(base, "config.json", revision=kwargs.get("revision"), **download_kwargs)
        pinned_config = read_record(base, "config.json", revision=config["revision"], **download_kwargs)
        if loaded_config != pinned_config:
            kwargs.pop("config", None)  # the Auto class read it from a later revision
    kwargs["revision"] = config["revision"]
    return base


def record_checkpoint_identity(model: PreTrainedModel, location: PathLike, **download_kwargs: Any) -> None:
    """Set `stored_fingerprint`, `stored_codebook` and `stored_revision` from the checkpoint at `location`."""
    if files := resolve_weight_files(location, **download_kwargs):
        model.stored_fingerprint = compute_weights_fingerprint(files)
        model.stored_codebook = getattr(model.config, "codebook_fingerprint", None)
        model.stored_revision = None if os.path.isdir(location) else get_commit_hash(files[0])


def get_commit_hash(cached_path: Path) -> str:
    """Return the commit hash of a file in the Hub cache: the path component after the last `snapshots`."""
    return cached_path.parts[len(cached_path.parts) - cached_path.parts[::-1].index("snapshots")]


def apply_umask(directory: PathLike) -> None:
    """Apply the umask to the safetensors files in `directory`, which that library creates with mode 0600."""
    umask = os.umask(0o077)  # reading the umask requires setting it
    os.umask(umask)
    for file in Path(directory).glob("*.safetensors"):
        if not file.is_symlink():
            file.chmod(0o666 & ~umask)


def require_no_missing_keys(location: PathLike | None, missing_keys: Collection[str]) -> None:
    """Raise `InputError` if the checkpoint at `location` did not provide every weight."""
    if missing_keys:
        raise InputError(
            f"{str(location)!r} lacks {len(missing_keys)} weight(s), such as {min(missing_keys)}. "
            "Use a complete checkpoint."
        )
