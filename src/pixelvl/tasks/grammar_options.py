"""The grammar that a command's options describe."""

from collections.abc import Sequence

from pixelvl.engine.grammar import Grammar
from pixelvl.tasks.json_schemas import SchemaSource, load_schema
from pixelvl_core.errors import InputError


def build_grammar(
    schema: SchemaSource | None, json: bool, regex: str | None, choices: Sequence[str] | None
) -> Grammar | None:
    """Return the grammar of the one option that is set, or None if none is."""
    options = {"--schema": schema, "--json": json or None, "--regex": regex, "--choices": choices}
    flags = [flag for flag, value in options.items() if value is not None]
    if len(flags) > 1:
        raise InputError(f"{flags[0]} and {flags[1]} both restrict the answers. Drop one of them.")
    if schema is not None or json:
        return Grammar(json_schema={"type": "object"} if schema is None else load_schema(schema))
    return Grammar(regex=regex, choices=choices) if flags else None
