"""The user's own scoring function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pixelvl.data.rows import Rows
from pixelvl.evaluation.questions import Question
from pixelvl.tasks.user_functions import load_function
from pixelvl_core.errors import InputError

_OPTIONAL_PARAMETERS = ("references", "question", "row")


@dataclass(frozen=True)
class CustomScorer:
    """Calls `function(prediction, reference)`, which returns a number from 0 to 1.

    Attributes:
        keyword_names: Those of `references`, `question` and `row` that the function takes too.
    """

    name: str
    function: Callable[..., Any]
    keyword_names: tuple[str, ...]

    @classmethod
    def load(cls, scorer: str | Callable[..., Any]) -> Self:
        """Return the scorer for `FILE.py:FUNCTION` or a callable, after checking its signature."""
        function = load_function(scorer) if isinstance(scorer, str) else scorer
        name, signature = getattr(function, "__name__", type(function).__name__), inspect.signature(function)
        later_parameters = list(signature.parameters)[2:]
        keyword_names = tuple(parameter for parameter in _OPTIONAL_PARAMETERS if parameter in later_parameters)
        try:
            signature.bind("prediction", "reference", **dict.fromkeys(keyword_names))
        except TypeError as error:
            raise InputError(
                f"The scorer {name}{signature} cannot be called ({error}). Define it as {name}(prediction, reference), "
                f"with any of these after them: {', '.join(_OPTIONAL_PARAMETERS)}."
            ) from error
        return cls(name, function, keyword_names)

    def score(self, prediction: str, question: Question, rows: Rows) -> float:
        """Return the function's score for one row of `rows`."""
        context = question.context
        keywords: dict[str, Any] = {"references": list(context.references), "question": context.question}
        if "row" in self.keyword_names:
            keywords["row"] = rows.rows[question.index]
        location = rows.format_location(question.index)
        fix = "Correct it and run the same command again, which reuses the answers."
        try:
            score = self.function(
                prediction, context.references[0], **{name: keywords[name] for name in self.keyword_names}
            )
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"{location}: The scorer {self.name} raised {error!r}. {fix}") from error
        if not (isinstance(score, int | float | np.number | np.bool_) and 0 <= score <= 1):
            raise InputError(
                f"{location}: The scorer {self.name} returned {score!r:.80}, not a number from 0 to 1. {fix}"
            )
        return float(score)
