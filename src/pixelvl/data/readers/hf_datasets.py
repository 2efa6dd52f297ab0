"""Reads Parquet files, saved datasets and Hub datasets through `datasets`."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from pixelvl.data.columns import normalize_name
from pixelvl.data.files import is_saved_dataset
from pixelvl.data.media import MediaFinder
from pixelvl.data.readers.webdataset import merge_json_member
from pixelvl.data.rows import LazyRows, Rows
from pixelvl.data.schemas import FIELD_NAMES
from pixelvl.data.splits import choose_split

_CONVERTED_FEATURES = re.compile("ClassLabel|float32")


def load_split(
    name: str, splits: Sequence[str], subset: str | None, *, streaming: bool = False
) -> tuple[Any, str | None]:
    """Return a `Dataset` or an `IterableDataset`, and the name of its split if the source has named splits."""
    path = Path(name)
    if path.is_file() and streaming:
        return datasets.load_dataset("parquet", data_files=glob.escape(name), split="train", streaming=True), None
    if path.is_file():
        return datasets.Dataset.from_parquet(glob.escape(name)), None
    if is_saved_dataset(path):
        loaded = datasets.load_from_disk(name)
    else:
        loaded = datasets.load_dataset(name, subset, streaming=streaming)
    return select_split(loaded, name, splits) if isinstance(loaded, dict) else (loaded, None)


def select_split(by_split: dict[str, Any], name: str, splits: Sequence[str]) -> tuple[Any, str | None]:
    """Return the value of the first of `splits` in `by_split`, and that split if it is a named one."""
    if len(by_split) == 1:
        ((split, value),) = by_split.items()
        # `datasets` calls a directory's files `train` unless their names give a split.
        path = Path(name)
        is_unnamed = split == "train" and path.is_dir() and not any((*path.glob("train*"), *path.glob("*/train[-_.]*")))
        has_split_column = "split" in map(normalize_name, getattr(value, "features", None) or ())
        if is_unnamed or (has_split_column and split not in splits):
            return value, None
    split = choose_split([str(split) for split in by_split], splits, name)
    return by_split[split], split


def read_dataset(dataset: datasets.Dataset, name: str, finder: MediaFinder) -> Rows:
    """A transform may return new rows on each access, so such a dataset has no fingerprint."""
    has_transform = dataset.format["type"] == "custom"
    fingerprint = None if has_transform else getattr(dataset, "_fingerprint", None)
    versions = [os.path.getmtime(file["filename"]) for file in dataset.cache_files]
    column_names = set(map(normalize_name, dataset.column_names))
    rows = LazyRows(disable_decoding(dataset), build_row_converter(dataset.features), column_names.__contains__)
    classes = get_class_names(dataset.features)
    return Rows(rows, name, finder, fingerprint=fingerprint and f"{fingerprint} {versions}", classes=classes)


def get_class_names(features: datasets.Features | None) -> tuple[str, ...]:
    for name, feature in (features or {}).items():
        item_feature = getattr(feature, "feature", feature)
        if normalize_name(name) in FIELD_NAMES["label"] and isinstance(item_feature, datasets.ClassLabel):
            return tuple(item_feature.names)
    return ()


def disable_decoding(dataset: Any) -> Any:
    """Keep media as paths and bytes, so that a damaged file is reported as a bad row."""
    if isinstance(dataset, datasets.IterableDataset):
        return dataset.decode(False) if dataset.features else dataset
    for column, feature in dataset.features.items():
        item_feature = getattr(feature, "feature", feature)
        if isinstance(item_feature, datasets.Image | datasets.Video | datasets.Audio):
            undecoded = type(item_feature)(decode=False)
            dataset = dataset.cast_column(column, undecoded if item_feature is feature else datasets.List(undecoded))
    return dataset


def build_row_converter(features: datasets.Features | None) -> Callable[[Any], Any]:
    """Return a function that gives a row the values that it would have in a JSONL file."""
    converted = {
        name: feature for name, feature in (features or {}).items() if _CONVERTED_FEATURES.search(repr(feature))
    }
    return partial(_convert_row, converted)


def _convert_row(features: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    row = row | {name: _convert_value(row[name], feature) for name, feature in features.items() if name in row}
    if "__key__" not in row:
        return row
    if isinstance(row.get("txt"), str):  # a WebDataset on the Hub
        row["txt"] = row["txt"].removeprefix("\ufeff").strip()
    return merge_json_member(row)


def _convert_value(value: Any, feature: Any) -> Any:
    """Return a class as its name, and a float32 in its shortest form: 0.1, not 0.10000000149."""
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return None if value < 0 else feature.int2str(value)
    if isinstance(feature, dict) and isinstance(value, dict):
        return {name: _convert_value(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_value(item, getattr(feature, "feature", None)) for item in value]
    is_float32 = isinstance(value, float) and getattr(feature, "dtype", None) == "float32"
    return float(str(np.float32(value))) if is_float32 else value
