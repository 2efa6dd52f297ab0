"""DocVQA's average normalised Levenshtein similarity."""

from rapidfuzz.distance import Levenshtein

from pixelvl.evaluation.scorers.base import OfficialScorer

_MIN_SIMILARITY = 0.5


class Anls(OfficialScorer):
    """1 minus the normalized edit distance to the nearest reference, or 0 if that is below 0.5."""

    def score(self, answer: str, references: list[str]) -> float:
        similarity = max(_compute_similarity(answer, reference) for reference in references)
        return similarity if similarity >= _MIN_SIMILARITY else 0.0


def _compute_similarity(answer: str, reference: str) -> float:
    distance = Levenshtein.distance(answer, reference, processor=_normalize_text)
    return 1 - distance / max(len(answer.upper()), len(reference.upper()))


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().split())
