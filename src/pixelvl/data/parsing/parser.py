"""The steps from a row to an `Example`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pixelvl.data.columns import Columns
from pixelvl.data.examples import Conversation, Example
from pixelvl.data.markers import extract_inline_paths, normalize_markers
from pixelvl.data.media import MediaFinder
from pixelvl.data.messages import build_text_part, get_parts, is_message_list, is_part_list, wrap_content
from pixelvl.data.parsing.media_insertion import insert_media
from pixelvl.data.parsing.message_reader import MessageReader
from pixelvl.data.parsing.row_fields import RowFields
from pixelvl.data.parsing.validation import check_unread_fields, require_answer
from pixelvl_core.errors import InputError
from pixelvl_core.media.limits import check_prompt_size


@dataclass(frozen=True)
class RowParser:
    """Parses rows with one source's options.

    Args:
        finder: Resolves media paths.
        columns: The user's roles for columns.
        prompt: The question of a row that has none. It is appended to the last question of any other row.
        transform: Applied to each example, as a task does to format its prompt and answer.
    """

    finder: MediaFinder = field(default_factory=MediaFinder)
    columns: Columns = field(default_factory=Columns)
    prompt: str | None = None
    transform: Callable[[Example], Example] | None = None

    def parse(self, row: Any, *, needs_answer: bool = True, unlabelled: bool = False) -> Example:
        """Parse `row`, or raise `InputError`.

        Args:
            row: A dictionary.
            needs_answer: Whether to require a trainable answer. If False, the row may be prompt-only.
            unlabelled: Whether a row of images alone is valid although `needs_answer` is set.

        Returns:
            The example.
        """
        try:
            example = self._build_example(RowFields(row, self.columns), needs_answer, unlabelled)
            return self.transform(example) if self.transform else example
        except RecursionError:
            raise InputError("The row's values are nested too deeply. Flatten them.") from None

    def find_media(self, row: Any, media_type: str = "image") -> list[Any]:
        """Return the row's items of `media_type` as it gives them, without validating its other fields."""
        fields = RowFields(row, self.columns)
        prompt = fields.values.get("messages", fields.values.get("question"))
        messages = []
        if "messages" in fields.values or is_message_list(prompt):
            messages = fields.message_parser.parse_messages(prompt)
        elif isinstance(prompt, str) or is_part_list(prompt):
            messages = [fields.message_parser.build_message("user", prompt)]
        if media_type in self.columns.by_role:  # the user chose the column
            messages = []
        extract_inline_paths(messages, fields.media, self.finder)
        parts = get_parts([message for message in messages if isinstance(message["content"], list)], media_type)
        items = [*fields.media.get(media_type, []), *(part[media_type] for part in parts)]
        return [item for item in items if item is not None]

    def _build_example(self, fields: RowFields, needs_answer: bool, unlabelled: bool) -> Example:
        reader = MessageReader(fields, self.finder, self.columns, self.prompt, needs_answer)
        messages = reader.read_messages()
        character_count = sum(len(message["content"]) for message in messages if isinstance(message["content"], str))
        check_prompt_size(character_count, len(fields.media.get("image", [])))
        if normalize_markers(messages, fields.media, self.finder, fields.metadata.get("objects")):
            del fields.metadata["objects"]
            fields.read.append(("objects", "objects"))
        conversation = [wrap_content(message) for message in messages]
        if fields.metadata:
            check_unread_fields(fields, conversation, reader)
        if needs_answer:
            require_answer(fields, conversation, unlabelled)
        insert_media(fields, conversation, self.finder)
        if self.prompt and reader.has_question:
            _append_prompt(conversation, self.prompt)
        return Example(
            messages=conversation,
            usage=fields.get_usage(reader.schema_name),
            annotation=reader.annotation,
            references=reader.references,
            category=fields.values.get("category"),
            metadata=fields.metadata,
            has_question=reader.has_question,
        )


def _append_prompt(conversation: Conversation, prompt: str) -> None:
    for message in reversed(conversation):
        if message["role"] == "user":
            has_text = any(part["text"] for part in get_parts([message], "text"))
            message["content"].append(build_text_part(f"\n{prompt}" if has_text else prompt))
            return
