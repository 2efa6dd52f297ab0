"""A source's rows as questions, each with its last assistant message as the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from pixelvl.data.conversations import get_parts
from pixelvl.data.examples import Conversation, Detections, Example
from pixelvl.data.messages import build_text_part
from pixelvl.data.row_sizes import read_image_metadata
from pixelvl.data.rows import Rows
from pixelvl.data.summary import SourceSummary
from pixelvl.data.unread_fields import UnreadFieldError
from pixelvl.evaluation.inference_runner import Prompt, build_prompt, get_media_items
from pixelvl.evaluation.scorers.base import ScoringContext
from pixelvl.generation.shared_prefixes import compute_content_key
from pixelvl.tasks.base import Target, Task
from pixelvl.tasks.example_text import get_message_text, get_question, split_inline_reasoning
from pixelvl_core.errors import InputError
from pixelvl_core.processing.view_layout import Size

_ID_NAMES = ("id", "question_id", "questionid", "pid", "index")
_PromptT = TypeVar("_PromptT", bound=Prompt)


@dataclass(frozen=True)
class Question(Prompt):
    """A prompt with its reference.

    Attributes:
        media_key: Equal for questions about the same images and videos. None for text alone.
        context: The references and the question, as text.
        target: The parsed reference, if the source has a task.
        image_sizes: The (height, width) of each image.
    """

    media_key: str | None
    context: ScoringContext
    target: Target | None
    category: str | None
    row_id: str | int | None
    image_sizes: list[Size]


@dataclass(frozen=True)
class QuestionReader:
    """Reads the rows of a source as questions.

    Args:
        rows: The source.
        task: Its task, or None for free text.
        instruction: A line to add to each question.
    """

    rows: Rows
    task: Task | None
    instruction: str | None

    def read_questions(self, limit: int | None) -> tuple[list[Question], dict[int, str]]:
        """Return the questions in the first `limit` rows, and each invalid row's error by its index."""
        return parse_rows(self.rows, limit, self._build_question, self.task, needs_answer=True)

    def read_prompt(self, index: int) -> Conversation:
        """Return the messages before the last answer of the row `index`."""
        return self._split_example(self.rows.parser.parse(self.rows.rows[index]))[0]

    def _split_example(self, example: Example) -> tuple[Conversation, str]:
        """Return the prompt, and the reference without any inline reasoning."""
        answer_index = max(index for index, message in enumerate(example.messages) if message["role"] == "assistant")
        prompt = self.task.build_prompt(example) if self.task else example.messages[:answer_index]
        if self.instruction:
            content = [*prompt[-1]["content"], build_text_part(f"\n{self.instruction}")]
            prompt = [*prompt[:-1], prompt[-1] | {"content": content}]
        if self.task and isinstance(example.annotation, Detections):
            return prompt, example.annotation.to_text()
        return prompt, split_inline_reasoning(get_message_text(example.messages[answer_index]))[1]

    def _build_question(self, index: int, example: Example) -> Question:
        conversation, reference = self._split_example(example)
        prompt, media_items = build_prompt(index, conversation), get_media_items(conversation)
        image_sizes = [read_image_metadata(part["image"]).size for part in get_parts(conversation)]
        references = [split_inline_reasoning(text)[1] for text in example.references] or [reference]
        height, width = image_sizes[-1] if image_sizes else (1, 1)
        return Question(
            **vars(prompt),
            media_key=compute_content_key(media_items) if media_items else None,
            context=ScoringContext(references, get_question(conversation), (width, height)),
            target=self.task.read_target(example) if self.task else None,
            category=None if example.category is None else str(example.category),
            row_id=next(
                (value for value in map(example.metadata.get, _ID_NAMES) if isinstance(value, str | int)), None
            ),
            image_sizes=image_sizes,
        )


def parse_rows(
    rows: Rows,
    limit: int | None,
    convert_example: Callable[[int, Example], _PromptT],
    task: Task | None,
    *,
    needs_answer: bool,
) -> tuple[list[_PromptT], dict[int, str]]:
    """Parse rows, and write the source's summary to standard error.

    Args:
        rows: The source.
        limit: The most rows to read.
        convert_example: Returns the prompt for a row's index and example, or raises `InputError`.
        task: The task to name in the summary.
        needs_answer: Whether a row without an answer is invalid.

    Returns:
        The prompts, and each invalid row's error by its index.
    """
    prompts, errors, parser, summary = [], {}, rows.parser, SourceSummary()
    for index in range(min(len(rows.rows), limit or len(rows.rows))):
        try:
            example = parser.parse(rows.rows[index], needs_answer=needs_answer)
            summary.usage_counts[example.usage] += 1
            prompts.append(convert_example(index, example))
        except UnreadFieldError as error:  # which `max_bad_share` never allows
            raise UnreadFieldError(f"{rows.format_location(index)}: {error}", error.field_name) from error
        except InputError as error:
            errors[index] = str(error)
    if len(prompts) > len(errors):  # otherwise the caller's error is the whole output
        summary.write(rows, *([f"Task: {task.describe()}"] if task else []))
    return prompts, errors
