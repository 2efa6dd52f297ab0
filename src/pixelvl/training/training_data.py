"""Converts a run's sources, or a trainer's dataset, to a mixture of validated rows."""

import copy
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import datasets

from pixelvl.data.collator import ConversationCollator
from pixelvl.data.conversations import is_unlabelled, to_conversation
from pixelvl.data.examples import Conversation
from pixelvl.data.media import MediaFinder
from pixelvl.data.mixture import MapStyleSource, Mixture
from pixelvl.data.parsing import RowParser
from pixelvl.data.row_errors import RowError
from pixelvl.data.row_sizes import RowSize
from pixelvl.data.rows import Rows
from pixelvl.data.sampling import parse_first_rows, sample_conversations
from pixelvl.data.screening import RowValidator, UsableRows
from pixelvl.data.sources import ReadOptions, Source, open_rows, open_stream, require_columns
from pixelvl.data.splits import HELD_OUT_SPLITS
from pixelvl.data.splitting import split_by_image
from pixelvl.data.streams import ShardSpec, StreamedRows, StreamState
from pixelvl.data.summary import SourceSummary
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.names import resolve_location
from pixelvl_core.errors import InputError

_STREAM_EVAL_ROWS = 1000
_STREAM_SAMPLE_ROWS = 256

OpenedSource: TypeAlias = Rows | StreamedRows
TrainDataset: TypeAlias = Mixture | datasets.Dataset | datasets.IterableDataset | Iterable[Any]


def open_sources(
    sources: Sequence[Source], args: PixelSFTConfig, splits: Sequence[str] | None = None
) -> list[OpenedSource]:
    """Open the sources without validating their rows, so that a wrong path is reported before a model is loaded.

    Args:
        sources: Paths, Hub ids, datasets or lists of rows.
        args: The run's options.
        splits: The candidate splits, in order of preference. Defaults to `args.split`, or `train`.

    Returns:
        One opened source for each of `sources`.
    """
    # Pixel supervision takes images alone, so their directories and annotation files label them only with a prompt.
    use_annotations = not args.pixel_supervision or bool(args.prompt)
    options = ReadOptions(args.media_root, args.allow_urls, args.columns, args.prompt, use_annotations)
    opened_sources: list[OpenedSource] = []
    for source in sources:
        open_source = open_stream if args.streaming or isinstance(source, datasets.IterableDataset) else open_rows
        opened_sources.append(open_source(source, splits or [args.split or "train"], options=options))
    return opened_sources


def open_held_out(source: Source, training_sources: Sequence[Source], args: PixelSFTConfig) -> OpenedSource:
    """Open `eval_data`. If it is also a training source, its training split is excluded."""
    names = [resolve_location(name) for name in training_sources if isinstance(name, str | os.PathLike)]
    splits = [*HELD_OUT_SPLITS, "train"]
    if isinstance(source, str | os.PathLike) and resolve_location(source) in names:
        splits = [split for split in HELD_OUT_SPLITS if split != args.split]
    return open_sources([source], args, splits)[0]


def sample_dataset(dataset: TrainDataset, args: PixelSFTConfig) -> Iterator[Conversation]:
    """Yield a sample of a trainer's `train_dataset`. A `Mixture` comes from `train`, which has sampled its sources."""
    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        yield from sample_conversations(*open_sources([dataset], args))
    elif not isinstance(dataset, Mixture):
        yield from parse_first_rows(dataset, RowParser(MediaFinder()))


def is_streamed(sources: Sequence[OpenedSource], args: PixelSFTConfig) -> bool:
    """Return whether the run streams its data, and refuse options that a stream cannot support."""
    streaming = args.streaming or not all(isinstance(rows, Rows) for rows in sources)
    if streaming and args.max_steps < 1:
        raise InputError("A stream has no epochs. Add --max_steps.")
    if streaming and args.eval_fraction:
        raise InputError("A stream cannot be split by image. Pass --eval_data instead of --eval_fraction.")
    return streaming


def build_mixture(
    sources: Sequence[OpenedSource], validator: RowValidator, args: PixelSFTConfig
) -> tuple[Mixture, list[UsableRows]]:
    """Validate the rows of `sources`, and mix them. A stream is validated as it is read.

    Args:
        sources: The result of `open_sources`.
        validator: Selects the usable rows.
        args: The run's options.

    Returns:
        The mixture, and the rows that `eval_fraction` holds out of each source.
    """
    if is_streamed(sources, args):
        return args.create_mixture([partial(validator.iterate_usable_blocks, rows) for rows in sources]), []
    training_rows = [validator.select_usable(rows) for rows in sources if isinstance(rows, Rows)]
    held_out_rows: list[UsableRows] = []
    if args.eval_fraction:
        training_rows, held_out_rows = split_by_image(training_rows, args.eval_fraction, args.order_seed)
    return args.create_mixture([MapStyleSource(rows, rows.sizes) for rows in training_rows]), held_out_rows


def collect_row_sizes(
    mixture: Mixture, sources: Sequence[OpenedSource], validator: RowValidator
) -> list[list[RowSize]]:
    """Return the sizes of each source's rows. A stream gives a fixed sample, whose summary is also written."""
    if not mixture.streamed:
        return [source.sizes for source in mixture.sources]
    sizes = []
    for rows in sources:
        results = validator.check(islice(rows.iterate_shuffled(0), _STREAM_SAMPLE_ROWS), rows.parser)
        usable = [(result[0].usage, result[1]) for result in results if not isinstance(result, RowError)]
        SourceSummary(Counter(usage for usage, _ in usable)).write(
            rows, f"This describes a sample of {len(usable):,} rows."
        )
        sizes.append([size for _, size in usable])
    return sizes


def has_unlabelled_rows(mixture: Mixture, finder: MediaFinder) -> bool:
    """Return whether any row has images but no text. Rows that were not validated in advance are sampled."""
    if not mixture.streamed and all(source.sizes for source in mixture.sources):
        return any(size.unlabelled for source in mixture.sources for size in source.sizes)
    rows = mixture.sample(_STREAM_SAMPLE_ROWS * len(mixture.sources))
    return any(is_unlabelled(to_conversation(row, finder, needs_answer=False)) for row in rows)


def select_eval_rows(rows: OpenedSource, validator: RowValidator) -> UsableRows:
    """Return the usable rows of `eval_data`. A stream gives a fixed sample."""
    if not isinstance(rows, Rows):
        sample = [row for _, row in islice(rows.iterate_shuffled(0), _STREAM_EVAL_ROWS)]
        options = {name: getattr(rows, name) for name in ("columns", "prompt", "notes", "transform")}
        rows = Rows(sample, rows.name, rows.finder, **options)
    return validator.select_usable(rows)


def as_mixture(dataset: TrainDataset, validator: RowValidator, args: PixelSFTConfig) -> Mixture:
    """Validate a trainer's dataset like a source, unless it has a transform, which may return new rows each time."""
    if isinstance(dataset, Mixture):
        return dataset
    has_transform = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"
    if (has_transform and not args.pack_length) or not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return build_unvalidated_mixture(dataset, args)
    _require_no_eval_fraction(args)
    sources = open_sources([dataset], args)
    require_columns(sources, args.columns)
    return build_mixture(sources, validator, args)[0]


def build_unvalidated_mixture(dataset: Any, args: PixelSFTConfig) -> Mixture:
    """Return a mixture whose rows go to the collator unvalidated."""
    if args.pack_length:
        raise InputError(
            "pack_length requires row lengths. Pass a `datasets` dataset and no data_collator, or remove it."
        )
    for name in ("columns", "prompt", "split"):
        if getattr(args, name):
            raise InputError(
                f"{name} requires a `datasets` dataset without a transform, and the default collator. Remove it."
            )
    _require_no_eval_fraction(args)
    return args.create_mixture(
        [MapStyleSource(dataset) if isinstance(dataset, Sized) else partial(_iterate_single_block, dataset)]
    )


def _iterate_single_block(
    dataset: Iterable[Any], seed: int, shard_spec: ShardSpec, start: StreamState | None
) -> Iterator[tuple[StreamState, Any]]:
    yield {"rows": 0}, ((row, 0) for row in islice(dataset, shard_spec.rank, None, shard_spec.world_size))


def _require_no_eval_fraction(args: PixelSFTConfig) -> None:
    if args.eval_fraction:
        raise InputError("eval_fraction applies only to `pixelvl.training.train`. Pass eval_dataset to the trainer.")


def build_collator(validator: RowValidator, args: PixelSFTConfig) -> ConversationCollator:
    """Build the collator. It runs in a thread, so it copies the processor, whose padding a callback may change."""
    return ConversationCollator(
        copy.deepcopy(validator.reader.processor),
        (validator.max_length or 0) * (2 if args.distill else 1),  # distillation joins two rows
        assistant_only_loss=args.trains_on_answers_only,
        return_pixel_patches=args.pixel_supervision,
        num_frames=args.num_frames,
        frames_as_images=args.distill,
        finder=MediaFinder((Path(args.media_root or ""),), args.allow_urls),
        pad_to_multiple_of=args.pad_to_multiple_of,
        anchor_tokens=validator.reader.anchor_tokens,
        seed=args.seed,
    )
