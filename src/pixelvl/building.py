"""Builds a new model, or derives one from another, and saves it to a directory."""

import os
from typing import Any

import torch

from modeling_haplovl import convert_official, haplovl_from_backbones, haplovl_from_vlm
from modeling_uvu import uvu_from_backbones, uvu_from_vlm
from pixelvl.codebooks.builder import make_codebook
from pixelvl.export.divergence import Divergence, check_saved_model, load_with_reference
from pixelvl.export.run_sample import load_run_sample
from pixelvl.loading import load_codebook, load_merged, load_processor, locate_vlm
from pixelvl.models.image_options import IMAGE_OPTIONS, set_image_options
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.provenance import copy_source_files
from pixelvl.models.serialization.task_file import copy_task_file
from pixelvl.models.serialization.teacher_record import write_teacher_record
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.outputs import require_unused, write_directory_atomically
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location, load_config

__all__ = ["attach_codebook", "make_codebook", "make_haplovl", "make_uvu", "merge_adapter"]


def make_uvu(
    out: str | os.PathLike[str],
    *,
    from_vlm: Location | None = None,
    vision: Location | None = None,
    llm: Location | None = None,
    codebook: Location | None = None,
    max_image_tokens: int | None = None,
    keep_aspect_ratio: bool | None = None,
    **options: Any,
) -> None:
    """Initialize a UVU from a trained VLM, or from a vision tower and a language model, and save it.

    Args:
        out: The output directory, which must be new or empty.
        from_vlm: The VLM to import. It excludes `vision` and `llm`.
        vision: The vision tower. It requires `llm`.
        llm: The language model. It requires `vision`.
        codebook: A pixel codebook to attach.
        max_image_tokens: The maximum number of tokens per view.
        keep_aspect_ratio: Resize each image to one view with its own aspect ratio, without tiling.
        **options: Arguments of `set_image_options`, and of `uvu_from_vlm` or `uvu_from_backbones`.
    """
    require_unused(out)
    image_options = _pop_image_options(options)
    if max_image_tokens is not None and max_image_tokens < 1:
        raise InputError(f"--max-image-tokens is {max_image_tokens}. Use 1 or more.")
    loaded_codebook = None if codebook is None else load_codebook(codebook)
    if from_vlm and not (vision or llm or "merge_size" in options):
        model, processor = uvu_from_vlm(from_vlm, **options)
    elif vision and llm and not from_vlm:
        model, processor = uvu_from_backbones(vision, llm, **options)
    else:
        raise InputError("Give either --from-vlm ID, or --vision ID and --llm ID (optionally with --merge-size).")
    if loaded_codebook is not None:
        model.set_codebook(loaded_codebook)
    if max_image_tokens is not None:
        processor.image_processor.max_image_tokens = max_image_tokens
    if keep_aspect_ratio is not None:
        processor.image_processor.keep_aspect_ratio = keep_aspect_ratio
        if keep_aspect_ratio:  # tiles are square
            if image_options.get("do_image_splitting") or image_options.keys() - {"do_image_splitting"}:
                raise InputError("--keep-aspect-ratio uses one view per image, so it excludes the tiling options.")
            image_options["do_image_splitting"] = False
    set_image_options(processor, **image_options)
    _save_model(model, processor, out, vlm=from_vlm, vision=vision, llm=llm)


def make_haplovl(
    out: str | os.PathLike[str],
    *,
    from_vlm: Location | None = None,
    from_official: Location | None = None,
    vision: Location | None = None,
    llm: Location | None = None,
    codebook: Location | None = None,
    **options: Any,
) -> None:
    """Initialize a HaploVL from a trained VLM, a released checkpoint, or a ViT and a language model, and save it.

    Args:
        out: The output directory, which must be new or empty.
        from_vlm: The VLM to convert.
        from_official: A checkpoint released by HaploVL's authors.
        vision: The ViT that initializes the pre-decoder. It requires `llm`.
        llm: The language model. It requires `vision`.
        codebook: A pixel codebook to attach.
        **options: Arguments of `set_image_options`, and of the conversion function for the chosen source.
    """
    require_unused(out)
    sources = [source for source in (from_vlm, from_official, vision or llm) if source]
    if len(sources) != 1 or bool(vision) != bool(llm):
        raise InputError("Give one of --from-vlm ID, --from-official ID, or --vision ID and --llm ID.")
    image_options = _pop_image_options(options)
    loaded_codebook = None if codebook is None else load_codebook(codebook)
    with write_directory_atomically(out) as directory:
        if from_official:
            convert_official(from_official, directory, codebook=loaded_codebook, **options)
            if image_options:
                processor = load_processor(directory)
                set_image_options(processor, **image_options)
                processor.save_pretrained(directory)
            return
        if vision and llm:
            model, processor = haplovl_from_backbones(vision, llm, max_tiles=image_options.get("max_tiles"), **options)
            write_teacher_record(directory, vision)
        else:
            model, processor = haplovl_from_vlm(sources[0], **options)
        if loaded_codebook is not None:
            model.set_codebook(loaded_codebook)
        set_image_options(processor, **image_options)
        _save_model(model, processor, directory, vlm=from_vlm, vision=vision, llm=llm)


def _pop_image_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the image options from `options`, and return those that are not None."""
    image_options = {name: options.pop(name, None) for name in IMAGE_OPTIONS}
    return {name: value for name, value in image_options.items() if value is not None}


def attach_codebook(
    codebook: Location,
    model: Location,
    out: str | os.PathLike[str],
    *,
    new_head: bool = False,
    head_type: str | None = None,
) -> None:
    """Save a copy of `model` with `codebook` attached by `set_codebook`.

    Args:
        codebook: The pixel codebook's directory or Hub id.
        model: A model, or an adapter, which is merged into its base.
        out: The output directory, which must be new or empty.
        new_head: Initialize a new pixel head even if the model has one.
        head_type: The pixel head's type, "structured" or "free".
    """
    require_unused(out)
    loaded_codebook = load_codebook(codebook)
    location = locate_vlm(model)
    processor = load_processor(location)
    vlm = VisionLanguageModel(load_merged(location, processor=processor), processor)
    vlm.pixel_state.set_codebook(loaded_codebook, new_head=new_head, head_type=head_type)
    _save_model(vlm.model, processor, out, location)


def merge_adapter(adapter: Location, out: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> Divergence:
    """Save an adapter and its base as one model, merged in float32.

    Args:
        adapter: The adapter's directory or Hub id.
        out: The output directory, which must be new or empty.
        dtype: The dtype of the saved weights: by default the base's for a stock model, and float32 for UVU and
            HaploVL. Weights are narrowed by seeded stochastic rounding.

    Returns:
        The KL divergence of the saved weights from the unmerged float32 adapter, on the run's training rows if they
        are available. If it is too large, `InputError` is raised and nothing is saved.
    """
    require_unused(out)
    location = locate_vlm(adapter)
    if location.base is None:
        raise InputError(f"{str(location)!r} is a full model, with nothing to merge. Pass an adapter.")
    processor = load_processor(location)
    model, reference = load_with_reference(location, processor, load_run_sample(location))
    with write_directory_atomically(out) as directory:
        model.save(directory, dtype)
        copy_source_files(location, directory)
        copy_task_file(location, directory)
        del model  # the check loads the saved weights
        return check_saved_model(directory, reference, load_config(directory).dtype)


def _save_model(
    model: Model,
    processor: Processor,
    out: Location,
    source: Location | None = None,
    **labeled_sources: Location | None,
) -> None:
    """Save `model` and `processor` with the license files of `source`, or of each of `labeled_sources`."""
    with write_directory_atomically(out) as directory:
        VisionLanguageModel(model, processor).save(directory)
        for label, location in {"": source, **labeled_sources}.items():
            if location:
                copy_source_files(location, directory, label)
