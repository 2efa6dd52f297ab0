"""Caches the validation results of a source's usable rows, so that the next run validates only what has changed."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from huggingface_hub import cached_assets_path

from pixelvl.data.examples import FieldUsage
from pixelvl.data.row_sizes import ImageMetadata, RowSize
from pixelvl_core.run_directories import write_atomically

# Part of every cache key. Increment it whenever a row is read differently, or this file format changes.
READER_VERSION = 2
_MAX_CACHED_SOURCES = 32

FileVersion = tuple[int, int] | None  # the modification time and the size


def get_file_version(file: str) -> FileVersion:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


class CheckedRow(NamedTuple):
    size: RowSize
    files: list[str]  # of its media
    usage: FieldUsage


@dataclass
class CheckedRows:
    rows: dict[int, CheckedRow] = field(default_factory=dict)  # by index
    files: dict[str, tuple[FileVersion, ImageMetadata | None]] = field(default_factory=dict)

    @classmethod
    def load(cls, key: str) -> Self:
        """Load the cache, without the files that have changed and the rows that name them."""
        cache = cls()
        with suppress(OSError, ValueError):
            stored_rows, stored_files, stored_usages = json.loads(_get_cache_file(key).read_bytes())
            usages = [
                FieldUsage(schema, tuple(map(tuple, read)), tuple(unread)) for schema, read, unread in stored_usages
            ]
            unchanged_files = {}
            for file_index, (name, stored_version, metadata) in enumerate(stored_files):
                version = get_file_version(name)
                if version and list(version) == stored_version:
                    unchanged_files[file_index] = name
                    cache.files[name] = version, metadata and ImageMetadata(tuple(metadata[0]), metadata[1])
            for index, size, file_indices, usage_index in stored_rows:
                if all(file_index in unchanged_files for file_index in file_indices):
                    files = [unchanged_files[file_index] for file_index in file_indices]
                    cache.rows[index] = CheckedRow(RowSize.from_json(size), files, usages[usage_index])
        return cache

    def save(self, key: str) -> None:
        file_indices = {name: index for index, name in enumerate(self.files)}
        usage_indices = {usage: index for index, usage in enumerate({row.usage: None for row in self.rows.values()})}
        rows = [
            (index, size, [file_indices[name] for name in files], usage_indices[usage])
            for index, (size, files, usage) in self.rows.items()
        ]
        files = [(name, *entry) for name, entry in self.files.items()]
        with suppress(OSError):  # a cache that cannot be written only costs time
            cache_file = _get_cache_file(key)
            write_atomically(cache_file, json.dumps([rows, files, list(usage_indices)]).encode())
            for old_file in sorted(cache_file.parent.glob("*.json"), key=os.path.getmtime)[:-_MAX_CACHED_SOURCES]:
                old_file.unlink()


def _get_cache_file(key: str) -> Path:
    return cached_assets_path("pixelvl", "checked-rows") / f"{key}.json"
