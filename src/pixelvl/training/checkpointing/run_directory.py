"""A run's output directory, from which the same command resumes. It works with any `TrainingArguments`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainingArguments

from pixelvl.outputs import LOCK_FILE_NAME, convert_disk_full_errors, lock_output_directory, require_unused
from pixelvl.training.checkpointing.resuming import (
    TRAINER_STATE_NAME,
    find_defect,
    find_latest_valid_checkpoint,
    list_checkpoints,
    require_resumable,
)
from pixelvl.training.checkpointing.run_record import (
    RUN_RECORD_NAME,
    RunRecord,
    read_run_record,
    require_unchanged_inputs,
)
from pixelvl_core.errors import InputError
from pixelvl_core.run_directories import TEMPORARY_PREFIX, require_same_settings

METRICS_NAME = "metrics.jsonl"
PLOT_NAME = "losses.png"
HELD_OUT_NAME = "held_out.jsonl"
SAMPLE_ANSWERS_NAME = "sample_answers.jsonl"
CODEBOOK_DIRECTORY_NAME = "codebook"
TEMPORARY_CHECKPOINT_NAME = f"{TEMPORARY_PREFIX}checkpoint"


def require_available_run_directory(args: TrainingArguments) -> None:
    """Raise `InputError` if a run would overwrite other work.

    Args:
        args: Its `output_dir` must be unused, contain an unfinished run, or contain `resume_from_checkpoint` and no
            finished model.
    """
    directory, checkpoint = Path(args.output_dir), args.resume_from_checkpoint
    is_checkpoint = (directory / TRAINER_STATE_NAME).exists()  # a checkpoint has a copy of the run record
    if (directory / RUN_RECORD_NAME).is_file() and not is_checkpoint:
        return
    if not (checkpoint and Path(checkpoint).resolve().parent == directory.resolve()):
        require_unused(directory)
    elif any(directory.glob("*model*.safetensors")):
        raise InputError(
            f"{str(directory)!r} contains a finished model, which this run would replace. Pass another --output_dir."
        )


@contextmanager
def lock_run_directory(
    args: TrainingArguments, record: RunRecord, *, allow_changed_data: bool = False
) -> Iterator[str | None]:
    """Lock `args.output_dir`, and mark it as an unfinished run until the block succeeds. Every rank must enter.

    If the block fails before the first checkpoint, the run's files are deleted.

    Args:
        args: The trainer's arguments.
        record: The result of `build_run_record`.
        allow_changed_data: Resume from `args.resume_from_checkpoint` even if the contents of a source have changed.

    Yields:
        The checkpoint to resume from, or None.
    """
    directory, distributed_state = Path(args.output_dir), args.distributed_state
    with convert_disk_full_errors(directory), lock_output_directory(directory, distributed_state) as save_record:
        checkpoint = _select_checkpoint(directory, record, args.resume_from_checkpoint, allow_changed_data)
        if checkpoint is not None:
            require_resumable(Path(checkpoint))
        elif distributed_state.is_main_process and read_run_record(directory):  # killed before its first checkpoint
            shutil.rmtree(directory / CODEBOOK_DIRECTORY_NAME, ignore_errors=True)
        save_record(directory / RUN_RECORD_NAME, record)
        try:
            yield checkpoint
        except BaseException:
            if distributed_state.is_main_process and not any(directory.glob("checkpoint-*")):
                _delete_run_files(directory)
            raise
        if distributed_state.is_main_process:
            (directory / RUN_RECORD_NAME).unlink()


def _delete_run_files(directory: Path) -> None:
    for name in (TEMPORARY_CHECKPOINT_NAME, CODEBOOK_DIRECTORY_NAME):
        shutil.rmtree(directory / name, ignore_errors=True)
    for name in (METRICS_NAME, PLOT_NAME, HELD_OUT_NAME, SAMPLE_ANSWERS_NAME):
        (directory / name).unlink(missing_ok=True)
    # If other files remain, the record lets the same command use the directory again.
    if {path.name for path in directory.iterdir()} <= {RUN_RECORD_NAME, LOCK_FILE_NAME}:
        (directory / RUN_RECORD_NAME).unlink()


def _select_checkpoint(
    directory: Path, record: RunRecord, requested_checkpoint: str | None, allow_changed_data: bool
) -> str | None:
    """Prefer the latest checkpoint with an equal record, then the requested one. Refuse any other run's."""
    checkpoints = list_checkpoints(directory)
    if matches := [checkpoint for checkpoint in checkpoints if _read_checkpoint_record(checkpoint) == record]:
        return str(find_latest_valid_checkpoint(matches))
    if requested_checkpoint is not None:
        require_unchanged_inputs(requested_checkpoint, record, allow_changed_data=allow_changed_data)
        return requested_checkpoint
    if recorded_checkpoints := [checkpoint for checkpoint in checkpoints if read_run_record(checkpoint)]:
        latest = recorded_checkpoints[-1]
        require_unchanged_inputs(str(latest), record)
        hint = f"To change that, add --resume_from_checkpoint {latest}."
        require_same_settings(directory, read_run_record(latest), record, hint)
    return None


def _read_checkpoint_record(checkpoint: Path) -> RunRecord:
    """Return the checkpoint's record. A damaged checkpoint without a readable one gets its run directory's."""
    if record := read_run_record(checkpoint):
        return record
    return read_run_record(checkpoint.parent) if find_defect(checkpoint) else {}
