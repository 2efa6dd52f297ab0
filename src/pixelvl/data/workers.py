"""Maps a function over many items, on all cores of all ranks."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import distributed

from pixelvl_core.progress_bars import create_progress_bar

_MIN_ITEMS_FOR_PROCESSES = 2000
_worker_function: Any = None  # set in worker processes


def get_rank_and_world_size() -> tuple[int, int]:
    """Return `(rank, world_size)`, which is `(0, 1)` outside a process group."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def count_available_cores() -> int:
    """Return the number of available CPU cores, divided among this machine's ranks."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def map_across_ranks(
    function: Callable[[Any], Any], items: Sequence[Any], label: str, workers: int | None
) -> list[Any]:
    """Apply `function` to `items` in parallel. All ranks must call this together.

    Args:
        function: Forked workers inherit it, so its data is never pickled.
        items: The same sequence on every rank.
        label: The progress bar's label.
        workers: The number of workers on each rank. Defaults to one for each core.

    Returns:
        All the results in order, on every rank.
    """
    if not items:
        return []
    rank, world_size = get_rank_and_world_size()
    shard = items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size]
    workers = workers or count_available_cores()
    pool: Executor
    if sys.platform == "linux" and workers > 1 and len(shard) >= _MIN_ITEMS_FOR_PROCESSES:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _initialize_worker, (function,))
        function = _call_worker_function
    else:
        pool = ThreadPoolExecutor(min(workers, 8))
    try:
        result_iterator = pool.map(function, shard, chunksize=min(500, 1 + len(shard) // (8 * workers)))
        results = list(create_progress_bar(result_iterator, label, len(shard), disable=rank > 0))
    finally:
        pool.shutdown(cancel_futures=True)
    return gather_object(results) if world_size > 1 else results


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    gc.freeze()  # a collection would otherwise write to, and so copy, all of the parent's pages
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
