"""Converts a request's messages to a conversation. Media become bytes, so nothing in a request is taken for a path."""

from collections.abc import Sequence
from http.client import HTTPException
from typing import Any

from pixelvl.data.conversations import Conversation
from pixelvl.models.messages import REASONING_FIELD
from pixelvl.serving.protocol import ImagePart, Message, TextPart, VideoPart
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import URL_PREFIXES, fetch_url

_MAX_MEDIA_COUNT = 32


def convert_messages(messages: Sequence[Message], allow_urls: bool, max_bytes: int) -> Conversation:
    """Validate the messages, and read their images and videos.

    Args:
        messages: The request's messages.
        allow_urls: Whether to fetch HTTP URLs. Data URLs are always read.
        max_bytes: The size limit of one image or video.

    Returns:
        The conversation.
    """
    contents = [
        [TextPart(type="text", text=message.content)] if isinstance(message.content, str) else message.content
        for message in messages
    ]
    media_count = sum(part.type != "text" for parts in contents for part in parts)
    if media_count > _MAX_MEDIA_COUNT:
        raise InputError(f"There are {media_count} images and videos, and the limit is {_MAX_MEDIA_COUNT}. Send fewer.")
    roles = ["system" if message.role == "developer" else message.role for message in messages]
    if roles[-1] != "user" or "system" in roles[1:]:
        raise InputError("The last message must be the user's, and a system message may only come first.")
    conversation: Conversation = []
    for index, (role, parts) in enumerate(zip(roles, contents, strict=True)):
        if not parts or (role != "user" and any(part.type != "text" for part in parts)):
            raise InputError(f"messages[{index}] is empty, or holds media and is not the user's. Correct it.")
        conversation.append({"role": role, "content": [_convert_part(part, allow_urls, max_bytes) for part in parts]})
        if reasoning := messages[index].reasoning_content:
            conversation[-1][REASONING_FIELD] = reasoning
    return conversation


def _convert_part(part: TextPart | ImagePart | VideoPart, allow_urls: bool, max_bytes: int) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    kind, url = part.type.removesuffix("_url"), getattr(part, part.type).url
    if not url.startswith(("data:", *(URL_PREFIXES if allow_urls else ()))):
        fix = "or start the server with --allow-urls" if url.startswith(URL_PREFIXES) else "since no file is read"
        raise InputError(f"The {kind} {url[:100]!r} is not a data URL. Send it as data:{kind}/...;base64,... {fix}.")
    try:
        content = fetch_url(url, max_bytes + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"Cannot read the {kind} {url[:100]!r} ({error}). Correct its URL.") from error
    if len(content) > max_bytes:
        raise InputError(f"The {kind} {url[:100]!r} has over {max_bytes:,} bytes. Send a smaller one.")
    return {"type": kind, kind: content}
