"""Selects one scorer for a whole source."""

from collections.abc import Sequence

from pixelvl.evaluation.scorers import SCORERS
from pixelvl.evaluation.scorers.base import ScoringContext

_MIN_APPLICABLE_FRACTION = 0.9


def select_scorer(contexts: Sequence[ScoringContext]) -> str:
    """Return the first scorer that applies to 90% of the rows and can parse every reference, or else `exact`."""
    for name, scorer_class in SCORERS.items():
        if sum(map(scorer_class.is_applicable, contexts)) >= _MIN_APPLICABLE_FRACTION * len(contexts) > 0:
            scorer = scorer_class(keep_in_memory=True)
            if all(scorer.parse_reference(context.references[0], context) is not None for context in contexts):
                return name
    return "exact"
