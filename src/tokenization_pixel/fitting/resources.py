"""A fit's resource limits, and checks that they suffice. The limits do not affect the result."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from pixelvl_core.errors import InputError, require_positive
from pixelvl_core.media.patches import PATCH_DIMENSION
from pixelvl_core.run_directories import lock_directory
from tokenization_pixel.fitting.ranks import Ranks
from tokenization_pixel.fitting.settings import FitSettings
from tokenization_pixel.fitting.storage import Storage

GB = 10**9
_BYTES_PER_CODEWORD = 10 * PATCH_DIMENSION  # the cluster sums and a few uint8 copies
_METADATA_BYTES_PER_PATCH = 150  # its index, cluster and distance, and the buffers that sort them
_LOCK_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class Resources:
    """The hardware that a fit uses.

    Args:
        device: "cpu" or "cuda", optionally with an index.
        memory_gb: Each process's main-memory budget for images and patches. The excess is spilled to disk.
        workers: The number of processes that decode images.
        work_dir: The directory for spilled data, and for a checkpoint after each round from which the same fit resumes.
        distributed: Whether to shard the fit across torch's default process group. Every process must call the fit.
    """

    device: str | torch.device = "cpu"
    memory_gb: float = 4.0
    workers: int = field(default_factory=lambda: min(16, torch.get_num_threads()))
    work_dir: str | os.PathLike[str] | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        require_positive("memory_gb", self.memory_gb, integer=False)
        if self.workers != 0:
            require_positive("workers", self.workers)
        if not re.fullmatch(r"(cpu|cuda)(:\d+)?", str(self.device)):
            raise InputError(f"device is {str(self.device)!r}. Use cpu or cuda.")
        if str(self.device).startswith("cuda") and not torch.cuda.is_available():
            raise InputError(f"device is {str(self.device)!r}, but CUDA is not available. Use cpu.")
        if self.distributed and not torch.distributed.is_initialized():
            raise InputError("A distributed fit needs a process group. Call `torch.distributed.init_process_group`.")

    def get_ranks(self) -> Ranks:
        device = torch.device(self.device)
        return Ranks.from_process_group(device) if self.distributed else Ranks(device)

    @contextmanager
    def open_storage(self, codebook_size: int, settings: FitSettings) -> Iterator[Storage]:
        """Yield a `Storage` limited by `memory_gb`, and by the memory that is free once the centres are allocated."""
        metadata_bytes = _METADATA_BYTES_PER_PATCH * _get_max_batch_size(settings)
        available_bytes = 0.8 * get_free_memory() - _BYTES_PER_CODEWORD * codebook_size
        budget_bytes = min(self.memory_gb * GB, available_bytes) - metadata_bytes
        with self._create_spill_directory() as directory:
            yield Storage(max(0, int(budget_bytes)), directory)

    def require_memory(self, codebook_size: int, settings: FitSettings) -> None:
        """Raise `InputError` if the data that cannot be spilled exceeds the free memory of `device`."""
        patch_count = _get_max_batch_size(settings)
        required_bytes = _BYTES_PER_CODEWORD * codebook_size + _METADATA_BYTES_PER_PATCH * patch_count
        device = torch.device(self.device)
        free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else get_free_memory()
        if required_bytes > free_bytes:
            raise InputError(
                f"{codebook_size:,} codewords fitted on {patch_count:,} patches at a time need "
                f"{required_bytes / GB:,.1f} GB of {device.type.upper()} memory, but {free_bytes / GB:,.1f} GB are "
                "free. Lower size, first_batch, sample_size or cache_size."
            )

    def require_disk(self, settings: FitSettings, storage: Storage) -> None:
        """Raise `InputError` if the patches that this machine would spill exceed the free disk space."""
        patch_count = max(settings.first_batch, settings.sample_size + settings.cache_size)
        bytes_per_patch = PATCH_DIMENSION + 2 * (settings.components + 1)  # uint8 pixels and an int16 point
        spilled_bytes_per_process = patch_count * bytes_per_patch / self.get_ranks().count - storage.free_bytes
        required_bytes = spilled_bytes_per_process * _get_local_world_size()
        free_bytes = shutil.disk_usage(storage.directory).free
        if required_bytes > free_bytes:
            raise InputError(
                f"{patch_count:,} patches need {required_bytes / GB:,.1f} GB of disk, but "
                f"{str(storage.directory.parent)!r} has {free_bytes / GB:,.1f} GB free. "
                "Lower first_batch and cache_size, or write to a larger disk."
            )

    @contextmanager
    def _create_spill_directory(self) -> Iterator[Path]:
        if self.work_dir is None:
            with TemporaryDirectory(prefix="pixelvl-") as name:
                yield Path(name)
            return
        directory = Path(self.work_dir, f"patches-{self.get_ranks().index}")
        directory.parent.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory.with_suffix(".lock"), directory.parent, timeout=_LOCK_TIMEOUT_SECONDS):
            shutil.rmtree(directory, ignore_errors=True)  # a killed fit leaves its files behind
            directory.mkdir()
            try:
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)


def get_free_memory() -> int:
    """Return the free main memory per local process, in bytes, within the container's cgroup limit."""
    free_bytes = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # the file is missing, or contains "max"
        cgroup_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free_bytes = min(free_bytes, cgroup_limit - psutil.Process().memory_info().rss)
    return free_bytes // _get_local_world_size()


def _get_max_batch_size(settings: FitSettings) -> int:
    return max(settings.first_batch, settings.sample_size, settings.cache_size)


def _get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
