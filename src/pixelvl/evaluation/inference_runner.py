"""Answers a source's rows for `eval` and `predict`. Processes split the work, and an interrupted run resumes."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple

from pixelvl.data.conversations import Conversation, get_parts
from pixelvl.data.row_errors import RowError, check_error_count
from pixelvl.data.rows import Rows
from pixelvl.evaluation.answer_log import Answer, AnswerLog
from pixelvl.evaluation.evaluated_model import EvaluatedModel
from pixelvl.generation.batches import iter_responses
from pixelvl.generation.shared_prefixes import compute_prefix_key
from pixelvl.tasks.example_text import get_message_text
from pixelvl_core.errors import InputError
from pixelvl_core.progress_bars import create_progress_bar

_BASELINE_SUFFIX = ":baseline"


@dataclass(frozen=True)
class Prompt:
    """A row to answer. It holds no pixels, so the row is read again when its turn comes.

    Attributes:
        index: The row's index in its source.
        key: Equal for equal prompts.
        prefix_key: Equal for prompts that are equal up to their last image or video.
        is_constrained: Whether the run's grammar applies to this row.
    """

    index: int
    key: str
    prefix_key: str
    is_constrained: bool


class StoredToken(NamedTuple):
    """An entry of an answer's `log_probs`."""

    log_prob: float
    start: int
    end: int


@dataclass(frozen=True)
class InferenceRunner:
    """Answers prompts, and collects the errors of the rows that get no answer.

    Args:
        rows: The source.
        prompts: Its valid rows.
        errors: The error of each invalid row, by index. `run` adds the rows that fail.
        max_bad_share: The fraction of rows that may have an error.
        read_prompt: Returns the conversation for a row's index.
    """

    rows: Rows
    prompts: Sequence[Prompt]
    errors: dict[int, str]
    max_bad_share: float
    read_prompt: Callable[[int], Conversation]

    def __post_init__(self) -> None:
        if not (self.prompts or self.errors):
            raise InputError(f"{self.rows.name} has no rows. Name data with questions.")
        self._check_error_count()

    def run(
        self,
        evaluated: EvaluatedModel,
        log: AnswerLog,
        batch_size: int,
        baseline_options: dict[str, Any] | None = None,
        **options: Any,
    ) -> dict[int, Answer]:
        """Answer the prompts that `log` has no answer for.

        Args:
            evaluated: The model.
            log: Stores each answer.
            batch_size: The most prompts that run at once.
            baseline_options: If given, each prompt is also answered with these overrides, right after its own answer
                so that the two share the image's features. That text is the answer's `baseline`.
            **options: Arguments for `iter_responses`.

        Returns:
            The answers, by row index.
        """
        processes, answers = log.processes, log.read_answers()
        processes.wait_for_everyone()  # all must split the same prompts
        variants = {"": {}} if baseline_options is None else {"": {}, _BASELINE_SUFFIX: baseline_options}
        pending = [prompt for prompt in self.prompts if any(prompt.key + suffix not in answers for suffix in variants)]
        chunks = list(batched(_order_by_prefix(pending), batch_size))
        requests = [
            (prompt.key + suffix, prompt.index, overrides if prompt.is_constrained else overrides | {"grammar": None})
            for prompt in chain.from_iterable(chunks[processes.process_index :: processes.num_processes])
            for suffix, overrides in variants.items()
            if prompt.key + suffix not in answers
        ]
        conversations = ((self.read_prompt(index), overrides) for _, index, overrides in requests)
        new_answers = iter_answers(evaluated, conversations, batch_size=batch_size, **options)
        is_hidden = not processes.is_main_process
        for request_index, answer in create_progress_bar(new_answers, "Answering", len(requests), disable=is_hidden):
            log.append_answer(requests[request_index][0], answer)
        processes.wait_for_everyone()

        answers, answers_by_index = log.read_answers(), {}
        for prompt in self.prompts:
            if "error" in (answer := answers[prompt.key]):
                self.errors[prompt.index] = answer["error"]
            elif baseline_options is None:
                answers_by_index[prompt.index] = answer
            else:
                baseline = answers[prompt.key + _BASELINE_SUFFIX].get("prediction", "")
                answers_by_index[prompt.index] = answer | {"baseline": baseline}
        self._check_error_count()
        return answers_by_index

    def format_errors(self) -> dict[int, str]:
        """Return each error with its row's location, by index."""
        return {index: str(self._build_row_error(index)) for index in sorted(self.errors)}

    def _build_row_error(self, index: int) -> RowError:
        return RowError(self.rows.format_location(index), self.errors[index])

    def _check_error_count(self) -> None:
        row_count = len({prompt.index for prompt in self.prompts} | self.errors.keys())
        row_errors = [self._build_row_error(index) for index in sorted(self.errors)]
        check_error_count(row_errors, row_count, self.max_bad_share * row_count)


def iter_answers(
    evaluated: EvaluatedModel, conversations: Iterable[Any], **options: Any
) -> Iterator[tuple[int, Answer]]:
    """Yield the results of `iter_responses` in the form in which they are stored."""
    for index, response in iter_responses(evaluated.model, evaluated.processor, conversations, **options):
        if isinstance(response, InputError):
            yield index, {"error": str(response)}
            continue
        answer: Answer = {"prediction": response.answer, "cut_short": response.is_cut_short}
        if response.reasoning:
            answer["reasoning"] = response.reasoning
        if response.tokens:
            answer["log_probs"] = [(token.log_prob, token.start, token.end) for token in response.tokens]
        yield index, answer


def get_tokens(answer: Answer) -> list[StoredToken]:
    """Return the tokens of a stored answer."""
    return [StoredToken(*entry) for entry in answer.get("log_probs", [])]


def build_prompt(index: int, conversation: Conversation, is_constrained: bool = True) -> Prompt:
    """Return the prompt for the row `index`. Its key changes when one of its files does."""
    prefix_key = compute_prefix_key(conversation)
    texts = [(message["role"], get_message_text(message)) for message in conversation]
    file_versions = [_get_file_version(item) for item in get_media_items(conversation)]
    key = hashlib.sha256(ascii([prefix_key, texts, file_versions]).encode()).hexdigest()[:32]
    return Prompt(index, key, prefix_key, is_constrained)


def get_media_items(conversation: Conversation) -> list[Any]:
    """Return the conversation's images, and then its videos."""
    return [part[media_type] for media_type in ("image", "video") for part in get_parts(conversation, media_type)]


def _order_by_prefix(prompts: Iterable[Prompt]) -> list[Prompt]:
    """Return the distinct prompts, with those about the same images adjacent so that they share a cached prefix."""
    prompts_by_prefix = defaultdict[str, dict[str, Prompt]](dict)
    for prompt in prompts:
        prompts_by_prefix[prompt.prefix_key].setdefault(prompt.key, prompt)
    return [prompt for group in prompts_by_prefix.values() for prompt in group.values()]


def _get_file_version(item: object) -> tuple[int, int] | None:
    if not isinstance(item, Path):
        return None
    if not os.path.isfile(item):
        raise InputError(f"{str(item)!r} does not exist. Check the path.")
    return item.stat().st_size, item.stat().st_mtime_ns
