"""Threads that decode and process images ahead of the model."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

_MAX_THREADS = 8


def create_encoder_pool(device: torch.device) -> ThreadPoolExecutor:
    """Return a pool for `Engine.encode_prompt`.

    Args:
        device: The model's device. A model on the CPU needs its cores, so the pool then has one thread.

    Returns:
        The pool, which the caller shuts down.
    """
    if device.type != "cpu":
        return ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "pixelvl-encoder")
    # A second OpenMP team would slow the model's. The thread count is each thread's own once it has been read, but
    # setting it also changes the default of later threads, which is restored here.
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(1, "pixelvl-encoder")
    pool.submit(torch.get_num_threads)
    pool.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(thread_count)
    return pool
