"""Scores yes/no questions."""

import re

from pixelvl.evaluation.scorers.answer_text import extract_final_answer, split_statements
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext
from pixelvl.tasks.json_text import parse_json

_LEADING_ANSWER = re.compile(
    r"\W*(yes|no|true|false)\b(?![ -](?:idea|clue|comment|one|doubt|way|information|image|picture|answer)\b"
    r"|\s*(?:or|and|/|\?)\s*(?:yes|no|true|false)\b)"
)
_TRAILING_ANSWER = re.compile(r"[,.:]\s*(yes|no)\W*$")
_NEGATED_EXISTENCE = re.compile(r"there (?:is|are)(?: no| not|n't)\b(?! (?:doubt|way|enough)\b)")
_SYNONYMS = {"true": "yes", "false": "no"}


def parse_yes_no(text: str) -> str | None:
    """Return "yes" or "no", or None if `text` gives neither or both.

    If the text after "the answer is" has no yes or no, it is an explanation, and the start of `text` is used instead.
    """
    final_statement, *earlier_statements = (statement.lower() for statement in split_statements(text))
    statement = final_statement
    if earlier_statements and not re.search(r"\b(?:yes|no|not|true|false)\b", final_statement):
        statement = earlier_statements[-1]
    matches = (_LEADING_ANSWER.match(statement), _TRAILING_ANSWER.search(statement))
    answers = {_SYNONYMS.get(match[1], match[1]) for match in matches if match}
    if _NEGATED_EXISTENCE.match(statement):
        answers.add("no")
    return answers.pop() if len(answers) == 1 else None


class YesNo(Scorer):
    """Accuracy, and the precision, recall and F1 of "yes". An unparsed answer counts as the wrong class.

    Args:
        **kwargs: The options of `evaluate.Metric`, such as `keep_in_memory`.

    Returns:
        From `compute`: the keys of every `Scorer`, and `precision`, `recall`, `f1` and `yes_share`.
    """

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        if parse_json(context.references[0]) is not None:
            return False
        return bool(re.match(r"(yes|no|true|false)\s*($|[,.!])", extract_final_answer(context.references[0]).lower()))

    def parse(self, text: str, context: ScoringContext) -> str | None:
        return parse_yes_no(text)

    def compute_extra_metrics(self, answers: list[str | None], references: list[list[str]]) -> dict[str, float]:
        pairs = [(answer, row_references[0]) for answer, row_references in zip(answers, references, strict=True)]
        true_positives = pairs.count(("yes", "yes"))
        false_positives = sum(reference == "no" and answer != "no" for answer, reference in pairs)
        actual_positives = sum(reference == "yes" for _, reference in pairs)
        predicted_positives = true_positives + false_positives
        return {
            "precision": true_positives / max(predicted_positives, 1),
            "recall": true_positives / max(actual_positives, 1),
            "f1": 2 * true_positives / max(predicted_positives + actual_positives, 1),
            "yes_share": answers.count("yes") / len(answers),
        }
