"""The `--columns` option, which assigns roles to columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self, TypeAlias

from pixelvl_core.errors import InputError

ROLES = (
    *("image", "video", "messages", "question", "answer", "answers", "answer_index", "answer_letter", "answer_text"),
    *("choices", "hint", "system", "reasoning", "caption", "captions", "label", "chosen", "rejected", "category"),
    *("fps", "split", "ignore"),
)
_MULTI_COLUMN_ROLES = ("image", "video", "choices", "ignore")
_EMPTY_IMAGE = "empty_image"
_EMPTY_IMAGE_POLICIES = ("text", "previous")

ColumnOption: TypeAlias = Sequence[str] | Mapping[str, str | Sequence[str]] | None


@dataclass(frozen=True)
class Columns:
    """The parsed option. It is hashable, so that schemas can be cached by it.

    Args:
        assignments: Pairs of a role and its normalized column names.
        empty_image: What an empty image cell of a CSV file means: "text", "previous", or None to refuse it.
    """

    assignments: tuple[tuple[str, tuple[str, ...]], ...] = ()
    empty_image: str | None = None

    @cached_property
    def by_role(self) -> dict[str, tuple[str, ...]]:
        return dict(self.assignments)

    @property
    def ignored(self) -> tuple[str, ...]:
        return self.by_role.get("ignore", ())

    @classmethod
    def parse(cls, option: ColumnOption) -> Self:
        """Parse `ROLE=NAME,NAME` strings, or a dictionary from roles to names."""
        arguments = [option] if isinstance(option, str) else option or []
        pairs = arguments.items() if isinstance(arguments, Mapping) else [text.split("=", 1) for text in arguments]
        by_role: dict[str, tuple[str, ...]] = {}
        for role, *values in pairs:
            if role not in (*ROLES, _EMPTY_IMAGE) or not values:
                raise InputError(f"--columns has {role!r}. Write ROLE=NAME, with one of: {', '.join(ROLES)}.")
            names = values[0]
            if isinstance(names, str):
                names = names.split(",") if role in _MULTI_COLUMN_ROLES else [names]
            by_role[role] = (*by_role.get(role, ()), *filter(None, map(normalize_name, names)))
            if role not in _MULTI_COLUMN_ROLES and len(by_role[role]) != 1:
                raise InputError(f"--columns gives {role} {len(by_role[role])} names. Give it one.")
        (policy,) = by_role.pop(_EMPTY_IMAGE, (None,))
        if policy not in (None, *_EMPTY_IMAGE_POLICIES):
            raise InputError(f"--columns has {_EMPTY_IMAGE}={policy}. Use {' or '.join(_EMPTY_IMAGE_POLICIES)}.")
        return cls(tuple(by_role.items()), policy)


@lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """Return `name` in snake case: `System Prompt`, `system-prompt` and `systemPrompt` all give `system_prompt`."""
    return "_".join(re.sub(r"-|(?<=[a-z])(?=[A-Z])", " ", str(name)).lower().split())
