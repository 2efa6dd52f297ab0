"""Writes docs/api.md from the docstrings of the public API: make api-reference

griffe parses the source without importing it, so this needs neither torch nor transformers.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
OUTPUT_PATH = ROOT / "docs" / "api.md"
PACKAGES = ("pixelvl_core", "tokenization_pixel", "modeling_uvu", "modeling_haplovl", "pixelvl")
MAX_SIGNATURE_WIDTH = 100

# module -> its public names. "*" stands for the module's `__all__`. A method is listed as `Class.method`.
PUBLIC_API = {
    "modeling_uvu": ["*", "UVUForConditionalGeneration.set_codebook", "UVUForConditionalGeneration.pixel_labels"],
    "modeling_haplovl": ["*"],
    "tokenization_pixel": [
        "*",
        "PixelCodebook.decode",
        "PixelCodebook.encode",
        "PixelCodebook.encode_patches",
        "PixelCodebook.from_codewords",
    ],
    "pixelvl.adapter_files": ["adapter_base"],
    "pixelvl.boxes": ["parse_boxes"],
    "pixelvl.building": ["*"],
    "pixelvl.codebooks.report": ["save_report"],
    "pixelvl.data.screening": ["screened_dataset"],
    "pixelvl.data.sources": ["open_rows"],
    "pixelvl.early_fusion": ["WordMap", "WordMap.side_by_side", "word_map"],
    "pixelvl.engine.engine": ["Engine", "Engine.add_request", "Engine.encode_prompt", "Engine.step"],
    "pixelvl.engine.grammar": ["Grammar"],
    "pixelvl.engine.sampling_params": ["SamplingParams"],
    "pixelvl.evaluation.harness.run": ["evaluate_tasks"],
    "pixelvl.evaluation.prediction": ["predict"],
    "pixelvl.evaluation.run": ["evaluate_data"],
    "pixelvl.evaluation.scorers": [
        "Anls",
        "BoxAccuracy",
        "CaptionChrf",
        "ChartQA",
        "ExactAnswer",
        "MultipleChoice",
        "Pope",
        "RelaxedNumber",
        "VqaAccuracy",
        "VqaV2",
        "YesNo",
    ],
    "pixelvl.export.gguf.checkpoint": ["export_gguf"],
    "pixelvl.generation.batches": ["answer_batch", "generate_responses", "iter_responses"],
    "pixelvl.generation.chat": ["Chat", "Chat.ask"],
    "pixelvl.generation.compiling": ["compiled_step"],
    "pixelvl.hub": ["*"],
    "pixelvl.loading": ["load_codebook", "load_for_inference", "load_model", "load_processor"],
    "pixelvl.outputs": ["require_unused"],
    "pixelvl.tasks": ["load_box_format", "load_task"],
    "pixelvl.training": ["*"],
    "pixelvl.training.dpo": ["*"],
    "pixelvl.training.grpo": ["*"],
}

HEADER = """\
# API reference

<!-- Generated from docstrings by `make api-reference`. Edit the docstrings, not this file. -->

These are the public names. All others are internal, and may change in any release. A bad argument raises
`pixelvl_core.errors.InputError`, a `ValueError`. `pixelvl train --help-all` lists the fields of `PixelSFTConfig`.
"""
SECTION_TITLES = {"parameters": "Argument", "attributes": "Attribute", "raises": "Exception"}


@cache
def load_packages() -> griffe.ModulesCollection:
    loader = griffe.GriffeLoader(search_paths=[ROOT / "src"], allow_inspection=False)
    for package in PACKAGES:
        loader.load(package)
    return loader.modules_collection


def iter_public_objects(module_name: str) -> Iterator[tuple[str, griffe.Class | griffe.Function]]:
    """Yield the name and the definition of each entry of `PUBLIC_API[module_name]`, sorted by name."""
    module = load_packages()[module_name]
    names = set(PUBLIC_API[module_name])
    if "*" in names:
        names = names - {"*"} | {str(name) for name in module.exports}
    for name in sorted(names):
        member = module[name]
        yield name, member.final_target if member.is_alias else member


def parse_docstring(definition: griffe.Class | griffe.Function) -> list[griffe.DocstringSection]:
    if definition.docstring is None:
        return []
    return definition.docstring.parse("google", returns_multiple_items=False, warnings=False)


def get_parameters(definition: griffe.Class | griffe.Function) -> list[griffe.Parameter]:
    """Return the parameters of a function, or of a class's own `__init__`, without `self` and `cls`."""
    function = definition.members.get("__init__") if definition.is_class else definition
    if function is None or not function.lineno:  # griffe synthesizes a dataclass's `__init__`, with no line number
        return []
    return [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]


def format_signature(name: str, definition: griffe.Class | griffe.Function) -> str:
    arguments: list[str] = []
    for parameter in get_parameters(definition):
        prefix = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(argument.startswith("*") for argument in arguments):
            arguments.append("*")
        argument = f"{prefix}{parameter.name}: {parameter.annotation}"
        arguments.append(argument if prefix or parameter.default is None else f"{argument} = {parameter.default}")
    if definition.is_class and not arguments:
        base_names = ", ".join(str(base) for base in definition.bases)
        return f"class {name}({base_names})" if base_names else f"class {name}"
    start, end = (f"class {name}(", ")") if definition.is_class else (f"{name}(", f") -> {definition.returns}")
    single_line = start + ", ".join(arguments) + end
    if len(single_line) <= MAX_SIGNATURE_WIDTH:
        return single_line
    return "\n".join([start, *(f"    {argument}," for argument in arguments), end])


def format_section(section: griffe.DocstringSection) -> str:
    kind = section.kind.value
    if kind == "text":
        return section.value
    if kind in ("returns", "yields"):
        (item,) = section.value  # griffe parses a first word that ends in a colon as the value's name
        description = f"{item.name}: {item.description}" if item.name else item.description
        return f"**{kind.capitalize()}:** {' '.join(description.split())}"
    if kind == "admonition":
        return f"**{section.title}:**\n\n{section.value.contents}"
    lines = [f"| {SECTION_TITLES[kind]} | Description |", "|---|---|"]
    for item in section.value:
        name = item.annotation if kind == "raises" else item.name
        description = " ".join(item.description.split()).replace("|", r"\|")
        lines.append(f"| `{name}` | {description} |")
    return "\n".join(lines)


def render_reference() -> str:
    index = [f"- [`{module_name}`](#{module_name.replace('.', '')})" for module_name in PUBLIC_API]
    blocks = [HEADER.rstrip(), "\n".join(index)]
    for module_name in PUBLIC_API:
        blocks.append(f"## {module_name}")
        for name, definition in iter_public_objects(module_name):
            blocks += [f"### {name}", f"```py\n{format_signature(name, definition)}\n```"]
            blocks += [format_section(section) for section in parse_docstring(definition)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
