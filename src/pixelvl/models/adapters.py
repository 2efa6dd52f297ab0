"""Loads a PEFT adapter onto its base model, and merges it."""

import logging
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from pixelvl.models.model_state import get_pixel_state
from pixelvl.models.protocols import Model
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.serialization.saving import override_saving_methods
from pixelvl.utils.extras import import_bitsandbytes
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import require_matching_shapes, translate_weight_errors
from pixelvl_core.storage.adapter_records import check_base_fingerprint, prepare_for_adapter
from pixelvl_core.storage.stored_model import UNSAVED_FINGERPRINT

_PROBE_TOKENS = 16
# The largest change in a logit that rounding explains, as a fraction of the largest logit.
_MERGE_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}

# PEFT imports bitsandbytes for any LoRA, which logs a missing kernel that only 4-bit inference on a CPU uses.
for _name in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
    logging.getLogger(_name).addFilter(lambda record: not re.search("gemm_4bit|-bitsandbytes", str(record.msg)))


def load_adapter(model: Model, adapter: ModelLocation, trainable: bool) -> Model:
    """Load an adapter onto its base model, after checking the base's fingerprint.

    Args:
        model: The base model, which is modified.
        adapter: The adapter's location.
        trainable: Whether the adapter's parameters require gradients.

    Returns:
        A `PeftModel` around `model`.
    """
    with translate_weight_errors(adapter), warnings.catch_warnings():
        if not adapter.allow_different_base:
            check_base_fingerprint(
                adapter.name,
                get_pixel_state(model),
                "Pass the correct base with --base, or pass allow_different_base=True.",
            )
        prepare_for_adapter(model, adapter.name, allow_different_base=True)
        warnings.filterwarnings("error", "Found missing adapter keys")
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")  # our merge unties them
        try:
            import_bitsandbytes()
            with model.register_load_state_dict_pre_hook(partial(_check_adapter_shapes, adapter)):
                return override_saving_methods(PeftModel.from_pretrained(model, adapter.name, is_trainable=trainable))
        except (UserWarning, KeyError, IndexError) as error:
            raise InputError(f"{adapter.name!r} lacks some of its weights. Use a complete adapter.") from error


def _check_adapter_shapes(
    adapter: ModelLocation, model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """A `load_state_dict` pre-hook, which gets the tensors under the names to which PEFT has mapped them."""
    parameters = model.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
    mismatches = [
        (name, state_dict[name].shape, parameter.shape)
        for name, parameter in parameters
        if name in state_dict and state_dict[name].shape != parameter.shape
    ]
    require_matching_shapes(adapter, mismatches)


@torch.no_grad()
def merge_adapter_weights(model: Model, inputs: Mapping[str, Any] | None = None) -> Model:
    """Merge an adapter into its base model, and check that the logits are unchanged.

    Args:
        model: A `PeftModel`, which must not be used afterwards.
        inputs: The inputs on which to compare the logits. Defaults to a short text.

    Returns:
        The base model with the merged weights.

    Raises:
        InputError: If PEFT cannot merge the adapter, or the merge changes the logits by more than rounding would.
    """
    base = model.eval().get_base_model()
    if inputs is None:
        inputs = {"input_ids": torch.arange(_PROBE_TOKENS, device=base.device)[None] + 100}
    expected_logits = _compute_probe_logits(model, inputs)
    tying_settings = [
        (config, config.tie_word_embeddings)
        for config in (base.config, base.config.get_text_config())
        if hasattr(config, "tie_word_embeddings")
    ]
    head, embeddings = _get_head_and_embeddings(base)
    was_tied = head.weight is embeddings.weight
    if was_tied:  # a merge into one would otherwise change the other
        head.weight = nn.Parameter(head.weight.clone(), head.weight.requires_grad)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|no longer tied)")
            base = model.merge_and_unload()
    except (AttributeError, NotImplementedError) as error:
        raise InputError(f"PEFT cannot merge this kind of adapter ({error}). Use it unmerged.") from error

    head, embeddings = _get_head_and_embeddings(base)
    is_tied = was_tied and torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    else:
        base.all_tied_weights_keys = {}
    for config, original_setting in tying_settings:  # PEFT has set it to False
        config.tie_word_embeddings = original_setting and is_tied
    # An adapter trained on the merged weights must not record the fingerprint of the unmerged base.
    get_pixel_state(base).stored_fingerprint = UNSAVED_FINGERPRINT
    difference = float((_compute_probe_logits(base, inputs) - expected_logits).abs().max())
    if not difference <= _MERGE_TOLERANCES[base.dtype] * float(expected_logits.abs().max()):
        raise InputError(f"Merging this adapter would change its logits by {difference:.3g}. Use it unmerged.")
    return base


def _compute_probe_logits(model: Model, inputs: Mapping[str, Any]) -> Tensor:
    return model(**inputs, use_cache=False, logits_to_keep=_PROBE_TOKENS).logits.float()


def _get_head_and_embeddings(model: Model) -> list[nn.Linear | nn.Embedding]:
    """Return `lm_head` and the input embeddings, without any PEFT wrapper."""
    return [
        next(module for module in layer.modules() if isinstance(module, nn.Linear | nn.Embedding))
        for layer in (model.get_output_embeddings(), model.get_input_embeddings())
    ]
