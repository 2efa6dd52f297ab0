"""Validates every row before it is trained on, so that no bad row ends a run halfway."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from accelerate.utils import broadcast_object_list
from jinja2 import TemplateError
from transformers import ProcessorMixin
from transformers import __version__ as transformers_version

from pixelvl import __version__
from pixelvl.data.checked_rows import READER_VERSION, CheckedRow, CheckedRows, FileVersion, get_file_version
from pixelvl.data.examples import Conversation, Example, FieldUsage
from pixelvl.data.parsing import RowParser
from pixelvl.data.row_errors import RowError, check_error_count, summarize_errors
from pixelvl.data.row_sizes import ImageMetadata, RowReader, RowSize, decode_image_metadata, read_image_metadata
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.streams import ShardSpec, StreamedRows, StreamState, iterate_blocks
from pixelvl.data.summary import SourceSummary
from pixelvl.data.workers import count_available_cores, get_rank_and_world_size, map_across_ranks
from pixelvl.models.serialization.fingerprints import compute_processor_fingerprint
from pixelvl_core.errors import InputError

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 64
_MIN_STREAM_ROWS = 100  # the smallest denominator of a stream's fraction of bad rows
_MIN_ROWS_TO_CACHE = 1000


@dataclass(frozen=True)
class RowValidator:
    """Parses rows, decodes their media and counts their tokens.

    Args:
        reader: Measures a conversation for a model.
        max_length: The most tokens of a usable row.
        max_bad_share: The fraction of rows that may be skipped.
        workers: The number of processes or threads. The default is the rank's cores.
        needs_lengths: If False, a usable row's token count may be an upper bound.
    """

    reader: RowReader
    max_length: int | None = None
    max_bad_share: float = 0.0
    workers: int | None = None
    needs_lengths: bool = True

    def check(
        self, located_rows: Iterable[tuple[str, Any]], parser: RowParser
    ) -> Iterator[tuple[Example, RowSize] | RowError]:
        """Yield (example, size) or the error for each (location, row)."""
        located_rows = iter(located_rows)
        with ThreadPoolExecutor(self.workers or min(8, count_available_cores())) as executor:
            while chunk := list(islice(located_rows, _CHUNK_ROWS)):
                yield from executor.map(partial(self._validate_row, parser), chunk)

    def validate_source(self, source: Rows) -> tuple[list[RowSize | RowError], SourceSummary]:
        """Return each row's size or error, and a summary. Each image file is read once, and a cached row not at all."""
        row_count, parser = len(source.rows), source.parser
        if not row_count:
            raise InputError(f"{source.name} has no rows. Add some.")
        (rank, world_size), key = get_rank_and_world_size(), self._compute_cache_key(source)
        cache = CheckedRows.load(key) if key and rank == 0 else CheckedRows()
        if key and world_size > 1:
            cache = broadcast_object_list([cache])[0]
        indices = [index for index in range(row_count) if index not in cache.rows]
        scans = map_across_ranks(partial(self._scan_row, source, parser), indices, "Reading rows", self.workers)
        files = {name: is_image for _, row_files in scans for name, is_image in row_files if name not in cache.files}
        inspections = map_across_ranks(_inspect_file, list(files.items()), "Checking images", self.workers)
        cache.files.update(zip(files, inspections, strict=True))
        sizes = map_across_ranks(
            partial(self._measure_row, source, parser, cache), indices, "Checking rows", self.workers
        )
        errors, summary = {}, SourceSummary()
        for index, size, (usage, row_files) in zip(indices, sizes, scans, strict=True):
            if isinstance(size, RowSize):
                cache.rows[index] = CheckedRow(size, [name for name, _ in row_files], usage)
            else:
                errors[index] = size
                summary.usage_counts.update([usage] if usage else [])
        if key and len(errors) < len(indices) and rank == 0:
            cache.save(key)
        summary.usage_counts.update(row.usage for row in cache.rows.values())
        for index, row in cache.rows.items():
            if self._is_too_long(row.size):
                errors[index] = self._build_length_error(source.format_location(index), row.size)
        return [errors.get(index) or cache.rows[index].size for index in range(row_count)], summary

    def select_usable(self, source: Rows) -> "UsableRows":
        """Return the valid rows. Invalid ones are logged, and stop the run if there are too many."""
        exact_count_threshold = 0 if self.needs_lengths else self.max_length or 0
        results, summary = replace(
            self, reader=replace(self.reader, exact_count_threshold=exact_count_threshold)
        ).validate_source(source)
        errors = [result for result in results if isinstance(result, RowError)]
        check_error_count(errors, len(results), self.max_bad_share * len(results))
        sizes = {index: result for index, result in enumerate(results) if isinstance(result, RowSize)}
        text_only_count = sum(not (size.images or size.videos) for size in sizes.values())
        summary.write(source, f"Rows: {len(sizes):,}. Text only: {text_only_count:,}.")
        for line in summarize_errors(errors):
            logger.warning("Skipped %s", line)
        if errors:
            logger.warning("Skipped %d of %d rows.", len(errors), len(results))
        return UsableRows(source, list(sizes), list(sizes.values()))

    def iterate_usable_blocks(
        self, source: Rows | StreamedRows, seed: int, shard_spec: ShardSpec, start: StreamState | None
    ) -> Iterator[tuple[StreamState, Any]]:
        """Yield each block of one pass: the state at its start, and its usable rows with their token counts."""
        errors: list[RowError] = []
        row_count = 0

        def iterate_usable(located_rows: Any) -> Iterator[tuple[dict[str, Conversation], int]]:
            nonlocal row_count
            for result in self.check(located_rows, source.parser):
                row_count += 1
                if not isinstance(result, RowError):
                    yield {"messages": result[0].messages}, result[1].tokens
                    continue
                errors.append(result)
                logger.warning("Skipped %s (%d of %d rows so far)", result, len(errors), row_count)
                # More rows may follow, so it is not yet an error that all rows are bad.
                max_error_count = self.max_bad_share * max(row_count, _MIN_STREAM_ROWS)
                check_error_count(errors, max(row_count, len(errors) + 1), max_error_count)

        for state, located_rows in iterate_blocks(source, seed, shard_spec, start):
            yield state, iterate_usable(located_rows)
        if start and start["rows"]:  # the pass was partial
            return
        if not row_count:
            rank = f" for rank {shard_spec.rank}" if shard_spec.world_size > 1 else ""
            is_filtered = isinstance(source, StreamedRows) and source.split_filter
            fix = " in the requested split. Choose another with --split." if is_filtered else ". Add some."
            raise InputError(f"{source.name} has no rows{rank}{fix}")
        check_error_count(errors, row_count, self.max_bad_share * row_count)

    def _compute_cache_key(self, source: Rows) -> str | None:
        if not source.fingerprint or len(source.rows) < _MIN_ROWS_TO_CACHE:
            return None
        processor, directories = self.reader.processor, list(map(os.path.abspath, source.finder.directories))
        model = processor and (compute_processor_fingerprint(processor), processor.tokenizer.backend_tokenizer.to_str())
        options = (
            replace(self.reader, processor=None),
            directories,
            source.finder.allow_urls,
            source.columns,
            source.prompt,
            source.transform,
        )
        return compute_fingerprint(
            [READER_VERSION, __version__, transformers_version, source.fingerprint, model, options]
        )

    def _parse_row(self, parser: RowParser, row: Any) -> Example:
        return parser.parse(row, unlabelled=self.reader.anchor_tokens > 0)

    def _scan_row(
        self, source: Rows, parser: RowParser, index: int
    ) -> tuple[FieldUsage | None, list[tuple[str, bool]]]:
        """Return the row's field usage, and each of its files with whether that is an image."""
        try:
            example = self._parse_row(parser, source.rows[index])
        except InputError:
            return None, []
        files = []
        for part in (part for message in example.messages for part in message["content"] if part["type"] != "text"):
            media = part[part["type"]]
            for item in media if isinstance(media, list) else [media]:
                if isinstance(item, Path):
                    files.append((os.path.abspath(item), part["type"] == "image"))
        return _intern_usage(example.usage), files

    def _measure_row(self, source: Rows, parser: RowParser, cache: CheckedRows, index: int) -> RowSize | RowError:
        def get_image_metadata(image: Any) -> ImageMetadata:
            entry = cache.files.get(os.path.abspath(image)) if isinstance(image, Path) else None
            return (entry and entry[1]) or read_image_metadata(image)

        try:
            return self.reader.measure_row(self._parse_row(parser, source.rows[index]).messages, get_image_metadata)
        except (InputError, TemplateError) as error:
            return RowError.from_error(source.format_location(index), error)

    def _validate_row(self, parser: RowParser, located_row: tuple[str, Any]) -> tuple[Example, RowSize] | RowError:
        location, row = located_row
        try:
            example = self._parse_row(parser, row)
            size = self.reader.measure_row(example.messages)
        except (InputError, TemplateError) as error:
            return RowError.from_error(location, error)
        return self._build_length_error(location, size) if self._is_too_long(size) else (example, size)

    def _is_too_long(self, size: RowSize) -> bool:
        return bool(self.max_length and size.tokens > self.max_length)

    def _build_length_error(self, location: str, size: RowSize) -> RowError:
        message = f"It has {size.tokens} tokens, over --max_length {self.max_length}. Shorten it or raise the limit."
        return RowError(location, message)


@lru_cache(maxsize=1024)
def _intern_usage(usage: FieldUsage) -> FieldUsage:
    """Return one instance for equal values, so that memory and pickles hold it once."""
    return usage


def _inspect_file(file: tuple[str, bool]) -> tuple[FileVersion, ImageMetadata | None]:
    """An unreadable image gives None here, and is reported when its row is measured."""
    name, is_image = file
    version = get_file_version(name)
    with suppress(InputError, OSError):
        if version and is_image and os.path.isfile(name):
            return version, decode_image_metadata(Path(name).read_bytes(), name)
    return version, None


@dataclass(frozen=True)
class UsableRows:
    """The valid rows of a source. Each is parsed on access, as `messages`, so that its images are not copied.

    Args:
        source: All the rows.
        indices: The index in `source` of each valid row.
        sizes: The size of each valid row.
    """

    source: Rows
    indices: list[int]
    sizes: list[RowSize]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Conversation]:
        return {"messages": self.get_example(index).messages}

    def get_example(self, index: int) -> Example:
        return self.source.parser.parse(self.source.rows[self.indices[index]], unlabelled=True)


def as_dataset(sources: list[UsableRows]) -> datasets.Dataset:
    """Return the rows of all `sources` as one dataset of `messages`."""
    positions = [(number, index) for number, source in enumerate(sources) for index in range(len(source))]
    return datasets.Dataset.from_dict({"position": positions}).with_transform(_RowLookup(sources))


@dataclass(frozen=True)
class _RowLookup:
    sources: list[UsableRows]

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[Conversation]]:
        return {"messages": [self.sources[number][index]["messages"] for number, index in batch["position"]]}


def screened_dataset(
    source: Rows, processor: ProcessorMixin, max_length: int, max_bad_share: float
) -> datasets.Dataset:
    """Validate `source` for a model.

    Args:
        source: The result of `open_rows`.
        processor: The model's processor.
        max_length: The most tokens of a usable row.
        max_bad_share: The fraction of rows that may be skipped.

    Returns:
        The usable rows, as a dataset of `messages`.
    """
    return as_dataset([RowValidator(RowReader(processor), max_length, max_bad_share).select_usable(source)])
