"""Scores questions with lettered options."""

import re
from string import ascii_uppercase

from pixelvl.evaluation.scorers.answer_text import normalize_answer, split_statements
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext

# The article in "A dog" is not a choice, so a letter must be bracketed, punctuated or alone.
_LETTER = re.compile(
    r"(?:so,? |(?:I think )?it(?: is|'s) )?(?:option |choice )?[(\[]?([A-Z])(?:[.):\]](?![A-Z]\.)|,|\s+-|\s*$|\s*\n"
    r"|\s+(?:because|since|is (?:correct|right|the answer))\b)",
    re.IGNORECASE,
)
_ADJACENT_LETTER = re.compile(r"(?:(?<=,)\s*|\s*(?:or|and)\s+)\(?[A-Z](?:[.),]|$)")
# After an option's text, or as in "B. E. coli", a letter is a second choice only if such an option exists.
_LATER_LETTER = re.compile(r"(?: *|[^.\n]*?\b(?:or|and)\s+)\(?([A-Z])(?:[.),]| or |$)")
_LETTER_LIST = re.compile(r"""(?:[A-Z\s,;&()\[\]."'\u548c]|\band\b)+""")
_NEGATION_OR_HEDGE = re.compile(r"\b(?:no|not|neither|cannot|(?:is|are|does|do|ca)nt|unsure|unclear|maybe|or)\b")
# Templates for an option's label, in order of priority: at the start of a line, then inline. {0} is the upper-case
# letter and {1} the lower-case one.
_LABEL_TEMPLATES = (r"(?i)(?:^|\n)[ \t]*\(?{0}[.):]", r"(?:^|\s)(?:\(?{0}[.):]|\({1}\))\s")


def parse_options(question: str) -> dict[str, str]:
    """Return the text of each option by letter. Labels are "A.", "A)", "A:" or "(A)", in alphabetical order."""
    for template in _LABEL_TEMPLATES:
        labels: list[re.Match[str]] = []
        for letter in ascii_uppercase:
            pattern = re.compile(template.format(letter, letter.lower()))
            label = pattern.search(question, labels[-1].end() if labels else 0)
            if not label:
                break
            labels.append(label)
        if len(labels) > 1:
            ends = [label.start() for label in labels[1:]] + [len(question)]
            texts = [question[label.end() : end] for label, end in zip(labels, ends, strict=True)]
            first_lines = [text.strip().partition("\n")[0] for text in texts]
            return dict(zip(ascii_uppercase, first_lines, strict=False))
    return {}


def parse_choice(text: str, options: dict[str, str]) -> str | None:
    """Return the letter that `text` chooses, or None.

    An earlier statement counts only if the later ones make no choice and do not mention its letter.
    """
    final_statement, *earlier_statements = split_statements(text)
    if choice := _parse_statement(final_statement, options):
        return choice
    for index, statement in enumerate(earlier_statements):
        if _LETTER.match(statement) and (choice := _parse_statement(statement, options)):
            later_text = " ".join([final_statement, *earlier_statements[:index]])
            is_retracted = re.search(rf"\b{choice}\b", later_text) or _LETTER.match(final_statement)
            return None if is_retracted else choice
    return None


def _parse_statement(statement: str, options: dict[str, str]) -> str | None:
    """Return the leading letter of `statement` unless it lists several. Without one, match the options' texts."""
    valid_letters = options or ascii_uppercase
    match = _LETTER.match(statement)
    if not match or match[1].upper() not in valid_letters:
        return _match_option(statement, options)
    letter = match[1].upper()
    repeats_options = len(options) > 1 and parse_options(statement) == options
    remainder = statement[match.end() :].lstrip(" ").removeprefix(options.get(letter, ""))
    later_match = _LATER_LETTER.match(remainder)
    has_second_letter = _ADJACENT_LETTER.match(statement, match.end()) or (
        later_match and later_match[1] in valid_letters
    )
    return None if repeats_options or has_second_letter else letter


def _match_option(statement: str, options: dict[str, str]) -> str | None:
    """Return the only option that `statement` equals, cites as "(A)" or contains, unless it negates or hedges."""
    answer = normalize_answer(statement)
    option_texts = {letter: normalize_answer(text) for letter, text in options.items()}
    equal_letters = [letter for letter, text in option_texts.items() if text == answer]
    cited_letters = list(set(re.findall(r"\(([A-Z])\)", statement)) & options.keys())
    contained_letters = [letter for letter, text in option_texts.items() if f" {text} " in f" {answer} "]
    letters = equal_letters or cited_letters or contained_letters
    if len(letters) != 1 or _NEGATION_OR_HEDGE.search(answer.replace(option_texts[letters[0]], " ")):
        return None
    return letters[0]


def _parse_letter_list(text: str, options: dict[str, str]) -> str | None:
    """Return the sorted letters of an answer such as "AC", "C, A" or "A and C", or None if it is not such a list."""
    statement = split_statements(text)[0]
    if statement in options.values() or not _LETTER_LIST.fullmatch(statement):
        return None
    letters = set(re.findall("[A-Z]", statement))
    return "".join(sorted(letters)) if len(letters) > 1 and letters <= set(options or ascii_uppercase) else None


class MultipleChoice(Scorer):
    """The answer has the correct option's letter, or the text of that option and no other.

    If the reference has several letters, the answer must have the same set.
    """

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        options, reference = parse_options(context.question), context.references[0]
        return bool(options and (_parse_letter_list(reference, options) or parse_choice(reference, options)))

    def parse(self, text: str, context: ScoringContext) -> str | None:
        options = parse_options(context.question)
        has_several_answers = any(_parse_letter_list(reference, options) for reference in context.references)
        return (_parse_letter_list(text, options) if has_several_answers else None) or parse_choice(text, options)
