"""Entry points that fit or update a codebook: they validate the options, run Algorithm 1 and record its settings."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from pixelvl_core.errors import InputError, require_positive
from pixelvl_core.media.patches import PATCH_DIMENSION, PATCH_SHAPE
from pixelvl_core.progress_bars import create_progress_bar
from tokenization_pixel.algorithm import Algorithm, FitState
from tokenization_pixel.fitting.checkpoint import load_checkpoint, save_checkpoint
from tokenization_pixel.fitting.clustering.assignment import get_backend
from tokenization_pixel.fitting.clustering.kmeans import Anchors
from tokenization_pixel.fitting.images.decoding import ImageDecoder, ImageIterable
from tokenization_pixel.fitting.images.image_pool import ImagePool, subsample_images
from tokenization_pixel.fitting.resources import Resources
from tokenization_pixel.fitting.settings import FitSettings, require_seed
from tokenization_pixel.modeling_codebook import PixelCodebook

logger = logging.getLogger(__name__)

_NO_ANCHORS = Anchors(torch.empty(0, PATCH_DIMENSION, dtype=torch.uint8), torch.empty(0))


def fit_codebook(images: ImageIterable, size: int, **options: Any) -> PixelCodebook:
    """Fit a new codebook with UVU's Algorithm 1.

    Args:
        images: A sequence or an iterator of paths, bytes, PIL images or arrays.
        size: K, the number of codewords.
        **options: `seed`, `max_images`, and any field of `FitSettings` or `Resources`.

    Returns:
        The codebook, on the CPU. `config.fit` records the settings.
    """
    return _run_fit(images, require_positive("size", size), _NO_ANCHORS, {}, **options)


def update_codebook(
    codebook: PixelCodebook, images: ImageIterable, *, grow: int = 0, refine: bool | None = None, **options: Any
) -> PixelCodebook:
    """Fit a codebook that covers both the data of `codebook` and `images`. Every old code keeps its id.

    Args:
        codebook: The codebook to start from. It is not modified.
        images: The new images, as for `fit_codebook`.
        grow: The number of codewords to append.
        refine: Whether to move the old codewords toward `images`. The default is True only if `grow` is 0.
        **options: As for `fit_codebook`.

    Returns:
        A new codebook, whose `config.ancestors` ends with the fingerprint of `codebook`.
    """
    if refine is None:
        refine = not grow
    if grow or not refine:
        grow = require_positive("grow", grow)
    weights = codebook.frequencies if refine else torch.full_like(codebook.frequencies, torch.inf)
    anchors = Anchors(codebook.codewords.flatten(1), weights)
    parent_fingerprint = codebook.fingerprint
    updated = _run_fit(images, grow, anchors, {"parent": parent_fingerprint, "refine": bool(refine)}, **options)
    updated.config.ancestors = [*(codebook.config.ancestors or []), parent_fingerprint]
    updated.counts.copy_(_merge_counts(codebook.counts.cpu().double(), updated.counts.double()))
    return updated


def _merge_counts(old_counts: torch.Tensor, new_counts: torch.Tensor) -> torch.Tensor:
    """Sum two samples with equal weight. The smaller is scaled up, so that no rare code's count rounds to zero."""
    total = max(old_counts.sum(), new_counts.sum())
    merged = new_counts * (total / new_counts.sum())
    merged[: len(old_counts)] += old_counts * total / old_counts.sum().clamp(min=1)
    return merged.round()


def _run_fit(
    images: ImageIterable, new_codeword_count: int, anchors: Anchors, provenance: dict[str, Any], **options: Any
) -> PixelCodebook:
    work_directory = None if options.get("work_dir") is None else Path(options["work_dir"])
    with prepare_algorithm(images, new_codeword_count, anchors, **options) as algorithm:
        pool = algorithm.pool
        record = {**asdict(algorithm.settings), "seed": algorithm.seed, "images": pool.image_count, **provenance}
        # These keys are stored in the checkpoint.
        job = {"size": len(anchors) + new_codeword_count, **record, "hash of the images": pool.fingerprint}
        state = _run_rounds(algorithm, work_directory, job)
        codebook = PixelCodebook.from_codewords(state.centres.view(-1, *PATCH_SHAPE), algorithm.count_codes(state))
    codebook.config.fit = {**record, "skipped_images": len(pool.error_messages), "centre_shifts": state.shifts}
    return codebook


@contextmanager
def prepare_algorithm(
    images: ImageIterable,
    new_codeword_count: int,
    anchors: Anchors = _NO_ANCHORS,
    *,
    seed: int = 0,
    max_images: int | None = None,
    **options: Any,
) -> Iterator[Algorithm]:
    """Validate the options and the free resources, read and validate `images`, and yield the `Algorithm` to run."""
    resource_options = {field.name: options.pop(field.name) for field in fields(Resources) if field.name in options}
    resources = Resources(**resource_options)
    ranks = resources.get_ranks()
    codebook_size = len(anchors) + new_codeword_count
    movable_count = new_codeword_count + anchors.movable_count
    if max_images is None:
        max_images = max(4096, 2 * movable_count)
    require_positive("max_images", max_images)
    seed = require_seed(seed)
    options = FitSettings.validate_values(options)
    if isinstance(images, str | os.PathLike):
        raise InputError(
            f"`images` is a single path, {os.fspath(images)!r}. Pass a list of images, or use `make_codebook`."
        )

    # The default settings depend on the images. These two bound them, so that errors come before any image is read.
    min_settings = FitSettings.from_codebook_size(movable_count, 0, **options)
    max_settings = FitSettings.from_codebook_size(movable_count, 1 << 62, **options)
    get_backend(min_settings.backend)
    if min(min_settings.first_batch, min_settings.cache_size) < new_codeword_count:
        raise InputError(
            f"first_batch is {min_settings.first_batch:,} and cache_size is {min_settings.cache_size:,}. "
            f"Set both to at least the number of new codewords, {new_codeword_count:,}."
        )
    resources.require_memory(codebook_size, min_settings)

    with resources.open_storage(codebook_size, max_settings) as storage, ImageDecoder(resources.workers) as decoder:
        resources.require_disk(min_settings, storage)
        pool = ImagePool(subsample_images(images, max_images, seed), decoder, storage, ranks)
        if new_codeword_count > pool.patch_count:
            raise InputError(
                f"{new_codeword_count:,} new codewords need at least {new_codeword_count:,} patches, but the "
                f"{pool.image_count:,} image(s) contain {pool.patch_count:,}. Add images, or request fewer codewords."
            )
        settings = FitSettings.from_codebook_size(movable_count, pool.patch_count, **options)
        resources.require_memory(codebook_size, settings)
        resources.require_disk(settings, storage)
        anchors = Anchors(anchors.codewords.to(ranks.device), anchors.weights.to(ranks.device))
        yield Algorithm(pool, new_codeword_count, anchors, settings, seed, storage, ranks)


def _run_rounds(algorithm: Algorithm, work_directory: Path | None, job: dict[str, Any]) -> FitState:
    """Run the remaining steps. With a `work_directory`, resume from its checkpoint and save one after each step."""
    ranks = algorithm.ranks
    state = None if work_directory is None else load_checkpoint(work_directory, job, ranks.device)
    completed_steps = 0 if state is None else 1 + len(state.shifts)
    local_status = (job, completed_steps)
    if any(status != local_status for status in ranks.all_gather(local_status)):
        raise InputError(
            "The processes have different settings or checkpoints. "
            "Start all of them with the same options and output directory."
        )
    if state is not None and ranks.index == 0:
        logger.warning("Resuming the fit after round %d.", len(state.shifts))
    total_steps = 1 + algorithm.settings.rounds
    progress = create_progress_bar(
        None, "Fitting the codebook", total_steps, initial=completed_steps, disable=ranks.index > 0
    )
    with progress:
        while state is None or not algorithm.is_done(state):
            state = algorithm.initialize() if state is None else algorithm.run_round(state)
            if work_directory is not None and ranks.index == 0:
                save_checkpoint(work_directory, job, state)
            progress.update()
    return state
