"""Tracks a grammar over the tokens of one request, through llguidance."""

from collections.abc import Sequence
from functools import lru_cache

import llguidance.hf
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from pixelvl.engine.grammar import Grammar
from pixelvl.models.chat.response_parser import ResponseParser
from pixelvl.models.protocols import Tokenizer
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import encode_text


@lru_cache(maxsize=4)
def get_byte_tokenizer(tokenizer: Tokenizer, stop_token_ids: tuple[int, ...]) -> LLTokenizer:
    """Return llguidance's index of the bytes of each token. Building it takes up to a second."""
    return llguidance.hf.from_tokenizer(tokenizer, eos_token=list(stop_token_ids))


class Constraint:
    """The state of one request's grammar. It restricts the answer, and leaves any reasoning before it free.

    Args:
        grammar: The allowed answers.
        parser: Has the markers that the chat template puts around reasoning and answers.
        is_thinking: Whether the response starts with reasoning.
    """

    def __init__(self, grammar: Grammar, parser: ResponseParser, is_thinking: bool) -> None:
        response_format = parser.response_format
        self._tokenizer, self._stop_token_ids = parser.tokenizer, parser.stop_token_ids
        opening = response_format.reasoning_prefix if is_thinking else response_format.answer_prefix.rstrip()
        # Markers are special tokens, which a grammar cannot match as text. Whitespace may join the next token.
        self._opening_ids = encode_text(self._tokenizer, opening)
        self._opening_length = 0
        self._reasoning_end = response_format.reasoning_end.strip() if is_thinking else None
        self._reasoning_ids: list[int] = []
        before_answer = response_format.reasoning_end if is_thinking else response_format.answer_prefix
        whitespace = before_answer[len(before_answer.rstrip()) :]
        byte_tokenizer = get_byte_tokenizer(self._tokenizer, tuple(self._stop_token_ids))
        self._matcher = LLMatcher(byte_tokenizer, grammar.serialize(whitespace), log_level=0)
        self._raise_on_error()

    def get_forced_tokens(self) -> Sequence[int]:
        """Return the tokens that must come next. A complete answer is followed by a stop token."""
        if self._opening_length < len(self._opening_ids):
            return self._opening_ids[self._opening_length :]
        if self._reasoning_end is not None:
            return ()
        return self._stop_token_ids[:1] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def mask_logits(self, logits: Tensor) -> None:
        """Set the [vocabulary] logits of the tokens that cannot come next to -inf, in place."""
        if self._reasoning_end is not None:  # an answer must follow
            logits[self._stop_token_ids] = -torch.inf
            return
        is_allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        self._raise_on_error()
        logits[: len(is_allowed)].masked_fill_((is_allowed == 0).to(logits.device), -torch.inf)
        logits[len(is_allowed) :] = -torch.inf

    def consume_token(self, token_id: int) -> None:
        """Advance by one token that was sampled or forced."""
        if self._opening_length < len(self._opening_ids):
            self._opening_length += 1
        elif self._reasoning_end is not None:
            self._reasoning_ids.append(token_id)
            if self._reasoning_end in self._tokenizer.decode(self._reasoning_ids[-len(self._reasoning_end) :]):
                self._reasoning_end = None
        elif token_id not in self._stop_token_ids:
            self._matcher.consume_token(token_id)
            self._raise_on_error()

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:300]
            raise InputError(f"The grammar cannot be enforced: {cause}. Simplify it, and remove any special token.")
