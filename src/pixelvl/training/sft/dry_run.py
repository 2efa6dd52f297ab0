"""Estimates a run's steps and memory without loading weights."""

import math
from itertools import chain, islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from peft import get_peft_model
from transformers import AutoModelForImageTextToText

from pixelvl.data.row_errors import RowError, check_error_count
from pixelvl.data.row_sizes import RowSize
from pixelvl.data.rows import Rows
from pixelvl.data.screening import RowValidator
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.models.serialization.pixel_head_files import read_pixel_config
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.training.distillation.student import require_distillable
from pixelvl.training.model_setup import should_load_in_bfloat16
from pixelvl.training.parts import select_trainable_parts
from pixelvl.training.post_training.config import PostTrainingConfig
from pixelvl.training.reporting.summary import describe_images, describe_model, describe_processor, describe_steps
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.training.sft.memory_estimate import estimate_activation_bytes, estimate_weight_bytes
from pixelvl.training.training_data import OpenedSource, is_streamed
from pixelvl_core.errors import InputError
from pixelvl_core.modeling.pixel_prediction import PIXEL_HEADS
from pixelvl_core.pretrained.loading import load_config

_SAMPLE_ROWS = 256
_SAMPLE_BATCHES = 1000
_ASSUMED_CODEBOOK_SIZE = 1024  # for a codebook that the run has yet to fit


def estimate_run(
    location: ModelLocation, sources: list[OpenedSource], validator: RowValidator, args: PixelSFTConfig
) -> dict[str, Any]:
    """Estimate the size of a run from the model's config and a sample of each source's rows.

    Args:
        location: The model that the run starts from.
        sources: The training sources.
        validator: Counts the tokens of a row.
        args: The run's options.

    Returns:
        The summary lines, the parameter, step and token counts, and the memory of one rank in GB.
    """
    processor = validator.reader.processor
    model = _create_meta_model(location, processor, args)
    sizes_by_source = [_sample_row_sizes(source, validator) for source in sources]
    global_batch, step_count = args.get_global_batch(args.per_device_train_batch_size), args.max_steps
    if not is_streamed(sources, args) and step_count < 1:
        pack_count = sum(
            _estimate_pack_count(len(source.rows), sizes, args)
            for source, sizes in zip(sources, sizes_by_source, strict=True)
            if isinstance(source, Rows)
        )
        step_count = math.ceil(args.num_train_epochs * global_batch.count_steps(pack_count))
    sizes = list(chain.from_iterable(sizes_by_source))
    token_count, media_token_count = _estimate_largest_batch(sizes, global_batch.batch_size, args.pack_length)
    has_anchor = any(size.unlabelled for size in sizes)
    if isinstance(args, PostTrainingConfig):  # its reference is the same kind of copy as the anchor's
        token_count, media_token_count = args.estimate_batch_tokens(token_count, media_token_count)
        has_anchor = args.has_reference
    memory = estimate_weight_bytes(model, args, should_load_in_bfloat16(location, args), has_anchor)
    if has_anchor and isinstance(args, PostTrainingConfig):
        memory["reference"] = memory.pop("anchor")
    memory["activations"] = estimate_activation_bytes(model, token_count, media_token_count, args)
    memory["total"] = sum(memory.values())
    return {
        "summary": [
            describe_model(model),
            *describe_images(sizes),
            *describe_processor(processor),
            describe_steps(step_count, global_batch, args, args.packing, args.pack_length),
        ],
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        "steps": step_count,
        "tokens_in_a_long_batch": token_count,
        "estimated_gb_a_rank": {name: round(byte_count / 1e9, 2) for name, byte_count in memory.items()},
    }


def _create_meta_model(location: ModelLocation, processor: Processor, args: PixelSFTConfig) -> Model:
    """Build the model on the meta device, with the run's pixel head, adapter and frozen parts."""
    config, pixel_config = location.config, read_pixel_config(location)
    codebook_size, head_type = pixel_config.codebook_size, pixel_config.pixel_head_type
    if args.pixel_supervision:
        keeps_head = codebook_size and not args.new_head
        head_type = args.pixel_head_type or (head_type if keeps_head else "structured")
        requested_size = load_config(args.codebook).codebook_size if args.codebook else args.codebook_size
        codebook_size = requested_size or codebook_size or _ASSUMED_CODEBOOK_SIZE
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
        vlm = VisionLanguageModel(model, processor)
        head = PIXEL_HEADS[head_type](config.get_text_config().hidden_size, codebook_size) if codebook_size else None
        vlm.pixel_state.pixel_head = head
        if args.distill:
            require_distillable(config, config.name_or_path)
            del model.model.language_model.layers[:]
            model.model.language_model.requires_grad_(False)
            return model.model
        if (peft_config := select_trainable_parts(vlm, args, None)) is not None:
            model = get_peft_model(model, peft_config)
            select_trainable_parts(VisionLanguageModel(model, processor), args, None)
        if head is not None and vlm.family.stores_pixel_head_separately:
            vlm.transformers_model.add_module("pixel_head", head)  # so that it is counted
        return model


def _sample_row_sizes(source: OpenedSource, validator: RowValidator) -> list[RowSize]:
    results = list(validator.check(islice(source.iterate_shuffled(0), _SAMPLE_ROWS), source.parser))
    if not (sizes := [result[1] for result in results if not isinstance(result, RowError)]):
        raise InputError(str(results[0]) if results else f"{source.name} has no rows. Add some.")
    check_error_count([result for result in results if isinstance(result, RowError)], len(results), len(results))
    return sizes


def _estimate_pack_count(row_count: int, sizes: list[RowSize], args: PixelSFTConfig) -> int:
    packs_per_row = fmean(size.tokens for size in sizes) / args.pack_length if args.pack_length else 1
    return math.ceil(row_count * packs_per_row * (1 - (args.eval_fraction or 0)))


def _estimate_largest_batch(sizes: list[RowSize], batch_size: int, pack_length: int | None) -> tuple[int, int]:
    """Return the maximum token count and the maximum media token count over random batches."""
    counts = np.array(
        [(size.tokens, size.tokens if size.videos else sum(tokens for _, tokens in size.views)) for size in sizes]
    )
    if pack_length:
        max_media_fraction = max(counts[:, 1] / counts[:, 0])
        return batch_size * pack_length, math.ceil(batch_size * pack_length * max_media_fraction)
    permutations = np.random.default_rng(0).random((_SAMPLE_BATCHES, len(sizes))).argsort()
    token_count, media_token_count = counts[permutations[:, :batch_size]].sum(1).max(0).tolist()
    return token_count, media_token_count
