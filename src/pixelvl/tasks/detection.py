"""Detection and referring: each answer is a list of labeled boxes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from pixelvl.boxes import format_box
from pixelvl.data.examples import Conversation, Detections, Example, LabeledBox
from pixelvl.data.grounding import parse_grounding_question
from pixelvl.data.media import read_image_size
from pixelvl.data.messages import get_parts
from pixelvl.engine.grammar import Grammar
from pixelvl.tasks.base import Target, Task, build_answer_error, compute_f1
from pixelvl.tasks.box_formats import INSTRUCTIONS, BoxFormat, ImageSize
from pixelvl.tasks.classification import escape_regex
from pixelvl.tasks.confidence import TokenSpan, compute_mean_probability
from pixelvl.tasks.detection_metrics import Detection, compute_average_precisions, match_boxes
from pixelvl.tasks.example_text import get_question, split_answer
from pixelvl.tasks.json_text import format_json, parse_json
from pixelvl_core.errors import InputError

UNLABELED = "object"  # the label of a box that has none
_MIN_OBJECT_LIMIT = 10
_ENTRY_LENGTH = 72  # the most characters of an object in any format, without its label
_DEFAULT_PROMPTS = {BoxFormat(name).detection_prompt for name in INSTRUCTIONS}


@dataclass(frozen=True, kw_only=True)
class DetectionTask(Task):
    """Finds all objects of known classes, or the objects that each row's question names.

    Attributes:
        classes: The class names. They are empty if the rows' questions or texts name the objects.
        box_format: The notation of boxes in answers.
        max_objects: The most objects that the grammar allows in an answer.
    """

    name = "detection"
    metric_names = ("map", "map_50", "precision", "recall")

    classes: Sequence[str] = ()
    box_format: BoxFormat = field(default_factory=BoxFormat)
    max_objects: int = 100

    @classmethod
    def from_targets(cls, targets: Sequence[Target], box_format: BoxFormat, classes: Sequence[str] | None) -> Self:
        """Return the task for `targets`. Their labels are added to `classes`, unless it is None."""
        labels = sorted({labeled_box.label for target in targets for labeled_box in target.value})
        max_objects = max(_MIN_OBJECT_LIMIT, 2 * max(len(target.value) for target in targets))
        longest_label = max((len(label.encode(errors="replace")) for label in [*labels, *(classes or [])]), default=0)
        return cls(
            classes=[] if classes is None else list(dict.fromkeys([*classes, *labels])),
            box_format=box_format,
            max_objects=max_objects,
            max_answer_tokens=8 + max_objects * (_ENTRY_LENGTH + longest_label),
        )

    @property
    def grammar(self) -> Grammar | None:
        if not self.classes:
            return None
        label_pattern = f"(?:{'|'.join(escape_regex(format_json(name)) for name in self.classes)})"
        regex = self.box_format.build_regex(label_pattern, self.max_objects)
        return Grammar(regex=regex) if regex else None

    def describe(self) -> str:
        subject = f"{len(self.classes):,} classes" if self.classes else "the objects that each row names"
        return f"detection of {subject}, in the box format {self.box_format.name}"

    def find_objects(self, answer: str, image_size: ImageSize, tokens: Sequence[TokenSpan] = ()) -> list[Detection]:
        """Parse the objects in a model's answer.

        Args:
            answer: The generated text.
            image_size: The original image's (width, height).
            tokens: The answer's tokens. Without them each confidence is 1.

        Returns:
            Each object's label, its box in pixels, and its confidence.
        """
        classes_by_folded_name = {name.casefold(): name for name in self.classes}
        detections = []
        for label, box, span, has_explicit_label in self.box_format.parse(answer, image_size):
            if label is not None and label not in self.classes:
                label = classes_by_folded_name.get(label.casefold(), label if has_explicit_label else None)
            if label is None:
                label = self.classes[0] if len(self.classes) == 1 else UNLABELED
            detections.append(Detection(label, box, compute_mean_probability(tokens, span)))
        return detections

    def read_target(self, example: Example) -> Target:
        image_size = get_image_size(example.prompt)
        if isinstance(example.annotation, Detections):
            return Target(list(example.annotation.objects), image_size)
        answer, query = split_answer(example)[1], get_query(example)
        # A reference without Qwen's markup is in fractions or pixels, whatever the model's format is.
        reference_task = DetectionTask(box_format=BoxFormat(resize_limits=self.box_format.resize_limits))
        detections = reference_task.find_objects(answer, image_size)
        if not detections and parse_json(answer) != []:
            raise build_answer_error(answer, "a list of boxes")
        scale = (1 / image_size[0], 1 / image_size[1])
        objects = [LabeledBox(query or label, box.scale(scale)) for label, box, _ in detections]
        return Target(objects, image_size, query)

    def format_target(self, target: Target) -> str:
        objects = sorted((item for item in target.value if not item.is_crowd), key=lambda item: item.box)
        if target.query is not None and self.box_format.name == "fractions":  # the question asks for boxes alone
            return "\n".join(format_box(item.box, (1, 1)) for item in objects) or "[]"
        return self.box_format.format_objects(objects, target.image_size)

    def build_prompt(self, example: Example) -> Conversation:
        if asks_for_all_objects(example):
            return self._replace_question(example.prompt, self.prompt or self.box_format.detection_prompt)
        grounding = parse_grounding_question(get_question(example.prompt))
        if grounding and len(example.prompt) == 1 and self.box_format.name != "fractions":
            question = f"{grounding.request} {INSTRUCTIONS[self.box_format.name]}{grounding.suffix}"
            return self._replace_question(example.prompt, question)
        return example.prompt

    def format_example(self, example: Example) -> Example:
        """An answer to the user's own question stays as it is, because that question may specify a notation."""
        if example.completion and not isinstance(example.annotation, Detections) and get_query(example) is None:
            self.read_target(example)
            return example
        return super().format_example(example)

    def parse(self, answer: str, target: Target, tokens: Sequence[TokenSpan] = ()) -> list[Detection] | None:
        if not answer.strip():
            return None
        detections = self.find_objects(answer, target.image_size, tokens)
        return [detection._replace(label=target.query or detection.label) for detection in detections]

    def score(self, prediction: Any, target: Target) -> float:
        if prediction is None:
            return 0.0
        outcomes = match_boxes(prediction, get_pixel_objects(target))
        box_count = max(len(outcomes) - outcomes.count(None), sum(not item.is_crowd for item in target.value))
        return outcomes.count(True) / box_count if box_count else 1.0

    def compute_metrics(self, predictions: Sequence[Any], targets: Sequence[Target]) -> dict[str, Any]:
        predicted = [prediction or [] for prediction in predictions]
        reference = [get_pixel_objects(target) for target in targets]
        match_counts, predicted_counts = Counter[str](), Counter[str]()
        for detections, objects in zip(predicted, reference, strict=True):
            for detection, is_match in zip(detections, match_boxes(detections, objects), strict=True):
                match_counts[detection.label] += is_match is True
                predicted_counts[detection.label] += is_match is not None
        supports = Counter(item.label for objects in reference for item in objects if not item.is_crowd)
        average_precisions = compute_average_precisions(predicted, reference)
        classes = {}
        for name in sorted(supports + predicted_counts):
            ap, ap_50 = average_precisions.get(name, (None, None))
            scores = compute_f1(match_counts[name], predicted_counts[name], supports[name])
            classes[name] = {"ap": ap, "ap_50": ap_50, **scores, "support": supports[name]}
        overall = compute_f1(match_counts.total(), predicted_counts.total(), supports.total())
        return {
            "map": fmean([ap for ap, _ in average_precisions.values()] or [0.0]),
            "map_50": fmean([ap_50 for _, ap_50 in average_precisions.values()] or [0.0]),
            "precision": overall["precision"],
            "recall": overall["recall"],
            "classes": classes,
        }

    def compute_confidences(self, answer: str, tokens: Sequence[TokenSpan]) -> dict[str, Any]:
        return {"confidence": compute_mean_probability(tokens)}


def get_image_size(prompt: Conversation) -> ImageSize:
    """Return the (width, height) of the last image in `prompt`, to which boxes refer."""
    if not (images := get_parts(prompt)):
        raise InputError("Detection needs an image, and the row has none. Add one, or add --task text.")
    return read_image_size(images[-1]["image"])


def get_pixel_objects(target: Target) -> list[LabeledBox]:
    """Return the objects of a detection target with their boxes in pixels."""
    return [item._replace(box=item.box.scale(target.image_size)) for item in target.value]


def get_query(example: Example) -> str | None:
    """Return the phrase that a question from `pixelvl data grounding` asks for, or None for any other row."""
    grounding = parse_grounding_question(get_question(example.prompt))
    return grounding.phrase if grounding and not isinstance(example.annotation, Detections) else None


def asks_for_all_objects(example: Example) -> bool:
    """Return whether the row's question is absent, or is one that a reader generated for its annotations."""
    question = get_question(example.prompt)
    if not example.has_question:
        return True
    is_generated = question in _DEFAULT_PROMPTS or parse_grounding_question(question) is not None
    return is_generated and isinstance(example.annotation, Detections)
