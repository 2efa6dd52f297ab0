"""Holds out a fraction of the rows, so that no image is in both parts."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pixelvl.data.examples import Detections, Preference
from pixelvl.data.screening import UsableRows
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import load_image


def split_by_image(
    sources: Sequence[UsableRows], fraction: float, seed: int
) -> tuple[list[UsableRows], list[UsableRows]]:
    """Return each source's training rows, and each source's held-out rows.

    Rows stay together if they share an image, by its content and in any source. Text-only rows are grouped by text.
    """
    sizes = [size for source in sources for size in source.sizes]
    # A bipartite graph of rows and checksums. Text checksums are negated, to keep them distinct from media checksums.
    edges = [
        (index, checksum)
        for index, size in enumerate(sizes)
        for checksum in size.checksums or [-1 - size.text_checksum]
    ]
    row_nodes, checksums = np.array(edges).T
    checksum_nodes = len(sizes) + np.unique(checksums, return_inverse=True)[1]
    graph = coo_array((np.ones(len(edges), bool), (row_nodes, checksum_nodes)), shape=(checksum_nodes.max() + 1,) * 2)
    groups = connected_components(graph, directed=False)[1][: len(sizes)]
    group_sizes, remaining_count, held_out_groups = np.bincount(groups), max(1, round(fraction * len(sizes))), []
    for group in np.random.default_rng(seed).permutation(len(group_sizes)).tolist():
        if group_sizes[group] <= remaining_count:
            held_out_groups.append(group)
            remaining_count -= group_sizes[group]
    is_held_out = np.isin(groups, held_out_groups or [group_sizes.argmin()])
    training_rows, held_out_rows = [], []
    masks = np.split(is_held_out, np.cumsum([len(source) for source in sources])[:-1])
    for source, mask in zip(sources, masks, strict=True):
        if mask.all():
            raise InputError(
                f"eval_fraction would hold out all of {source.source.name}, which has too few different images. "
                "Give --eval_data instead."
            )
        training_rows.append(_select_rows(source, ~mask))
        held_out_rows.append(_select_rows(source, mask))
    return training_rows, held_out_rows


def write_held_out(file: Path, sources: Sequence[UsableRows]) -> None:
    """Write rows that `eval` and `--eval_data` read. Each one's `source` is its location in the original source."""
    with file.open("w", encoding="utf-8") as stream:
        for rows in sources:
            for index, source_index in enumerate(rows.indices):
                example = rows.get_example(index)
                row = {"source": rows.source.format_location(source_index), "messages": example.messages}
                row |= {"category": example.category, "answers": example.references}
                if isinstance(example.annotation, Preference):
                    row["rejected"] = example.annotation.rejected
                if isinstance(example.annotation, Detections):
                    objects = example.annotation.objects
                    row["detections"] = [
                        {"label": label, "relative_box": box, "is_crowd": is_crowd} for label, box, is_crowd in objects
                    ]
                stream.write(json.dumps(row, default=_serialize_media) + "\n")


def _select_rows(rows: UsableRows, mask: np.ndarray) -> UsableRows:
    selected = np.flatnonzero(mask).tolist()
    return replace(rows, indices=[rows.indices[i] for i in selected], sizes=[rows.sizes[i] for i in selected])


def _serialize_media(item: Any) -> str:
    if isinstance(item, Image.Image):
        buffer = io.BytesIO()
        load_image(item).save(buffer, "png")
        item = buffer.getvalue()
    if isinstance(item, bytes):
        return f"data:;base64,{base64.b64encode(item).decode()}"
    return str(item.absolute() if isinstance(item, Path) else item)
