"""The report of `pixelvl data check`."""

from itertools import groupby

import numpy as np
from torch import Tensor
from transformers import ProcessorMixin

from pixelvl.data.anchor_prompts import ANCHOR_TOKENS
from pixelvl.data.collator import ConversationCollator
from pixelvl.data.columns import ColumnOption
from pixelvl.data.examples import Conversation
from pixelvl.data.row_errors import RowError, summarize_errors
from pixelvl.data.row_sizes import RowReader, RowSize
from pixelvl.data.rows import Rows
from pixelvl.data.sampling import sample_conversations
from pixelvl.data.screening import RowValidator
from pixelvl.data.sources import ReadOptions, Source, open_rows, require_columns
from pixelvl.data.splits import HELD_OUT_SPLITS, MissingSplitError
from pixelvl.loading import get_context_length, load_processor, locate_vlm
from pixelvl.models.chat.thinking import set_training_thinking_mode
from pixelvl.models.chat.training_sequences import is_trained
from pixelvl.models.families import get_processor_family
from pixelvl.models.image_options import limit_media_tokens
from pixelvl.models.messages import REASONING_FIELD
from pixelvl.utils.terminal import escape_control_characters
from pixelvl_core.loss.joint_loss import IGNORE_INDEX
from pixelvl_core.pretrained.loading import Location

_OPEN, _CLOSE = "[[", "]]"
_MAX_SAMPLE_CHARACTERS = 3000


def check_data(
    source: Source,
    model: Location | None = None,
    *,
    split: str | None = None,
    prompt: str | None = None,
    media_root: str | None = None,
    allow_urls: bool = False,
    columns: ColumnOption = None,
    max_length: int | None = None,
    num_frames: int | None = None,
    thinking: bool | None = None,
) -> tuple[str, int]:
    """Validate a source as the trainers do.

    Args:
        source: A data file, a directory, a Hub dataset's id, or a `Dataset`.
        model: The model whose tokens are counted. Without one, words are counted.
        split: The split to read. The default is `train`, or else a held-out one.
        prompt: The question of a row that has none. It is appended to the last question of any other row.
        media_root: The directory in which relative media paths are resolved first.
        allow_urls: Whether to download media that rows name by URL.
        columns: Roles for columns, as `ROLE=NAME` strings or a dictionary.
        max_length: The most tokens of a usable row. The default is the model's context length.
        num_frames: The most frames of a video.
        thinking: The thinking mode, as in training. The default is on if the rows have reasoning.

    Returns:
        The report, and the number of bad rows.
    """
    rows = _open_split(source, split, ReadOptions(media_root, allow_urls, columns, prompt))
    require_columns([rows], columns)
    processor = None if model is None else load_processor(model)
    if processor is not None:
        limit_media_tokens(processor, None, None)
        set_training_thinking_mode(processor, thinking, sample_conversations(rows))
    limit = None if model is None else max_length or get_context_length(locate_vlm(model).config)
    validator = RowValidator(RowReader(processor, num_frames, anchor_tokens=ANCHOR_TOKENS), limit)
    results, summary = validator.validate_source(rows)
    sizes = {index: result for index, result in enumerate(results) if isinstance(result, RowSize)}
    errors = [result for result in results if isinstance(result, RowError)]
    lines = [f"{rows.name}: {len(results):,} rows, {len(sizes):,} usable, {len(errors):,} bad", *summary.describe(rows)]
    if sizes:
        lines += _describe_sizes(list(sizes.values()), "Tokens" if processor else "Words (--model gives tokens)")
    labelled = {index: size for index, size in sizes.items() if not size.unlabelled}
    if labelled:
        index = next((index for index, size in labelled.items() if size.images or size.videos), min(labelled))
        sample = rows.parser.parse(rows.rows[index]).messages
        text = _format_tokens(sample, processor, num_frames) if processor else _format_messages(sample)
        lines += [
            "",
            f"{rows.format_location(index)}, with what is trained on in {_OPEN} {_CLOSE}:",
            _truncate_middle(text),
        ]
    if unlabelled_count := len(sizes) - len(labelled):
        lines += ["", f"{unlabelled_count:,} row(s) are images without text, which only `uvu-pretrain` takes."]
    if errors:
        lines += ["", "Bad rows:", *summarize_errors(errors)]
    return escape_control_characters("\n".join(lines)), len(errors)


def _open_split(source: Source, split: str | None, options: ReadOptions) -> Rows:
    try:
        return open_rows(source, [split or "train"], options=options)
    except MissingSplitError as error:
        if split or set(error.available_splits).isdisjoint(HELD_OUT_SPLITS):
            raise
    return open_rows(source, HELD_OUT_SPLITS, options=options).add_note(
        "There is no train split, so training needs --split."
    )


def _truncate_middle(text: str) -> str:
    half = _MAX_SAMPLE_CHARACTERS // 2
    return text if len(text) <= _MAX_SAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _describe_sizes(sizes: list[RowSize], unit: str) -> list[str]:
    lengths, image_counts, video_counts = np.array([size[:3] for size in sizes]).T
    minimum, median, percentile_95, maximum = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    return [
        f"Text only: {(image_counts + video_counts == 0).sum():,}. One image: {(image_counts == 1).sum():,}. "
        f"Several images: {(image_counts > 1).sum():,}. With video: {(video_counts > 0).sum():,}.",
        f"{unit}: {lengths.sum():,} in total. Per row: minimum {minimum:,}, median {median:,}, "
        f"95th percentile {percentile_95:,}, maximum {maximum:,}.",
    ]


def _format_tokens(sample: Conversation, processor: ProcessorMixin, num_frames: int | None) -> str:
    batch = ConversationCollator(processor, None, num_frames=num_frames)([{"messages": sample}])
    placeholder_ids = get_processor_family(processor).get_placeholder_ids(processor)
    sequences = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
    return "\n\nAnd, since the chat template renders that turn differently once another follows:\n".join(
        _format_sequence(input_ids[mask], labels[mask], placeholder_ids, processor)
        for input_ids, labels, mask in sequences
    )


def _format_sequence(input_ids: Tensor, labels: Tensor, placeholder_ids: list[int], processor: ProcessorMixin) -> str:
    tokens = zip(input_ids.tolist(), (labels != IGNORE_INDEX).tolist(), strict=True)
    segments = []
    for (has_label, is_media), group in groupby(tokens, lambda token: (token[1], token[0] in placeholder_ids)):
        ids = [token_id for token_id, _ in group]
        text = f"{processor.decode(ids[:1])}x{len(ids)} " if is_media else processor.decode(ids)
        segments.append(f"{_OPEN}{text}{_CLOSE}" if has_label else text)
    return "".join(segments)


def _format_messages(sample: Conversation) -> str:
    lines = []
    for message in sample:
        text = "".join(part.get("text", f"<{part['type']}>") for part in message["content"])
        if REASONING_FIELD in message:
            text = f"<think>{message[REASONING_FIELD]}</think>{text}"
        lines.append(f"{message['role']}: {_OPEN + text + _CLOSE if is_trained(message) else text}")
    return "\n".join(lines)
