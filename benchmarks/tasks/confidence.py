"""Measures whether low confidence finds the errors of `pixelvl eval` runs on a task.

python benchmarks/tasks/confidence.py RUN...
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sklearn.metrics import roc_auc_score

from pixelvl.boxes import Box
from pixelvl.data.examples import LabeledBox
from pixelvl.evaluation.results import read_samples
from pixelvl.tasks.detection_metrics import Detection, match_boxes


def iterate_outcomes(sample: dict[str, Any]) -> Iterator[tuple[float, bool]]:
    """Yield the confidence and the correctness of each box, of each field of a flat record, or of the class."""
    if sample["scorer"] == "detection":
        predicted = [Detection(entry["label"], Box(*entry["box"]), entry["confidence"]) for entry in sample["parsed"]]
        reference = [LabeledBox(entry["label"], Box(*entry["box"])) for entry in sample["reference_boxes"]]
        for detection, is_match in zip(predicted, match_boxes(predicted, reference), strict=True):
            yield detection.confidence, bool(is_match)
    elif sample["scorer"] == "extraction":
        reference = json.loads(sample["reference"])
        for name, confidence in sample["field_confidence"].items():
            yield confidence, sample["parsed"][name] == reference[name]
    else:
        yield sample["confidence"], sample["score"] == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    for run in parser.parse_args().runs:
        outcomes = sorted(outcome for sample in read_samples(run) for outcome in iterate_outcomes(sample))
        errors = [not is_correct for _, is_correct in outcomes]
        line = f"{run}: {sum(errors)} of {len(errors)} wrong"
        if 0 < sum(errors) < len(errors):
            auroc = roc_auc_score(errors, [-confidence for confidence, _ in outcomes])
            line += f", {sum(errors[: len(errors) // 4])} of them in the least confident quarter, AUROC {auroc:.2f}"
        print(line)


if __name__ == "__main__":
    main()
