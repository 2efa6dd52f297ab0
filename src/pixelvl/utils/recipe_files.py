"""Reads and writes recipes: YAML files of options, some of which are built in."""

import os
import re
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from pixelvl_core.errors import InputError

_INT_TAG = "tag:yaml.org,2002:int"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_REPLACED_TAGS = (_INT_TAG, _FLOAT_TAG, "tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")
# The number formats of YAML 1.2's core schema, plus thousands separators as in 200_000, which a flag accepts too.
_NUMBER_PATTERNS = {
    _INT_TAG: re.compile(r"([-+]?([0-9]+|[0-9]{1,3}(_[0-9]{3})+)|0o[0-7]+|0x[0-9a-fA-F]+)$"),
    _FLOAT_TAG: re.compile(r"([-+]?((\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$"),
}


class _RecipeLoader(yaml.SafeLoader):
    """Reads numbers by YAML 1.2, and refuses duplicate keys.

    PyYAML follows YAML 1.1, where `010` is 8, `1:30` is 90, `2026-01-08` is a date and `1e-4` is a string.
    """

    yaml_implicit_resolvers = {
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED_TAGS]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        has_base_prefix = node.value.startswith(("0o", "0x"))
        return int(node.value, 0 if has_base_prefix else 10)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        key_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _MERGE_TAG:
                continue
            line = key.start_mark.line + 1
            if key.value in key_lines:
                raise yaml.YAMLError(f"the key {key.value!r} occurs twice, on lines {key_lines[key.value]} and {line}")
            key_lines[key.value] = line
        return node


class _RecipeDumper(yaml.SafeDumper):
    """Quotes each string that either YAML version would read as a number."""


_RecipeLoader.add_constructor(_INT_TAG, _RecipeLoader.construct_integer)
for _tag, _pattern in _NUMBER_PATTERNS.items():
    yaml.add_implicit_resolver(_tag, _pattern, list("-+.0123456789"), Loader=_RecipeLoader, Dumper=_RecipeDumper)


def is_built_in(recipe: str | os.PathLike[str]) -> bool:
    return os.fspath(recipe) in _list_built_in_recipes("")


def _list_built_in_recipes(group: str) -> dict[str, Traversable]:
    directory = files("pixelvl").joinpath("recipes", group)
    return {file.name.removesuffix(".yaml"): file for file in directory.iterdir() if file.name.endswith(".yaml")}


def read_recipe(recipe: str | os.PathLike[str], group: str = "") -> dict[str, Any]:
    """Return the options of a YAML file, or of the built-in recipe with that name in `recipes/{group}`."""
    built_in_recipes, name = _list_built_in_recipes(group), os.fspath(recipe)
    file = built_in_recipes.get(name, Path(name))
    if not file.is_file():
        names = ", ".join(sorted(built_in_recipes))
        raise InputError(f"There is no recipe {name!r}. Name a YAML file or one of: {names}.")
    try:
        settings = yaml.load(file.read_bytes(), _RecipeLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML ({' '.join(str(error).split())}). Correct it.") from error
    if not isinstance(settings, dict):
        raise InputError(f"{name} holds no settings. Write one `option: value` a line.")
    return settings


def write_recipe(file: Path, settings: dict[str, Any]) -> None:
    """Write JSON-compatible `settings` so that `read_recipe` returns the same values."""
    file.write_text(yaml.dump(settings, Dumper=_RecipeDumper, allow_unicode=True), encoding="utf-8")


def convert_whole_float(value: Any) -> Any:
    """Convert a count that was written as a float, such as 4.0 or 1e3, to an int."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
