"""A pixel head whose parameters are shared between codes. It is an addition to the paper's head."""

from typing import Any

import torch
from torch import Tensor, nn

from pixelvl_core.loss.codebook_protocol import Codebook
from pixelvl_core.media.patch_features import FEATURE_COUNT, get_feature_basis, get_feature_scales
from pixelvl_core.media.patches import PATCH_SIZE
from pixelvl_core.tensor_transfer import to_device

_TAIL_EXPONENT = 4  # n in the class docstring
_CPU_BLOCK_ELEMENTS = 1 << 18  # a block of this size fits in the CPU cache
_INITIAL_PRECISION = 0.3
_REFERENCE_HIDDEN_SIZE = 576  # wider inputs are scaled down, so that one learning rate suits every model


class StructuredPixelHead(nn.Module):
    """One linear layer predicts the patch's features m, their precisions p, and the logsumexp g of the logits.

    With c_k the features of codeword k, and q_k = 1 + sum_j p_j (c_kj - m_j)^2,

        logit_k = g + log(w_k q_k^-n) - log(sum_l w_l q_l^-n).

    g therefore sets the total probability of the codes in the softmax that they share with text. The heavy tail
    penalizes a wrong prediction at an edge less than a Gaussian would. w_k is chosen so that a newly initialized head
    predicts the code frequencies.

    Args:
        hidden_size: The language model's hidden size.
        size: The number of codes, K.
    """

    def __init__(self, hidden_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.weight = nn.Parameter(torch.empty(2 * FEATURE_COUNT + 2, hidden_size))
        self.bias = nn.Parameter(torch.empty(2 * FEATURE_COUNT + 2))
        self.input_mean = nn.Buffer(torch.empty(hidden_size))
        self.input_map = nn.Buffer(torch.empty(hidden_size, hidden_size))
        self.features = nn.Buffer(torch.empty(size, FEATURE_COUNT))
        self.log_weights = nn.Buffer(torch.empty(size))

    def forward(self, hidden_states: Tensor, codes: Tensor | None = None) -> Any:
        """Compute the logits, or only the terms of their cross-entropy.

        Args:
            hidden_states: [..., hidden_size], or [positions, hidden_size] with `codes`.
            codes: [positions] target codes. A negative code gets the logit 0.

        Returns:
            The [..., K] logits. With `codes`, a tuple of their logsumexp and the target logits instead.
        """
        with torch.autocast(hidden_states.device.type, enabled=False):
            inputs = self.transform_inputs(hidden_states)
            outputs = nn.functional.linear(inputs, self.weight.to(inputs), self.bias.to(inputs))
            logsumexp = outputs[..., -1]
            terms = self._get_code_terms(inputs.dtype)
            log_weights = self.log_weights.to(inputs.dtype)
            if codes is None:
                distances = (_compute_coefficients(outputs) @ terms.T).clamp(min=1)
                scores = log_weights - _TAIL_EXPONENT * distances.log()
                return logsumexp[..., None] + scores.log_softmax(-1)
            indices = to_device((codes >= 0).nonzero()[:, 0], inputs.device)
            coefficients = _compute_coefficients(outputs[indices])
            targets = to_device(codes, inputs.device)[indices]
            distances = (coefficients * terms[targets]).sum(1).clamp(min=1)
            scores = log_weights[targets] - _TAIL_EXPONENT * distances.log()
            target_logits = logsumexp[indices] + scores - _compute_log_normalizer(coefficients, terms, log_weights)
            return logsumexp, torch.zeros_like(logsumexp).index_copy(0, indices, target_logits)

    def transform_inputs(self, hidden_states: Tensor) -> Tensor:
        """Return the input of the linear layer: `hidden_states`, whitened and clipped in norm."""
        hidden_states = hidden_states.to(torch.promote_types(self.weight.dtype, torch.float32))
        inputs = (hidden_states - self.input_mean.to(hidden_states)) @ self.input_map.to(hidden_states)
        # Training can move the states far from those that `standardize` saw. Up to twice their norm is harmless.
        max_norm = 2 * _REFERENCE_HIDDEN_SIZE**0.5
        return inputs / (inputs.norm(dim=-1, keepdim=True) / max_norm).clamp(min=1)

    @property
    def is_new(self) -> bool:
        """Whether the head is neither calibrated nor trained."""
        return not self.weight.any()

    @torch.no_grad()
    def initialize_weights(self, codebook: Codebook, old_head: "StructuredPixelHead | None" = None) -> None:
        """Initialize the head for `codebook`.

        Args:
            codebook: The codebook whose codes the head predicts.
            old_head: A head whose learned parameters are copied; they are valid for any codebook. Without one, the
                head predicts the code frequencies.
        """
        basis = get_feature_basis(PATCH_SIZE).flatten(0, 2)
        blocks = codebook.codewords.flatten(1).cpu().split(4096)
        self.features.copy_(torch.cat([(block / 127.5 - 1) @ basis for block in blocks]))
        distances = 1 + _INITIAL_PRECISION * self.features.float().square().sum(1)
        self.log_weights.copy_(codebook.frequencies.to(distances).log() + _TAIL_EXPONENT * distances.log())
        for name in ("weight", "bias", "input_mean", "input_map"):
            if old_head is None:
                getattr(self, name).zero_()
            else:
                getattr(self, name).copy_(getattr(old_head, name))
        if old_head is None:
            self.input_map.fill_diagonal_((_REFERENCE_HIDDEN_SIZE / len(self.input_map)) ** 0.5)

    @torch.no_grad()
    def standardize(self, hidden_states: Tensor) -> None:
        """Fit the whitening transform to `hidden_states`, so that a few high-variance directions do not dominate."""
        states = hidden_states.cpu().double()
        mean = states.mean(0)
        std = states.std(0, correction=0).clamp(min=1e-6)
        eigenvalues, eigenvectors = torch.linalg.eigh(((states - mean) / std).T.cov(correction=0))
        whitening = eigenvectors * eigenvalues.clamp(min=1).rsqrt() @ eigenvectors.T
        self.input_mean.copy_(mean)
        self.input_map.copy_(whitening / std[:, None] * (_REFERENCE_HIDDEN_SIZE / len(mean)) ** 0.5)

    @torch.no_grad()
    def shift_logits(self, direction: Tensor, constant: float) -> None:
        """Add `transform_inputs(hidden_states) @ direction + constant` to every logit."""
        self.weight[-1] += direction.to(self.weight)
        self.bias[-1] += constant

    def _get_code_terms(self, dtype: torch.dtype) -> Tensor:
        """Return t_k = (c_k^2, c_k, 1) for every code."""
        features = self.features.to(dtype)
        return torch.cat([features.square(), features, torch.ones_like(features[:, :1])], 1)


def _compute_coefficients(outputs: Tensor) -> Tensor:
    """Return the vector a such that q_k = a . (c_k^2, c_k, 1)."""
    mean, log_precision, shared_log_precision, _ = outputs.split([FEATURE_COUNT, FEATURE_COUNT, 1, 1], -1)
    mean = mean * to_device(get_feature_scales(), mean.device).to(mean.dtype)
    precision = _INITIAL_PRECISION * (log_precision + shared_log_precision).clamp(max=8).exp()
    constant = 1 + (precision * mean.square()).sum(-1, keepdim=True)
    return torch.cat([precision, -2 * precision * mean, constant], -1)


def _compute_log_normalizer(coefficients: Tensor, terms: Tensor, log_weights: Tensor) -> Tensor:
    """Return log(sum_k w_k q_k^-n), computed over blocks of codes, with no second pass for the gradient.

    With G = sum_k w_k q_k^-(n + 1) t_k, where q_k = a . t_k, the sum is a . G and its gradient is -n G.
    """
    with torch.no_grad():
        sums = torch.zeros_like(coefficients)
        weighted_terms = terms * log_weights.exp()[:, None]
        block_elements = _CPU_BLOCK_ELEMENTS if terms.is_cpu else 256 * _CPU_BLOCK_ELEMENTS
        block_size = max(256, block_elements // max(1, len(coefficients)))
        for block, weighted_block in zip(terms.split(block_size), weighted_terms.split(block_size), strict=True):
            inverse = (coefficients @ block.T).clamp_(min=1).reciprocal_()
            sums.addmm_(inverse.square().square_().mul_(inverse), weighted_block)
    log_normalizer = (coefficients * sums).sum(1).log()
    return (_TAIL_EXPONENT + 1) * log_normalizer.detach() - _TAIL_EXPONENT * log_normalizer
