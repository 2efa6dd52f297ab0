"""An evaluation's output directory. Each answer is written at once, so that the same command resumes after a kill."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pixelvl import __version__
from pixelvl.outputs import lock_output_directory, require_unused, write_directory_atomically
from pixelvl.utils.devices import init_process_state
from pixelvl_core.run_directories import require_same_settings
from pixelvl_core.storage.formats import read_json

RESULTS_FILE = "results.json"
SAMPLES_FILE = "samples.jsonl"

Answer = dict[str, Any]  # `prediction`, `cut_short`, and any `reasoning` and `log_probs`; or `error`


class AnswerLog:
    """The answers of an unfinished run. Each process appends to its own file.

    Args:
        output_directory: A new directory, or that of an unfinished run.

    Attributes:
        work_directory: Holds the answers until the results are saved.
        processes: Accelerate's process state.
    """

    def __init__(self, output_directory: Path) -> None:
        self.output_directory, self.work_directory = output_directory, output_directory / "unfinished"
        self.processes = init_process_state()
        self._settings_file = self.work_directory / "run.json"
        if not self._settings_file.is_file():
            require_unused(output_directory)

    @contextmanager
    def lock_run(self, settings: dict[str, Any]) -> Iterator[None]:
        """Lock the directory, and refuse to resume a run with other `settings`. Only the model's name may differ."""
        with lock_output_directory(self.output_directory, self.processes) as save_settings:
            saved_settings = read_json(self._settings_file) or settings
            require_same_settings(self.output_directory, saved_settings | {"model": settings["model"]}, settings)
            save_settings(self._settings_file, settings)
            try:
                yield
            except BaseException:
                if self.processes.num_processes == 1 and not any(self.work_directory.glob("answers-*")):
                    shutil.rmtree(self.work_directory, ignore_errors=True)  # there is nothing to resume
                raise

    def read_answers(self) -> dict[str, Answer]:
        """Return the answers of all processes, by key."""
        answers = {}
        for file in self.work_directory.glob("answers-*"):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):  # a kill may have truncated the line
                    answers.update(json.loads(line))
        return answers

    def append_answer(self, key: str, answer: Answer) -> None:
        """Write `answer` to this process's file."""
        file = self.work_directory / f"answers-{self.processes.process_index}.jsonl"
        with file.open("a", encoding="utf-8") as stream:
            stream.write(f"\n{json.dumps({key: answer})}")

    def discard_answers(self) -> None:
        """Remove the work directory."""
        shutil.rmtree(self.work_directory)

    def save_results(
        self, results: dict[str, Any], samples: list[dict[str, Any]], write_other_files: Callable[[Path], None]
    ) -> None:
        """Save the output files on the main process, and remove the work directory.

        Args:
            results: The content of results.json. The package's version is added to its settings.
            samples: The rows of samples.jsonl.
            write_other_files: Writes into the directory that it receives. It runs before `samples` are written.
        """
        results["settings"]["pixelvl"] = __version__
        self.processes.wait_for_everyone()
        if not self.processes.is_main_process:
            return
        with write_directory_atomically(self.output_directory) as directory:
            write_other_files(directory)
            lines = "".join(json.dumps(sample, ensure_ascii=False, default=str) + "\n" for sample in samples)
            (directory / SAMPLES_FILE).write_text(lines, encoding="utf-8", errors="backslashreplace")
            (directory / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
        self.discard_answers()
