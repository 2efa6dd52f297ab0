"""Scores short answers by exact match after normalization."""

import json
import re

from pixelvl.evaluation.scorers.answer_text import (
    extract_final_answer,
    has_inner_answer_prefix,
    normalize_answer,
    strip_reasoning,
)
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext
from pixelvl.tasks.json_text import parse_json

_LETTER_LIST = re.compile(r"[A-Za-z](?:, ?[A-Za-z])+\.?")


class ExactAnswer(Scorer):
    """The answer equals a reference, ignoring case, punctuation, articles and whether numbers are spelled out.

    If the reference is JSON, the answer must be valid JSON with the same value.
    """

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        return True

    def parse(self, text: str, context: ScoringContext) -> str | None:
        references = [strip_reasoning(reference) for reference in context.references]
        if all(parse_json(reference) is not None for reference in references):
            return _format_canonical_json(strip_reasoning(text))
        # A reference such as "Who? Answer: Bob" is a transcription, all of which is the answer.
        is_literal = any(map(has_inner_answer_prefix, references))
        answer = strip_reasoning(text) if is_literal else extract_final_answer(text)
        if _LETTER_LIST.fullmatch(answer):  # "A, C" equals "AC"
            answer = re.sub("[, ]", "", answer)
        # In "A negative" the capital is a letter. In the sentence "A dog." it is an article.
        has_letter = any(re.match(r"A\b", reference) and not reference.endswith(".") for reference in references)
        keep_a = has_letter or any(re.search(r"\w A\b", reference) for reference in references)
        return normalize_answer(answer, keep_a=keep_a) or None


def _format_canonical_json(text: str) -> str | None:
    """Return the JSON value of `text` with sorted keys and with 1.0 as 1, or None if it is invalid."""
    if (value := parse_json(text)) is None:
        return None
    value = json.loads(json.dumps(value), parse_float=lambda number: _simplify_number(float(number)))
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _simplify_number(number: float) -> float:
    return int(number) if number.is_integer() else number
