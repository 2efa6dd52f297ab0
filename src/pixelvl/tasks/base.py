"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from pixelvl.data.examples import Conversation, Example
from pixelvl.data.messages import build_text_part
from pixelvl.engine.grammar import Grammar
from pixelvl.tasks.confidence import TokenSpan
from pixelvl.tasks.example_text import get_question, split_answer
from pixelvl_core.errors import InputError


class Target(NamedTuple):
    """The correct answer of a row.

    Attributes:
        value: Class names, a JSON record, or labeled boxes in fractions of the image.
        image_size: The image's (width, height), for detection.
        query: The phrase that a detection question asks for, or None if it asks for all objects.
    """

    value: Any
    image_size: tuple[int, int] = (1, 1)
    query: str | None = None


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A structured job: its prompt, the canonical text and grammar of its answers, its parser and its metrics.

    Attributes:
        prompt: The question for an image, or None if each row has its own.
        system_prompt: The system message that all training rows had, if any.
        max_answer_tokens: The default token limit of an answer.
    """

    name: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]  # the first is the main one

    prompt: str | None = None
    system_prompt: str | None = None
    max_answer_tokens: int = 256

    @property
    @abstractmethod
    def grammar(self) -> Grammar | None:
        """The constraint under which answers are generated."""

    @abstractmethod
    def describe(self) -> str:
        """Return one line for a command's summary."""

    @abstractmethod
    def read_target(self, example: Example) -> Target:
        """Return the correct answer of `example`, or raise `InputError` if it has none of this task's type."""

    @abstractmethod
    def format_target(self, target: Target) -> str:
        """Return the canonical text of `target`, which a model is trained to generate."""

    @abstractmethod
    def parse(self, answer: str, target: Target, tokens: Sequence[TokenSpan] = ()) -> Any:
        """Parse a model's answer.

        Args:
            answer: The generated text.
            target: The row's target. Only its `image_size` and `query` are used.
            tokens: The answer's tokens, from which each box gets its confidence.

        Returns:
            A JSON-serializable value, or None if the answer cannot be parsed.
        """

    @abstractmethod
    def score(self, prediction: Any, target: Target) -> float:
        """Return the score, from 0 to 1, of a result of `parse`. `accuracy` is the mean of these."""

    @abstractmethod
    def compute_metrics(self, predictions: Sequence[Any], targets: Sequence[Target]) -> dict[str, Any]:
        """Return the values of `metric_names`, and the table by class or field."""

    @abstractmethod
    def compute_confidences(self, answer: str, tokens: Sequence[TokenSpan]) -> dict[str, Any]:
        """Return the answer's `confidence`, and that of each field or class under a key of its own."""

    def compute_partial_score(self, prediction: Any, target: Target) -> float:
        """Return a score from 0 to 1 that gives credit for a partly correct answer, for ranking errors or a reward."""
        return self.score(prediction, target)

    def validate_target(self, target: Target) -> None:  # noqa: B027
        """Raise `InputError` if the grammar cannot generate `target`."""

    def build_prompt(self, example: Example) -> Conversation:
        """Return the messages before the answer. A row without a question of its own gets the task's prompt."""
        if example.has_question or self.prompt is None:
            return example.prompt
        return self._replace_question(example.prompt, self.prompt)

    def applies_to(self, prompt: Conversation) -> bool:
        """Return whether `prompt` asks for this task, so that its answer should follow the grammar."""
        return self.prompt is None or get_question(prompt) == self.prompt

    def format_example(self, example: Example) -> Example:
        """Return `example` with the task's prompt and the canonical text of its answer, for training."""
        if not example.completion:  # an unlabelled image
            return example
        target = self.read_target(example)
        self.validate_target(target)
        answer = example.completion[-1] | {"content": [build_text_part(self._format_answer(example, target))]}
        return replace(example, messages=[*self.build_prompt(example), answer])

    def _format_answer(self, example: Example, target: Target) -> str:
        """Inline reasoning stays before the answer."""
        return split_answer(example)[0] + self.format_target(target)

    def _replace_question(self, conversation: Conversation, question: str) -> Conversation:
        """Return one user message with the conversation's media and `question`, after any system message."""
        if len(conversation) == 1 and not self.system_prompt and get_question(conversation) == question:
            return conversation
        system_messages = [message for message in conversation if message["role"] == "system"]
        if self.system_prompt and not system_messages:
            system_messages = [{"role": "system", "content": [build_text_part(self.system_prompt)]}]
        media = [part for message in conversation for part in message["content"] if part["type"] != "text"]
        return [*system_messages, {"role": "user", "content": [*media, build_text_part(question)]}]


def build_answer_error(answer: str, expected_form: str) -> InputError:
    """Return the error for a row whose answer does not belong to the source's task."""
    return InputError(f"The answer {answer[:80]!r} is not {expected_form}. Correct it, or add --task text.")


def compute_f1(match_count: int, predicted_count: int, reference_count: int) -> dict[str, float]:
    """Return `precision`, `recall` and `f1`. With nothing predicted and nothing expected, each is 1."""
    if not (predicted_count or reference_count):
        return {"precision": 1.0, "recall": 1.0, "f1": 1.0}
    return {
        "precision": match_count / max(predicted_count, 1),
        "recall": match_count / max(reference_count, 1),
        "f1": 2 * match_count / (predicted_count + reference_count),
    }
