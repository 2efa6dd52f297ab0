"""Infers, loads and applies JSON schemas."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pixelvl.tasks.json_text import format_json, format_path
from pixelvl_core.errors import InputError

Schema = dict[str, Any]
SchemaSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

# An inferred schema bounds strings and lists, so that a model that repeats itself still ends with valid JSON.
_LIMIT_FACTOR = 4
_MIN_STRING_LIMIT = 64
_MIN_LIST_LIMIT = 16
_MAX_NUMBER_LENGTH = 24
_TYPE_NAMES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def infer_schema(values: Sequence[Any]) -> Schema:
    """Infer a JSON schema that accepts all of `values`.

    Args:
        values: At least one JSON value.

    Returns:
        A schema with the properties in order of first appearance. One is required if every object has it.
    """
    values_by_type: dict[str, list[Any]] = {}
    for value in values:
        values_by_type.setdefault(_TYPE_NAMES.get(type(value), "string"), []).append(value)
    if "number" in values_by_type:
        values_by_type.pop("integer", None)
    type_names = sorted(values_by_type)
    schema: Schema = {"type": type_names[0] if len(type_names) == 1 else type_names}
    if objects := values_by_type.get("object"):
        values_by_key: dict[str, list[Any]] = {}
        for record in objects:
            for key, value in record.items():
                values_by_key.setdefault(key, []).append(value)
        schema["properties"] = {key: infer_schema(key_values) for key, key_values in values_by_key.items()}
        schema["required"] = [key for key, key_values in values_by_key.items() if len(key_values) == len(objects)]
        schema["additionalProperties"] = False
    if lists := values_by_type.get("array"):
        items = [item for values in lists for item in values]
        schema["items"] = infer_schema(items or [""])
        schema["maxItems"] = max(_MIN_LIST_LIMIT, _LIMIT_FACTOR * max(map(len, lists)))
    if strings := values_by_type.get("string"):
        schema["maxLength"] = max(_MIN_STRING_LIMIT, _LIMIT_FACTOR * max(len(str(string)) for string in strings))
    return schema


def load_schema(source: SchemaSource) -> Schema:
    """Read and validate a JSON schema.

    Args:
        source: The path of a JSON file, or the schema itself.

    Returns:
        The schema.
    """
    import jsonschema

    name = "The schema" if isinstance(source, Mapping) else f"The schema {os.fspath(source)!r}"
    try:
        schema = dict(source) if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
        if not isinstance(schema, dict):
            raise ValueError("it is not an object")
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read ({error}). Pass a JSON Schema file.") from error
    except jsonschema.SchemaError as error:
        raise InputError(f"{name} is invalid at {error.json_path}: {error.message[:200]}. Correct it.") from error
    if not schema.keys() & {"type", "properties", "items", "anyOf", "oneOf", "allOf", "$ref", "enum", "const"}:
        raise InputError(f'{name} has no "type" or "properties". Pass a JSON Schema, not an example of an answer.')
    return schema


def find_schema_violation(value: Any, schema: Schema) -> str | None:
    """Return a description of the main way in which `value` violates `schema`, or None if it is valid."""
    import jsonschema
    import referencing.exceptions

    # The empty registry prevents the download of a remote `$ref`.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    except referencing.exceptions.Unresolvable as unresolvable:
        raise InputError(f"The schema's $ref {unresolvable.ref!r} is not in it. Add it to $defs.") from unresolvable
    return error and f"{format_path(tuple(error.absolute_path)) or 'the top level'}: {error.message[:200]}"


def order_by_schema(value: Any, schema: Any, root: Schema | None = None) -> Any:
    """Return `value` with each object's keys in the order of the schema's properties, which the grammar requires."""
    root = root or schema
    branches = _list_branches(schema, root)
    if isinstance(value, list):
        item_schema = {"anyOf": [branch["items"] for branch in branches if "items" in branch]}
        return [order_by_schema(item, item_schema, root) for item in value]
    if not isinstance(value, dict):
        return value
    all_properties = [branch["properties"] for branch in branches if "properties" in branch]
    merged_properties = {key: child for properties in all_properties for key, child in properties.items()}
    properties = next((entry for entry in all_properties if value.keys() <= entry.keys()), merged_properties)
    keys = dict.fromkeys([*(key for key in properties if key in value), *value])
    return {key: order_by_schema(value[key], properties.get(key, {}), root) for key in keys}


def compute_max_length(schema: Any) -> float:
    """Return the most characters in an ASCII value of an inferred schema. An unbounded schema gives infinity."""
    if not isinstance(schema, dict) or "type" not in schema:
        return float("inf")
    if "enum" in schema:
        return max(len(format_json(value)) for value in schema["enum"])
    type_names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    lengths: list[float] = [_MAX_NUMBER_LENGTH]
    if "string" in type_names:
        lengths.append(2 + schema.get("maxLength", float("inf")))
    if "array" in type_names:
        lengths.append(2 + (schema.get("maxItems") or float("inf")) * (2 + compute_max_length(schema.get("items"))))
    if "object" in type_names:
        properties = schema.get("properties", {"": None})
        lengths.append(2 + sum(len(key) + 6 + compute_max_length(child) for key, child in properties.items()))
    return max(lengths)


def _list_branches(schema: Any, root: Schema, visited_references: frozenset[str] = frozenset()) -> list[Schema]:
    """Return `schema` and the schemas that it includes through a local `$ref`, `allOf`, `anyOf` or `oneOf`."""
    if not isinstance(schema, dict):
        return []
    children = [child for keyword in ("allOf", "anyOf", "oneOf") for child in schema.get(keyword, [])]
    reference = schema.get("$ref", "")
    if reference.startswith("#") and reference not in visited_references:
        referenced: Any = root
        for key in reference.split("/")[1:]:
            referenced = referenced.get(key) if isinstance(referenced, dict) else None
        children.append(referenced)
    visited_references |= {reference}
    return [schema, *(branch for child in children for branch in _list_branches(child, root, visited_references))]
