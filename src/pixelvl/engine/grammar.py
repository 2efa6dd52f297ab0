"""The set of texts that an answer is restricted to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from pixelvl_core.errors import InputError

# The layout of `json.dumps`, in which JSON answers are trained. Fixed whitespace also lets the grammar force it.
_JSON_LAYOUT: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


@dataclass(frozen=True)
class Grammar:
    """Restricts an answer to valid JSON, to a regular expression or to a list of texts. Set exactly one field.

    Args:
        json_schema: A JSON schema. `{"type": "object"}` allows any object. Properties come in the schema's order.
        regex: A regular expression in Rust's syntax, which the whole answer must match.
        choices: The possible answers.

    Raises:
        InputError: If the schema or the expression is invalid, or uses a feature that cannot be enforced.
    """

    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        names = [name for name, value in vars(self).items() if value is not None]
        if len(names) != 1:
            raise InputError(f"A grammar has {names or 'no field'}. Set exactly one of json_schema, regex and choices.")
        if self.choices is not None:
            is_list = not isinstance(self.choices, str) and len(self.choices) > 0
            if not (is_list and all(isinstance(choice, str) and choice for choice in self.choices)):
                raise InputError(f"choices is {self.choices!r:.200}. Pass a list of non-empty strings.")
        if self.json_schema is not None and not isinstance(self.json_schema, dict):
            raise InputError(f"json_schema is {self.json_schema!r:.200}. Pass a JSON object.")
        try:
            error = LLMatcher.validate_grammar(self.serialize())
        except ValueError as conversion_error:  # such as an integer of more than 64 bits
            error = str(conversion_error)
        if error:
            raise InputError(f"The {names[0]} cannot be enforced: {' '.join(error.split())[:300]}. Correct it.")

    def serialize(self, prefix: str = "") -> str:
        """Return the grammar in llguidance's format.

        Args:
            prefix: Text that must precede the answer.

        Returns:
            The argument of `LLMatcher`.
        """
        if self.choices is not None:
            alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choices)
            answer = {"lark_grammar": f"start: ANSWER\nANSWER: {alternatives}"}
        elif self.regex is not None:
            answer = json.loads(LLMatcher.grammar_from_regex(self.regex))["grammars"][0]
        else:
            serialized = LLMatcher.grammar_from_json_schema(self.json_schema or {}, defaults=_JSON_LAYOUT)
            answer = json.loads(serialized)["grammars"][0]
        start = {"lark_grammar": f"start: {json.dumps(prefix) if prefix else ''} @answer"}
        return json.dumps({"grammars": [start, answer | {"name": "answer"}]})
