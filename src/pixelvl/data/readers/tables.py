"""Reads one data file by its suffix, or several as shards."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pixelvl.data.columns import Columns
from pixelvl.data.files import DATA_SUFFIXES
from pixelvl.data.media import MediaFinder
from pixelvl.data.readers.box_tables import convert_class_columns
from pixelvl.data.readers.csv_files import read_csv
from pixelvl.data.readers.hf_datasets import load_split, read_dataset
from pixelvl.data.readers.json_files import read_json
from pixelvl.data.readers.webdataset import read_shards
from pixelvl.data.rows import LazyRows, Rows, compute_fingerprint, translate_open_errors
from pixelvl.data.splits import choose_split, get_split_in_name
from pixelvl_core.errors import InputError


def read_table(path: Path, columns: Columns) -> Rows:
    suffix, finder = path.suffix.lower(), MediaFinder((path.parent,))
    if suffix in (".jsonl", ".json"):
        return read_json(path, columns)
    if suffix in (".csv", ".tsv"):
        rows = read_csv(path, columns)
        return convert_class_columns(rows) if path.name == "_classes.csv" else rows
    if suffix == ".tar":
        return read_shards([path], str(path), finder)
    if suffix == ".parquet":
        with translate_open_errors(path):
            return read_dataset(load_split(str(path), (), None)[0], str(path), finder)
    raise InputError(f"Cannot tell the format of {str(path)!r}. Use one of: {', '.join(DATA_SUFFIXES)}.")


def read_table_shards(
    root: Path, files: list[Path], splits: Sequence[str], columns: Columns
) -> tuple[Rows, str | None]:
    """Concatenate the files of a split, and also return its name. A file whose path names no split is `train`."""
    file_splits = [get_split_in_name(str(file.relative_to(root))) for file in files]
    split = None
    if any(file_splits):
        split = choose_split({name or "train" for name in file_splits}, splits, root)
        files = [file for file, name in zip(files, file_splits, strict=True) if (name or "train") == split]
    shards = [read_table(file, columns) for file in files]
    finder = MediaFinder(tuple(dict.fromkeys((*(path for shard in shards for path in shard.finder.directories), root))))
    if len(shards) == 1:
        return replace(shards[0], finder=finder), split
    if len({file.parent for file in files}) > 1:  # equal relative paths could name different images
        raise InputError(f"{str(root)!r} has data files in several directories. Pass each directory as a source.")
    positions = [(number, index) for number, shard in enumerate(shards) for index in range(len(shard.rows))]
    locations = [f"{files[number].name}, {shards[number].get_location(index)}" for number, index in positions]
    fingerprint = compute_fingerprint([shard.fingerprint for shard in shards])
    rows = LazyRows(positions, partial(_get_shard_row, shards))
    return Rows(rows, str(root), finder, locations, fingerprint, notes=(f"Format: {len(files):,} shards",)), split


def _get_shard_row(shards: list[Rows], position: tuple[int, int]) -> Any:
    return shards[position[0]].rows[position[1]]
