"""Multiple-choice questions: their options, and the letter of their answer."""

import re
from string import ascii_uppercase
from typing import Any

from pixelvl.data.cells import format_value, parse_container
from pixelvl_core.errors import InputError


def parse_choices(value: Any) -> dict[str, str]:
    """Return the options' texts, by the labels in `value` or else by letter."""
    options = parse_container(value)
    if isinstance(options, dict) and isinstance(options.get("text"), list):  # ARC's layout
        options = dict(zip(options.get("label") or ascii_uppercase, options["text"], strict=False))
    if not isinstance(options, list | dict) or len(options) > len(ascii_uppercase):
        raise InputError(
            f"Cannot read the choices {format_value(options)}. Give a list of up to 26, or put them in the question."
        )
    if isinstance(options, dict):
        labels = sorted(options, key=lambda label: (len(str(label)), str(label)))
        return {str(label).upper(): str(options[label]) for label in labels if options[label] is not None}
    choices = dict(zip(ascii_uppercase, map(str, options), strict=False))
    if all(re.match(rf"\(?{letter}[.):] ", text) for letter, text in choices.items()):
        return {letter: text.partition(" ")[2] for letter, text in choices.items()}
    return choices


def format_choices(question: str, choices: dict[str, str]) -> list[str]:
    """Return the lines that follow `question`: none if it already lists all the options."""
    options = list(zip(ascii_uppercase, choices.values(), strict=False))
    if all(
        text in question and re.search(rf"\b{letter}[.):] ?{re.escape(text)}", question) for letter, text in options
    ):
        return []
    return [*(f"{letter}. {text}" for letter, text in options), "Answer with the letter."]


def resolve_letter(answer: Any, role: str, choices: dict[str, str]) -> str:
    """Return the letter of the option that `answer` identifies by its text, its letter or its index.

    Only the answer's text is used, because a CSV file has no other type. An answer that identifies different options
    under different interpretations is refused, unless `role` selects one.
    """
    items = parse_container(answer)
    text = str(items[0] if isinstance(items, list) and len(items) == 1 else answer).strip()
    letters = ascii_uppercase[: len(choices)]
    letter_match = re.fullmatch(r"\(?([A-Za-z])[.)]?", text)
    label = letter_match[1].upper() if letter_match else text.removesuffix(".0")
    by_label = dict(zip(letters, letters, strict=True)) | dict(zip(choices, letters, strict=True))
    by_index = {str(index): letter for index, letter in enumerate(letters)}
    options = zip(letters, choices.values(), strict=True)
    text_matches = [letter for letter, option in options if text in (option.strip(), f"{letter}. {option}")]
    has_numeric_labels = next(iter(choices)).isdigit()
    interpretations = {
        "answer_text": text_matches[0] if text_matches else None,
        "answer_letter": by_label.get(label),
        "answer_index": by_index.get(label) if role == "answer_index" or not has_numeric_labels else None,
    }
    if letter := interpretations.get(role):
        return letter
    if role in interpretations:  # a number is an index only if the role allows it
        del interpretations["answer_index"]
    candidates = {name: letter for name, letter in interpretations.items() if letter}
    if not candidates:
        raise InputError(
            f"The answer {format_value(answer)} is none of the choices. Give its text, its letter or its index from 0."
        )
    if len(set(candidates.values())) > 1:
        meanings = " or its ".join(name.removeprefix("answer_") for name in candidates)
        flags = " or ".join(f"{name}=NAME" for name in candidates)
        raise InputError(f"The answer {text!r} is ambiguous: a choice's {meanings}. Add --columns {flags}.")
    return next(iter(candidates.values()))
