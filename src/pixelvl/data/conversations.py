"""Conversations: lists of messages in which every image and video part holds its file."""

from typing import Any

from pixelvl.data.examples import Conversation
from pixelvl.data.media import MediaFinder
from pixelvl.data.messages import MessageParser, build_text_part, get_parts
from pixelvl.data.parsing import RowParser
from pixelvl_core.media.limits import check_prompt_size

_DEFAULT_FINDER = MediaFinder()


def to_conversation(
    row: Any, finder: MediaFinder = _DEFAULT_FINDER, *, needs_answer: bool = True, unlabelled: bool = False
) -> Conversation:
    """Convert a row of any schema. `{"messages": conversation}` gives the same conversation again.

    Args:
        row: A dictionary.
        finder: Resolves media paths.
        needs_answer: Whether to require a trainable answer.
        unlabelled: Whether a row of images alone is valid although `needs_answer` is set.

    Returns:
        The row's messages.
    """
    return RowParser(finder).parse(row, needs_answer=needs_answer, unlabelled=unlabelled).messages


def from_messages(messages: Any) -> Conversation:
    """Convert a prompt's messages, without interpreting markers in their text."""
    parsed_messages = MessageParser().parse_messages(messages)
    for message in parsed_messages:
        if isinstance(message["content"], str):
            message["content"] = [build_text_part(message["content"])]
    return to_conversation({"messages": parsed_messages}, needs_answer=False)


def check_conversation_size(conversation: Conversation) -> None:
    """Raise `InputError` if the conversation exceeds the limit on characters or on images."""
    character_count = sum(len(part["text"]) for part in get_parts(conversation, "text"))
    check_prompt_size(character_count, len(get_parts(conversation, "image")))


def is_unlabelled(conversation: Conversation) -> bool:
    """Return whether the conversation is one user message that has only images."""
    if len(conversation) != 1 or conversation[0]["role"] != "user":
        return False
    return {part["type"] for part in conversation[0]["content"]} == {"image"}
