"""Saves a model or an adapter of any family. A stock model is saved as a stock checkpoint."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from torch import Tensor
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from pixelvl.models.families import get_model_family
from pixelvl.models.model_state import PixelState, get_model_state, get_pixel_state
from pixelvl.models.protocols import Model, unwrap_adapter
from pixelvl.models.serialization.pixel_head_files import save_pixel_head
from pixelvl.models.serialization.unloaded_weights import read_unloaded_weights
from pixelvl.utils.rounding import round_stochastically
from pixelvl_core.storage.adapter_records import (
    compute_weights_fingerprint,
    resolve_weight_files,
    write_adapter_records,
    write_base_fingerprint,
)
from pixelvl_core.storage.bundling import pop_push_options
from pixelvl_core.storage.stored_model import UNSAVED_FINGERPRINT, StoredModel, apply_umask


def save_model(
    model: Model,
    directory: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    is_checkpoint: bool = False,
    state_dict: dict[str, Tensor] | None = None,
    is_main_process: bool = True,
    **options: Any,
) -> None:
    """Save the weights or the adapter, the pixel head, and an adapter's records of its base.

    Args:
        model: A transformers model or a `PeftModel`.
        directory: The output directory.
        dtype: The dtype to which a full model's weights are rounded, stochastically. None saves them as they are.
        is_checkpoint: Keep the tensor names that the model has in memory, which `Trainer` needs in order to resume.
        state_dict: The gathered weights of a sharded model.
        is_main_process: Whether this process writes files.
        **options: Passed to the library's `save_pretrained`.
    """
    directory = Path(directory)
    has_card = (directory / "README.md").exists()
    is_stock = get_model_family(model.config).is_stock
    is_adapter = bool(getattr(model, "peft_config", None))
    weights = state_dict
    if not is_adapter:
        weights = _round_weights(model.state_dict() if state_dict is None else state_dict, dtype)
        if is_stock:
            weights = _convert_to_stock_weights(model, weights, is_checkpoint, options)
    _get_library_class(model).save_pretrained(
        model, os.fspath(directory), state_dict=weights, is_main_process=is_main_process, **options
    )
    if not is_main_process:
        return

    pixel_state = get_pixel_state(model)
    if is_adapter:
        for name in options.get("selected_adapters") or model.peft_config:
            _write_adapter_records(model, directory if name == "default" else directory / name)
    else:
        if dtype is not None:
            _write_config_dtype(directory, dtype)
        if pixel_state.stored_fingerprint == UNSAVED_FINGERPRINT:
            pixel_state.stored_fingerprint = compute_weights_fingerprint(resolve_weight_files(directory))
    if is_stock:
        save_pixel_head(pixel_state, directory, state_dict or {})
        if not has_card:
            _write_source_card(pixel_state, directory)
    elif is_adapter and not has_card:
        (directory / "README.md").unlink(missing_ok=True)  # PEFT's empty card; the base's configuration has the sources
    apply_umask(directory)


def get_default_save_dtype(model: Model) -> torch.dtype | None:
    """Return the source's dtype for a stock model, which trains and merges in float32. None keeps the current one."""
    location = get_model_state(model).location
    return location.config.dtype if location and get_model_family(model.config).is_stock else None


def override_saving_methods(model: Model) -> Model:
    """Route `save_pretrained` and `push_to_hub` of a model that users receive through PixelVL, and return it.

    This is the only lasting change to a library's object. Without it, `trainer.model.save_pretrained` would lose the
    pixel head and the base's fingerprint, and `trainer.model.push_to_hub` would create a public repository.
    """
    if unwrap_adapter(model) is not model:
        if not isinstance(model, _AdapterSavingMixin):
            model.__class__ = _create_adapter_class(_get_library_class(model))
            for config in model.peft_config.values():
                config.base_model_name_or_path = model.name_or_path or config.base_model_name_or_path
                config.revision = get_pixel_state(model).stored_revision
        override_saving_methods(unwrap_adapter(model))  # which `merge_and_unload` returns
    elif get_model_family(model.config).is_stock:  # a subclass would lose what transformers registers by class
        vars(model).update(save_pretrained=partial(_save_pretrained, model), push_to_hub=partial(_push_to_hub, model))
    return model


def _save_pretrained(model: Model, save_directory: str | os.PathLike[str], **options: Any) -> None:
    push_options = pop_push_options(options, save_directory)
    save_model(model, save_directory, **get_model_state(model).save_options | options)
    if push_options and options.get("is_main_process", True):
        model.push_to_hub(**push_options)


def _push_to_hub(model: Model, repo_id: str, **options: Any) -> Any:
    return StoredModel.push_to_hub(model, repo_id, **options)  # type: ignore[arg-type]


class _AdapterSavingMixin:
    library_class: type
    save_pretrained = _save_pretrained
    push_to_hub = _push_to_hub

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _create_empty_adapter, (_get_library_class(self),), self.__getstate__()


@cache
def _create_adapter_class(library_class: type) -> type:
    return type(library_class.__name__, (_AdapterSavingMixin, library_class), {"library_class": library_class})


def _create_empty_adapter(library_class: Any) -> Any:
    return object.__new__(_create_adapter_class(library_class))


def _get_library_class(model: Model) -> Any:
    """Return the class of `model` without `_AdapterSavingMixin`. FSDP may have subclassed the adapter's class."""
    return model.library_class if isinstance(model, _AdapterSavingMixin) else type(model)


def _round_weights(weights: dict[str, Tensor], dtype: torch.dtype | None) -> dict[str, Tensor]:
    if dtype is None:
        return weights
    weights = dict(weights)
    rounded: dict[tuple[torch.device, int, torch.Size], Tensor] = {}  # by storage, so that tied weights stay tied
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            storage_key = (tensor.device, tensor.data_ptr(), tensor.shape)
            if storage_key not in rounded:
                rounded[storage_key] = round_stochastically(tensor, dtype, name)
            weights[name] = rounded[storage_key]
    return weights


def _convert_to_stock_weights(
    model: Model, weights: dict[str, Tensor], is_checkpoint: bool, options: dict[str, Any]
) -> dict[str, Tensor]:
    """Drop the pixel head, and add the source's tensors that the model class does not load. It updates `options`."""
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith("pixel_head.")}
    options.setdefault("save_original_format", not is_checkpoint)
    if get_model_state(model).location is None:
        return weights
    unloaded_weights = read_unloaded_weights(model, get_pixel_state(model).stored_revision)
    if unloaded_weights and options["save_original_format"]:  # its conversion must not see names that are stored ones
        weights = revert_weight_conversion(model, remove_tied_weights_from_state_dict(weights, model))
        options["save_original_format"] = False
    return weights | unloaded_weights


def _write_adapter_records(model: Model, directory: Path) -> None:
    if get_model_family(model.config).is_stock:
        write_base_fingerprint(directory, get_pixel_state(model).stored_fingerprint)
        model.generation_config.save_pretrained(directory)
    else:
        write_adapter_records(directory, unwrap_adapter(model))
    apply_umask(directory)


def _write_config_dtype(directory: Path, dtype: torch.dtype) -> None:
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    for section in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        section.dtype = dtype
    config.save_pretrained(directory)


def _write_source_card(pixel_state: PixelState, directory: Path) -> None:
    """A stock configuration has no field for the source's id and license, so a card holds them."""
    source = (pixel_state.pixel_config.sources or [{}])[0]
    card = ModelCardData(
        base_model=source.get("id"), license=source.get("license"), license_name=source.get("license_name")
    )
    (directory / "README.md").write_text(f"---\n{card.to_yaml()}\n---\n", encoding="utf-8")
