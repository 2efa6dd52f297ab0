"""Scores numeric answers with a relative tolerance, as for values read from a chart."""

from pixelvl.evaluation.scorers.answer_text import NUMBER_PATTERN, extract_final_answer, normalize_answer
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext

_RELATIVE_TOLERANCE = 0.05
_NEGATION_WORDS = {"not", "isnt", "wasnt", "cannot", "cant", "than"}


class RelaxedNumber(Scorer):
    """The answer's only number is within 5% of the reference. A non-numeric reference must match exactly."""

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        return False  # a tolerance would accept a wrong price or measurement, so it must be requested

    def parse(self, text: str, context: ScoringContext) -> float | str | None:
        final_answer = extract_final_answer(text)
        answer = normalize_answer(final_answer)
        if not NUMBER_PATTERN.fullmatch(normalize_answer(extract_final_answer(context.references[0]))):
            return answer or None
        # In a sentence, "one" and "none" are seldom numbers.
        words = normalize_answer(final_answer, number_words=" " not in answer).split()
        numbers = {float(word) for word in words if NUMBER_PATTERN.fullmatch(word)}
        return numbers.pop() if len(numbers) == 1 and not _NEGATION_WORDS.intersection(words) else None

    def score(self, answer: float | str, references: list[float | str]) -> float:
        if isinstance(answer, str):
            return super().score(answer, references)
        numbers = [reference for reference in references if isinstance(reference, float)]
        return float(any(abs(answer - number) <= _RELATIVE_TOLERANCE * abs(number) * (1 + 1e-9) for number in numbers))
