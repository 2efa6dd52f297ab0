"""Carries a typed batch through `Trainer`, which handles only dictionaries."""

from typing import Any

from pixelvl.models.batches import Batch

_BATCH_KEY = "batch"


def to_trainer_inputs(batch: Batch) -> dict[str, Any]:
    """Return `batch` together with the tensors from which `Trainer` counts tokens and targets."""
    inputs = {name: batch.inputs[name] for name in ("input_ids", "attention_mask") if name in batch.inputs}
    return inputs | {"labels": batch.require_labels(), _BATCH_KEY: batch}


def has_typed_batch(inputs: dict[str, Any]) -> bool:
    """Whether `inputs` come from `to_trainer_inputs`, and not from one of `Trainer`'s data loaders."""
    return _BATCH_KEY in inputs


def get_batch(inputs: dict[str, Any]) -> Batch:
    """Return the batch from `to_trainer_inputs`, or convert a collator's output."""
    return inputs[_BATCH_KEY] if has_typed_batch(inputs) else Batch.from_dict(inputs)
