"""How the tokens of one request are chosen, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pixelvl.engine.grammar import Grammar
from pixelvl_core.errors import InputError, require_positive_integers

REASONING_TOKENS = 4096  # added to a default token limit when the model reasons


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings of one request. The defaults are greedy, whatever the model's `generation_config` says.

    Args:
        max_new_tokens: The token limit, reasoning included.
        extra_reasoning_tokens: Added to that limit for a response that has reasoning.
        min_new_tokens: Stop tokens are suppressed until the response has this length.
        temperature: 0 is greedy.
        top_k: Sample from this many tokens. 0 means all.
        top_p: Sample from the fewest tokens that have this total probability.
        min_p: Sample from the tokens that have this fraction of the highest probability.
        seed: The seed of this request's own generator. By default it is drawn from torch's global one.
        repetition_penalty: As in transformers, for the tokens of the prompt and the response.
        frequency_penalty: Subtracted from a token's logit for each time that it is in the response.
        presence_penalty: Subtracted from a token's logit once if it is in the response.
        logit_bias: Added to the logits of these token ids.
        stop: The answer ends before the first of these strings.
        grammar: The allowed answers.
        logprobs: Record each token's log-probability, after the grammar and the penalties but before the temperature.
        top_logprobs: Also record this many of the most probable tokens at each position.
        generate_options: If not empty, transformers' `generate` chooses the tokens with these arguments.
    """

    max_new_tokens: int = 256
    extra_reasoning_tokens: int = 0
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    grammar: Grammar | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    generate_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive_integers(max_new_tokens=self.max_new_tokens)
        if self.generate_options and (self.grammar or self.logprobs):
            names = sorted(self.generate_options.keys() - {"do_sample"})
            raise InputError(f"A grammar and logprobs cannot be combined with {', '.join(names)}. Drop one of them.")
        for name, is_valid, expected in (
            ("temperature", self.temperature >= 0, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "a value from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "a value from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty > 0, "a positive value"),
            ("stop", not isinstance(self.stop, str) and all(self.stop), "a list of non-empty strings"),
            ("grammar", isinstance(self.grammar, Grammar | None), "a pixelvl.engine.grammar.Grammar"),
        ):
            if not is_valid:
                raise InputError(f"{name} is {getattr(self, name)!r:.200}. Use {expected}.")
