"""Checks that a parsed row has an answer, and that no content is left unread."""

from pixelvl.data.examples import ClassLabels, Conversation
from pixelvl.data.messages import get_parts
from pixelvl.data.parsing.message_reader import MessageReader
from pixelvl.data.parsing.row_fields import RowFields
from pixelvl.data.schemas import TARGET_ROLES
from pixelvl.data.unread_fields import BOX_NAMES, CLIP_NAMES, PROMPT_NAMES, TARGET_NAMES, check_unread_field
from pixelvl_core.errors import InputError

_ROLE_NAMES = PROMPT_NAMES | TARGET_NAMES


def check_unread_fields(fields: RowFields, conversation: Conversation, reader: MessageReader) -> None:
    """Raise `InputError` if a field without a role holds a prompt, an answer or media that `conversation` lacks."""
    media = {
        media_type: fields.media.get(media_type, [])
        + [part[media_type] for part in get_parts(conversation, media_type) if part[media_type] is not None]
        for media_type in ("image", "video")
    }
    role_names = _ROLE_NAMES if reader.needs_answer else PROMPT_NAMES
    if media["video"]:
        role_names |= CLIP_NAMES
    if isinstance(reader.annotation, ClassLabels) and reader.needs_answer:
        role_names |= BOX_NAMES
    texts = []
    if not role_names.isdisjoint(fields.metadata):
        texts = [part["text"] for part in get_parts(conversation, "text")] + reader.references
        texts += [str(fields.values[role]) for role in TARGET_ROLES if role in fields.values]
    for name, value in fields.metadata.items():
        check_unread_field(name, value, role_names, texts, media["image"] + media["video"])


def require_answer(fields: RowFields, conversation: Conversation, unlabelled: bool) -> None:
    """Raise `InputError` unless `conversation` has a trainable answer, or with `unlabelled` is images alone."""
    roles = [message["role"] for message in conversation]
    first_index = 1 if roles[:1] == ["system"] else 0
    for index in range(first_index, len(roles)):
        if roles[index] != "user" and (index == first_index or roles[index] != "assistant"):
            raise InputError(
                f"Message {index + 1} has the role {roles[index]}. Start with an optional system message and a "
                "user message, then use the roles user and assistant."
            )
    if any(message["role"] == "assistant" and message.get("weight") != 0 for message in conversation):
        return
    if fields.schema.null_targets and "messages" not in fields.values:
        raise InputError(f"The field {fields.schema.null_targets[0]!r} is empty. Add the answer, or remove the row.")
    if roles != ["user"] or get_parts(conversation, "text"):
        raise InputError(
            f"The row is prompt-only, with no assistant message or answer among the fields {fields.format_names()}. "
            "Supervised training and scoring need one: add it, or name it with --columns answer=NAME."
        )
    has_images = "image" in fields.media or get_parts(conversation, "image")
    if not (unlabelled and has_images) or "video" in fields.media or get_parts(conversation, "video"):
        raise InputError(
            f"The row has media and no text, in the fields {fields.format_names()}. "
            "Only `uvu-pretrain` takes images alone. Add an answer, or name one with --columns answer=NAME."
        )
