"""Collects hidden states from the training data to calibrate a new pixel head."""

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from pixelvl.models.batches import Batch
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError
from pixelvl_core.loss.pixel_head import calibrate_pixel_head

_POSITIONS_PER_ROW = 256
_MAX_GPU_MEMORY_FRACTION = 0.8  # of the free memory. A larger model is calibrated on the CPU.


@torch.no_grad()
def calibrate_and_broadcast(
    vlm: VisionLanguageModel, batches: Iterable[dict[str, Tensor]], accelerator: Accelerator
) -> None:
    """Calibrate the pixel head on the main process, and broadcast it. Every rank must call this.

    Args:
        vlm: The model. Before FSDP shards it, it is on the CPU.
        batches: Batches of one unpadded row each.
        accelerator: The trainer's accelerator.
    """
    if is_deepspeed_zero3_enabled():
        raise InputError("Under ZeRO-3 no rank has the weights for calibration. Use FSDP2, or --calibration_rows 0.")
    model = vlm.transformers_model
    original_device, device = model.device, accelerator.device
    if accelerator.is_main_process:
        should_move = (
            original_device.type == "cpu"
            and device.type == "cuda"
            and model.get_memory_footprint() < _MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        )
        if should_move:
            model.to(device)
        with accelerator.autocast():
            _calibrate_head(vlm, batches)
        if should_move:
            model.to(original_device)
    if accelerator.num_processes > 1:
        for tensor in _get_trainable_copy(vlm.pixel_state.require_pixel_head()).state_dict().values():
            tensor.copy_(broadcast(torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)))


def _calibrate_head(vlm: VisionLanguageModel, batches: Iterable[dict[str, Tensor]]) -> None:
    patch_samples: list[Tensor] = []  # hidden states that predict a patch
    text_samples: list[Tensor] = []  # hidden states that predict a text token
    pixel_state = vlm.pixel_state
    vlm.model.eval()
    for batch in batches:
        hidden_states, input_ids = vlm.compute_hidden_states(Batch.from_dict(batch))[0], batch["input_ids"][0]
        predictors = torch.cat([input_ids[:0], *pixel_state.get_pixel_predictor_indices(**batch)])
        is_text = ~torch.isin(input_ids, input_ids.new_tensor(pixel_state.placeholder_ids))
        patch_samples.append(_subsample_positions(hidden_states[predictors[predictors >= 0]]))
        text_samples.append(_subsample_positions(hidden_states[:-1][is_text[1:] & is_text[:-1]]))
    if any(map(len, patch_samples)):
        head, patch_states = _get_trainable_copy(pixel_state.require_pixel_head()), torch.cat(patch_samples)
        if getattr(head, "is_new", False):
            head.standardize(patch_states)
        calibrate_pixel_head(
            head, pixel_state.lm_head, patch_states, torch.cat(text_samples), pixel_state.logit_softcap
        )


def _subsample_positions(hidden_states: Tensor) -> Tensor:
    return hidden_states[:: len(hidden_states) // _POSITIONS_PER_ROW + 1]


def _get_trainable_copy(module: Any) -> Any:
    """Return the active adapter's copy if PEFT has wrapped `module`, and otherwise `module`."""
    return module.modules_to_save[module.active_adapters[0]] if hasattr(module, "modules_to_save") else module
