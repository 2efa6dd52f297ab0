"""Timers for function calls and subprocesses, and the row format of the comparison table."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

PYTHON = [sys.executable]
PIXELVL = [*PYTHON, "-m", "pixelvl"]
_POLL_INTERVAL_SECONDS = 0.02


class Measurement(NamedTuple):
    seconds: float
    peak_gigabytes: float | None = None  # the resident memory of a command's main process

    def __str__(self) -> str:
        duration = f"{1000 * self.seconds:.3g} ms" if self.seconds < 0.9995 else f"{self.seconds:.3g} s"
        return duration if self.peak_gigabytes is None else f"{duration}, {self.peak_gigabytes:.1f} GB"


def measure_call(function: Callable[..., Any], *args: Any, repeat_count: int = 3, **kwargs: Any) -> Measurement:
    """Return the minimum wall time of `repeat_count` calls of `function(*args, **kwargs)`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function(*args, **kwargs)
        durations.append(time.perf_counter() - start_time)
    return Measurement(min(durations))


def measure_command(*command: Any) -> Measurement:
    """Run `command` once, and return its wall time and peak memory. Exit if it fails."""
    arguments = [str(argument) for argument in command]
    peak_bytes, start_time = 0, time.perf_counter()
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(_POLL_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(f"Exit status {process.returncode} from: {' '.join(arguments)}")
    return Measurement(time.perf_counter() - start_time, peak_bytes / 1e9)


def print_comparison(
    feature: str, input_sizes: str, results: list[Measurement], baseline_name: str, baselines: list[Measurement]
) -> None:
    """Print one Markdown row. `results` and `baselines` have one entry for each of one or two input sizes."""
    speedups = [baseline.seconds / result.seconds for result, baseline in zip(results, baselines, strict=True)]
    baseline_times = ", ".join(str(Measurement(baseline.seconds)) for baseline in baselines)
    cells = [
        feature,
        input_sizes,
        str(results[0]),
        str(results[1]) if len(results) > 1 else "",
        f"{baseline_name}: {baseline_times}",
        ", ".join(f"{speedup:.2g}x" for speedup in speedups),
    ]
    print("|", " | ".join(cells), "|", flush=True)
