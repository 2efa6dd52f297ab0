"""Resolves the model and the data sources of a run."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import datasets
import torch

from pixelvl.data.sources import Source
from pixelvl.models.model_state import find_model_location
from pixelvl.models.protocols import Model, Processor
from pixelvl.utils.names import resolve_location
from pixelvl.utils.recipe_files import read_recipe
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location

RowList: TypeAlias = Sequence[Mapping[str, Any]]


class RunInputs(NamedTuple):
    """The model, the training sources and the optional held-out source."""

    model: Location
    sources: list[Source]
    eval_source: Source | None


def resolve_inputs(
    recipe: str | os.PathLike[str],
    model: Location | None,
    data: Source | RowList | Sequence[Source | RowList] | None,
    eval_data: Source | RowList | None,
) -> RunInputs:
    """Validate the arguments of `train`, and take those that are None from the recipe.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        model: A directory or a Hub id.
        data: A source or a list of sources.
        eval_data: The held-out source. The recipe's is used only together with the recipe's `data`.

    Returns:
        The inputs, with `data` as a list.
    """
    settings = read_recipe(recipe)
    if data is None:
        data = settings.get("data")
        eval_data = settings.get("eval_data") if eval_data is None else eval_data
    if (model := model or settings.get("model")) is None or data is None:
        raise InputError(f"{'--data' if model else '--model'} is missing, and the recipe does not set it. Add it.")
    sources = list(data) if isinstance(data, list | tuple) and not _is_row_list(data) else [data]
    if not sources:
        raise InputError("data is an empty list. Pass at least one source or row.")
    for source in sources:
        _require_source("data", source)
    if eval_data is not None:
        _require_source("eval_data", eval_data)
    return RunInputs(model, sources, eval_data)


def split_loaded_model(
    model: Location | Model | tuple[Model, Processor] | None,
) -> tuple[Location | None, Model | None, Processor | None]:
    """Return the location of the `model` argument of `train`, and the model and the processor if they are loaded."""
    loaded_model, processor = model if isinstance(model, tuple) else (model, None)
    if not isinstance(loaded_model, torch.nn.Module):
        return loaded_model, None, processor
    if (location := find_model_location(loaded_model)) is None:
        raise InputError(
            "The loaded model has no directory or Hub id that the result can record as its source. "
            "Save it with save_pretrained and load it again."
        )
    return location, loaded_model, processor


def get_source_name(source: Source) -> str:
    """Return the name under which the run record and `recipe.yaml` store a source."""
    return resolve_location(source) if isinstance(source, str | os.PathLike) else "a dataset"


def _is_row_list(source: object) -> bool:
    if not isinstance(source, list | tuple) or not source:
        return False
    split_containers = (datasets.DatasetDict, datasets.IterableDatasetDict)
    return all(isinstance(row, Mapping) and not isinstance(row, split_containers) for row in source)


def _require_source(parameter_name: str, source: object) -> None:
    if isinstance(source, str | os.PathLike | datasets.Dataset | datasets.IterableDataset) or _is_row_list(source):
        return
    raise InputError(
        f"{parameter_name} has a source of type {type(source).__name__}. Pass a path, a Hub id, one split of a "
        "dataset, or a non-empty list that contains only rows (dicts)."
    )
