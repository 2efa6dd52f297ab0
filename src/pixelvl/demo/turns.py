"""The conversation that the browser sends with each request."""

import mimetypes
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from pydantic import BaseModel

from pixelvl.data.conversations import Conversation
from pixelvl_core.errors import InputError


class Turn(BaseModel):
    """A user's message, as text and paths of uploaded files, and the model's answer to it."""

    text: str
    files: list[str]
    answer: str = ""

    def get_media_files(self, kind: str) -> list[str]:
        """Return the files of one `kind`, which is "image" or "video"."""
        return [file for file in self.files if get_media_kind(file) == kind]


class ChatRequest(BaseModel):
    """A request to answer the last of `turns`. It aborts the tab's requests that have a lower `id`."""

    id: int
    turns: list[Turn]


def get_media_kind(file: str) -> str:
    """Return "video" or "image", by the file's extension."""
    mime_type = mimetypes.guess_type(file)[0] or ""
    return "video" if mime_type.startswith("video/") else "image"


def require_uploaded_files(turns: list[Turn]) -> None:
    """Raise `InputError` unless every file is in the upload directory. The paths come from the browser."""
    upload_directory = Path(get_upload_folder()).resolve()
    for turn in turns:
        for file in turn.files:
            path = Path(file)
            if not (path.is_absolute() and path.resolve().is_relative_to(upload_directory) and path.is_file()):
                raise InputError(f"{path.name!r} is not among the uploads. Clear the conversation and attach it again.")


def to_conversation(turns: list[Turn]) -> Conversation:
    """Return the messages of answered `turns`, with their parts in the order that `Chat.ask` uses."""
    conversation: Conversation = []
    for turn in turns:
        parts: list[dict[str, Any]] = [
            {"type": kind, kind: file} for kind in ("image", "video") for file in turn.get_media_files(kind)
        ]
        conversation.append({"role": "user", "content": [*parts, {"type": "text", "text": turn.text}]})
        conversation.append({"role": "assistant", "content": [{"type": "text", "text": turn.answer}]})
    return conversation
