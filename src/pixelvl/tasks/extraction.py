"""Extraction: each answer is a JSON record."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pixelvl.data.examples import Example
from pixelvl.engine.grammar import Grammar
from pixelvl.tasks.base import Target, Task, build_answer_error, compute_f1
from pixelvl.tasks.confidence import TokenSpan, compute_joint_probability
from pixelvl.tasks.example_text import split_answer
from pixelvl.tasks.field_matching import FieldPair, align_fields
from pixelvl.tasks.json_schemas import (
    Schema,
    compute_max_length,
    find_schema_violation,
    infer_schema,
    order_by_schema,
)
from pixelvl.tasks.json_text import find_value_spans, format_json, format_path, parse_json
from pixelvl_core.errors import InputError

MAX_DEFAULT_TOKENS = 2048


@dataclass(frozen=True, kw_only=True)
class ExtractionTask(Task):
    """Extracts a JSON record, which is scored field by field.

    Attributes:
        schema: The JSON schema of an answer.
        validates_targets: Whether training checks each answer against the schema. An inferred one needs no check.
    """

    name = "extraction"
    metric_names = ("field_f1",)

    schema: Schema
    validates_targets: bool = False

    @classmethod
    def from_targets(cls, targets: Sequence[Target], schema: Schema | None = None) -> Self:
        """Return the task for `targets`, with `schema` or else an inferred schema."""
        records = [target.value for target in targets]
        longest_bytes = max(len(format_json(record).encode(errors="replace")) for record in records)
        task_schema = schema or infer_schema(records)
        # A token has at least one byte. The margin is for multi-byte characters and escapes.
        schema_tokens = min(2 * compute_max_length(task_schema), MAX_DEFAULT_TOKENS)
        max_answer_tokens = int(max(schema_tokens, 2 * longest_bytes))
        return cls(schema=task_schema, validates_targets=schema is not None, max_answer_tokens=max_answer_tokens)

    @property
    def grammar(self) -> Grammar:
        return Grammar(json_schema=self.schema)

    def describe(self) -> str:
        field_names = [name[:40] for name in self.schema.get("properties", {})]
        return f"extraction of {', '.join(field_names[:20]) or 'JSON'}{', ...' * (len(field_names) > 20)}"

    def read_target(self, example: Example) -> Target:
        answer = split_answer(example)[1]
        if (record := parse_json(answer)) is None:
            raise build_answer_error(answer, "a JSON object or list")
        return Target(record)

    def validate_target(self, target: Target) -> None:
        if self.validates_targets and (violation := find_schema_violation(target.value, self.schema)):
            raise InputError(f"The answer violates the schema at {violation}. Correct it, or change --schema.")

    def format_target(self, target: Target) -> str:
        return format_json(order_by_schema(target.value, self.schema))

    def parse(self, answer: str, target: Target, tokens: Sequence[TokenSpan] = ()) -> Any:
        return parse_json(answer)

    def score(self, prediction: Any, target: Target) -> float:
        return float(prediction is not None and all(pair.is_match for pair in align_fields(prediction, target.value)))

    def compute_partial_score(self, prediction: Any, target: Target) -> float:
        return 0.0 if prediction is None else _summarize_pairs(align_fields(prediction, target.value))["f1"]

    def compute_metrics(self, predictions: Sequence[Any], targets: Sequence[Target]) -> dict[str, Any]:
        pairs_by_field = defaultdict(list)
        for prediction, target in zip(predictions, targets, strict=True):
            for pair in align_fields(prediction, target.value):
                pairs_by_field[format_path(pair.path, with_indices=False)].append(pair)
        overall = _summarize_pairs(pair for pairs in pairs_by_field.values() for pair in pairs)
        fields = {name: _summarize_pairs(pairs) for name, pairs in pairs_by_field.items()}
        return {"field_f1": overall["f1"], "fields": fields}

    def check_validity(self, answers: Sequence[str]) -> dict[str, list[bool]]:
        """Return whether each answer is valid JSON, and whether it also follows the schema, by the metric's name."""
        records = [parse_json(answer) for answer in answers]
        return {
            "json_validity": [record is not None for record in records],
            "schema_validity": [
                record is not None and find_schema_violation(record, self.schema) is None for record in records
            ],
        }

    def compute_confidences(self, answer: str, tokens: Sequence[TokenSpan]) -> dict[str, Any]:
        # The character after a value is included, because it carries the decision to end a number.
        field_confidence = {
            format_path(path): compute_joint_probability(tokens, (start, end + answer[end - 1].isdigit()))
            for path, (start, end) in find_value_spans(answer).items()
        }
        return {"confidence": compute_joint_probability(tokens), "field_confidence": field_confidence}


def _summarize_pairs(pairs: Iterable[FieldPair]) -> dict[str, Any]:
    match_count = predicted_count = reference_count = 0
    for pair in pairs:
        match_count += pair.is_match
        predicted_count += pair.predicted is not None
        reference_count += pair.reference is not None
    return compute_f1(match_count, predicted_count, reference_count) | {"support": reference_count}
