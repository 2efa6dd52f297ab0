"""Renders a conversation with a stock chat template. Control tokens that users type stay text."""

import copy
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from pixelvl.models.chat.response_format import ResponseFormat, get_chat_template, get_response_format
from pixelvl.models.messages import REASONING_FIELD, Conversation, Message
from pixelvl.models.protocols import Processor, Tokenizer
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.chat_format import ESCAPE_CHARACTER, enable_token_escapes, encode_text, find_control_tokens

_MESSAGE_SEPARATOR = "\n\n"  # between the texts of merged messages


class ChatRenderer:
    """Converts conversations to the text and token ids that a stock processor takes.

    Args:
        processor: The processor whose chat template and tokenizer are used.
    """

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.response_format = get_response_format(processor)
        escaped_tokens = get_control_tokens(processor)
        if self.response_format.supports_reasoning:  # a template would split a text at these
            markers = (self.response_format.reasoning_start.strip(), self.response_format.reasoning_end.strip())
            escaped_tokens = escaped_tokens.union(markers)
        self._escaped_tokens = compile_token_pattern(escaped_tokens)

    def normalize_conversation(self, conversation: Conversation) -> Conversation:
        """Return the messages as the template must get them, with their texts joined and escaped."""
        messages = [extract_inline_reasoning(message, self.response_format) for message in conversation]
        if self.response_format.requires_alternating_roles:
            messages = _merge_consecutive_messages(messages)
        return [self._escape_message(message) for message in messages]

    def render_messages(self, messages: Conversation, *, add_generation_prompt: bool) -> str:
        """Render messages from `normalize_conversation`."""
        messages = [message | {"content": [_drop_media(part) for part in message["content"]]} for message in messages]
        try:
            return self.processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def get_processor(self, text: str) -> Processor:
        """Return the processor that must encode `text`: a copy if the text has escaped tokens."""
        if ESCAPE_CHARACTER not in text:
            return self.processor
        processor = copy.copy(self.processor)
        processor.tokenizer = _copy_tokenizer_for_escapes(self.processor.tokenizer)
        return processor

    def needs_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer must add its own start token, as `apply_chat_template` decides it."""
        bos_token = self.processor.tokenizer.bos_token
        return not (bos_token and text.startswith(bos_token))

    def tokenize_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Return the token ids of rendered `text`, without expanding its media markers."""
        return encode_text(self.get_processor(text).tokenizer, text, add_special_tokens)

    def _escape_message(self, message: Message) -> Message:
        # Adjacent texts are joined first, since a control token could be split between two.
        parts = [
            part | {"text": self._escape_text(part["text"])} if part["type"] == "text" else part
            for part in _join_adjacent_texts(message["content"])
        ]
        reasoning = {REASONING_FIELD: self._escape_text(message[REASONING_FIELD])} if REASONING_FIELD in message else {}
        return message | {"content": parts} | reasoning

    def _escape_text(self, text: str) -> str:
        return self._escaped_tokens.sub(lambda match: match[0][0] + ESCAPE_CHARACTER + match[0][1:], text)


def extract_inline_reasoning(message: Message, response_format: ResponseFormat) -> Message:
    """Move a reasoning block at the start of an answer to the message's reasoning field.

    If the template has no format for reasoning, the block stays a part of the answer's text.
    """
    if message["role"] != "assistant" or REASONING_FIELD in message or not response_format.supports_reasoning:
        return message
    first_part, *other_parts = _join_adjacent_texts(message["content"])
    text = first_part.get("text", "").lstrip()
    template_markers = (response_format.reasoning_start.strip(), response_format.reasoning_end.strip())
    for start, end in (template_markers, ("<think>", "</think>")):
        if text.startswith(start):
            reasoning, _, answer = text.removeprefix(start).partition(end)
            if not answer.strip():
                raise InputError(f"An assistant message opens {start} and has no answer after {end}. Add the answer.")
            message = message | {"content": [first_part | {"text": answer.lstrip()}, *other_parts]}
            return message | {REASONING_FIELD: reasoning.strip()} if reasoning.strip() else message
    return message


def get_control_tokens(processor: Processor) -> frozenset[str]:
    """Return the tokens that mark turns, media or padding for this processor."""
    tokens = _find_cached_control_tokens(processor.tokenizer, get_chat_template(processor))
    return tokens.union(processor.all_special_multimodal_tokens)


@lru_cache(maxsize=32)
def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `tokens`, which must be hashable."""
    return re.compile("|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True)) or "(?!)")


@lru_cache(maxsize=32)
def _find_cached_control_tokens(tokenizer: Tokenizer, template: str) -> frozenset[str]:
    return frozenset(find_control_tokens(tokenizer, template))


@lru_cache(maxsize=8)
def _copy_tokenizer_for_escapes(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy that reads escaped tokens as text. The original is saved with a result, so it stays unchanged."""
    tokenizer = copy.deepcopy(tokenizer)
    enable_token_escapes(tokenizer.backend_tokenizer)
    return tokenizer


def _drop_media(part: dict[str, Any]) -> dict[str, Any]:
    return part if part["type"] == "text" else {"type": part["type"]}


def _join_adjacent_texts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for part in parts:
        if part["type"] == "text" and joined and joined[-1]["type"] == "text":
            part = {"type": "text", "text": joined.pop()["text"] + part["text"]}
        joined.append(part)
    return joined


def _merge_consecutive_messages(messages: Conversation) -> Conversation:
    """Merge adjacent messages that differ only in their content. The template rejects any other repeated role."""
    merged: Conversation = []
    for message in messages:
        if merged and merged[-1] | {"content": None} == message | {"content": None}:
            earlier_parts, later_parts = merged.pop()["content"], message["content"]
            if all(part["type"] == "text" for part in earlier_parts[-1:] + later_parts[:1]):
                earlier_parts = [*earlier_parts, {"type": "text", "text": _MESSAGE_SEPARATOR}]
            message = message | {"content": earlier_parts + later_parts}
        merged.append(message)
    return merged
