"""Reads local WebDataset shards. `datasets` would force every sample into the fields and types of the first ones."""

import json
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from pixelvl.data.cells import get_media_type
from pixelvl.data.media import MediaFinder
from pixelvl.data.readers.json_files import decode_json
from pixelvl.data.rows import LazyRows, Rows, compute_fingerprint, translate_open_errors
from pixelvl_core.errors import InputError

# The shard's path, the sample's key, and JSON of each member's offset and size by its extension.
SampleIndex = dict[str, str]

_MEMBER_NAME = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<extension>[^/]+)")


def read_shards(shards: list[Path], name: str, finder: MediaFinder) -> Rows:
    samples = list(_index_samples([str(shard) for shard in shards]))
    versions = [(str(shard.absolute()), shard.stat().st_mtime_ns, shard.stat().st_size) for shard in shards]
    rows = LazyRows(samples, load_sample, partial(_may_have_field, samples))
    return Rows(rows, name, finder, fingerprint=compute_fingerprint(versions))


def stream_shards(shards: list[Path]) -> datasets.IterableDataset:
    """Return a stream of the arguments of `load_sample`, which has one shard for each file."""
    return datasets.IterableDataset.from_generator(_index_samples, gen_kwargs={"shards": [*map(str, shards)]})


def load_sample(sample: SampleIndex) -> dict[str, Any]:
    """Return a field for each member, and for each field of its `json` member."""
    row: dict[str, Any] = {}
    for extension, content in _read_members(sample):
        suffix = extension.rpartition(".")[2]
        if get_media_type(f".{suffix}"):
            row[extension] = {"bytes": content, "path": f"{sample['key']}.{extension}"}
        elif suffix in ("json", "txt", "text", "cls"):
            try:
                text = content.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise InputError(f"The member .{extension} is not UTF-8 text. Save it as UTF-8.") from error
            row[extension] = decode_json(text) if suffix == "json" else text.strip()
        else:
            row[extension] = content
    if isinstance(row.get("json"), InputError):
        raise row["json"]
    return merge_json_member(row | {"__key__": sample["key"], "__url__": sample["shard"]})


def merge_json_member(row: dict[str, Any]) -> dict[str, Any]:
    """img2dataset repeats the caption in `json`. The `txt` member takes precedence."""
    if not isinstance(row.get("json"), dict):
        return row
    members = {name: value for name, value in row.items() if name != "json"}
    overruled_names = ("caption", "captions", "text", "txt") if row.get("txt") else ()
    return members | {name: value for name, value in row["json"].items() if name not in overruled_names}


def _index_samples(shards: list[str]) -> Iterator[SampleIndex]:
    """A sample is a run of members whose names are equal up to the first dot."""
    for shard in shards:
        key, members = "", dict[str, tuple[int, int]]()
        with translate_open_errors(shard), tarfile.open(shard, "r:") as archive:
            for member in archive:
                match = _MEMBER_NAME.fullmatch(member.name)
                if not (match and member.isfile()) or Path(member.name).name.startswith((".", "__")):
                    continue
                if members and match["key"] != key:
                    yield {"shard": shard, "key": key, "members": json.dumps(members)}
                    members = {}
                key = match["key"]
                members[match["extension"].lower()] = (member.offset_data, member.size)
        if members:
            yield {"shard": shard, "key": key, "members": json.dumps(members)}


def _read_members(sample: SampleIndex, only_extension: str | None = None) -> Iterator[tuple[str, bytes]]:
    with open(sample["shard"], "rb") as shard:
        for extension, (offset, size) in json.loads(sample["members"]).items():
            if only_extension in (None, extension):
                shard.seek(offset)
                yield extension, shard.read(size)


def _may_have_field(samples: list[SampleIndex], name: str) -> bool:
    first_word = name.strip("_").partition("_")[0]
    contents = (content for sample in samples for _, content in _read_members(sample, "json"))
    return not first_word.isascii() or any(first_word.encode() in content.lower() for content in contents)
