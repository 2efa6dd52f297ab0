"""ChartQA's relaxed accuracy."""

from contextlib import suppress

from pixelvl.evaluation.scorers.base import OfficialScorer

_RELATIVE_TOLERANCE = 0.05


class ChartQA(OfficialScorer):
    """A number is within 5% of the reference, and "62%" is 0.62. Any other answer, and zero, must match as text."""

    def score(self, answer: str, references: list[str]) -> float:
        return float(any(_is_relaxed_match(answer, reference) for reference in references))


def _is_relaxed_match(answer: str, reference: str) -> bool:
    with suppress(ValueError, ZeroDivisionError):
        return (
            abs(_parse_number(answer) - _parse_number(reference)) / abs(_parse_number(reference)) <= _RELATIVE_TOLERANCE
        )
    return answer.lower() == reference.lower()


def _parse_number(text: str) -> float:
    return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
