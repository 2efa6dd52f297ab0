"""The public API has complete docstrings, and docs/api.md is generated from them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import griffe
import pytest

generator = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts/build_api_reference.py")))

EXAMPLE_SOURCE = '''
def resize(image: Image, *, size: int | None = None, **options: Any) -> Image:
    """Resize `image`.

    Args:
        image: The input.
        size: The longer
            side.
        **options: For Pillow.

    Returns:
        A copy: never the input.
    """

def crop(image: Image, box: Box) -> Image:
    """Crop `image`.

    Args:
        image: The input.
        region: The rectangle.
    """
'''


def find_docstring_errors(definition):
    """Return a message for each part that the docstring of a function or a class lacks or has in excess."""
    sections = {section.kind.value: section.value for section in generator.parse_docstring(definition)}
    errors = [] if "text" in sections else ["no summary"]
    parameters = generator.get_parameters(definition)
    documented_names = {item.name.lstrip("*") for item in sections.get("parameters", [])}
    # `**kwargs` need no entry. Their keys may have entries, as may the fields of a class without its own `__init__`.
    names = [parameter.name for parameter in parameters if parameter.kind.value != "variadic keyword"]
    errors += [f"Args: lacks {name}" for name in names if name not in documented_names]
    if parameters and len(names) == len(parameters):
        errors += [f"Args: has unknown {name}" for name in sorted(documented_names - set(names))]
    if definition.is_function and str(definition.returns) != "None" and not sections.keys() & {"returns", "yields"}:
        errors.append("no Returns:")
    return errors


@pytest.fixture
def example_module():
    with griffe.temporary_visited_module(EXAMPLE_SOURCE) as module:
        yield module


@pytest.mark.parametrize("module_name", generator.PUBLIC_API)
def test_public_objects_document_arguments_and_return_values(module_name):
    members = dict(generator.iter_public_objects(module_name))
    errors = [f"{name}: {error}" for name, member in members.items() for error in find_docstring_errors(member)]
    assert members
    assert not errors, "\n".join(errors)


def test_api_reference_matches_docstrings():
    actual = generator.OUTPUT_PATH.read_text(encoding="utf-8")
    is_current = actual == generator.render_reference()
    assert is_current, "docs/api.md is out of date. Run `make api-reference`."


def test_incomplete_docstring_is_reported(example_module):
    assert find_docstring_errors(example_module["resize"]) == []
    expected = ["Args: lacks box", "Args: has unknown region", "no Returns:"]
    assert find_docstring_errors(example_module["crop"]) == expected


def test_function_is_rendered_as_markdown(example_module):
    function = example_module["resize"]
    expected_signature = "resize(image: Image, *, size: int | None = None, **options: Any) -> Image"
    assert generator.format_signature("resize", function) == expected_signature
    assert [generator.format_section(section) for section in generator.parse_docstring(function)] == [
        "Resize `image`.",
        "| Argument | Description |\n|---|---|\n"
        "| `image` | The input. |\n| `size` | The longer side. |\n| `**options` | For Pillow. |",
        "**Returns:** A copy: never the input.",
    ]
