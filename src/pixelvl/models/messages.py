"""The messages of a conversation, as chat templates read them."""

from typing import Any

Message = dict[str, Any]
Conversation = list[Message]

REASONING_FIELD = "reasoning_content"


def get_media(conversation: Conversation, kind: str) -> list[Any]:
    """Return the conversation's images or videos in order. `kind` is "image" or "video"."""
    return [part[kind] for message in conversation for part in message["content"] if part["type"] == kind]


def count_media(conversation: Conversation, kind: str) -> int:
    """Count the parts of the type `kind`, which need not hold their image or video."""
    return sum(part["type"] == kind for message in conversation for part in message["content"])
