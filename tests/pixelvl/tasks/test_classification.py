import json
import random
import re

import pytest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from pixelvl.tasks import ClassificationTask
from pixelvl.tasks.base import Target


def test_metrics_match_hand_computed_values():
    task = ClassificationTask(classes=["cat", "dog", "owl", "unused"])
    targets = [Target(name) for name in ("cat", "cat", "dog", "dog", "owl")]
    predictions = [task.parse(answer, targets[0]) for answer in ("cat", "dog", "Dog.", "dog", "a bird")]
    results = task.compute_metrics(predictions, targets)
    assert (results["accuracy"], results["macro_f1"]) == pytest.approx((3 / 5, (2 / 3 + 4 / 5 + 0) / 3))
    assert results["confusion_matrix"] == [[1, 1, 0, 0], [0, 2, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert results["classes"]["owl"]["support"] == 1 and results["classes"]["unused"]["f1"] is None


def test_multi_label_metrics_match_scikit_learn():
    rng, classes = random.Random(0), ["a", "b", "c", "d"]
    predicted, reference = ([rng.sample(classes, rng.randint(0, 3)) for _ in range(60)] for _ in range(2))
    task = ClassificationTask(classes=classes, is_multi_label=True)
    results = task.compute_metrics(predicted, [Target(names) for names in reference])
    arrays = [MultiLabelBinarizer(classes=classes).fit_transform(rows) for rows in (reference, predicted)]
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(*arrays))
    assert results["macro_f1"] == pytest.approx(metrics.f1_score(*arrays, average="macro"))
    assert results["confusion_matrix"] == metrics.multilabel_confusion_matrix(*arrays).tolist()


def test_multi_label_grammar_accepts_each_set_once():
    task = ClassificationTask(classes=["c++ (new)", 'say "é"', "z"], is_multi_label=True)
    pattern = re.compile(task.grammar.regex)
    for names in ([], ["z"], ["z", "c++ (new)"], task.classes[::-1]):
        text = task.format_target(Target(names))
        assert pattern.fullmatch(text) and set(json.loads(text)) == set(names)
    assert not any(map(pattern.fullmatch, ['["z", "z"]', '["y"]', '["z", "c++ (new)"]']))


@pytest.mark.parametrize("class_count", [32, 500])
def test_multi_label_grammar_compiles_for_many_classes(class_count):
    task = ClassificationTask(classes=[f"class {index}" for index in range(class_count)], is_multi_label=True)
    assert re.fullmatch(task.grammar.regex, '["class 0", "class 31"]')
