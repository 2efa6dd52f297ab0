"""Decodes generated token ids into an answer and its reasoning."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import GenerationConfig

from pixelvl.models.chat.rendering import compile_token_pattern, get_control_tokens
from pixelvl.models.chat.response_format import get_response_format
from pixelvl.models.protocols import Processor
from pixelvl_core.pretrained.chat_format import encode_text


class Response(NamedTuple):
    """A model's output.

    Attributes:
        answer: The text after any reasoning. It is empty if the reasoning did not finish.
        reasoning: The reasoning without its markers, or an empty string.
        is_cut_short: Whether the output lacks an end token.
    """

    answer: str
    reasoning: str = ""
    is_cut_short: bool = False


def get_stop_token_ids(processor: Processor, generation_config: GenerationConfig) -> list[int]:
    """Return the configuration's end tokens, and the token with which the chat template ends a response."""
    configured = generation_config.eos_token_id
    stop_ids = [configured] if isinstance(configured, int) else list(configured or [])
    turn_end_ids = encode_text(processor.tokenizer, get_response_format(processor).turn_end)
    return list(dict.fromkeys(stop_ids + turn_end_ids[-1:]))


class ResponseParser:
    """Splits a model's output at its reasoning markers. Control tokens are dropped, and other special tokens kept.

    Args:
        processor: The processor whose chat template defines the markers.
        stop_token_ids: The tokens that end a response.
    """

    def __init__(self, processor: Processor, stop_token_ids: Sequence[int]) -> None:
        self.tokenizer, self.stop_token_ids = processor.tokenizer, list(stop_token_ids)
        self.response_format = response_format = get_response_format(processor)
        markers = response_format.answer_prefix + response_format.reasoning_start + response_format.reasoning_end
        control_tokens, vocabulary = get_control_tokens(processor), self.tokenizer.get_added_vocab()
        marker_tokens = frozenset(token for token in control_tokens if token in markers)
        self._marker_pattern = compile_token_pattern(marker_tokens)
        self._dropped_ids = {vocabulary[token] for token in control_tokens - marker_tokens if token in vocabulary}

    def parse_tokens(
        self, generated_ids: Sequence[int], *, is_partial: bool = False, strips_end: bool = True
    ) -> Response:
        """Decode the ids before the first stop token.

        Args:
            generated_ids: The tokens after the prompt.
            is_partial: Omit text that later tokens may change, so that each result extends the previous one.
            strips_end: Remove the answer's trailing whitespace, which a stop string may need.

        Returns:
            The answer and its reasoning.
        """
        end = next((index for index, token in enumerate(generated_ids) if token in self.stop_token_ids), None)
        text = self.tokenizer.decode([token for token in generated_ids[:end] if token not in self._dropped_ids])
        if is_partial:
            text = text.rstrip("\ufffd")  # a character may take several tokens
        answer, reasoning = (self._marker_pattern.sub("", part).lstrip() for part in self._split_text(text, is_partial))
        return Response(answer.rstrip() if strips_end else answer, reasoning.rstrip(), is_cut_short=end is None)

    def _split_text(self, text: str, is_partial: bool) -> tuple[str, str]:
        text = text.lstrip()
        start, end = self.response_format.reasoning_start.strip(), self.response_format.reasoning_end.strip()
        answer_prefix = self.response_format.answer_prefix.strip()
        if is_partial and (start.startswith(text) or answer_prefix.startswith(text)):
            return "", ""
        if not (self.response_format.prompt_opens_reasoning or text.startswith(start)):
            return text.removeprefix(answer_prefix), ""
        reasoning, end_marker, answer = text.removeprefix(start).partition(end)
        if is_partial and not end_marker:
            reasoning = remove_partial_suffix(reasoning, [end])
        return answer, reasoning


class ResponseStream:
    """Turns successive parses of one output into chunks."""

    def __init__(self) -> None:
        self._answer_length = self._reasoning_length = 0

    def get_chunk(self, response: Response) -> Response:
        """Return the part of `response` that earlier calls have not returned."""
        answer, reasoning = response.answer[self._answer_length :], response.reasoning[self._reasoning_length :]
        self._answer_length += len(answer)
        self._reasoning_length += len(reasoning)
        return response._replace(answer=answer, reasoning=reasoning)


def remove_partial_suffix(text: str, markers: Sequence[str]) -> str:
    """Remove the longest suffix of `text` that later text could complete to one of `markers`."""
    longest = max(map(len, markers), default=0)
    for index in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[index:]) for marker in markers):
            return text[:index]
    return text
