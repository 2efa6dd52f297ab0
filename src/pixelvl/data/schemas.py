"""Assigns a role to each field of a row, by the field's exact name and `--columns`. No value's text is inspected."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from PIL.Image import Image

from pixelvl.data.cells import is_media_feature, is_null
from pixelvl.data.columns import Columns, normalize_name
from pixelvl_core.errors import InputError

# The field names of each role, in order of precedence.
FIELD_NAMES = {
    "messages": ("messages", "conversations", "conversation", "texts"),
    "question": ("question", "query", "prompt", "instruction", "problem", "input", "prefix"),
    "answers": ("answers",),
    "answer": ("answer", "response", "output", "completion", "gt_answer", "ground_truth", "solution", "suffix"),
    "answer_index": ("answer_index", "answer_idx"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response", "negative_caption"),
    "caption": ("caption", "text", "txt"),
    "captions": ("captions",),
    "label": ("label", "labels", "class", "cls"),
    "detections": ("detections",),
    "hint": ("hint", "context", "passage"),
    "input": ("input",),
    "history": ("history",),
    "choices": ("choices", "options"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "thought", "cot", "rationale", "explanation"),
    "category": ("category", "question_type", "task", "subject"),
    "fps": ("fps",),
    "split": ("split",),
}
ANSWER_ROLES = ("chosen", "answers", "answer", "answer_index", "answer_letter", "answer_text")
TARGET_ROLES = (*ANSWER_ROLES, "caption", "captions", "label")
MEDIA_ID_NAMES = {
    **dict.fromkeys(("image_id", "image_ids", "imageid", "img_id", "img_ids", "imgid"), "image"),
    **dict.fromkeys(("video_id", "video_ids", "videoid"), "video"),
}
# Columns that pandas and WebDataset add, which hold no user data.
_INDEX_NAMES = ("row_index", "unnamed:_0", "__index_level_0__", "__key__", "__url__")
_MEDIA_NAME = re.compile(
    r"(?:decoded_)?(?P<noun>image|img|picture|photo|video)s?_?(?P<number>\d*)"
    r"_?(?:path|file|(?:file_?)?name|url|bytes|base64|list)?s?_?(?P<last_number>\d*)"
    r"|file_?name|jpe?g|png|webp|(?P<video>mp4)"
)
_OPTION_NAME = re.compile(r"(?:(?:option|choice|opt|op)_?)?(?P<letter>[a-z])|(?:option|choice|opt)_?(?P<number>\d+)")
# A row that has all the fields of a published dataset gets its roles, unless `--columns` assigns them.
_DATASETS: dict[str, tuple[set[str], dict[str, tuple[str, ...]]]] = {
    "ChartQA": ({"query", "label"}, {"answer": ("label",)}),
    "MMMU": ({"subfield", "options", "topic_difficulty"}, {"answer_letter": ("answer",), "ignore": ("explanation",)}),
    "MathVista": (
        {"pid", "answer_type", "question_type"},
        {"question": ("query",), "answer_text": ("answer",), "ignore": ("question",)},
    ),
    "HallusionBench": ({"gt_answer", "visual_input"}, {"answer": ("gt_answer",)}),
    "ScienceQA": ({"lecture", "choices"}, {"answer_index": ("answer",), "ignore": ("solution",)}),
    "VLMEvalKit": ({"index", "question", "a", "b"}, {"answer_letter": ("answer",)}),
    "held-out rows": ({"source", "messages", "category", "answers"}, {"ignore": ("source",)}),
}


class ValueType(IntEnum):
    """All that a schema knows about a value."""

    NULL = 0
    EMPTY_CONTAINER = 1  # a valid answer, and null for any other role
    EMPTY_LIST_TEXT = 2  # "[]", which is also a valid question or caption
    VALUE = 3
    MEDIA = 4  # a PIL image, or a media feature of `datasets`


@dataclass
class Schema:
    """The roles of a row's fields. All names are normalized. Instances are cached, and must not be modified."""

    names: tuple[str, ...]  # in the row's order
    dataset: str | None = None
    fields: dict[str, str] = field(default_factory=dict)  # the field of each role
    media_groups: list[tuple[str, list[str]]] = field(default_factory=list)  # a type, and fields for the same item
    option_fields: dict[str, str] = field(default_factory=dict)  # the field of each choice, by its label
    media_columns: list[str] = field(default_factory=list)  # including null ones
    unread: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    null_targets: list[str] = field(default_factory=list)  # null fields that would hold the answer


def get_schema(row: Any, columns: Columns) -> Schema:
    """Return the schema of `row`. A reader stores an `InputError` in place of an unreadable row, which is raised."""
    if isinstance(row, InputError):
        raise row
    if not isinstance(row, dict):
        raise InputError(f"The row is a {type(row).__name__}. Write each as an object, with `messages` for example.")
    return _build_schema(tuple(row), tuple(map(_get_value_type, row.values())), columns)


def _get_value_type(value: Any) -> ValueType:
    if isinstance(value, str) and value:
        return ValueType.EMPTY_LIST_TEXT if value == "[]" else ValueType.VALUE
    if isinstance(value, list | dict):
        if not value:
            return ValueType.EMPTY_CONTAINER
        value = value[0] if isinstance(value, list) else value
    elif is_null(value):
        return ValueType.NULL
    return ValueType.MEDIA if isinstance(value, Image) or is_media_feature(value) else ValueType.VALUE


@lru_cache(maxsize=1024)
def _build_schema(keys: tuple[Any, ...], value_types: tuple[ValueType, ...], columns: Columns) -> Schema:
    names = tuple(map(normalize_name, keys))
    if len(set(names)) < len(names):
        duplicate = Counter(names).most_common(1)[0][0]
        raise InputError(f"The row has two fields named {duplicate!r}. Rename or remove one.")
    return _SchemaBuilder(dict(zip(names, value_types, strict=True)), columns).build()


class _SchemaBuilder:
    def __init__(self, value_types: dict[str, ValueType], columns: Columns) -> None:
        self.value_types, self.columns = value_types, columns
        self.schema = Schema(tuple(value_types))
        self.unassigned = {name: value_type for name, value_type in value_types.items() if name not in _INDEX_NAMES}
        self.mapped_roles: set[str] = set()  # which do not fall back on their standard names

    def build(self) -> Schema:
        self._apply_mapping(self.columns.by_role)
        user_roles = set(self.mapped_roles)
        for dataset, (required_names, mapping) in _DATASETS.items():
            if required_names <= self.value_types.keys():
                self.schema.dataset = dataset
                self._apply_mapping({role: names for role, names in mapping.items() if not self._is_mapped(role)})
        self._assign_text_roles()
        for role in ("system", "reasoning", "category", "fps", "split"):
            self._assign_standard(role)
        self._assign_media()
        # The user chose another field, so the standard names of that role are not a conflict.
        overruled_roles = user_roles.union(TARGET_ROLES if user_roles.intersection(TARGET_ROLES) else ())
        self._ignore(*user_roles, *(name for role in overruled_roles for name in FIELD_NAMES.get(role, ())))
        self.schema.unread = [name for name in self.unassigned if self._has_value(name)]
        return self.schema

    def _has_value(self, name: str) -> bool:
        return self.unassigned.get(name, ValueType.NULL) >= ValueType.VALUE

    def _is_mapped(self, role: str) -> bool:
        return bool(self.mapped_roles.intersection(TARGET_ROLES if role in TARGET_ROLES else [role]))

    def _ignore(self, *names: str) -> None:
        for name in names:
            if self._has_value(name):
                self.schema.ignored.append(name)
            self.unassigned.pop(name, None)

    def _assign(self, role: str, *names: str) -> bool:
        """Give `role` to the first of `names` that has a value, and return whether the role has a field."""
        if role in self.schema.fields:
            return True
        candidates = [name for name in names if self._has_value(name)]
        if role in ("question", "caption", "answer", "chosen", "rejected", "label", "detections"):
            candidates += [name for name in names if self.unassigned.get(name) == ValueType.EMPTY_LIST_TEXT]
        if role in ("answer", "label", "detections"):
            candidates += [name for name in names if self.unassigned.get(name) == ValueType.EMPTY_CONTAINER]
        if not candidates:
            if role in TARGET_ROLES:
                self.schema.null_targets += [name for name in names if name in self.unassigned]
            return False
        self.schema.fields[role] = candidates[0]
        del self.unassigned[candidates[0]]
        return True

    def _assign_standard(self, role: str, *extra_names: str) -> bool:
        if self._is_mapped(role):
            return role in self.schema.fields
        return self._assign(role, *FIELD_NAMES.get(role, ()), *extra_names)

    def _apply_mapping(self, mapping: dict[str, tuple[str, ...]]) -> None:
        for role, names in mapping.items():
            present_names = [name for name in names if name in self.unassigned]
            if role == "ignore":
                self._ignore(*names)
                continue
            if names and not present_names:  # the mapping is for another source
                continue
            self.mapped_roles.add(role)
            if role in ("image", "video"):
                for name in present_names:
                    self._assign_media_group(role, [name])
            elif role == "choices" and len(names) > 1:
                self._assign_options(dict(zip(ascii_lowercase, names, strict=False)))
            else:
                self._assign(role, *names)

    def _assign_text_roles(self) -> None:
        fields = self.schema.fields
        self._assign_standard("rejected")
        is_chat_overruled = self.mapped_roles & {"question", "caption", "captions", "label"}
        if not is_chat_overruled and self._assign_standard("messages"):
            for role in ("chosen", "answers", "detections"):
                self._assign_standard(role)
            return
        # LLaVA's and POPE's question files store the question in `text`.
        text_is_question = self.value_types.keys() & {"question_id", "label", "answers", *FIELD_NAMES["answer"]}
        extra_names = ["text"] if text_is_question else []
        if not fields.keys() & {"caption", "captions"} and self._assign_standard("question", *extra_names):
            for role in ("hint", "input", "history", "choices"):
                self._assign_standard(role)
            if "choices" not in fields and not self.schema.option_fields:
                self._assign_options(self._find_option_names())
            roles: tuple[str, ...] = ANSWER_ROLES
        else:
            roles = (*ANSWER_ROLES, "caption", "captions", "detections", "label")
        for role in roles:
            extra_names = ["label"] if role == "answer" and "question" in fields else []
            if self._assign_standard(role, *extra_names):
                break

    def _find_option_names(self) -> dict[str, str]:
        """Return the consecutive fields from `a`, `option_a`, `option0` or `option1` on, by their labels."""
        by_label = {}
        for name in self.unassigned:
            if self._has_value(name) and (match := _OPTION_NAME.fullmatch(name)):
                by_label[match["letter"] or str(int(match["number"]))] = name
        first_number = 0 if "0" in by_label else 1
        options = {}
        for label in ascii_lowercase if "a" in by_label else map(str, range(first_number, 27)):
            if label not in by_label:
                break
            options[label] = by_label[label]
        return options if len(options) > 1 else {}

    def _assign_options(self, names_by_label: dict[str, str]) -> None:
        for label, name in names_by_label.items():
            if self.unassigned.get(name) != ValueType.VALUE:
                break
            self.schema.option_fields[label] = name
            del self.unassigned[name]

    def _assign_media(self) -> None:
        """Use the standard names, or else the columns whose type is an image, or else an id."""
        groups = defaultdict[tuple[str, int], list[str]](list)
        for name in self.unassigned:
            if match := _MEDIA_NAME.fullmatch(name):
                media_type = "video" if match["noun"] == "video" or match["video"] else "image"
                groups[media_type, int(match["number"] or match["last_number"] or -1)].append(name)
        for (media_type, _), names in sorted(groups.items()):
            if media_type not in self.mapped_roles:
                self._assign_media_group(media_type, names)
        if self.schema.media_groups or self.mapped_roles & {"image", "video"}:
            return
        typed_names = {name: "image" for name, value_type in self.unassigned.items() if value_type == ValueType.MEDIA}
        id_names = {name: MEDIA_ID_NAMES[name] for name in self.unassigned if name in MEDIA_ID_NAMES}
        for name, media_type in (typed_names or id_names).items():
            self._assign_media_group(media_type, [name])

    def _assign_media_group(self, media_type: str, names: list[str]) -> None:
        self.schema.media_columns += names
        if non_null_names := [name for name in names if self._has_value(name)]:
            self.schema.media_groups.append((media_type, non_null_names))
        for name in names:
            del self.unassigned[name]
