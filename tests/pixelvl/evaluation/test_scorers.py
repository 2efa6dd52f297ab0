import inspect

import evaluate
import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from pixelvl.evaluation.intervals import (
    compute_accuracy_interval,
    compute_difference_interval,
    compute_jackknife_intervals,
)
from pixelvl.evaluation.scorers import SCORERS
from pixelvl.evaluation.scorers.answer_cleanup import clean_answer
from pixelvl.evaluation.scorers.base import ScoringContext
from pixelvl.evaluation.scorers.selection import select_scorer

QUESTION = "Which is it?\nA. a cat\nB. a hot dog\nC. a dog\nAnswer with the letter."
VOTES = ["2"] * 2 + ["3"] * 7 + ["four"]
BOX = "[0.0, 0.0, 0.5, 0.5]"
CASES = {  # (prediction, reference, expected score or None if the prediction cannot be parsed)
    "multiple_choice": [
        *(
            (text, "B", 1)
            for text in ("B", "b.", "(B)", "Answer: B", "The answer is **B**.", "B. a hot dog", "A hot dog")
        ),
        ("I would pick (B) here", "a hot dog", 1),
        ("A dog", "A", 0),
        *((text, "B", 1) for text in ("<think>A cat?</think> B", "Answer: $B$", r"$\boxed{\text{B}}$", "A?</think>B")),
        ("<think>The answer is B", "B", None),
        *(
            (text, "B", 1)
            for text in ("The answer is B because it barks", "I choose B.", '"B"', "B. E. coli", "B. U.S.")
        ),
        *(
            (text, "B", 1)
            for text in ("<answer>B</answer>", r"\boxed{B}", "The answer is B. The other option is a cat.")
        ),
        *((text, "A", None) for text in ("A is wrong. B is right.", QUESTION.partition("\n")[2])),
        *((text, "B", 1) for text in ('{"answer": "B"}', "So B is correct.", "[THINK]A[/THINK]B", "答案是B")),
        *((text, "B", 1) for text in ("B\nThe answer is based on its ears.", "Answer: B\nThe answer is not A.")),
        *((text, "A", None) for text in ("There is no cat.", "I cannot tell if it is a cat.", "A. a cat or B. a dog")),
        *((text, "A", None) for text in ("A, B or C", "A. Wait, the answer is not A.")),
        *((text, "A", None) for text in ("A,\nB", "A.\nor B", "A, Z")),
        ("It looks like a cat to me", "A. a cat", 1),
        *((text, "A", None) for text in ("", "A or B", "A, B", "D", "A bird", "It is not a cat", "a cat or a dog")),
    ],
    "yes_no": [
        *((text, "yes", 1) for text in ("Yes", "yes.", "Yes, there is no doubt", "Answer: YES", "I think so, yes.")),
        *((text, "no", 1) for text in ("There is no dog.", "No dog is visible.", "no。")),
        ("Yes that is one", "yes", 1),
        ("<think>No?</think>True.", "yes", 1),
        *((text, "no", None) for text in ("No one knows", "No doubt", "No image was provided", "No? Yes.")),
        ("Yes, the answer is clear.", "yes", 1),
        ("No there is not", "Yes, a dog.", 0),
        *((text, "no", None) for text in ("", "Nothing", "No idea", "yes or no", "eyes", "Yes, no")),
    ],
    "exact": [
        *((r"\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", 0), (r"So \boxed{\dfrac{1}{2}}.", "1/2", 1)),
        *(("C", "A, C", 0), ("\u22125", "5", 0), ("x < 5", "x > 5", 0), ("A-", "A+", 0), ("C#", "C++", 0)),
        *(("€5", "$5", 0), ("23", "2*3", 0), ("5.0", "5", 1), ("t-shirt", "T shirt", 1), ("1950", "2019", 0)),
        *(("The Dog.", "dog", 1), ("two", "2", 1), ("1,000", "1000", 1), ("A", "a", 1), ("STRASSE", "straße", 1)),
        *(("1.5", "15", 0), ("-3", "3", 0), ("dogs", "dog", 0), ("काम", "कम", 0), ("+", "-", 0), (" ", "dog", None)),
    ],
    "vqa": [("three", VOTES, 1), ("2", VOTES, 0.6), ("4", VOTES, 0.3), ("5", VOTES, 0), ("dog", ["dog"], 1)],
    "relaxed": [
        *(("Crocs is one of the most popular brands", "1", None), ("One.", "1", 1), ("It is not 7", "7", None)),
        *(("0.62", "62%", 0), ("$5 or $6", "5", None), ("More than 5", "5", None), (r"Answer: $62\%$", "62%", 1)),
        *(
            ("-$3.5", "3.5", 0),
            ("1.5e9", "1.5", 0),
            ("12.5", "$12.50", 1),
            ("USD12.5", "12.5", 1),
            ("\u22123.5", "-3.5", 1),
        ),
        *(("105", "100.0", 1), ("About 9.6%.", "10%", 1), ("0", "0.0", 1), ("Spain", "spain", 1)),
        *(("105.1", "100.0", 0), ("-100", "100.0", 0), ("0.01", "0.0", 0), ("1 or 2", "1.0", None)),
    ],
    "caption": [("A dog runs.", "a dog runs.", 1), ("xyz", "a dog runs", 0), ("<think>A", "a dog", None)],
    "chartqa": [("0.62", "62%", 1), ("62", "62%", 0), ("2018", "2019", 1), ("0.0", "0", 0), ("SPAIN", "Spain", 1)],
    "vqav2": [("Three!", VOTES, 1), ("the two", VOTES, 0.6), ("4.0", VOTES, 0), ("dog", ["dog"], None)],
    "pope": [(" Yes", "yes", 1), ("no", "yes", 0), ("Yes.", "yes", None)],
    "anls": [("Helo", "hello", 0.8), ("he", "hello", 0), ("ab", ["x", "AB"], 1)],
    "boxes": [
        *((BOX, BOX, 1), ("[0, 0, 0.5, 1]", BOX, 1), ("[0, 0, 100, 50]", BOX, 1), ("[0, 0, 0.51, 1]", BOX, 0)),
        *((BOX + "[0, 0, 0.5, 0.6]", BOX, 0.5), (BOX, BOX + "[0.6, 0.6, 1, 1]", 0.5), ("top left", BOX, None)),
    ],
}


@pytest.mark.parametrize("name", SCORERS)
def test_scorer_matches_hand_computed_scores(name):
    predictions, references, expected = zip(*CASES[name], strict=True)
    scorer = evaluate.load(inspect.getfile(SCORERS[name]), keep_in_memory=True)
    row_inputs = {"questions": [QUESTION] * len(expected), "image_sizes": [(200, 100)] * len(expected)}
    references = [[reference] if isinstance(reference, str) else reference for reference in references]
    result = scorer.compute(predictions=predictions, references=references, **row_inputs)
    actual = [
        None if parsed is None else score for parsed, score in zip(result["parsed"], result["scores"], strict=True)
    ]
    assert dict(zip(predictions, actual, strict=True)) == pytest.approx(dict(zip(predictions, expected, strict=True)))
    assert result["accuracy"] == pytest.approx(np.mean([score or 0 for score in expected]))
    assert result["unparsed"] == expected.count(None)


def test_unparsed_answer_lowers_f1_for_either_reference():
    result = SCORERS["yes_no"]().compute(
        predictions=["yes", "yes", "no", "?", "?"], references=["yes", "no", "yes", "yes", "no"]
    )
    assert (result["precision"], result["recall"], result["f1"]) == pytest.approx((1 / 3, 1 / 3, 1 / 3))


@pytest.mark.parametrize(
    ("name", "references", "question"),
    [
        ("multiple_choice", ["B"], "Pick: (A) one (B) two"),
        ("multiple_choice", ["yes"], "A. yes\nB. no"),
        ("yes_no", ["No."], "Is it?"),
        ("vqa", ["yes"] * 10, "Is it?"),
        ("vqa", [*"abcdefghij"], "Which?"),
        ("caption", ["A dog on a lawn.", "A dog."], "Describe the image."),
        ("exact", ["The end is near"], "What does the caption say?"),
        ("exact", ["12.5"], ""),
        ("exact", ["2019"], ""),
        ("exact", ["no parking"], ""),
        ("exact", ["B"], "Which letter is shown?"),
        ("boxes", [BOX], ""),
        ("exact", ["[10, 20, 30, 40]"], "Sort them."),
        ("multiple_choice", ["b"], "Pet?\na) cat\nb) dog"),
        ("multiple_choice", ["B"], "Pet?\nA.cat\nB.dog"),
    ],
)
def test_default_scorer_is_selected_from_rows(name, references, question):
    assert select_scorer([ScoringContext(references, question)]) == name


def test_jackknife_interval_of_a_mean_matches_students_t():
    values = np.random.default_rng(0).uniform(size=20)
    intervals = compute_jackknife_intervals(lambda indices: {"mean": values[list(indices)].mean()}, range(20))
    assert intervals["mean"] == pytest.approx(ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("correct_count", [0, 7, 20])
def test_accuracy_interval_matches_wilson_and_ignores_repeated_images(correct_count):
    scores = [1.0] * correct_count + [0.0] * (20 - correct_count)
    expected = pytest.approx(tuple(binomtest(correct_count, 20).proportion_ci(method="wilson")))
    assert compute_accuracy_interval(scores, range(20)) == expected
    assert compute_accuracy_interval(scores * 5, [*range(20)] * 5) == expected


def test_difference_interval_has_nominal_coverage():
    samples = np.random.default_rng(0).choice([1, 0, -1], (1000, 60), p=[0.15, 0.8, 0.05])
    intervals = np.array([compute_difference_interval(differences.tolist(), range(60)) for differences in samples])
    assert 0.93 < np.mean((intervals[:, 0] < 0.1) & (intervals[:, 1] > 0.1)) < 0.98


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Is there a dog?\nAnswer the question using a single word or phrase.", "Yes.", "Yes"),
        ("Is there a dog?", "There is no dog.", "No"),
        ("What does the sign say?", "No parking.", "No parking"),
        ("Is it a no parking or a stop sign?", "No parking.", "No parking"),
        ("Which country?", "Answer: the U.S.", "the U.S."),
        (QUESTION, "<think>A cat?</think>Answer: B", "B"),
        (QUESTION, "A bird", ""),
        (r"How many? Put it in \boxed{}.", r"<think>2?</think>\boxed{3}.", r"\boxed{3}."),
        ("Describe the image.", "The answer is on a board.", "The answer is on a board."),
    ],
)
def test_answer_is_cleaned_for_official_scorers(question, answer, expected):
    assert clean_answer(answer, question) == expected
