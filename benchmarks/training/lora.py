"""Times `pixelvl train lora` and stock TRL as subprocesses, on the same weights and rows: python lora.py COCO"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mixed_rows import write_rows
from timing import PIXELVL, PYTHON, measure_command

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The cache is so small that the features spill to disk, as those of a large dataset do.
TILED_FLAGS = ["--tower_cache_gb=0.01", "--per_device_train_batch_size=1"]


def compare_trainers(coco_directory: Path, work_directory: Path, row_count: int, epochs: int, is_tiled: bool) -> None:
    data_path = write_rows(coco_directory, work_directory / "rows.jsonl", row_count)
    trl_command = [*PYTHON, Path(__file__).with_name("stock_trl.py"), SOURCE, data_path, work_directory / "trl"]
    trl_command += [epochs, "lora", "tiled"] if is_tiled else [epochs, "lora"]
    command = [*PIXELVL, "train", "lora", "--model", SOURCE, "--data", data_path, "--out", work_directory / "pixelvl"]
    command += ["--num_train_epochs", epochs, *(TILED_FLAGS if is_tiled else ["--no-image-splitting"])]
    trl_seconds, seconds = measure_command(*trl_command).seconds, measure_command(*command).seconds
    name = f"{row_count}, tiled" if is_tiled else row_count
    print(f"| {name} | {epochs} | {trl_seconds:.0f} s | {seconds:.0f} s | {trl_seconds / seconds:.2f}x |", flush=True)


if __name__ == "__main__":
    print("| Rows | Epochs | Stock TRL | PixelVL | Speedup |")
    for settings in ((32, 1, False), (32, 3, False), (3, 3, True)):
        with TemporaryDirectory() as temporary_directory:
            compare_trainers(Path(sys.argv[1]), Path(temporary_directory), *settings)
