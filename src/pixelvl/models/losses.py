"""The loss's output, and the terms that only stock models need."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from pixelvl.models.protocols import ModelConfig
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.tensor_transfer import select_masked, to_device


class LossOutput(NamedTuple):
    """The result of `VisionLanguageModel.compute_loss`.

    Attributes:
        loss: `text_loss + image_loss_weight * image_loss`.
        text_loss: The text term, detached.
        text_correct: The number of text targets that have the highest text logit.
        image_loss: The image term, detached.
        logits: The text logits at `logits_to_keep`, if that was passed.
        pixel_logsumexp: The logsumexp of the pixel logits there, if it was a tensor and there are pixel labels.
        aux_loss: The load-balancing loss of a mixture of experts, if it was requested. `loss` does not include it.
    """

    loss: Tensor
    text_loss: Tensor
    text_correct: Tensor
    image_loss: Tensor = torch.zeros(())
    logits: Tensor | None = None
    pixel_logsumexp: Tensor | None = None
    aux_loss: Tensor | None = None


def compute_router_loss(
    config: ModelConfig, router_logits: tuple[Tensor, ...], attention_mask: Tensor | None
) -> Tensor:
    """Return the load-balancing loss over the tokens that are not padding, as TRL computes it."""
    expert_count, experts_per_token = router_logits[0].shape[-1], config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(router_logits, expert_count, experts_per_token, attention_mask)


def score_targets(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each target in `labels` under full `logits`, and whether it is the maximum."""
    is_target = labels[:, 1:] != IGNORE_INDEX
    scores = select_masked(logits, torch.nn.functional.pad(is_target, (0, 1))).float()
    targets = to_device(labels[:, 1:][is_target], scores.device)
    return -torch.nn.functional.cross_entropy(scores, targets, reduction="none"), scores.argmax(1) == targets
