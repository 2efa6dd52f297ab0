"""POPE, as lmms-eval scores it."""

from pixelvl.evaluation.scorers.base import OfficialScorer, ScoringContext


class Pope(OfficialScorer):
    """The answer must be exactly "yes" or "no". Any other is wrong, and is excluded from precision and recall."""

    def parse(self, text: str, context: ScoringContext) -> str | None:
        answer = text.strip().lower()
        return answer if answer in ("yes", "no") else None

    def score(self, answer: str, references: list[str]) -> float:
        return float(answer == references[0])

    def compute_extra_metrics(self, answers: list[str | None], references: list[list[str]]) -> dict[str, float]:
        pairs = [(answer, row_references[0]) for answer, row_references in zip(answers, references, strict=True)]
        true_positives = pairs.count(("yes", "yes"))
        false_positives = pairs.count(("yes", "no"))
        false_negatives = pairs.count(("no", "yes"))
        return {
            "precision": true_positives / max(true_positives + false_positives, 1),
            "recall": true_positives / max(true_positives + false_negatives, 1),
            "f1": 2 * true_positives / max(2 * true_positives + false_positives + false_negatives, 1),
        }
