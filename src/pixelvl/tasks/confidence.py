"""Confidences from the log-probabilities of generated tokens."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Protocol

Span = tuple[int, int]  # start and end offsets in an answer, in characters


class TokenSpan(Protocol):
    """A generated token's log-probability, and its character offsets in the answer."""

    @property
    def log_prob(self) -> float: ...

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


def compute_joint_probability(tokens: Sequence[TokenSpan], span: Span | None = None) -> float:
    """Return the product of the probabilities of the tokens that overlap `span`, or of all tokens."""
    return math.exp(sum(_select_log_probs(tokens, span)))


def compute_mean_probability(tokens: Sequence[TokenSpan], span: Span | None = None) -> float:
    """Return the geometric mean of the same probabilities, which does not fall with the length."""
    return math.exp(fmean(_select_log_probs(tokens, span) or [0.0]))


def round_confidences(value: Any) -> Any:
    """Return a confidence, or nested dictionaries of them, with four significant digits."""
    if isinstance(value, dict):
        return {name: round_confidences(child) for name, child in value.items()}
    return float(f"{value:.4g}")


def _select_log_probs(tokens: Sequence[TokenSpan], span: Span | None) -> list[float]:
    if span is None:
        return [token.log_prob for token in tokens]
    # A token with only some bytes of a character has an empty span, and belongs to the character at its offset.
    return [token.log_prob for token in tokens if token.start < span[1] and max(token.end, token.start + 1) > span[0]]
