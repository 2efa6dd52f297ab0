"""The images of any source: a directory, a dataset, a stream, or the chat data that the trainers read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from pixelvl.data.columns import ColumnOption, Columns
from pixelvl.data.files import find_images, is_image_source
from pixelvl.data.rows import Rows
from pixelvl.data.sources import ReadOptions, Source, read_source, require_columns
from pixelvl.data.streams import StreamedRows
from pixelvl_core.errors import InputError
from tokenization_pixel.fitting.images.decoding import ImageIterable, LocatedImage
from tokenization_pixel.fitting.settings import require_seed

_MAX_STREAM_ROWS_WITHOUT_IMAGE = 10_000


def open_images(
    source: Source,
    *,
    split: str | None = None,
    subset: str | None = None,
    column: str | None = None,
    columns: ColumnOption = None,
    streaming: bool = False,
    seed: int = 0,
) -> ImageIterable:
    """Open the images of `source`.

    Args:
        source: A directory, a data file, a Hub dataset's id, or a dataset.
        split: The split to read. The default is `train`.
        subset: The name of a dataset's configuration.
        column: The column of images.
        columns: Roles for columns, as `ROLE=NAME` strings or a dictionary.
        streaming: Whether to read only the rows that are needed.
        seed: The seed of the rows' order.

    Returns:
        A directory's list of files, or an iterator over the rows' distinct images in a random order.
    """
    require_seed(seed)
    if not isinstance(source, str | os.PathLike | datasets.Dataset | datasets.IterableDataset):
        raise InputError(f"The source is a {type(source).__name__}. Pass a path or a dataset, or use `fit_codebook`.")
    if isinstance(source, str | os.PathLike) and is_image_source(source):
        files = find_images(source)
        if split or subset or column or columns:
            raise InputError(
                f"{os.fspath(source)!r} holds image files, with no split, subset or column. Drop that option."
            )
        return files
    # Only images are used, so the meaning of an empty image cell is irrelevant.
    mapping = Columns.parse(columns).by_role | {"empty_image": ("text",)} | ({"image": (column,)} if column else {})
    rows = read_source(source, (split or "train",), subset, ReadOptions(columns=mapping), streaming=streaming)
    require_columns([rows], mapping)
    return _iterate_images(rows, seed)


def _iterate_images(rows: Rows | StreamedRows, seed: int) -> Iterator[LocatedImage]:
    parser, seen_hashes = rows.parser, set[int]()
    column_names: dict[str, Any] = {}
    for number, (location, row) in enumerate(rows.iterate_shuffled(seed), 1):
        try:
            images = [rows.finder.locate(image) for image in parser.find_media(row)]
        except InputError as error:
            images = [error]
        for index, image in enumerate(images):
            identity = os.path.abspath(image) if isinstance(image, Path) else image
            image_hash = hash(identity if isinstance(identity, str | bytes) else (number, index))
            if image_hash not in seen_hashes:
                seen_hashes.add(image_hash)
                yield LocatedImage(image, location)
        if not seen_hashes:
            column_names |= dict.fromkeys(row)
            if isinstance(rows, StreamedRows) and number == _MAX_STREAM_ROWS_WITHOUT_IMAGE:
                break
    if not seen_hashes:
        qualifier = "".join(f" in the column {name!r}" for name in rows.columns.by_role.get("image", ()))
        raise InputError(
            f"No row has an image{qualifier}. Name their column with --column, of: {', '.join(column_names)}."
        )
