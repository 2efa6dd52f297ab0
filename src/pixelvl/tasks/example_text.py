"""Reads the question and the answer of an example as text."""

import re
from typing import Any

from pixelvl.data.examples import Conversation, Example
from pixelvl.data.messages import get_parts

_INLINE_REASONING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def get_message_text(message: dict[str, Any]) -> str:
    """Return the concatenated text parts of `message`."""
    return "".join(part["text"] for part in get_parts([message], "text"))


def get_question(prompt: Conversation) -> str:
    """Return the text of the last message of `prompt`."""
    return get_message_text(prompt[-1]) if prompt else ""


def split_inline_reasoning(text: str) -> tuple[str, str]:
    """Return the leading `<think>...</think>` block of `text`, which may be empty, and the answer after it."""
    match = _INLINE_REASONING.match(text)
    return (match[0], text[match.end() :]) if match else ("", text)


def split_answer(example: Example) -> tuple[str, str]:
    """Return the inline reasoning and the answer of the example's last assistant message."""
    return split_inline_reasoning(get_message_text(example.completion[-1]) if example.completion else "")
