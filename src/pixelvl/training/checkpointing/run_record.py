"""The run record, `unfinished_run.json`: the values that a run must share with a checkpoint to resume from it."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from pixelvl.data.row_sizes import RowSize
from pixelvl.models.serialization.fingerprints import compute_sampled_fingerprint
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl_core.errors import InputError
from pixelvl_core.storage.formats import read_json

RunRecord = dict[str, Any]

RUN_RECORD_NAME = "unfinished_run.json"
_WEIGHTS_KEY = "weights' fingerprint"
_TEXT_KEY = "checksum of the text"
_MEDIA_KEY = "checksum of the images and videos"
_ROW_ORDER_KEYS = ("data", _TEXT_KEY, "seed", "data_seed", "pack_length", "columns", "max_length")
# The updates do not depend on these options, so they may change when a run resumes.
_RESUME_MUTABLE_PREFIXES = (
    *("per_device_", "gradient_accumulation_", "activation_checkpointing", "dataloader_num_workers", "tower_cache_"),
    *("logging_", "save_", "eval_", "gradient_angle_", "report_to", "run_name", "disable_tqdm"),
    *("hub_", "max_bad_share", "allow_changed_data", "dataset_num_proc"),
)


def build_run_record(
    settings: Mapping[str, Any],
    args: TrainingArguments,
    location: ModelLocation,
    *,
    processor_fingerprint: str,
    row_sizes: Sequence[Sequence[RowSize]],
    streaming: bool = False,
) -> RunRecord:
    """Build the record of a run.

    Args:
        settings: The options that the recipe or the user set, `model`, and `data`, which lists the sources' names.
        args: The trainer's arguments.
        location: The model that the run starts from.
        processor_fingerprint: The fingerprint of the processor.
        row_sizes: For each source, the sizes of its rows or of a fixed sample. They contain the rows' checksums.
        streaming: Whether the sources are streamed. Their file sizes and the world size are then recorded too.

    Returns:
        The record, as it is after a JSON round trip.
    """
    record = {
        name: value
        for name, value in settings.items()
        if name == "eval_fraction" or not name.startswith(_RESUME_MUTABLE_PREFIXES)
    }
    streamed_files = [source for source in settings["data"] if streaming and os.path.isfile(source)]
    record |= {
        "resume_from_checkpoint": args.resume_from_checkpoint,
        _WEIGHTS_KEY: compute_sampled_fingerprint(location),
        _TEXT_KEY: [_combine_checksums(size.text_checksum for size in sizes) for sizes in row_sizes],
        _MEDIA_KEY: [_combine_checksums(size.media_checksum for size in sizes) for sizes in row_sizes],
        "processor's fingerprint": processor_fingerprint,
        "data's size in bytes": [os.path.getsize(file) for file in streamed_files],
    }
    if streaming:
        record["number of ranks"] = args.world_size
    rank_batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    record["batch over all ranks"] = rank_batch_size * args.world_size
    return json.loads(json.dumps(record, default=str))


def read_run_record(directory: Path) -> RunRecord:
    """Return the record of a run directory or a checkpoint, or `{}` if it is missing or unreadable."""
    with suppress(OSError, ValueError):
        return read_json(directory / RUN_RECORD_NAME)
    return {}


def copy_run_record(directory: Path, checkpoint: Path) -> None:
    """Copy the run directory's record into `checkpoint`. A trainer that is used without `train` has none."""
    with suppress(FileNotFoundError):
        shutil.copyfile(directory / RUN_RECORD_NAME, checkpoint / RUN_RECORD_NAME)


def has_same_row_order(directory: Path, checkpoint: Path) -> bool:
    """Whether the run in `directory` reads the same rows in the same order as the run that saved `checkpoint`."""
    current_record, saved_record = read_run_record(directory), read_run_record(checkpoint)
    return all(current_record.get(key) == saved_record.get(key) for key in _ROW_ORDER_KEYS)


def require_unchanged_inputs(checkpoint: str, record: RunRecord, *, allow_changed_data: bool = False) -> None:
    """Raise `InputError` if the base weights, or the contents of the same sources, differ from the checkpoint's.

    Args:
        checkpoint: The checkpoint to resume from.
        record: The current run's record. It may have other options and other sources than the checkpoint's.
        allow_changed_data: Do not compare the contents of the sources.
    """
    saved_record = read_run_record(Path(checkpoint))
    starts_from_checkpoint = Path(record["model"]) == Path(checkpoint).absolute()
    if not starts_from_checkpoint and saved_record.get(_WEIGHTS_KEY, record[_WEIGHTS_KEY]) != record[_WEIGHTS_KEY]:
        raise InputError(
            f"The weights of {record['model']!r} have changed since {checkpoint!r} was saved, or are another model's. "
            "Pass the --model that the run started from, or start a new run in another directory."
        )
    if allow_changed_data or saved_record.get("data") != record["data"]:
        return
    for key in (_TEXT_KEY, _MEDIA_KEY):
        saved_checksums: Any = saved_record.get(key, record[key])
        for source, saved_checksum, checksum in zip(record["data"], saved_checksums, record[key], strict=True):
            if saved_checksum != checksum:
                raise InputError(
                    f"The {key} of {source!r} has changed since {checkpoint!r} was saved. Restore the data, or add "
                    f"--resume_from_checkpoint {checkpoint} --allow_changed_data."
                )


def _combine_checksums(checksums: Iterable[int]) -> int:
    return zlib.crc32(repr(list(checksums)).encode())
