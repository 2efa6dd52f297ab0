"""Scores short answers against references from several annotators."""

from statistics import fmean

from pixelvl.evaluation.scorers import exact_answer
from pixelvl.evaluation.scorers.base import ScoringContext

MATCHES_FOR_FULL_SCORE = 3
_VQA_REFERENCE_COUNT = 10


class VqaAccuracy(exact_answer.ExactAnswer):
    """The leave-one-out mean of min(1, matching references / 3). With at most 3 references, one match scores 1."""

    @staticmethod
    def is_applicable(context: ScoringContext) -> bool:
        # A few references that all differ are accepted spellings, not annotators' votes.
        reference_count = len(context.references)
        return reference_count >= _VQA_REFERENCE_COUNT or reference_count > max(
            MATCHES_FOR_FULL_SCORE, len(set(context.references))
        )

    def score(self, answer: str, references: list[str]) -> float:
        if len(references) <= MATCHES_FOR_FULL_SCORE:
            return super().score(answer, references)
        return compute_vqa_accuracy(answer, references)


def compute_vqa_accuracy(answer: str, references: list[str]) -> float:
    """Return the mean of min(1, matches / 3) over the subsets of `references` that leave one out."""
    match_count = references.count(answer)
    return fmean(min(1, (match_count - (left_out == answer)) / MATCHES_FOR_FULL_SCORE) for left_out in references)
