"""Converts an answer to the format that official benchmark scorers expect."""

import re

from pixelvl.evaluation.scorers.answer_text import extract_final_answer, strip_reasoning
from pixelvl.evaluation.scorers.multiple_choice import parse_choice, parse_options
from pixelvl.evaluation.scorers.yes_no import parse_yes_no

# This text is stored with a run's settings.
CLEANUP_DESCRIPTION = (
    "reasoning removed; an option's letter, yes or no, or the stated short answer without its full stop"
)

_ASKS_FOR_FORMAT = re.compile(r"""\\boxed|<answer>|curly|\bjson\b|["'`]\s*(?:the )?(?:final )?answer(?::| is)""", re.I)
_ASKS_FOR_PROSE = re.compile(r"\b(?:explain|describe|caption|in detail|step by step)\b", re.I)
_ASKS_YES_OR_NO = re.compile(
    r"\byes\W* or \W*no\b"
    r"|(?:^|[.\n]\s*)(?:is|are|was|were|do|does|did|can|could|has|have|will|would)\b(?:(?! or )[^?\n])*\?",
    re.I,
)
_MAX_SHORT_ANSWER_WORDS = 12


def clean_answer(answer: str, question: str) -> str:
    """Reduce `answer` to an option's letter, yes or no, or the final short answer.

    If `question` asks for a specific format or for prose, only the reasoning is removed.
    """
    answer = strip_reasoning(answer)
    if _ASKS_FOR_FORMAT.search(question):
        return answer
    options = parse_options(question)
    if options and "word or phrase" not in question:
        # Some scorers take the first character, and would read "A bird" as A.
        return parse_choice(answer, options) or ("" if answer[:1] in options else answer)
    if _ASKS_FOR_PROSE.search(question):
        return answer
    final_answer = extract_final_answer(answer)
    yes_no = parse_yes_no(answer) if _ASKS_YES_OR_NO.search(question) else None
    if yes_no:
        return yes_no if final_answer[:1].islower() else yes_no.title()
    if len(final_answer.split()) > _MAX_SHORT_ANSWER_WORDS or "\n" in final_answer:
        return answer
    ends_with_abbreviation = re.search(r"\.[A-Za-z]\.$", final_answer)
    return final_answer if ends_with_abbreviation else final_answer.removesuffix(".")
