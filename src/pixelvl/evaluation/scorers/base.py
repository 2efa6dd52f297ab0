"""The base classes of the scorers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import datasets
import evaluate

from pixelvl.tasks.box_formats import BoxFormat


class ScoringContext(NamedTuple):
    """The parts of a row that a scorer uses to parse and score a prediction."""

    references: Sequence[str]
    question: str = ""
    image_size: tuple[int, int] = (1, 1)  # width, height
    box_format: BoxFormat = BoxFormat()  # the model's


class Scorer(evaluate.Metric, ABC):
    """A metric that parses each prediction and scores it against the row's references. Call `compute`.

    Args:
        predictions: The model's output for each row.
        references: A string or a list of strings for each row.
        questions: Optional. The question of each row.
        image_sizes: Optional. The `(width, height)` of each row's image.
        box_format: Optional. The `BoxFormat` of the predictions.

    Returns:
        A dict with `accuracy`, each row's `scores` and `parsed` answer, and `unparsed`, the number of predictions that
        could not be parsed and score 0.
    """

    @staticmethod
    @abstractmethod
    def is_applicable(context: ScoringContext) -> bool:
        """Return whether this scorer suits the row, for a source whose scorer the user does not name."""

    @abstractmethod
    def parse(self, text: str, context: ScoringContext) -> Any:
        """Return the answer in the prediction `text`, or None if it cannot be parsed."""

    def parse_reference(self, text: str, context: ScoringContext) -> Any:
        """Return the answer in the reference `text`, or None if it cannot be parsed."""
        return self.parse(text, context)

    def score(self, answer: Any, references: list[Any]) -> float:
        """Return the score, from 0 to 1, of a parsed `answer` against the parsed `references`."""
        return float(answer in references)

    def compute_extra_metrics(self, answers: list[Any], references: list[list[Any]]) -> dict[str, float]:
        """Return corpus-level metrics other than accuracy, from each row's parsed answer and references."""
        return {}

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = [datasets.Features(predictions=text, references=feature) for feature in (text, datasets.List(text))]
        return evaluate.MetricInfo(self.__doc__, citation="", features=features, inputs_description=Scorer.__doc__)

    def _compute(
        self,
        predictions: list[str],
        references: list[Any],
        questions: Sequence[str] | None = None,
        image_sizes: Sequence[tuple[int, int]] | None = None,
        box_format: BoxFormat | None = None,
    ) -> dict[str, Any]:
        reference_lists = [[reference] if isinstance(reference, str) else reference for reference in references]
        questions = questions or [""] * len(references)
        image_sizes = image_sizes or [(1, 1)] * len(references)
        box_formats = [box_format or BoxFormat()] * len(references)
        contexts = list(map(ScoringContext, reference_lists, questions, image_sizes, box_formats))
        answers, parsed_references, scores = [], [], []
        for prediction, context in zip(predictions, contexts, strict=True):
            answer = self.parse(prediction, context)
            row_references = [self.parse_reference(reference, context) for reference in context.references]
            answers.append(answer)
            parsed_references.append(row_references)
            scores.append(0.0 if answer is None else self.score(answer, row_references))
        summary = {"accuracy": fmean(scores), "unparsed": answers.count(None)}
        return summary | self.compute_extra_metrics(answers, parsed_references) | {"scores": scores, "parsed": answers}


class OfficialScorer(Scorer):
    """A benchmark's official scoring rule, which is used only when selected by name."""

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        return False

    @abstractmethod
    def score(self, answer: Any, references: list[Any]) -> float: ...

    def parse(self, text: str, context: ScoringContext) -> Any:
        return text or None
