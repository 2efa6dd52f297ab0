"""Runs the checks and the benchmarks, and formats them as tables for a bug report."""

import io
import time
from contextlib import redirect_stderr, redirect_stdout
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from pixelvl.selftest.checks import Check, CheckSuite
from pixelvl.selftest.timing import benchmark_decoding, benchmark_search, benchmark_training, format_exception
from pixelvl.utils.devices import get_default_device
from pixelvl.utils.terminal import format_table
from pixelvl_core.errors import InputError
from pixelvl_core.progress_bars import create_progress_bar


def run_checks(only: str | None = None) -> tuple[str, int]:
    """Run the checks on the default device.

    Args:
        only: A substring of the names of the checks to run, in any case. By default all are run.

    Returns:
        The report, and the number of failed checks.
    """
    device, substring = get_default_device(), (only or "").lower()
    with TemporaryDirectory() as directory:
        checks = [check for check in CheckSuite(Path(directory), device) if substring in check.name.lower()]
        if not checks:
            raise InputError(f"No check has {only!r} in its name. Try UVU, HaploVL, Qwen3-VL or QLoRA.")
        rows = [_run_check(check) for check in create_progress_bar(checks, "Checking")]
    failure_count = sum(row[-1].startswith("FAILED") for row in rows)
    table = format_table([("check", "error", "tolerance", "seconds", "result"), *rows])
    return f"{table}\n{failure_count} of {len(rows)} checks failed on {device.type}.", failure_count


def run_benchmarks() -> str:
    """Time the codebook search, a training step and decoding on the default device.

    Returns:
        A table of throughputs.
    """
    device = get_default_device()
    rows = chain(benchmark_search(device), benchmark_training(device), benchmark_decoding(device))
    table = format_table([("workload", "method", "per second", "relative"), *create_progress_bar(rows, "Timing")])
    if device.type == "cuda":
        return table
    return f"{table}\nWithout a CUDA GPU the models are tiny, so these figures are not representative."


def _run_check(check: Check) -> tuple[str, ...]:
    if check.missing_requirement:
        return check.name, "", "", "", f"skipped: needs {check.missing_requirement}"
    start_time = time.perf_counter()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            error = check.compute_error()
    except Exception as exception:  # any exception is a result to report
        error_text, result = "", f"FAILED: {format_exception(exception, max_length=200)}"
    else:
        error_text, result = f"{error:.1g}", "ok" if error <= check.tolerance else "FAILED"
    return check.name, error_text, f"{check.tolerance:g}", f"{time.perf_counter() - start_time:.1f}", result
