"""Classification: each answer is one class name, or a JSON list of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pixelvl.data.examples import ClassLabels, Example
from pixelvl.engine.grammar import Grammar
from pixelvl.tasks.base import Target, Task, build_answer_error, compute_f1
from pixelvl.tasks.confidence import TokenSpan, compute_joint_probability
from pixelvl.tasks.example_text import split_answer
from pixelvl.tasks.json_text import find_value_spans, format_json, parse_json

_MAX_CLASS_NAME_LENGTH = 200
_MAX_ORDERED_CLASSES = 32  # the regular expression engine limits the nesting depth


@dataclass(frozen=True, kw_only=True)
class ClassificationTask(Task):
    """Assigns one class, or any number of classes, to an image or a video.

    Attributes:
        classes: The class names.
        is_multi_label: Whether an answer is a JSON list of names, in the order of `classes`.
    """

    name = "classification"
    metric_names = ("accuracy", "macro_f1")

    classes: Sequence[str]
    is_multi_label: bool = False

    @classmethod
    def from_targets(cls, targets: Sequence[Target], declared_classes: Sequence[str] = ()) -> Self:
        """Return the task for `targets`. It is multi-label if any of them is a list."""
        is_multi_label = any(isinstance(target.value, list) for target in targets)
        used_classes = sorted({name for target in targets for name in _to_list(target.value)})
        classes = list(dict.fromkeys([*declared_classes, *used_classes]))
        longest_answers = [format_json(classes)] if is_multi_label else classes
        max_answer_tokens = 8 + max(len(answer.encode(errors="replace")) for answer in longest_answers)
        return cls(classes=classes, is_multi_label=is_multi_label, max_answer_tokens=max_answer_tokens)

    @property
    def grammar(self) -> Grammar | None:
        if not self.classes or (len(self.classes) == 1 and not self.is_multi_label):
            return None  # a grammar with one choice would make every answer correct
        if not self.is_multi_label:
            return Grammar(choices=tuple(self.classes))
        names = [escape_regex(format_json(name)) for name in self.classes]
        if len(names) > _MAX_ORDERED_CLASSES:
            any_name = f"(?:{'|'.join(names)})"
            pattern = f"{any_name}(?:, {any_name}){{0,{len(names) - 1}}}"
        else:  # only names in the order of `classes` are accepted, so none can repeat and each set has one text
            pattern = names[0]  # matches the non-empty subsequences of the names so far
            for name in names[1:]:
                pattern = f"(?:{pattern}(?:, {name})?|{name})"
        return Grammar(regex=rf"\[(?:{pattern})?\]")

    def describe(self) -> str:
        return f"{'multi-label ' * self.is_multi_label}classification into {len(self.classes):,} classes"

    def read_target(self, example: Example) -> Target:
        if isinstance(labels := example.annotation, ClassLabels):
            return Target(list(labels.names) if labels.is_multi_label else labels.names[0])
        answer = split_answer(example)[1].strip()
        if (names := _parse_name_list(answer)) is not None:
            return Target(names)
        if not answer or "\n" in answer or len(answer) > _MAX_CLASS_NAME_LENGTH:
            raise build_answer_error(answer, "a class name or a JSON list of them")
        return Target(answer)

    def format_target(self, target: Target) -> str:
        if not self.is_multi_label and isinstance(target.value, str):
            return target.value
        return format_json(self._sort_names(_to_list(target.value)))

    def parse(self, answer: str, target: Target, tokens: Sequence[TokenSpan] = ()) -> str | list[str] | None:
        if not self.is_multi_label:
            return self._find_class(answer)
        if (names := _parse_name_list(answer)) is None:
            return None
        return self._sort_names([self._find_class(name) or name for name in names])

    def score(self, prediction: Any, target: Target) -> float:
        return float(prediction is not None and set(_to_list(prediction)) == set(_to_list(target.value)))

    def compute_partial_score(self, prediction: Any, target: Target) -> float:
        if prediction is None:
            return 0.0
        predicted, reference = set(_to_list(prediction)), set(_to_list(target.value))
        return compute_f1(len(predicted & reference), len(predicted), len(reference))["f1"]

    def compute_metrics(self, predictions: Sequence[Any], targets: Sequence[Target]) -> dict[str, Any]:
        from sklearn.metrics import confusion_matrix
        from sklearn.preprocessing import MultiLabelBinarizer

        predicted = [_to_list(prediction) for prediction in predictions]
        reference = [_to_list(target.value) for target in targets]
        classes = self._sort_names([*self.classes, *(name for names in reference + predicted for name in names)])
        binarizer = MultiLabelBinarizer(classes=classes)
        is_predicted, is_reference = (binarizer.fit_transform(rows).astype(bool) for rows in (predicted, reference))
        counts = zip((is_predicted & is_reference).sum(0), is_predicted.sum(0), is_reference.sum(0), strict=True)
        summaries, binary_matrices = {}, []
        for name, class_counts in zip(classes, counts, strict=True):
            match_count, predicted_count, support = map(int, class_counts)
            scores = compute_f1(match_count, predicted_count, support)
            summaries[name] = (scores if predicted_count or support else dict.fromkeys(scores)) | {"support": support}
            true_negatives = len(targets) - support - predicted_count + match_count
            binary_matrices.append(
                [[true_negatives, predicted_count - match_count], [support - match_count, match_count]]
            )
        matrix: list[Any] = binary_matrices
        if not self.is_multi_label and all(len(names) == 1 for names in reference):
            # An unparsed answer is given the last index, which is then removed.
            indices = {name: index for index, name in enumerate(classes)}
            predicted_indices = [indices[names[0]] if names else len(classes) for names in predicted]
            reference_indices = [indices[names[0]] for names in reference]
            matrix = confusion_matrix(reference_indices, predicted_indices, labels=range(len(classes) + 1))
            matrix = [row[:-1].tolist() for row in matrix[:-1]]
        f1_scores = [summary["f1"] for summary in summaries.values() if summary["f1"] is not None]
        return {
            "accuracy": sum(map(self.score, predictions, targets)) / len(targets),
            "macro_f1": sum(f1_scores) / len(f1_scores) if f1_scores else 1.0,
            "classes": summaries,
            "confusion_matrix": matrix,
        }

    def compute_confidences(self, answer: str, tokens: Sequence[TokenSpan]) -> dict[str, Any]:
        confidences: dict[str, Any] = {"confidence": compute_joint_probability(tokens)}
        if self.is_multi_label:
            # The span starts at the preceding separator, which carries the decision to name another class.
            spans = [(max(start - 2, 0), end) for start, end in find_value_spans(answer).values()]
            confidences["class_confidence"] = {
                name: compute_joint_probability(tokens, span)
                for name, span in zip(_parse_name_list(answer) or [], spans, strict=False)
            }
        return confidences

    def _find_class(self, text: str) -> str | None:
        """Without the grammar, an answer may differ from its class in case, quotes and a final full stop."""
        if text in self.classes:
            return text
        matches = [name for name in self.classes if _normalize_name(name) == _normalize_name(text)]
        return matches[0] if len(matches) == 1 else None

    def _sort_names(self, names: Sequence[str]) -> list[str]:
        """Return the distinct `names` in the order of `classes`, with unknown ones last."""
        name_set = set(names)
        return [name for name in self.classes if name in name_set] + sorted(name_set.difference(self.classes))


def escape_regex(text: str) -> str:
    """Escape only the metacharacters, since the grammar's regular expression engine refuses some other escapes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _to_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _parse_name_list(text: str) -> list[str] | None:
    names = parse_json(text)
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


def _normalize_name(text: str) -> str:
    return text.strip().removesuffix(".").strip("\"'`*").casefold()
