"""Reward functions with TRL's signature: a task's score, a scorer's, or the user's own."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsFloat

from pixelvl.data.examples import Example
from pixelvl.data.messages import get_parts
from pixelvl.data.row_sizes import read_image_metadata
from pixelvl.evaluation.scorers import SCORERS
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext
from pixelvl.evaluation.scorers.selection import select_scorer
from pixelvl.models.chat.response_parser import ResponseParser
from pixelvl.tasks import Task
from pixelvl.tasks.example_text import get_question, split_answer, split_inline_reasoning
from pixelvl.tasks.user_functions import is_function_reference
from pixelvl.training.post_training.example_batches import RowHandle
from pixelvl_core.errors import InputError

RewardFunction = Callable[..., Any]

TASK_REWARD = "task"
_TRL_COLUMNS = ("prompt", "completion", "completion_ids")  # TRL passes every other column to a reward function


@dataclass(frozen=True)
class RewardRow:
    """The row that a completion answers: with its task's formatting, without it, and unparsed."""

    example: Example
    stored_example: Example
    columns: dict[str, Any]


def collate_prompts(rows: list[RowHandle]) -> list[dict[str, Any]]:
    """Return TRL's inputs. Each reward function receives the list of their `reward_rows`."""
    keys = [(id(row.rows), row.row_index) for row in rows]
    distinct_rows = dict(zip(keys, rows, strict=True))
    reward_rows = {
        key: RewardRow(row.parse_example(), row.parse_stored_example(), row.read_columns())
        for key, row in distinct_rows.items()
    }
    return [{"prompt": reward_rows[key].example.prompt, "reward_rows": reward_rows[key]} for key in keys]


def require_reward_name(name: str) -> None:
    """Raise `InputError` unless `name` is a built-in reward or names a function in a file."""
    if name != TASK_REWARD and name not in SCORERS and not is_function_reference(name):
        raise InputError(f"reward is {name!r}. Use FILE.py:FUNCTION, or one of: {TASK_REWARD}, {', '.join(SCORERS)}.")


def build_builtin_reward(
    name: str, task: Task | None, sample: Iterable[Example], parser: ResponseParser
) -> RewardFunction:
    """Build a reward from 0 to 1 for the answer after any reasoning.

    Args:
        name: `task`, or the name of a scorer.
        task: The rows' task. Without one, `task` means the scorer that `pixelvl eval` would select.
        sample: The examples from which that scorer is selected.
        parser: Decodes a completion.

    Returns:
        The function, named after the task or the scorer.
    """
    if name == TASK_REWARD and task is not None:
        name, score_answer = task.name, partial(_score_with_task, task)
    else:
        name = select_scorer([_build_context(example) for example in sample]) if name == TASK_REWARD else name
        score_answer = partial(_score_with_scorer, SCORERS[name](keep_in_memory=True))

    def compute_rewards(completion_ids: list[list[int]], reward_rows: list[RewardRow], **_: object) -> list[float]:
        answers = [split_inline_reasoning(parser.parse_tokens(token_ids).answer)[1] for token_ids in completion_ids]
        return [score_answer(answer, row.stored_example) for answer, row in zip(answers, reward_rows, strict=True)]

    compute_rewards.__name__ = name
    return compute_rewards


def wrap_user_reward(function: RewardFunction) -> RewardFunction:
    """Pass the rows' columns and `reference` to `function`, which may be asynchronous, and validate its result."""
    name = getattr(function, "__name__", type(function).__name__)

    def compute_rewards(reward_rows: list[RewardRow], **trl_arguments: Any) -> list[float | None]:
        with _convert_errors(name):
            rewards = function(**_collect_columns(reward_rows) | trl_arguments)
        return _validate_rewards(name, rewards, len(reward_rows))

    async def await_rewards(reward_rows: list[RewardRow], **trl_arguments: Any) -> list[float | None]:
        with _convert_errors(name):
            rewards = await function(**_collect_columns(reward_rows) | trl_arguments)
        return _validate_rewards(name, rewards, len(reward_rows))

    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    wrapper = await_rewards if is_async else compute_rewards
    wrapper.__name__ = name
    return wrapper


def _score_with_task(task: Task, answer: str, example: Example) -> float:
    target = task.read_target(example)
    return task.compute_partial_score(task.parse(answer, target), target)


def _score_with_scorer(scorer: Scorer, answer: str, example: Example) -> float:
    context = _build_context(example)
    if (prediction := scorer.parse(answer, context)) is None:
        return 0.0
    return scorer.score(prediction, [scorer.parse_reference(reference, context) for reference in context.references])


def _build_context(example: Example) -> ScoringContext:
    references = [split_inline_reasoning(text)[1] for text in example.references] or [split_answer(example)[1]]
    images = get_parts(example.prompt, "image")
    height, width = read_image_metadata(images[-1]["image"]).size if images else (1, 1)
    return ScoringContext(references, get_question(example.prompt), (width, height))


def _collect_columns(rows: Sequence[RewardRow]) -> dict[str, list[Any]]:
    """Return each column as a list with one value for each completion. A row that lacks the column gives None."""
    names = dict.fromkeys(name for row in rows for name in row.columns if name not in _TRL_COLUMNS)
    references = [split_answer(row.example)[1] if row.example.completion else None for row in rows]
    return {"reference": references} | {name: [row.columns.get(name) for row in rows] for name in names}


@contextmanager
def _convert_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"The reward {name} raised {error!r}. It is called as {name}(prompts, completions, **kwargs), with each "
            "completion as a list of messages and each column as a keyword. Correct it."
        ) from error


def _validate_rewards(name: str, rewards: Any, count: int) -> list[float | None]:
    values = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    if not isinstance(values, list | tuple) or len(values) != count:
        raise InputError(f"The reward {name} returned {rewards!r:.80}. Return a list of {count} numbers.")
    for value in values:
        if value is not None and (not isinstance(value, SupportsFloat) or math.isinf(value)):
            raise InputError(f"The reward {name} returned {value!r:.80}. Return finite numbers, or None to skip one.")
    return [None if value is None else float(value) for value in values]
