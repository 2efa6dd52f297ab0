"""The papers' benchmarks, on lmms-eval. It has no heavy imports, since lmms-eval always imports it."""

from pathlib import Path

TASKS_FOLDER = Path(__file__).parent / "tasks"  # for lmms-eval's --include_path
