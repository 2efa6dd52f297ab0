"""The typed example that every row is parsed into."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pixelvl.boxes import BOX_FORMAT, Box, format_box

Conversation = list[dict[str, Any]]

# The default prompts list no classes, so that they are equal for every split of a dataset.
CAPTION_PROMPT = "Describe the {media_type}."
CLASSIFICATION_PROMPT = "Classify the {media_type}. Answer with the class name."
MULTI_LABEL_PROMPT = "Classify the {media_type}. Answer with a JSON list of class names."
EXTRACTION_PROMPT = "Extract the information in the {media_type}. Answer with JSON."
DETECTION_PROMPT = (
    f"Detect all the objects. Answer with a JSON list that gives each label, and its box as {BOX_FORMAT}."
)


@dataclass(frozen=True)
class ClassLabels:
    """The classes of an image or a video."""

    names: tuple[str, ...]
    is_multi_label: bool = False

    def to_text(self) -> str:
        return json.dumps(self.names, ensure_ascii=False) if self.is_multi_label else self.names[0]


@dataclass(frozen=True)
class JsonRecord:
    """An answer that is a JSON object or list."""

    value: dict[str, Any] | list[Any]


class LabeledBox(NamedTuple):
    label: str
    box: Box
    is_crowd: bool = False


@dataclass(frozen=True)
class Detections:
    """All the objects in an image, with boxes in fractions of the upright image. A background image has none."""

    objects: tuple[LabeledBox, ...]

    def to_text(self) -> str:
        """Return a JSON list of the objects from left to right. A crowd region is not an object, and is omitted."""
        entries = [
            f'{{"label": {json.dumps(label, ensure_ascii=False)}, "box": {format_box(box, (1, 1))}}}'
            for label, box, is_crowd in sorted(self.objects, key=lambda labeled_box: labeled_box.box)
            if not is_crowd
        ]
        return f"[{', '.join(entries)}]"


@dataclass(frozen=True)
class Preference:
    """Two continuations of the messages `Example.messages[:prompt_length]`. The example's own is the chosen one."""

    prompt_length: int
    rejected: Conversation


Annotation = ClassLabels | JsonRecord | Detections | Preference


class FieldUsage(NamedTuple):
    """How a row was read, for the summary."""

    schema: str
    read: tuple[tuple[str, str], ...]  # pairs of a role and a field
    unread: tuple[str, ...]


@dataclass
class Example:
    """One parsed row.

    Args:
        messages: The conversation, in which each media part holds its file. It ends with the answer's canonical
            text, unless the row is prompt-only or unlabelled.
        usage: The row's schema and the fields that were read.
        annotation: The structure of the answer, or None for free text.
        references: All the acceptable answers, if the row lists alternatives.
        category: The group in which an evaluation reports the row.
        metadata: The fields without a role, by their normalized names.
        has_question: False if the question is a default prompt or `--prompt`, or if there is none.
    """

    messages: Conversation
    usage: FieldUsage
    annotation: Annotation | None = None
    references: list[str] = field(default_factory=list)
    category: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    has_question: bool = True

    @property
    def prompt(self) -> Conversation:
        """The messages before the final answer."""
        if isinstance(self.annotation, Preference):
            return self.messages[: self.annotation.prompt_length]
        length = len(self.messages)
        while length and self.messages[length - 1]["role"] == "assistant":
            length -= 1
        return self.messages[:length]

    @property
    def completion(self) -> Conversation:
        """The messages after `prompt`. A prompt-only or unlabelled example has none."""
        return self.messages[len(self.prompt) :]
