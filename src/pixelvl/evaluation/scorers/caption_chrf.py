"""Scores captions of images and videos."""

import re

from sacrebleu.metrics import BLEU, CHRF

from pixelvl.evaluation.scorers.answer_text import strip_reasoning
from pixelvl.evaluation.scorers.base import Scorer, ScoringContext

_ASKS_FOR_CAPTION = re.compile(
    r"(?:^|[.\n]\s*|please |briefly )describe\b|\b(?:caption|description)\b(?![^.\n]*\?)", re.I
)


class CaptionChrf(Scorer):
    """sacreBLEU's chrF++ against the best reference, case-insensitive and from 0 to 1. It also reports corpus BLEU."""

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        reference = context.references[0]
        is_phrase = len(reference.split()) > 2 or (len(reference) > 7 and not reference.isascii())
        return is_phrase and bool(_ASKS_FOR_CAPTION.search(context.question))

    def parse(self, text: str, context: ScoringContext) -> str | None:
        return strip_reasoning(text) or None

    def score(self, answer: str, references: list[str]) -> float:
        nonempty_references = [reference for reference in references if reference]
        return CHRF(word_order=2, lowercase=True).sentence_score(answer, nonempty_references).score / 100

    def compute_extra_metrics(self, answers: list[str | None], references: list[list[str]]) -> dict[str, float]:
        # sacreBLEU needs the same number of references for each row, so shorter lists are repeated.
        max_reference_count = max(map(len, references))
        streams = [[row[index % len(row)] or "" for row in references] for index in range(max_reference_count)]
        hypotheses = [answer or "" for answer in answers]
        return {"bleu": BLEU(lowercase=True).corpus_score(hypotheses, streams).score / 100}
