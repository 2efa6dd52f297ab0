"""Peak memory with the default cache size, and with ten times the images and patches: python memory.py PHOTOS"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from common import FIT_COMMAND, link_files, print_row, split_photographs
from tokenization_pixel import FitSettings


def measure_peak_usage(command: list[object], output_path: Path) -> tuple[float, float, float]:
    """Run `command`. Return its seconds, its peak memory in bytes including workers, and its peak disk usage."""
    memory, disk, start_time = 0, 0, time.perf_counter()
    with subprocess.Popen([*map(str, command), "--out", output_path], stdout=sys.stderr) as job:
        while job.poll() is None:
            with suppress(psutil.Error, OSError):
                main_process = psutil.Process(job.pid)
                processes = [main_process, *main_process.children()]
                memory = max(memory, sum(process.memory_full_info().pss for process in processes))
                disk = max(disk, sum(file.stat().st_size for file in output_path.rglob("*")))
            time.sleep(0.25)
    if job.returncode:
        sys.exit(job.returncode)
    return time.perf_counter() - start_time, memory, disk


if __name__ == "__main__":
    fit_images, _ = split_photographs()
    default_cache_size = FitSettings.from_codebook_size(4096, patch_count=10**9).cache_size
    print_row("Images", "Cache", "Seconds", "Memory (GB)", "Disk (GB)")
    for scale in (1, 10):
        with TemporaryDirectory(dir=".") as temporary_directory:  # the system's temporary directory may be a tmpfs
            photos = link_files(fit_images * scale, Path(temporary_directory, "photos"))
            options = ["--size", 4096, "--cache-size", default_cache_size * scale, "--memory-gb", 0.5]
            command = [*FIT_COMMAND, photos, *options]
            seconds, *sizes = measure_peak_usage(command, Path(temporary_directory, "out"))
        print_row(
            f"{len(fit_images) * scale:,}",
            f"{default_cache_size * scale:,}",
            f"{seconds:.0f}",
            *(f"{size / 1e9:.2f}" for size in sizes),
        )
