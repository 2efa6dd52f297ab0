"""Greedy decoding that never reads from the device, for use inside a training step.

`Engine.step` copies each token to the host in order to schedule. Here all sequences advance together instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pixelvl.models.batches import Batch
from pixelvl.models.vision_language_model import VisionLanguageModel


class LockstepOutput(NamedTuple):
    """The tensors are on the model's device."""

    token_ids: Tensor  # [batch, steps]
    logits: Tensor  # [batch, steps, vocabulary], before any token is suppressed
    is_in_answer: Tensor  # bool [batch, steps]: the tokens up to and including each stop token


@torch.no_grad()
def decode_in_lockstep(
    model: VisionLanguageModel, prompts: Batch, max_new_tokens: int, stop_ids: Tensor, suppressed_ids: Tensor
) -> LockstepOutput:
    """Decode greedily. On an accelerator all steps run, since stopping early would wait for the device.

    Args:
        model: The model.
        prompts: Left-padded prompts.
        max_new_tokens: The number of steps.
        stop_ids: The ids that end an answer, on the device.
        suppressed_ids: The ids that are never chosen, on the device.

    Returns:
        The tokens and their logits.
    """
    can_stop_early = prompts.input_ids.device == model.device
    position_ids, cache = model.compute_position_ids(prompts.inputs), model.create_cache()
    attention_mask = prompts.inputs["attention_mask"]
    logits = [model.prefill(Batch(inputs=prompts.inputs | {"position_ids": position_ids}), cache)]
    tokens: list[Tensor] = []
    is_running = [torch.ones(len(attention_mask), dtype=torch.bool, device=model.device)]
    while True:
        tokens.append(logits[-1].index_fill(1, suppressed_ids, -torch.inf).argmax(1))
        is_running.append(is_running[-1] & (tokens[-1][:, None] != stop_ids).all(1))
        if len(tokens) == max_new_tokens or (can_stop_early and not is_running[-1].any()):
            return LockstepOutput(torch.stack(tokens, 1), torch.stack(logits, 1), torch.stack(is_running[:-1], 1))
        position_ids, attention_mask = position_ids[..., -1:] + 1, pad(attention_mask, (0, 1), value=1)
        logits.append(model.decode(tokens[-1], position_ids, attention_mask, cache))
