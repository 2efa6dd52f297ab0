"""Fits or updates a codebook with its checkpoint in the output directory, in one process or in several."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pixelvl.data.image_sources import open_images
from pixelvl.loading import load_codebook
from pixelvl.outputs import require_unused, write_directory_atomically
from pixelvl.utils.devices import get_search_device, init_process_state
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.run_directories import TEMPORARY_PREFIX
from tokenization_pixel import PixelCodebook, fit_codebook, update_codebook
from tokenization_pixel.fitting.checkpoint import CHECKPOINT_FILE_NAME

_SOURCE_OPTIONS = ("split", "subset", "column", "columns", "streaming")


def make_codebook(source: Any, size: int, out: Location, **options: Any) -> PixelCodebook:
    """Fit a codebook and save it, as `pixelvl codebook fit` does. An interrupted call resumes from its checkpoint.

    Args:
        source: A directory of images, a data file or a dataset.
        size: K, the number of codewords.
        out: The output directory, which must not contain other work.
        **options: `split`, `subset`, `column`, `columns` and `streaming` select from `source`. The others are passed
            to `fit_codebook`.

    Returns:
        The fitted codebook.
    """
    return _fit_and_save(partial(fit_codebook, size=size), source, out, options)


def make_updated_codebook(codebook: Location, source: Any, out: Location, **options: Any) -> PixelCodebook:
    """Update a codebook and save the result, as `pixelvl codebook update` does.

    Args:
        codebook: The directory or Hub id of the codebook to start from.
        source: The new images, as for `make_codebook`.
        out: The output directory, which must not contain other work.
        **options: As for `make_codebook`, and `grow` and `refine` for `update_codebook`.

    Returns:
        The updated codebook.
    """
    return _fit_and_save(partial(update_codebook, load_codebook(codebook)), source, out, options)


def _fit_and_save(
    run_fit: Callable[..., PixelCodebook], source: Any, output_directory: Location, options: dict[str, Any]
) -> PixelCodebook:
    work_directory = Path(output_directory, f"{TEMPORARY_PREFIX}fit")
    # While this file exists, the files in `output_directory` come from this fit's unfinished save, and may be replaced.
    save_marker = work_directory / "saving"
    if not save_marker.exists():
        require_unused(output_directory)
    source_options = {name: options.pop(name) for name in _SOURCE_OPTIONS if name in options}
    images = open_images(source, seed=options.get("seed", 0), **source_options)
    is_main_process = _initialize_process(options)
    with _clean_up_on_early_failure(work_directory):
        codebook = run_fit(images, work_dir=work_directory, **options)
        if options.get("distributed"):
            torch.distributed.barrier()
        if is_main_process:
            if not save_marker.exists():
                require_unused(output_directory)  # checked again, because a fit can take days
            save_marker.touch()
            with write_directory_atomically(output_directory) as staging_directory:
                codebook.save_pretrained(staging_directory)
            save_marker.unlink()
            for scratch_directory in Path(output_directory).glob(f"{TEMPORARY_PREFIX}*"):
                shutil.rmtree(scratch_directory)
    return codebook


def _initialize_process(options: dict[str, Any]) -> bool:
    """Set `options["device"]`, join the process group if distributed, and return whether this is the main process."""
    if not options.get("distributed"):
        options.setdefault("device", get_search_device())
        return True
    state = init_process_state(cpu=options.get("device") == "cpu" or not torch.cuda.is_available())
    options["device"] = state.device if state.device.type == "cuda" else "cpu"
    return state.is_main_process


@contextmanager
def _clean_up_on_early_failure(work_directory: Path) -> Iterator[None]:
    """If the fit fails before its first checkpoint, remove `work_directory` and the parents that the fit created."""
    new_parents = [parent for parent in work_directory.absolute().parents if not parent.exists()]
    try:
        yield
    except BaseException:
        with suppress(OSError):
            has_checkpoint = (work_directory / CHECKPOINT_FILE_NAME).exists()
            is_in_use = any(entry.is_dir() for entry in work_directory.iterdir())  # another process's spill directory
            if not has_checkpoint and not is_in_use:
                shutil.rmtree(work_directory)
                for parent in new_parents:
                    parent.rmdir()
        raise
