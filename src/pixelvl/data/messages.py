"""Parses chat messages and their content parts, under the field names that other tools use."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from pixelvl.data.cells import format_value, is_empty, to_list, to_text
from pixelvl.data.columns import normalize_name
from pixelvl.data.examples import Conversation
from pixelvl.data.unread_fields import CLIP_NAMES, build_unread_error, contains_other_media
from pixelvl.models.messages import REASONING_FIELD
from pixelvl_core.errors import InputError

Message = dict[str, Any]
Part = dict[str, Any]

_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_ROLES = {"system", "user", "assistant", *_ROLE_ALIASES}
_REASONING_NAMES = (REASONING_FIELD, "reasoning", "thinking")
_WEIGHT_NAMES = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "trainable")
_RESERVED_NAMES = {
    *("content", "value", "text", "system", "image", "images", "video", "videos", "audio", "mask", "is_masked"),
    *_REASONING_NAMES,
    *_WEIGHT_NAMES,
    *CLIP_NAMES,
}
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def build_text_part(text: str) -> Part:
    if not text.isascii() and _SURROGATE.search(text):
        raise InputError(f"The text {text[:80]!r} has an unpaired surrogate, as a truncated emoji leaves. Remove it.")
    return {"type": "text", "text": text}


def parse_fps(value: Any) -> float:
    try:
        fps = float(value)
    except (TypeError, ValueError):
        fps = math.nan
    if not 0 < fps < math.inf:
        raise InputError(f"fps is {format_value(value)}. Use a number above 0.")
    return fps


def is_message_list(value: Any) -> bool:
    """Return whether `value` is a message or a list of messages, each with a chat role and a content."""
    if isinstance(value, str) and not (value.startswith(("[", "{")) and ("role" in value or "from" in value)):
        return False
    first = next(iter(to_list(value)), None)
    if not (isinstance(first, dict) and first.keys() & {"content", "value"}):
        return False
    return str(first.get("role") or first.get("from")).lower() in _ROLES


@dataclass
class MessageParser:
    """Parses one row's messages. A string content stays a string, so that its markers can be read afterwards.

    Args:
        ignored: The names in `--columns ignore=`.
        unread: Receives the names of the message and part fields that are not read.
    """

    ignored: Collection[str] = ()
    unread: list[str] = field(default_factory=list)

    def parse_messages(self, value: Any) -> list[Message]:
        """A message with `weight` 0 is context, and is not trained on."""
        messages = []
        for raw_message in to_list(value):
            fields = self._get_fields(raw_message)
            if "user" in fields and "assistant" in fields:  # The Cauldron and FineVision
                messages += [self.build_message(role, fields.pop(role)) for role in ("user", "assistant")]
            else:
                messages.append(self._parse_message(fields, raw_message))
            self._record_unread(fields)
        return messages

    def build_message(self, role: str, content: Any) -> Message:
        """`content` is a list of parts, or a value that is converted to text."""
        if isinstance(content, list) and (role != "assistant" or any(map(_is_part, content))):
            return {"role": role, "content": [self._parse_part(part) for part in content]}
        if isinstance(content, dict) and role != "assistant":
            return {"role": role, "content": [self._parse_part(content)]}
        return {"role": role, "content": to_text(content) if content != [] else []}

    def _parse_message(self, fields: dict[str, Any], raw_message: Any) -> Message:
        if fields.get("tool_calls") or fields.get("function_call"):
            raise InputError("A message has tool calls, which the chat template lacks. Write them as text.")
        role, content = _pop_first(fields, "role", "from"), _pop_first(fields, "content", "value")
        if not isinstance(role, str) or content is None:
            raise InputError(f"Cannot read the message {format_value(raw_message)}. Give it a `role` and a `content`.")
        role = _ROLE_ALIASES.get(role.lower(), role.lower())
        if not fields and isinstance(content, str):
            return {"role": role, "content": content}
        reasoning = [_pop_first(fields, *_REASONING_NAMES)]
        if isinstance(content, list):
            reasoning_parts = [p for p in content if isinstance(p, dict) and p.get("type") in _REASONING_NAMES]
            reasoning += [part.get("value") or part.get("text") or part.get(part["type"]) for part in reasoning_parts]
            content = [part for part in content if part not in reasoning_parts]
        message = self.build_message(role, content)
        if any(reasoning) and "reasoning" not in self.ignored:
            message[REASONING_FIELD] = build_text_part("\n".join(map(str, filter(None, reasoning))))["text"]
        weight = _pop_first(fields, *_WEIGHT_NAMES)
        if weight not in (None, 0, 1):
            raise InputError(f"A message has the weight {format_value(weight)}. Use 1, or 0 for context only.")
        if weight == 0 and role == "assistant":
            message["weight"] = 0
        return message

    def _parse_part(self, raw_part: Any) -> Part:
        """A media part whose item is in a field of the row holds None."""
        fields = self._get_fields(raw_part)
        part_type = _PART_TYPES.get(str(fields.pop("type", None) or next(iter(fields), None)))
        if part_type == "text" and isinstance(text := _pop_first(fields, "text", "value"), str):
            part = build_text_part(text)
        elif part_type in ("image", "video"):
            item = _pop_first(fields, part_type, f"{part_type}_url", "path", "url", "value") or None
            if isinstance(item, dict) and "url" in item:
                fields |= self._get_fields(item)
                item = fields.pop("url", None)
            part = {"type": part_type, part_type: item}
            if type(fields.get("index")) is int and item is None:
                part["index"] = fields.pop("index")
            if part_type == "video" and isinstance(item, list | None) and fields.keys() & {"sample_fps", "fps"}:
                part["fps"] = parse_fps(_pop_first(fields, "sample_fps", "fps"))
        else:
            raise InputError(f"Cannot read the part {format_value(raw_part)}. Use the type `text`, `image` or `video`.")
        self._record_unread(fields)
        return part

    def _get_fields(self, item: Any) -> dict[str, Any]:
        if not isinstance(item, dict):
            return {}
        fields = {normalize_name(name): value for name, value in item.items() if value is not None}
        for name in self.ignored:
            fields.pop(name, None)
        return fields

    def _record_unread(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if is_empty(value):
                continue
            if name in _RESERVED_NAMES or contains_other_media(name, value, []):
                raise build_unread_error(name, value, is_in_message=True)
            self.unread.append(name)


def is_part_list(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_part, value))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return str(value.get("type")) in _PART_TYPES if "type" in value else str(next(iter(value), None)) in _PART_TYPES


def _pop_first(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields.pop(name)
    return None


def get_parts(conversation: Conversation, part_type: str = "image") -> list[dict[str, Any]]:
    """Return the parts of the type `part_type`, in order."""
    return [part for message in conversation for part in message["content"] if part["type"] == part_type]


def wrap_content(message: Message) -> Message:
    """Return `message` with its content as a list of parts."""
    content = message["content"]
    parts = [build_text_part(content)] if isinstance(content, str) else content
    if message["role"] == "assistant" and not any(part.get("text", "").strip() for part in parts):
        raise InputError("An assistant message has no text. Add the answer.")
    return message | {"content": parts}
