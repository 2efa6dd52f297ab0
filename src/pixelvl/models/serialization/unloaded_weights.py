"""Stored tensors that a model class does not load, such as multi-token prediction layers. Other engines use them."""

import logging
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from pixelvl_core.storage.adapter_records import resolve_weight_files

logger = logging.getLogger(__name__)


def read_unloaded_weights(model: PreTrainedModel, revision: str | None) -> dict[str, Tensor]:
    """Return the tensors of `model`'s source checkpoint that `from_pretrained` maps to no key of its state dict.

    They have their stored names and dtypes. An unreadable source gives a warning, so that a save never fails for it.
    """
    try:
        return _read_unmapped_tensors(model, resolve_weight_files(model.name_or_path, revision=revision))
    except (OSError, ValueError, SafetensorError):
        logger.warning(
            "Cannot read the source checkpoint %r, so any of its tensors that %s does not load are not saved.",
            model.name_or_path,
            type(model).__name__,
        )
        return {}


def _read_unmapped_tensors(model: PreTrainedModel, files: list[Path]) -> dict[str, Tensor]:
    state_dict = model.state_dict()
    transforms = getattr(model, "_weight_conversions", None) or []  # those that `from_pretrained` applied
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def is_loaded(stored_name: str) -> bool:
        loaded_name, _ = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, state_dict)
        return loaded_name in state_dict or stored_name in state_dict

    tensors = {}
    for file in files:
        with safe_open(file, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                if not is_loaded(name):
                    tensors[name] = shard.get_tensor(name).clone()  # the save may overwrite the memory-mapped file
    return tensors
