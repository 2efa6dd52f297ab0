"""Derives the text that a chat template puts around a response, by rendering probe conversations."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from pixelvl.models.messages import REASONING_FIELD
from pixelvl.models.protocols import Processor, Tokenizer
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import parse_stored_chat_format

_QUESTION, _REASONING, _ANSWER = "PIXELVLQUESTION", "PIXELVLREASONING", "PIXELVLANSWER"
# For templates that mention these markers but do not render a message's reasoning. The first is also the default.
_KNOWN_MARKERS = (("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("◁think▷", "◁/think▷"))


@dataclass(frozen=True)
class ResponseFormat:
    """The text that follows a template's generation prompt, in the template's default thinking mode.

    A response is `answer_prefix + answer + turn_end`, or with reasoning
    `reasoning_prefix + reasoning + reasoning_end + answer + turn_end`.

    Attributes:
        answer_prefix: The text between the prompt and an answer that has no reasoning.
        turn_end: The text that ends a response. Generation stops at its last token.
        reasoning_start: The marker that opens reasoning.
        reasoning_end: The text between reasoning and the answer.
        supports_reasoning: Whether the template has a format for reasoning.
        is_thinking: Whether the prompt lets the model reason.
        prompt_opens_reasoning: Whether the prompt already contains `reasoning_start`.
        trims_answers: Whether the template strips whitespace from an answer.
        requires_alternating_roles: Whether the template refuses two consecutive messages of one role.
    """

    answer_prefix: str
    turn_end: str
    reasoning_start: str
    reasoning_end: str
    supports_reasoning: bool
    is_thinking: bool
    prompt_opens_reasoning: bool
    trims_answers: bool
    requires_alternating_roles: bool

    @property
    def reasoning_prefix(self) -> str:
        return "" if self.prompt_opens_reasoning else self.reasoning_start

    def format_response(self, answer: str, reasoning: str | None = None) -> str:
        """Return the text that the model must generate after the prompt to give `answer`."""
        if self.trims_answers:
            answer = answer.strip()
        if reasoning:
            return self.reasoning_prefix + reasoning.strip() + self.reasoning_end + answer + self.turn_end
        return self.answer_prefix + answer + self.turn_end


def get_chat_template(processor: Processor) -> str:
    """Return the source of the processor's default chat template."""
    template = processor.chat_template
    return template["default"] if isinstance(template, dict) else template


def get_response_format(processor: Processor) -> ResponseFormat:
    """Return the response format of the processor's chat template."""
    tokenizer = processor.tokenizer
    return _derive_response_format(TemplateProbe(tokenizer, get_chat_template(processor)), tokenizer.eos_token)


@dataclass(frozen=True)
class TemplateProbe:
    """Renders short conversations whose texts can be located in the result."""

    tokenizer: Tokenizer
    template: str

    def render_prompt(self, **variables: Any) -> str:
        return self._render([_create_message("user", _QUESTION)], add_generation_prompt=True, **variables)

    def render_response(
        self, answer: str = _ANSWER, reasoning: str | None = None, has_follow_up: bool = False, **variables: Any
    ) -> str:
        response = _create_message("assistant", answer)
        if reasoning:
            response[REASONING_FIELD] = reasoning
        messages = [_create_message("user", _QUESTION), response]
        if has_follow_up:
            messages.append(_create_message("user", "?"))
        return self._render(messages, **variables)

    def requires_alternating_roles(self) -> bool:
        try:
            self._render([_create_message("user", _QUESTION)] * 2)
        except TemplateError:
            return True
        return False

    def _render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, chat_template=self.template, tokenize=False, **variables)


def _create_message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _extract_text_between(text: str, start: str, end: str | None = None) -> str:
    remainder = text.partition(start)[2]
    return remainder if end is None else remainder.partition(end)[0]


@lru_cache(maxsize=32)
def _derive_response_format(probe: TemplateProbe, eos_token: str) -> ResponseFormat:
    response = probe.render_response()
    if response.count(_ANSWER) != 1:
        raise InputError("The chat template drops or repeats an answer. Pass another template as chat_template_path.")
    prompt, thinking_prompt = probe.render_prompt(), probe.render_prompt(enable_thinking=True)
    markers = _find_reasoning_markers(probe, thinking_prompt)
    reasoning_start, reasoning_end = markers or _KNOWN_MARKERS[0]
    opens_reasoning = markers is not None and prompt.rstrip().endswith(reasoning_start.strip())
    closes_reasoning = prompt.rstrip().endswith(reasoning_end.strip())

    prompt_ending = _extract_text_between(prompt, _QUESTION)
    response_header = _extract_text_between(response, _QUESTION, _ANSWER)
    if response_header.startswith(prompt_ending):
        answer_prefix = response_header.removeprefix(prompt_ending)
    else:  # the prompt has a reasoning block, or its start, that a rendered answer lacks
        answer_prefix = reasoning_end if opens_reasoning else ""
    return ResponseFormat(
        answer_prefix=answer_prefix,
        turn_end=_find_turn_end(probe, response) or eos_token,
        reasoning_start=reasoning_start,
        reasoning_end=reasoning_end,
        supports_reasoning=markers is not None,
        is_thinking=markers is not None and prompt == thinking_prompt and not closes_reasoning,
        prompt_opens_reasoning=opens_reasoning,
        trims_answers=f"{_ANSWER} \t" not in probe.render_response(f"{_ANSWER} \t"),
        requires_alternating_roles=probe.requires_alternating_roles(),
    )


def _find_reasoning_markers(probe: TemplateProbe, thinking_prompt: str) -> tuple[str, str] | None:
    """Return the texts before and after a response's reasoning, or None if the template has no reasoning."""
    if parse_stored_chat_format(probe.template):  # PixelVL's template lists tokens only to escape them
        return None
    response = probe.render_response(reasoning=_REASONING, enable_thinking=True)
    prompt_ending = _extract_text_between(thinking_prompt, _QUESTION)
    header = _extract_text_between(response, _QUESTION, _REASONING)
    if _REASONING not in response or not header.startswith(prompt_ending):
        return next((markers for markers in _KNOWN_MARKERS if markers[1] in probe.template), None)
    start, end = header.removeprefix(prompt_ending), _extract_text_between(response, _REASONING, _ANSWER)
    if start.strip():
        return start, end
    # The prompt ends with the opening marker.
    marker = re.search(r"(<[^<>]+>|\[[^\[\]]+\]|◁[^◁▷]+▷)\s*\Z", header)
    return (marker[0] if marker else _KNOWN_MARKERS[0][0]), end


def _find_turn_end(probe: TemplateProbe, response: str) -> str | None:
    """Return the text after an answer, through the added token at which the model should stop."""
    added_tokens = sorted(probe.tokenizer.get_added_vocab(), key=len, reverse=True)
    pattern = re.compile(rf"\s*(?:{'|'.join(re.escape(token) for token in added_tokens if token.strip())})")

    def match_leading_tokens(text: str) -> list[str]:
        tokens = []
        while match := pattern.match(text):
            tokens.append(match[0])
            text = text[match.end() :]
        return tokens

    after_last = match_leading_tokens(_extract_text_between(response, _ANSWER))
    after_earlier = match_leading_tokens(_extract_text_between(probe.render_response(has_follow_up=True), _ANSWER))
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(after_last, after_earlier, strict=False))
    # GLM has no end token: its model stops at the token that opens the user's turn.
    return "".join([token for token, _ in pairs] or after_last or after_earlier[:1]) or None
