"""Opens a file, a directory or a Hub dataset as rows or as a stream."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import datasets

from pixelvl.data.columns import ColumnOption, Columns, normalize_name
from pixelvl.data.files import DATA_SUFFIXES, find_files, is_saved_dataset
from pixelvl.data.media import MediaFinder
from pixelvl.data.readers import hf_datasets, webdataset
from pixelvl.data.readers.box_tables import group_box_rows
from pixelvl.data.readers.directories import read_directory, read_media_directory
from pixelvl.data.readers.tables import read_table
from pixelvl.data.readers.yolo import read_yolo_config
from pixelvl.data.rows import Rows, translate_open_errors
from pixelvl.data.schemas import get_schema
from pixelvl.data.splits import filter_by_split_column, get_row_split, get_split_column, require_no_named_split
from pixelvl.data.streams import StreamedRows
from pixelvl.data.unread_fields import UnreadFieldError
from pixelvl_core.errors import InputError

Source: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.IterableDataset | Sequence[Mapping[str, Any]]
_SourceRows = TypeVar("_SourceRows", Rows, StreamedRows)

_STREAM_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a source.

    Args:
        media_root: The directory in which relative media paths are resolved first.
        allow_urls: Whether to download media that rows name by URL.
        columns: `ROLE=NAME` strings, or a dictionary from roles to names.
        prompt: The question of a row that has none. It is appended to the last question of any other row.
        use_annotations: If False, a directory's class subdirectories and annotation files do not label its images.
    """

    media_root: str | None = None
    allow_urls: bool = False
    columns: ColumnOption = None
    prompt: str | None = None
    use_annotations: bool = True


_DEFAULT_OPTIONS = ReadOptions()


def open_rows(
    source: Source,
    splits: Sequence[str] = ("train",),
    subset: str | None = None,
    options: ReadOptions = _DEFAULT_OPTIONS,
) -> Rows:
    """Open `source` for indexed access.

    Args:
        source: A data file, a directory, a Hub id with an optional `:SUBSET`, a `Dataset`, or a list of rows.
        splits: A source that has splits, or a `split` column, gives the first of these that it has.
        subset: The name of a dataset's configuration.
        options: The user's options.

    Returns:
        The rows of the split.
    """
    rows = read_source(source, splits, subset, options)
    if not isinstance(rows, Rows):
        raise InputError("An IterableDataset cannot be indexed. Pass a Dataset, a file or a directory.")
    rows = group_box_rows(rows)
    _require_image_column(rows)
    return rows


def open_stream(
    source: Source,
    splits: Sequence[str] = ("train",),
    subset: str | None = None,
    options: ReadOptions = _DEFAULT_OPTIONS,
) -> Rows | StreamedRows:
    """Open `source` without downloading or converting it first.

    Args:
        source: As for `open_rows`, or an `IterableDataset`.
        splits: A source that has splits, or a `split` column, gives the first of these that it has.
        subset: The name of a dataset's configuration.
        options: The user's options.

    Returns:
        A stream, or `Rows` for a source that needs no download and no conversion.
    """
    rows = read_source(source, splits, subset, options, streaming=True)
    if isinstance(rows, Rows):
        rows = group_box_rows(rows)
    _require_image_column(rows)
    return rows


def open_media_directory(source: Source, options: ReadOptions) -> Rows | None:
    """Return a row for each image and video in a directory that has no table, or None for any other source."""
    rows = read_media_directory(Path(source)) if isinstance(source, str | os.PathLike) else None
    return rows and _apply_options(rows, options)


def read_source(
    source: Source, splits: Sequence[str], subset: str | None, options: ReadOptions, *, streaming: bool = False
) -> Rows | StreamedRows:
    """Return the rows of a split as they are stored, without validating their columns."""
    if isinstance(splits, str):
        splits = [splits]
    rows, selected_split = _read_storage(source, splits, subset, options, streaming)
    if isinstance(rows, Rows):
        return filter_by_split_column(_apply_options(rows, options), splits, selected_split)
    return _filter_stream(_apply_options(rows, options), splits, selected_split)


def require_columns(sources: Sequence[Rows | StreamedRows], columns: ColumnOption) -> None:
    """Raise `InputError` unless each name in `columns` is a field of some row. An ignored name need not be."""
    assignments = [(role, name) for role, names in Columns.parse(columns).assignments for name in names]
    # A reader that converts its rows has already applied the mapping, and replaces it.
    is_converted = any(source.columns.assignments != Columns.parse(columns).assignments for source in sources)
    roles_by_name = {name: role for role, name in assignments if role != "ignore" and not is_converted}
    field_names: dict[str, None] = {}
    for row in chain.from_iterable(map(_iterate_rows, sources)) if roles_by_name else ():
        field_names |= dict.fromkeys(map(normalize_name, row if isinstance(row, dict) else ()))
        if roles_by_name.keys() <= field_names.keys():
            return
    for name, role in roles_by_name.items():
        if name not in field_names:
            source_names = " or ".join(source.name for source in sources)
            available = ", ".join(field_name[:40] for field_name in list(field_names)[:30])
            raise InputError(f"--columns has {role}={name}, and {source_names} has no such field. It has: {available}.")


def _read_storage(
    source: Source, splits: Sequence[str], subset: str | None, options: ReadOptions, streaming: bool
) -> tuple[Rows | StreamedRows, str | None]:
    """Return the rows, and the name of their split if the storage has named splits."""
    if isinstance(source, datasets.Dataset | datasets.IterableDataset):
        return _wrap_dataset(source, "the dataset", MediaFinder()), None
    if not isinstance(source, str | os.PathLike):  # not converted, since Arrow would force one schema on all rows
        return Rows([dict(row) for row in source], "the list of rows", MediaFinder()), None
    name, subset = _parse_subset(os.fspath(source), subset)
    path, columns = Path(name), Columns.parse(options.columns)
    suffix, finder = path.suffix.lower(), MediaFinder((path.parent if path.is_file() else path,))
    if not path.exists() and suffix in DATA_SUFFIXES:
        raise InputError(f"{name!r} does not exist. Check the path.")
    if path.is_file() and suffix in (".yaml", ".yml"):
        return read_yolo_config(path, splits)
    if path.is_file() and not (streaming and suffix in (".parquet", ".tar")):
        return read_table(path, columns), None
    is_directory = path.is_dir() and not is_saved_dataset(path)
    if is_directory and (result := read_directory(path, splits, columns, options.use_annotations)):
        return result
    with translate_open_errors(name):
        if suffix == ".tar" and path.is_file():
            shards, split = [path], None
        elif is_directory and find_files(path, (".tar",)) and not find_files(path, (".parquet",)):
            data_files = datasets.load_dataset_builder(name, subset).config.data_files
            files, split = hf_datasets.select_split(data_files, name, splits)
            shards = [Path(file) for file in files]
        else:
            dataset, split = hf_datasets.load_split(name, splits, subset, streaming=streaming)
            return _wrap_dataset(dataset, name, finder), split
        if streaming:
            return StreamedRows(webdataset.stream_shards(shards), name, finder, webdataset.load_sample), split
        return webdataset.read_shards(shards, name, finder), split


def _parse_subset(source: str, subset: str | None) -> tuple[str, str | None]:
    name, _, suffix = source.rpartition(":")
    has_subset = len(name) > 1 and "/" not in suffix and not os.path.exists(source)  # one letter is a Windows drive
    return (name, suffix) if has_subset else (source, subset)


def _wrap_dataset(
    dataset: datasets.Dataset | datasets.IterableDataset, name: str, finder: MediaFinder
) -> Rows | StreamedRows:
    if isinstance(dataset, datasets.Dataset):
        return hf_datasets.read_dataset(dataset, name, finder)
    convert_row = hf_datasets.build_row_converter(dataset.features)
    classes = hf_datasets.get_class_names(dataset.features)
    return StreamedRows(hf_datasets.disable_decoding(dataset), name, finder, convert_row, classes=classes)


def _apply_options(rows: _SourceRows, options: ReadOptions) -> _SourceRows:
    if options.media_root is not None and not os.path.isdir(options.media_root):
        raise InputError(f"media_root {options.media_root!r} is not a directory. Check the path.")
    roots: list[Path] = [] if options.media_root is None else [Path(options.media_root)]
    finder = MediaFinder((*roots, *rows.finder.directories), options.allow_urls)
    return replace(rows, finder=finder, columns=Columns.parse(options.columns), prompt=options.prompt)


def _filter_stream(rows: StreamedRows, splits: Sequence[str], selected_split: str | None) -> StreamedRows:
    """A stream's splits are not known in advance, so it keeps the rows of all of `splits`."""
    column = get_split_column(rows.columns)
    sample_splits: set[str] = set()
    if column and (not rows.stream.features or column in map(normalize_name, rows.stream.features)):
        sample_splits = {split for row in _iterate_rows(rows) if (split := get_row_split(row, column))}
    if column is None or not sample_splits:
        if selected_split is None:
            require_no_named_split(rows.name, splits)
        return rows
    requested_splits = {split.lower() for split in splits}
    if selected_split not in (None, "train") and len(sample_splits) == 1:  # another spelling of the named split
        requested_splits |= sample_splits
    if len(requested_splits) > 1:  # held-out data falls back on `train` only if it has no splits
        requested_splits.discard("train")
    note = f"Split: the rows whose {column!r} is {' or '.join(sorted(requested_splits))}"
    return replace(rows, split_filter=(column, frozenset(requested_splits)), notes=(note,))


def _iterate_rows(rows: Rows | StreamedRows) -> Iterator[Any]:
    """Yield all indexed rows, or the first rows of a stream."""
    if isinstance(rows, Rows):
        yield from rows.rows
        return
    with translate_open_errors(rows.name):
        yield from map(rows.get_row, rows.stream.take(_STREAM_SAMPLE_ROWS))


def _require_image_column(rows: Rows | StreamedRows) -> None:
    """Refuse a table that has no media and an unread column, because that column may name each row's image."""
    if rows.columns.by_role.get("image") == ():
        return
    unread_names: dict[str, None] = {}
    for row in _iterate_rows(rows):
        with suppress(InputError):  # reported as a bad row
            schema = get_schema(row, rows.columns)
            if schema.media_columns:
                return
            unread_names |= dict.fromkeys(schema.unread)
    if not unread_names:
        return
    for row in _iterate_rows(rows):  # the media may be inside the messages
        with suppress(InputError, RecursionError):
            if rows.parser.find_media(row) or rows.parser.find_media(row, "video"):
                return
    require_columns([rows], rows.columns.by_role)  # a misspelled name is the more likely cause
    names = [name[:40] for name in unread_names][:20]
    raise UnreadFieldError(
        f"{rows.name} has no image column, and these columns are not read: {', '.join(names)}. If one names the image, "
        f"add --columns image=NAME. If the data is text only, add --columns image= or ignore={','.join(names)}."
    )
