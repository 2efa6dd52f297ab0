"""The accuracy of the VQA challenge."""

import re

from pixelvl.evaluation.scorers.answer_text import NUMBER_WORD_TO_DIGITS
from pixelvl.evaluation.scorers.base import OfficialScorer, ScoringContext
from pixelvl.evaluation.scorers.vqa_accuracy import MATCHES_FOR_FULL_SCORE, compute_vqa_accuracy

_PUNCTUATION = '!"()+,-/;<=>?@[\\]_`{}'
_CONTRACTION_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
# The official rule restores one missing apostrophe in each of these contractions.
_CONTRACTIONS = {
    word[:index] + word[index + 1 :]: word
    for word in (stem + suffix for suffix, stems in _CONTRACTION_STEMS.items() for stem in stems.split())
    for index, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}


class VqaV2(OfficialScorer):
    """The leave-one-out mean of min(1, matching references / 3). A row needs at least 4 references."""

    def parse(self, text: str, context: ScoringContext) -> str | None:
        if len(context.references) <= MATCHES_FOR_FULL_SCORE:
            return None
        text = re.sub(r"[\n\t]", " ", text).strip()
        has_thousands_separator = re.search(r"\d,+\d", text)
        replacements = {}
        for mark in _PUNCTUATION:
            should_delete = has_thousands_separator or f"{mark} " in text or f" {mark}" in text
            replacements[ord(mark)] = "" if should_delete else " "
        words = re.sub(r"\.(?!\d)", "", text.translate(replacements)).lower().split()
        words = [NUMBER_WORD_TO_DIGITS.get(word, word) for word in words if word not in ("a", "an", "the")]
        return " ".join(_CONTRACTIONS.get(word, word) for word in words)

    def score(self, answer: str, references: list[str]) -> float:
        return compute_vqa_accuracy(answer, references)
