"""The exception for invalid user input, and validation of numeric arguments."""

from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Invalid user input. The message names the value and the fix; the command line prints it without a traceback."""


def require_positive(name: str, value: Any, *, integer: bool = True) -> Any:
    """Validate that `value` is a finite positive number.

    Args:
        name: The parameter name, for the error message.
        value: The value to validate.
        integer: Whether `value` must be an integer.

    Returns:
        `value` as an `int` if an integer is required, otherwise as a `float`.
    """
    is_number = isinstance(value, Integral if integer else Real)
    if not (is_number and 0 < value < float("inf")):
        raise InputError(f"{name} is {value!r}. Use a positive {'integer' if integer else 'number'}.")
    return int(value) if integer else float(value)


def require_positive_integers(**values: int | None) -> None:
    """Raise `InputError` unless every keyword argument is a positive integer or `None`."""
    for name, value in values.items():
        if value is not None:
            require_positive(name, value)
