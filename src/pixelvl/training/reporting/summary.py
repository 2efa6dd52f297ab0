"""The lines that describe a run before its first step."""

from collections.abc import Iterable

from torch import nn
from transformers import TrainingArguments

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.mixture import Mixture
from pixelvl.data.row_sizes import RowSize
from pixelvl.models.chat.thinking import get_stored_thinking_mode
from pixelvl.models.families import get_processor_family
from pixelvl.models.image_options import describe_image_settings, describe_views, summarize_views
from pixelvl.models.protocols import Model, Processor


def describe_model(model: Model) -> str:
    """Return the line with the model's type and its parameter counts."""
    total = sum(_count_elements(parameter) for parameter in model.parameters())
    trainable = sum(_count_elements(parameter) for parameter in model.parameters() if parameter.requires_grad)
    return f"Model: {model.config.model_type}, {total:,} parameters, {trainable:,} trainable ({trainable / total:.1%})"


def describe_steps(
    step_count: int, global_batch: GlobalBatchConfig, args: TrainingArguments, packing: bool, pack_length: int | None
) -> str:
    """Return the line with the number of steps, the batch size and the precision.

    Args:
        step_count: The number of optimizer steps.
        global_batch: The split of a step into batches.
        args: The arguments that set the precision and the device.
        packing: Whether batches are packed instead of padded.
        pack_length: The token limit of a pack, if batch sizes count packs instead of rows.
    """
    size = _format_count(global_batch.size, "row")
    if pack_length:
        size = f"{_format_count(global_batch.size, 'pack')} of {pack_length:,} tokens"
    precision = "bfloat16" if args.bf16 else "float16" if args.fp16 else "float32"
    return (
        f"Steps: {step_count:,}, each with {size} (batch size {global_batch.batch_size} x "
        f"{_format_count(global_batch.accumulation_steps, 'accumulation step')} x "
        f"{_format_count(global_batch.world_size, 'rank')}), {'packed' if packing else 'padded'}, "
        f"{precision} on {args.device.type}"
    )


def describe_data(mixture: Mixture, processor: Processor) -> list[str]:
    """Return the lines with the totals over all sources, and with the views and tokens of an image."""
    proportions = ""
    if len(mixture.sources) > 1:
        proportions = ", in proportions of " + ", ".join(f"{fraction:.0%}" for fraction in mixture.fractions)
    if mixture.streamed:
        streams = _format_count(len(mixture.sources), "stream")
        return [f"Data: {streams}{proportions}", f"Images: {describe_image_settings(processor)}"]
    line = "Data: " + _format_count(sum(len(source.rows) for source in mixture.sources), "row")
    sizes = [size for source in mixture.sources for size in source.sizes or []]
    if sizes:
        line += " with " + _format_count(sum(size.images for size in sizes), "image")
    if video_count := sum(size.videos for size in sizes):
        line += " and " + _format_count(video_count, "video")
    line += proportions
    if unlabelled_count := sum(size.unlabelled for size in sizes):
        line += f". Unlabelled rows: {unlabelled_count:,}"
    return [line, *describe_images(sizes)]


def describe_processor(processor: Processor) -> list[str]:
    """Return the lines with the media token limits and the thinking mode, both of which are saved with the result."""
    lines = []
    if limits := get_processor_family(processor).get_media_token_limits(processor):
        lines.append(
            f"Token limits: an image is scaled down to at most {limits['image']:,} tokens (--max_image_tokens), "
            f"and a video to {limits['video']:,} (--max_video_tokens)"
        )
    if (thinking := get_stored_thinking_mode(processor)) is not None:
        lines.append(f"Thinking: {'on' if thinking else 'off'}, in training and in the saved chat template")
    return lines


def describe_images(sizes: Iterable[RowSize]) -> list[str]:
    """Return the line with the views and tokens of an image, or no line if the rows have no image."""
    statistics = summarize_views(counts for size in sizes for counts in size.views)
    return [f"Images: each gets {describe_views(statistics)}"] if statistics else []


def _count_elements(parameter: nn.Parameter) -> int:
    quantization_state = getattr(parameter, "quant_state", None)  # a 4-bit weight stores two elements in a byte
    return (quantization_state.shape if quantization_state else parameter.shape).numel()


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
