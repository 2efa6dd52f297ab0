"""Matches boxes, and computes COCO's mean average precision with faster-coco-eval."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from pixelvl.boxes import Box
from pixelvl.data.examples import LabeledBox
from pixelvl.tasks.confidence import round_confidences

IOU_THRESHOLD = 0.5


class Detection(NamedTuple):
    """A predicted object. Its box is in pixels of the original image."""

    label: str
    box: Box
    confidence: float = 1.0


def serialize_objects(objects: Sequence[Detection | LabeledBox]) -> list[dict[str, Any]]:
    """Return each object's `label`, its `box` to a tenth of a pixel, and its `confidence` or `is_crowd`."""
    records = [item._asdict() | {"box": [round(value, 1) for value in item.box]} for item in objects]
    for record in records:
        if "confidence" in record:
            record["confidence"] = round_confidences(record["confidence"])
    return records


def match_boxes(predicted: Sequence[Detection], reference: Sequence[LabeledBox]) -> list[bool | None]:
    """Match boxes one to one, so that the most pairs have equal labels and an IoU of at least 0.5.

    Returns:
        For each predicted box: True if it is matched, None if it is ignored because it lies in a crowd region of its
        class, and otherwise False.
    """
    from scipy.optimize import linear_sum_assignment

    objects = [labeled_box for labeled_box in reference if not labeled_box.is_crowd]
    is_candidate = np.zeros((len(predicted), len(objects)), dtype=bool)
    for row, (label, box, _) in enumerate(predicted):
        is_candidate[row] = [label == other.label and box.iou(other.box) >= IOU_THRESHOLD - 1e-9 for other in objects]
    rows, columns = linear_sum_assignment(is_candidate, maximize=True)
    matched_rows = set(rows[is_candidate[rows, columns]].tolist())
    crowds = [labeled_box for labeled_box in reference if labeled_box.is_crowd]
    outcomes: list[bool | None] = []
    for row, (label, box, _) in enumerate(predicted):
        overlaps = [box.intersect(crowd.box).area for crowd in crowds if crowd.label == label]
        is_ignored = row not in matched_rows and max(overlaps, default=0) > IOU_THRESHOLD * box.area
        outcomes.append(None if is_ignored else row in matched_rows)
    return outcomes


def compute_average_precisions(
    predicted: Sequence[Sequence[Detection]], reference: Sequence[Sequence[LabeledBox]]
) -> dict[str, tuple[float, float]]:
    """Compute COCO's average precision, with at most 100 boxes of a class in an image.

    Args:
        predicted: Each image's detections.
        reference: Each image's objects, in pixels.

    Returns:
        For each class that has a reference object: AP averaged over IoU 0.5 to 0.95, and AP at IoU 0.5.
    """
    from faster_coco_eval import COCO, COCOeval_faster

    classes = sorted({label for objects in reference for label, _, is_crowd in objects if not is_crowd})
    class_ids = {name: index for index, name in enumerate(classes, 1)}

    def build_dataset(images: Sequence[Sequence[Detection | LabeledBox]]) -> Any:
        annotations: list[dict[str, Any]] = []
        for image_id, objects in enumerate(images, 1):
            for item in objects:
                if item.label in class_ids:
                    left, top, right, bottom = item.box
                    annotation = {"id": len(annotations) + 1, "image_id": image_id, "area": item.box.area}
                    annotation |= {"category_id": class_ids[item.label]}
                    extras = {"score": item[2], "iscrowd": 0} if isinstance(item, Detection) else {"iscrowd": +item[2]}
                    annotations.append(annotation | extras | {"bbox": [left, top, right - left, bottom - top]})
        return COCO(
            {
                "images": [{"id": image_id} for image_id in range(1, len(images) + 1)],
                "categories": [{"id": class_id, "name": name} for name, class_id in class_ids.items()],
                "annotations": annotations,
            }
        )

    if not any(detection.label in class_ids for detections in predicted for detection in detections):
        return dict.fromkeys(classes, (0.0, 0.0))
    evaluator = COCOeval_faster(build_dataset(reference), build_dataset(predicted), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, -1]  # [IoU thresholds, recall levels, classes], for all areas
    return {
        name: (float(precision[:, :, index].mean()), fmean(precision[0, :, index]))
        for index, name in enumerate(classes)
    }
