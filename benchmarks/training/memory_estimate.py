"""Compares the dry run's estimate with a CPU run's peak tensor memory: python memory_estimate.py COCO"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mixed_rows import write_rows
from tensor_memory import estimate_and_measure_memory

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
SINGLE_VIEW_OPTIONS = {"do_image_splitting": False, "per_device_train_batch_size": 4}
RUNS: list[tuple[str, str, dict[str, Any]]] = [
    *((model, recipe, SINGLE_VIEW_OPTIONS) for model in (SMOLVLM, SMOLVLM2) for recipe in ("lora", "sft")),
    (SMOLVLM, "lora", SINGLE_VIEW_OPTIONS | {"activation_checkpointing": False}),
    (SMOLVLM, "lora", {"per_device_train_batch_size": 2}),
]

if __name__ == "__main__":
    print("| Model | Recipe | Options | Estimate | Peak |")
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        data_path = write_rows(Path(sys.argv[1]), Path(directory, "rows.jsonl"), 4)
        for index, (model, recipe, options) in enumerate(RUNS):
            arguments = {"model": model, "data": data_path, "output_dir": f"{directory}/{index}", **options}
            estimate, peak = executor.submit(estimate_and_measure_memory, recipe, **arguments).result()
            print(f"| {model} | {recipe} | {options} | {estimate:.2f} | {peak:.2f} |", flush=True)
