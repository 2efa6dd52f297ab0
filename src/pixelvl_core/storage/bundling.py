"""Copies model code into a checkpoint, so that it loads with `trust_remote_code=True` without this package."""

import importlib
import inspect
import os
import pkgutil
import re
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

# transformers loads only flat files that import each other as `from .name import`, so each subpackage becomes one file.
# Code that was itself loaded from a checkpoint already has that form.
_INTERNAL_IMPORT_PATTERN = re.compile(
    r"^from ((?:pixelvl_core|tokenization_pixel|modeling_uvu|modeling_haplovl)?\.[\w.]+) import (\([^)]*\)|.*)\n",
    re.MULTILINE,
)
_PUSH_OPTION_NAMES = ("repo_id", "private", "token", "commit_message", "create_pr")


def build_auto_map(**classes: type) -> dict[str, str]:
    """Build an `auto_map` that points at bundled code. Each keyword is the name of an Auto class."""
    return {name: f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}" for name, cls in classes.items()}


def bundle_code(cls: type, directory: str | os.PathLike[str]) -> None:
    """Write the module that defines `cls`, and every PixelVL module that it imports, to `directory`."""
    sources: dict[str, str] = {}
    package, _, module = cls.__module__.rpartition(".")
    _collect_sources(f".{module}", package, sources)
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        Path(directory, f"{name}.py").write_text(source, encoding="utf-8")


def pop_push_options(options: dict[str, Any], directory: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Remove the Hub arguments from those of `save_pretrained`, whose built-in upload is public and omits the code.

    Args:
        options: The keyword arguments of `save_pretrained`, which are modified in place.
        directory: The save directory, whose name is the default `repo_id`.

    Returns:
        The arguments for `push_to_hub`, or `None` unless `push_to_hub=True` was passed.
    """
    push_options = {"repo_id": Path(directory).name}
    push_options |= {name: options.pop(name) for name in _PUSH_OPTION_NAMES if name in options}
    return push_options if options.pop("push_to_hub", False) else None


class PrivateHubMixin:
    """Makes a configuration's or a processor's new Hub repository private by default."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Save the object, and with `push_to_hub=True` upload it through this class's `push_to_hub`."""
        kwargs["push_to_hub"] = push_to_hub
        push_options = pop_push_options(kwargs, save_directory)
        files = super().save_pretrained(save_directory, **kwargs)  # type: ignore[misc]
        if push_options:
            self.push_to_hub(**push_options)
        return files

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> Any:
        """Upload the object to `repo_id`. A new repository is private unless `private=False`."""
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)  # type: ignore[misc]


def _get_bundled_name(module: str) -> str:
    """Return the name of the flat module that contains `module` in a checkpoint."""
    package, name, *submodules = module.split(".")
    return f"{package}_{name}" if submodules or package == "pixelvl_core" else name


def _list_bundled_modules(module: str) -> list[str]:
    """Return the modules that share a file with `module`: all of its subpackage, if it is in one."""
    if module.count(".") <= 1:
        return [module]
    subpackage = importlib.import_module(module.rpartition(".")[0])
    members = pkgutil.iter_modules(subpackage.__path__)
    return [f"{subpackage.__name__}.{member.name}" for member in members if not member.ispkg]


def _collect_sources(module: str, package: str, sources: dict[str, str]) -> None:
    """Add the bundled source of `module` and, recursively, of its internal imports to `sources`."""
    bundled_name = _get_bundled_name(module)
    if bundled_name in sources:
        return
    code = {name: inspect.getsource(importlib.import_module(name, package)) for name in _list_bundled_modules(module)}
    imports = {name: [path for path, _ in _INTERNAL_IMPORT_PATTERN.findall(source)] for name, source in code.items()}
    import_order = list(TopologicalSorter(imports).static_order())

    def rewrite_import(match: re.Match[str]) -> str:
        imported_module, imported_names = match.groups()
        if imported_module in code:
            return ""
        return f"from .{_get_bundled_name(imported_module)} import {imported_names}\n"

    parts = [_INTERNAL_IMPORT_PATTERN.sub(rewrite_import, code[name]) for name in import_order if name in code]
    sources[bundled_name] = "\n\n".join(parts)
    for dependency in import_order:
        _collect_sources(dependency, package, sources)
