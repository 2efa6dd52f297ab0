"""Compares each official scorer with lmms-eval's implementation, on generated answers."""

import random
from importlib.util import find_spec

import pytest

from pixelvl.evaluation.scorers import SCORERS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs the extra `eval`")]

PAIR_COUNT = 600
WORDS = ("yes", "No", "a", "The", "dog", "two", "none", "2", "1,000", "3.5", "t-shirt", "straße", "dont", "isn't")
SEPARATORS = ("", "", "", " ", " ", ".", ", ", "?", "-", " / ", "\n", "(", "'", "%", ":")


def make_phrase(rng):
    return "".join(rng.choice(WORDS) + rng.choice(SEPARATORS) for _ in range(rng.randint(1, 3)))


def compute_scores(name, pairs):
    predictions, references = zip(*pairs, strict=True)
    result = SCORERS[name]().compute(predictions=predictions, references=references)
    assert 0.05 < result["accuracy"] < 0.95
    return result


def test_chartqa_matches_lmms_eval():
    from lmms_eval.tasks.chartqa.utils import relaxed_correctness

    rng, pairs = random.Random(0), []
    for _ in range(PAIR_COUNT):
        target = rng.choice([0, 1, -3.5, 0.62, 62, 2019, 1e6])
        texts = [
            rng.choice(["{:g}", "{:g}", "{:.1f}", "{:g}%", "{:,}", "${:g}", "{:g}.", "Yes", "yes"]).format(value)
            for value in (target * rng.choice([1, 1, 1.04, 1.05, 0.94, 100, 0.01, -1]), target)
        ]
        pairs.append((texts[0], texts[1:]))
    assert compute_scores("chartqa", pairs)["scores"] == [
        relaxed_correctness(prediction, references[0]) for prediction, references in pairs
    ]


def test_vqav2_matches_lmms_eval():
    from lmms_eval.tasks._task_utils.vqa_eval_metric import EvalAIAnswerProcessor
    from lmms_eval.tasks.vqav2.utils import vqav2_process_results

    rng, pairs = random.Random(0), []
    for _ in range(PAIR_COUNT):
        phrases = [make_phrase(rng) for _ in range(5)]
        pairs.append((rng.choice(phrases).upper() + rng.choice(SEPARATORS), rng.choices(phrases, k=10)))
    pairs += [
        (without_apostrophe, [contraction] * 10)
        for without_apostrophe, contraction in EvalAIAnswerProcessor.CONTRACTIONS.items()
    ]
    rows = [{"question_id": 0, "answers": [{"answer": v, "id": n} for n, v in enumerate(votes)]} for _, votes in pairs]
    expected = [
        vqav2_process_results(row, [prediction])["exact_match"]
        for row, (prediction, _) in zip(rows, pairs, strict=True)
    ]
    assert compute_scores("vqav2", pairs)["scores"] == pytest.approx(expected)


def test_anls_matches_lmms_eval():
    from lmms_eval.api.metrics import anls

    rng = random.Random(0)
    rows = [[make_phrase(rng) for _ in range(rng.randint(1, 3))] for _ in range(PAIR_COUNT)]
    pairs = [
        ("".join(c * rng.choice([0, 1, 1, 1, 2]) for c in row[0]).title() + rng.choice(SEPARATORS), row) for row in rows
    ]
    assert compute_scores("anls", pairs)["scores"] == pytest.approx(
        [anls(references, [prediction])["anls"] for prediction, references in pairs]
    )


def test_pope_matches_lmms_eval():
    from lmms_eval.tasks.pope import utils

    rng, predictions = random.Random(0), ("yes", "Yes", "no", " NO\n", "Yes.", "no, none", "")
    pairs = [(rng.choice(predictions), [rng.choice(["yes", "No"])]) for _ in range(PAIR_COUNT)]
    rows = [
        utils.pope_process_results({"answer": references[0], "question_id": 0}, [prediction])
        for prediction, references in pairs
    ]
    result = compute_scores("pope", pairs)
    for metric_name, lmms_eval_name in (
        ("accuracy", "accuracy"),
        ("precision", "precision"),
        ("recall", "recall"),
        ("f1", "f1_score"),
    ):
        aggregate = getattr(utils, f"pope_aggregate_{lmms_eval_name}")
        assert result[metric_name] == pytest.approx(aggregate([row["pope_accuracy"] for row in rows]))
