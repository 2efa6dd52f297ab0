"""The paper's pixel head, with an independent row for each code, and the calibration of either head type."""

from typing import Any

import torch
from torch import Tensor, nn

from pixelvl_core.loss.blockwise_softmax import compute_blockwise_logits
from pixelvl_core.loss.structured_head import StructuredPixelHead
from pixelvl_core.tensor_transfer import to_device

_FEATURE_INIT_SCALE = 0.1  # relative to the median norm of the text head's rows
# Calibration targets for log(pixel probability / text probability), at positions that precede a patch or a text token.
_PATCH_LOG_ODDS = 5.0
_TEXT_LOG_ODDS = -10.0
_RIDGE_PENALTY = 0.3  # relative to the mean variance of the inputs


class PixelHead(nn.Module):
    """A linear classifier over pixel codes, separate from the text head so that generation never computes it.

    It does not subclass `nn.Linear`, so LoRA's `all-linear` and quantizers skip it.

    Args:
        hidden_size: The language model's hidden size.
        size: The number of codes, K.
    """

    def __init__(self, hidden_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.weight = nn.Parameter(torch.empty(size, hidden_size))
        self.bias = nn.Parameter(torch.empty(size))

    def forward(self, hidden_states: Tensor, codes: Tensor | None = None) -> Any:
        """Compute the logits, or only the terms of their cross-entropy.

        Args:
            hidden_states: [..., hidden_size], or [positions, hidden_size] with `codes`.
            codes: [positions] target codes. A negative code gets the logit 0.

        Returns:
            The [..., K] logits. With `codes`, a tuple of their logsumexp and the target logits instead.
        """
        if codes is None:
            return nn.functional.linear(hidden_states.to(self.weight.dtype), self.weight, self.bias)
        return compute_blockwise_logits(hidden_states, to_device(codes, hidden_states.device), self.weight, self.bias)[
            :2
        ]

    def transform_inputs(self, hidden_states: Tensor) -> Tensor:
        """Return the input of the linear layer, which for this head is `hidden_states` unchanged."""
        return hidden_states

    @torch.no_grad()
    def shift_logits(self, direction: Tensor, constant: float) -> None:
        """Add `transform_inputs(hidden_states) @ direction + constant` to every logit."""
        self.weight.add_(direction.to(self.weight))
        self.bias.add_(constant)

    @torch.no_grad()
    def initialize_weights(self, text_weight: Tensor, frequencies: Tensor, features: Tensor | None = None) -> None:
        """Initialize the head to predict the code frequencies.

        The logsumexp of the logits is then about 0, against 10 or more for a trained text head.

        Args:
            text_weight: The text head's weight, whose median row norm sets the scale.
            frequencies: [K] code frequencies.
            features: [K, n] codeword features of about unit norm. They give each row a small component along n fixed
                random directions, so similar codewords get similar rows and learning transfers between them.
        """
        self.bias.copy_(frequencies.log())
        self.weight.zero_()
        if features is not None:
            generator = torch.Generator().manual_seed(0)
            directions = torch.randn(self.weight.shape[1], features.shape[1], generator=generator)
            row_norm = _FEATURE_INIT_SCALE * float(text_weight.norm(dim=1).median())
            self.weight.copy_(row_norm * features.cpu() @ nn.functional.normalize(directions, dim=0).T)

    @torch.no_grad()
    def initialize_from_head(self, old_head: "PixelHead", parents: Tensor, frequencies: Tensor) -> None:
        """Copy the rows of `old_head`, and initialize each new code from the row of its parent.

        A new code's bias is reduced by its share of the total frequency of the parent and its children, so the
        children together never have a higher probability than the parent.

        Args:
            old_head: The head of the codebook before it was extended.
            parents: For each new code, the nearest old code.
            frequencies: [K] frequencies of the old and new codes.
        """
        old_size = len(old_head.bias)
        parents = parents.to(old_head.bias.device)
        frequencies = frequencies.to(old_head.bias.device)
        group_frequencies = frequencies[:old_size].index_add(0, parents, frequencies[old_size:])
        new_bias = old_head.bias[parents] + (frequencies[old_size:] / group_frequencies[parents]).log()
        self.weight.copy_(torch.cat([old_head.weight, old_head.weight[parents]]))
        self.bias.copy_(torch.cat([old_head.bias, new_bias]))


AnyPixelHead = PixelHead | StructuredPixelHead


@torch.no_grad()
def calibrate_pixel_head(
    pixel_head: AnyPixelHead,
    text_head: nn.Linear,
    before_patch: Tensor,
    before_text: Tensor,
    softcap: float | None = None,
) -> None:
    """Shift the pixel logits so that they dominate the softmax before a patch and are negligible before text.

    One vector and one constant, fitted by ridge regression, are added to every row, which preserves the odds between
    codes. Gradient descent would instead spend its first and largest steps on distorting the language model to the
    same effect. The head is left unchanged if its logits already dominate at the median position before a patch.

    Args:
        pixel_head: The head to modify in place.
        text_head: The language modeling head.
        before_patch: [positions, hidden_size] hidden states whose next token is a patch.
        before_text: [positions, hidden_size] hidden states whose next token is text.
        softcap: The bound of the text logits, if the model has one.
    """
    hidden_states = torch.cat([before_patch, before_text])
    patch_count = len(before_patch)
    no_targets = torch.full((len(hidden_states),), -1, device=hidden_states.device)
    pixel_logsumexp = pixel_head(hidden_states, no_targets)[0]
    log_odds = (
        pixel_logsumexp - compute_blockwise_logits(hidden_states, no_targets, text_head.weight, softcap=softcap)[0]
    )
    if log_odds[:patch_count].median() > 0:
        return
    with torch.autocast(hidden_states.device.type, enabled=False):
        inputs = pixel_head.transform_inputs(hidden_states).cpu().double()
    is_patch = torch.arange(len(hidden_states)) < patch_count
    target_shifts = torch.where(is_patch, _PATCH_LOG_ODDS, _TEXT_LOG_ODDS) - log_odds.cpu().double()
    sample_weights = torch.where(is_patch, 0.5 / patch_count, 0.5 / len(before_text)).double()
    mean_input = sample_weights @ inputs
    mean_shift = sample_weights @ target_shifts
    inputs = inputs - mean_input
    covariance = inputs.T @ (inputs * sample_weights[:, None])
    covariance.diagonal().add_(_RIDGE_PENALTY * covariance.diagonal().mean())
    direction = torch.linalg.solve(covariance, inputs.T @ (sample_weights * (target_shifts - mean_shift)))
    pixel_head.shift_logits(direction, float(mean_shift - mean_input @ direction))
