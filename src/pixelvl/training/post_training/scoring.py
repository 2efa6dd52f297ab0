"""Computes the per-token statistics that TRL's losses read, for the completion tokens only."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput
from trl.kernels import ChunkedLogProbFunction

from pixelvl.models.losses import compute_router_loss
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training.post_training.completion_batch import CompletionBatch
from pixelvl_core.loss.blockwise_softmax import MAX_BLOCK_ROWS
from pixelvl_core.loss.joint_loss import get_head_weight
from pixelvl_core.tensor_transfer import to_device

_STATISTIC_NAMES = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # in the kernel's order


class CompletionScores(NamedTuple):
    """The fields of TRL's fused head. Each is [completions, width], with zeros after a completion's end.

    Attributes:
        log_probs: The log-probability of each token.
        entropy: The entropy of the distribution that predicts it.
        log_sum_sq_probs: The logarithm of that distribution's summed squared probabilities.
        mean_logits: The mean of its logits.
        is_top1: Whether the token is the most probable one.
        aux_loss: The scalar load-balancing loss of a mixture of experts.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None


def score_completions(
    vlm: VisionLanguageModel,
    batch: CompletionBatch,
    width: int,
    *,
    statistics: Collection[str] = (),
    temperature: float = 1.0,
    wrapper: nn.Module | None = None,
) -> CompletionScores:
    """Run the model once, and score each distinct pair of a position and a token once.

    Args:
        vlm: The policy or the reference.
        batch: The prompts and completions.
        width: The number of columns of the result, which is at least the length of the longest completion.
        statistics: The fields to compute in addition to `log_probs`.
        temperature: The divisor of the logits.
        wrapper: The DDP module around the model, if there is one.

    Returns:
        The scores, in the order of `batch.completions`.
    """
    # Target 0 is a placeholder for padding. It also keeps the graph connected if every completion is masked.
    target_indices = {(0, -1): 0}
    gather_indices = torch.zeros(len(batch.completions), width, dtype=torch.int64)
    for row, (positions, completion) in enumerate(zip(batch.predictor_indices, batch.completions, strict=True)):
        targets = zip(positions, completion.token_ids, strict=True)
        indices = [target_indices.setdefault(target, len(target_indices)) for target in targets]
        gather_indices[row, : len(indices)] = torch.tensor(indices, dtype=torch.int64)
    position_indices, token_ids = to_device(torch.tensor(list(target_indices)).clamp(min=0), vlm.device).unbind(1)
    gather_indices = to_device(gather_indices, vlm.device)

    def apply_heads(output: ModelOutput, base_output: ModelOutput) -> CompletionScores:
        if vlm.family.has_plain_head:
            hidden_states = base_output.last_hidden_state.flatten(0, 1)[position_indices]
            values = _score_hidden_states(vlm, hidden_states, token_ids.contiguous(), temperature, statistics)
        else:
            values = _score_logits(output.logits.flatten(0, 1)[position_indices].float() / temperature, token_ids)
        fields = {
            name: value[gather_indices].masked_fill(gather_indices == 0, 0)
            for name, value in zip(_STATISTIC_NAMES, values, strict=False)
            if value is not None
        }
        if "aux_loss" in statistics:
            mask = batch.batch.inputs.get("attention_mask")
            mask = None if mask is None else to_device(mask, vlm.device)
            fields["aux_loss"] = compute_router_loss(vlm.config, base_output.router_logits, mask)
        return CompletionScores(**fields)

    base_inputs: dict[str, object] = {"output_router_logits": True} if "aux_loss" in statistics else {}
    if batch.attention_mask is not None:
        base_inputs["attention_mask"] = batch.attention_mask
    return vlm.run_with_heads(batch.batch, apply_heads, wrapper=wrapper, base_inputs=base_inputs)


def _score_hidden_states(
    vlm: VisionLanguageModel, hidden_states: Tensor, token_ids: Tensor, temperature: float, statistics: Collection[str]
) -> tuple[Tensor | None, ...]:
    """Apply the text head with TRL's kernel, which never materializes all logits."""
    weight, softcap = get_head_weight(vlm.pixel_state.lm_head, hidden_states), vlm.pixel_state.logit_softcap
    outputs = tuple(name for name in _STATISTIC_NAMES[1:] if name in statistics)
    bias, logit_scale = None, 1.0
    return ChunkedLogProbFunction.apply(
        hidden_states, weight, bias, token_ids, temperature, MAX_BLOCK_ROWS, softcap, logit_scale, outputs, *[None] * 3
    )


def _score_logits(logits: Tensor, token_ids: Tensor) -> tuple[Tensor | None, ...]:
    """Return the same statistics for a model whose head is known only through its [targets, vocabulary] logits."""
    log_probs = logits.log_softmax(1)
    return (
        log_probs.gather(1, token_ids[:, None])[:, 0],
        torch.distributions.Categorical(logits=log_probs, validate_args=False).entropy(),
        (2 * log_probs.detach()).logsumexp(1),
        logits.detach().mean(1),
        logits.argmax(1) == token_ids,
    )
