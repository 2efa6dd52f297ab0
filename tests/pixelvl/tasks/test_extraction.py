import json
import math

import jsonschema
import pytest

from pixelvl.engine.request import TokenLogProb
from pixelvl.tasks import ExtractionTask
from pixelvl.tasks.base import Target
from pixelvl.tasks.json_schemas import find_schema_violation, infer_schema, load_schema
from pixelvl.tasks.json_text import find_value_spans, parse_json
from pixelvl_core.errors import InputError

RECEIPT = {
    "shop": {"name": "Café"},
    "items": [{"name": "tea", "price": 2}, {"name": "bun", "price": 1.5}],
    "total": 3.5,
}
TASK = ExtractionTask.from_targets([Target(RECEIPT)])


def test_inferred_schema_accepts_its_records_and_rejects_others():
    records = [RECEIPT, {"total": 4, "items": [], "shop": None, "paid": True}]
    schema = infer_schema(records)
    assert list(schema["properties"]) == ["shop", "items", "total", "paid"]
    assert schema["required"] == ["shop", "items", "total"]
    validator = jsonschema.Draft202012Validator(schema)
    assert all(map(validator.is_valid, records))
    changes = [{"total": "4"}, {"extra": 1}, {"items": [{"name": "tea"}]}, {"paid": 1}]
    assert not any(validator.is_valid(RECEIPT | change) for change in changes)


@pytest.mark.parametrize(
    ("change", "expected_score", "expected_f1"),
    [
        ({}, 1, 1),
        ({"items": RECEIPT["items"][::-1]}, 1, 1),
        ({"shop": {"name": " Cafe\u0301 "}, "note": None}, 1, 1),
        ({"total": 3.4}, 0, 5 / 6),
        ({"total": "3.5"}, 0, 5 / 6),
        ({"items": RECEIPT["items"][1:]}, 0, 2 * 4 / (4 + 6)),
        ({"items": RECEIPT["items"] * 2}, 0, 2 * 6 / (10 + 6)),
        ({"items": [{"name": "tea", "price": 1.5}, {"name": "bun", "price": 2}]}, 0, 4 / 6),
        ({"shop": "Café"}, 0, 5 / 6),
    ],
)
def test_field_f1_matches_hand_computed_value(change, expected_score, expected_f1):
    prediction, target = RECEIPT | change, Target(RECEIPT)
    assert TASK.score(prediction, target) == expected_score
    assert TASK.compute_metrics([prediction], [target])["field_f1"] == pytest.approx(expected_f1)


def test_numbers_in_a_list_keep_their_order_and_true_is_not_one():
    assert TASK.compute_partial_score({"box": [2, 1, 3, 4]}, Target({"box": [1, 2, 3, 4]})) == 0.5
    assert TASK.score({"paid": 1}, Target({"paid": True})) == 0


def test_field_table_counts_an_invalid_answer_as_missing_fields():
    fields = TASK.compute_metrics([RECEIPT, None], [Target(RECEIPT)] * 2)["fields"]
    assert list(fields) == ["shop.name", "items[].name", "items[].price", "total"]
    assert fields["items[].price"] == {"precision": 1, "recall": 0.5, "f1": pytest.approx(2 / 3), "support": 4}


@pytest.mark.parametrize("text", ['{"a": 1', "a 1", '{"a": NaN}', '{"a": 1e999}', '{"a": 1} and more', "7", "[" * 9999])
def test_invalid_json_is_not_parsed(text):
    assert parse_json(text) is None


def test_value_spans_locate_each_scalar():
    text = '```json\n{"a": "x, \\"}", "b": [1.5, {"c": null}], "d": []}\n```'
    actual = {path: text[start:end] for path, (start, end) in find_value_spans(text).items()}
    assert actual == {("a",): '"x, \\"}"', ("b", 0): "1.5", ("b", 1, "c"): "null", ("d",): "[]"}


def test_field_confidence_is_the_product_of_its_tokens_probabilities():
    pieces = [('{"a": ', 1), ('"x', 0.5), ('y"', 0.8), (', "b": ', 1), ("7", 0.9), ("}", 0.5)]
    tokens, answer = [], ""
    for text, probability in pieces:
        tokens.append(TokenLogProb(text, math.log(probability), len(answer), len(answer + text)))
        answer += text
    confidences = TASK.compute_confidences(answer, tokens)
    assert confidences["field_confidence"] == pytest.approx({"a": 0.4, "b": 0.45})
    assert confidences["confidence"] == pytest.approx(0.18)


def test_canonical_text_follows_the_order_of_a_referenced_schema():
    item = {"type": "object", "properties": {"b": {}, "a": {}}}
    items = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/item"}}, {"type": "null"}]}
    task = ExtractionTask(schema={"$defs": {"item": item}, "properties": {"z": {}, "items": items}})
    assert (
        task.format_target(Target({"items": [{"a": "é", "b": 2}], "z": 0})) == '{"z": 0, "items": [{"b": 2, "a": "é"}]}'
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "cannot be read"), (json.dumps({"type": "text"}), "is invalid at"), ('{"total": 7}', "not an example")],
)
def test_invalid_schema_file_is_refused(tmp_path, content, message):
    (tmp_path / "schema.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load_schema(tmp_path / "schema.json")


def test_reference_outside_the_schema_is_refused():
    with pytest.raises(InputError, match="is not in it"):
        find_schema_violation({}, {"$ref": "other.json"})
