"""Saves a model as a plain checkpoint of its source's family, for other inference engines."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pixelvl.export.divergence import Divergence, check_saved_model, load_with_reference
from pixelvl.export.run_sample import load_run_sample
from pixelvl.loading import load_processor, locate_vlm
from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import Processor
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.serialization.provenance import copy_source_files
from pixelvl.models.serialization.task_file import copy_task_file
from pixelvl.outputs import require_unused, write_directory_atomically
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location


def export_model(model: Location, out: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> Divergence:
    """Save `model` as a stock checkpoint with no custom code and no pixel head. An adapter is merged in float32.

    Args:
        model: A stock model, a UVU imported from one, or an adapter on either.
        out: The output directory, which must be new or empty.
        dtype: The dtype of the saved weights, by default that of the model or the adapter's base. Weights are
            narrowed by seeded stochastic rounding.

    Returns:
        The KL divergence of the saved weights from the unmerged float32 model, on the run's training rows if they are
        available. If it is too large, `InputError` is raised and nothing is saved.
    """
    require_unused(out)
    location = locate_vlm(model)
    processor = load_exportable_processor(location)
    original_model, reference = load_with_reference(location, processor, load_run_sample(location))
    with explain_export_errors(location):
        stock_model = original_model.convert_to_stock()
    dtype = dtype or location.config.dtype or torch.float32
    with write_directory_atomically(out) as directory:
        stock_model.save(directory, dtype)
        copy_source_files(location, directory)
        copy_task_file(location, directory)
        del original_model, stock_model  # the check loads the saved weights
        with explain_export_errors(location):
            return check_saved_model(directory, reference, dtype)


def load_exportable_processor(location: ModelLocation) -> Processor:
    """Return the model's processor, or raise `InputError` if its configuration has no stock equivalent."""
    processor = load_processor(location)
    with explain_export_errors(location):
        get_model_family(location.config).require_exportable(location.config, processor)
    return processor


@contextmanager
def explain_export_errors(location: Location) -> Iterator[None]:
    """Add the model's name and the alternative to exporting to any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"Cannot export {os.fspath(location)!r}. {error} `pixelvl serve` can serve it without an export."
        ) from error
