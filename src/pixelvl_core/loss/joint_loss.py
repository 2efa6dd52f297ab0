"""The next-token loss over text and pixel codes: L = L_text + weight * L_image."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pixelvl_core.errors import InputError
from pixelvl_core.loss.blockwise_softmax import compute_blockwise_logits
from pixelvl_core.loss.pixel_head import AnyPixelHead
from pixelvl_core.tensor_transfer import select_masked, to_device

IGNORE_INDEX = -100


class TextHead(Protocol):
    """A language modeling head without a bias, or any object that provides its weight."""

    @property
    def weight(self) -> Tensor:
        """[vocab_size, hidden_size]."""


class JointLoss(NamedTuple):
    """The terms of the joint loss.

    Args:
        text: The cross-entropy of the text targets.
        image: The cross-entropy of the pixel targets.
        text_correct: The number of text targets that have the highest text logit.
    """

    text: Tensor
    image: Tensor
    text_correct: Tensor


def count_targets(labels: Tensor) -> Tensor:
    """Count the targets in [batch, length] `labels`, excluding column 0, which no position predicts."""
    return (labels[:, 1:] != IGNORE_INDEX).sum()


def compute_joint_loss(
    hidden_states: Tensor,
    labels: Tensor,
    text_head: TextHead,
    pixel_labels: Tensor | None = None,
    pixel_head: AnyPixelHead | None = None,
    text_count: Tensor | int | None = None,
    pixel_count: Tensor | int | None = None,
    softcap: float | None = None,
) -> JointLoss:
    """Compute the text and image cross-entropies under one softmax, at supervised positions only.

    Args:
        hidden_states: [batch, length, hidden_size].
        labels: [batch, length] token ids, aligned with the inputs: position i predicts the label at i + 1.
        text_head: The language modeling head, which has no bias.
        pixel_labels: [batch, length] codes, aligned like `labels`. If passed, the softmax includes the pixel logits,
            for text targets too.
        pixel_head: The pixel head. Required with `pixel_labels`.
        text_count: The divisor of the summed text loss. Defaults to the number of text targets in this batch.
        pixel_count: The divisor of the summed image loss. Defaults to the number of pixel targets in this batch.
        softcap: The bound of the text logits, if the model has one.

    Returns:
        The two loss terms and the number of correctly predicted text targets.
    """
    weight = get_head_weight(text_head, hidden_states)
    tokens = _shift_labels("labels", labels, hidden_states, len(weight))
    codes = torch.full_like(tokens, IGNORE_INDEX)
    if pixel_labels is None:
        pixel_head = None
    elif pixel_head is None:
        raise InputError("pixel_labels requires a pixel_head. Pass both or neither.")
    else:
        codes = _shift_labels("pixel_labels", pixel_labels, hidden_states, pixel_head.size).to(tokens.device)

    is_supervised = (tokens != IGNORE_INDEX) | (codes != IGNORE_INDEX)
    states = select_masked(hidden_states.to(weight.device), is_supervised)
    codes = codes[is_supervised]  # they stay on the labels' device, since they decide a shape in the pixel head
    is_text = to_device(codes == IGNORE_INDEX, weight.device)
    tokens = to_device(tokens[is_supervised], weight.device).where(is_text, IGNORE_INDEX)
    logsumexp, target_logits, is_correct = compute_blockwise_logits(states, tokens, weight, softcap=softcap)
    if pixel_head is not None:
        pixel_logsumexp, pixel_target_logits = pixel_head(states, codes)
        logsumexp = torch.logaddexp(logsumexp, pixel_logsumexp.to(weight.device))
        target_logits = target_logits + pixel_target_logits.to(weight.device)
    losses = logsumexp - target_logits
    return JointLoss(
        text=_compute_masked_mean(losses, is_text, text_count),
        image=_compute_masked_mean(losses, ~is_text, pixel_count),
        text_correct=is_correct.sum(),
    )


def compute_log_probs(
    hidden_states: Tensor, labels: Tensor, text_head: TextHead, softcap: float | None = None
) -> Tensor:
    """Return the log-probability of each text target, in row-major order. The arguments are those of the joint loss."""
    weight = get_head_weight(text_head, hidden_states)
    tokens = _shift_labels("labels", labels, hidden_states, len(weight))
    is_target = tokens != IGNORE_INDEX
    states = select_masked(hidden_states.to(weight.device), is_target)
    targets = to_device(tokens[is_target], weight.device)
    logsumexp, target_logits, _ = compute_blockwise_logits(states, targets, weight, softcap=softcap)
    return target_logits - logsumexp


def get_head_weight(head: TextHead, hidden_states: Tensor) -> Tensor:
    """Return the weight of a bias-free `head`. An offloaded head loads its weight only during a forward call."""
    if hasattr(head, "base_layer"):
        raise InputError(
            "The loss reads lm_head.weight, so an adapter on lm_head would never train. "
            "Move lm_head from target_modules to modules_to_save."
        )
    weight = head.weight
    if weight.is_meta and callable(head):
        return head(torch.eye(hidden_states.shape[-1], dtype=weight.dtype, device=hidden_states.device)).T
    return weight


def _shift_labels(name: str, labels: Tensor, hidden_states: Tensor, class_count: int) -> Tensor:
    """Validate `labels` and shift them left, so that each position holds its own target."""
    expected_shape = tuple(hidden_states.shape[:2])
    if labels.shape != expected_shape:
        raise InputError(f"{name} has shape {tuple(labels.shape)}, but the inputs have shape {expected_shape}.")
    invalid = labels[(labels >= class_count) | ((labels < 0) & (labels != IGNORE_INDEX))]
    if len(invalid):
        raise InputError(
            f"{name} contains {int(invalid[0])}. Use 0 to {class_count - 1}, or {IGNORE_INDEX} for no target."
        )
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def _compute_masked_mean(losses: Tensor, mask: Tensor, count: Tensor | int | None) -> Tensor:
    count = mask.sum() if count is None else torch.as_tensor(count, device=losses.device)
    return (losses * mask).sum() / count.clamp(min=1)
