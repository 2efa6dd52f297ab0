"""The state of one request while it is answered, and its result."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from pixelvl.engine.constraints import Constraint
from pixelvl.engine.prompts import EncodedPrompt
from pixelvl.engine.sampling_params import SamplingParams
from pixelvl.models.chat.response_parser import Response, remove_partial_suffix

FinishReason = Literal["stop", "length", "abort", "error"]


class SampledToken(NamedTuple):
    """One token of a response. The log-probabilities are recorded only if the request asks for them.

    Attributes:
        log_prob: 0 for a token that the grammar forced.
        alternatives: The (token id, log-probability) of the most probable tokens.
    """

    token_id: int
    log_prob: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()


class TokenLogProb(NamedTuple):
    """A token of an answer. `text` is `answer[start:end]`, which is empty for a stop token."""

    text: str
    log_prob: float
    start: int
    end: int


@dataclass(frozen=True)
class Completion:
    """The result of a request.

    Attributes:
        answer: The text after any reasoning. It is empty if the reasoning did not finish.
        reasoning: The reasoning without its markers, or an empty string.
        is_cut_short: Whether the response reached its token limit or the end of the context.
        token_ids: All generated ids, with the reasoning and the stop token.
        tokens: With `logprobs`, the tokens of the answer and its stop token.
    """

    answer: str
    reasoning: str = ""
    is_cut_short: bool = False
    token_ids: Sequence[int] = ()
    tokens: Sequence[TokenLogProb] = ()


class Request:
    """One sequence. `Engine.add_request` creates it.

    Attributes:
        token_ids: The prompt's ids, and then the generated ones.
        generated: The tokens of the response so far.
        cached_length: The number of `token_ids` that the model has read.
        token_limit: The longest possible response.
        finish_reason: None until the request has ended.
        error: The exception that ended it, if any.
    """

    def __init__(
        self,
        prompt: EncodedPrompt,
        params: SamplingParams,
        remaining_context: int,
        on_update: Callable[["Request"], object] | None = None,
    ) -> None:
        self.prompt, self.params, self._on_update = prompt, params, on_update
        self.token_ids = list(prompt.token_ids)
        self.generated: list[SampledToken] = []
        self.cached_length = 0
        self.has_sampled_token = False
        self.token_limit = min(params.max_new_tokens + params.extra_reasoning_tokens, remaining_context)
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.constraint = params.grammar and Constraint(params.grammar, prompt.parser, prompt.is_thinking)
        self._seed = params.seed
        if params.temperature and params.seed is None:
            self._seed = int(torch.randint(2**62, ()))
        self._generator: torch.Generator | None = None

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def generated_ids(self) -> list[int]:
        return self.token_ids[len(self.prompt.token_ids) :]

    @property
    def expected_token_limit(self) -> int:
        """The limit without the extra tokens, unless the prompt lets the model reason."""
        return self.token_limit if self.prompt.is_thinking else min(self.token_limit, self.params.max_new_tokens)

    def get_generator(self, device: torch.device) -> torch.Generator:
        """Return this request's own generator, so that its sample does not depend on the batch."""
        if self._generator is None:
            self._generator = torch.Generator(device).manual_seed((self._seed or 0) % 2**63)
        return self._generator

    def append_tokens(self, tokens: Sequence[SampledToken]) -> None:
        """Append `tokens` and all that the grammar then forces, up to the response's end, and notify the client."""
        length = len(self.generated)
        self.has_sampled_token |= bool(tokens)
        while not self.is_finished and (tokens := tokens or self._get_forced_tokens()):
            for token in tokens:
                if not self.is_finished:
                    self._append_token(token)
            tokens = ()
        if len(self.generated) > length:
            self._notify_client()

    def finish(self, reason: FinishReason, error: Exception | None = None) -> None:
        """End the request, unless it has ended already, and notify the client."""
        if not self.is_finished:
            self.error, self.finish_reason = error, reason
            if reason != "abort":
                self._notify_client()

    def parse_response(self) -> Response:
        """Return the text so far. Text that later tokens may change is held back, so each result extends the last."""
        parser = self.prompt.parser
        response = parser.parse_tokens(self.generated_ids, is_partial=not self.is_finished, strips_end=False)
        answer, stop_strings = response.answer, self.params.stop
        if stop_indices := [answer.index(stop) for stop in stop_strings if stop in answer]:
            answer = answer[: min(stop_indices)]
        else:
            answer = (answer if self.is_finished else remove_partial_suffix(answer, stop_strings)).rstrip()
        return Response(answer, response.reasoning, is_cut_short=self.finish_reason == "length")

    def get_completion(self) -> Completion:
        """Return the result of a finished request, or raise the error that ended it."""
        if self.error is not None:
            raise self.error
        response = self.parse_response()
        tokens = self._locate_answer_tokens(response.answer) if self.params.logprobs else ()
        return Completion(response.answer, response.reasoning, response.is_cut_short, self.generated_ids, tokens)

    def _notify_client(self) -> None:
        """An exception in the callback ends this request alone."""
        try:
            if self._on_update:
                self._on_update(self)
        except Exception as error:
            self.error, self.finish_reason = error, "error"

    def _get_forced_tokens(self) -> list[SampledToken]:
        token_ids = self.constraint.get_forced_tokens() if self.constraint else ()
        has_alternatives = self.params.top_logprobs > 0
        return [SampledToken(token_id, 0.0, [(token_id, 0.0)] if has_alternatives else ()) for token_id in token_ids]

    def _append_token(self, token: SampledToken) -> None:
        self.token_ids.append(token.token_id)
        self.generated.append(token)
        if self.constraint:
            self.constraint.consume_token(token.token_id)
        if token.token_id in self.prompt.parser.stop_token_ids or self._has_stop_string():
            self.finish_reason = "stop"
        elif len(self.generated) >= self.token_limit or self._is_at_answer_limit():
            self.finish_reason = "length"

    def _has_stop_string(self) -> bool:
        if not self.params.stop:
            return False
        answer = self.prompt.parser.parse_tokens(self.generated_ids, strips_end=False).answer
        return any(stop in answer for stop in self.params.stop)

    def _is_at_answer_limit(self) -> bool:
        """Only the output shows whether a model reasons, and so whether it gets the extra tokens."""
        if len(self.generated) != self.params.max_new_tokens:
            return False
        return not self.prompt.parser.parse_tokens(self.generated_ids).reasoning

    def _locate_answer_tokens(self, answer: str) -> list[TokenLogProb]:
        generated_ids = self.generated_ids

        def measure_answer(token_index: int) -> int:
            """Return the length of the answer up to and including that token."""
            is_partial = token_index < len(generated_ids) - 1
            response = self.prompt.parser.parse_tokens(generated_ids[: token_index + 1], is_partial=is_partial)
            return min(len(response.answer), len(answer))

        has_reasoning = bool(self.prompt.parser.parse_tokens(generated_ids).reasoning)
        first_index = bisect_left(range(len(generated_ids)), 1, key=measure_answer) if has_reasoning else 0
        tokens, start = [], 0
        for index in range(first_index, len(generated_ids)):
            end = max(start, measure_answer(index))
            tokens.append(TokenLogProb(answer[start:end], self.generated[index].log_prob, start, end))
            start = end
        return tokens
