"""Generates answers for held-out rows during training, and computes the task's metrics."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object
from tqdm import tqdm

from pixelvl.data.examples import Example
from pixelvl.data.screening import UsableRows
from pixelvl.generation.batches import iter_responses
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.tasks import Task
from pixelvl.training.checkpointing.run_directory import SAMPLE_ANSWERS_NAME
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl.utils.terminal import escape_control_characters
from pixelvl_core.errors import InputError

_SAMPLE_ANSWER_COUNT = 3
_MAX_PRINTED_LENGTH = 200


class TaskEvaluator:
    """Scores greedy, constrained answers on a fixed subset of the held-out rows.

    Args:
        task: The run's task.
        sources: The held-out rows.
        args: The run's options. `eval_generation_rows` limits the subset, whose rows are evenly spaced.
    """

    def __init__(self, task: Task, sources: Sequence[UsableRows], args: PixelSFTConfig) -> None:
        self.task, self.args = task, args
        # Targets are read from the rows as they are stored, as `pixelvl eval` reads them.
        stored_sources = [replace(rows, source=replace(rows.source, transform=None)) for rows in sources]
        positions = [(rows, index) for rows in stored_sources for index in range(len(rows))]
        indices = np.linspace(0, len(positions) - 1, min(len(positions), args.eval_generation_rows)).round()
        self._positions = [positions[int(index)] for index in indices]

    def evaluate(self, vlm: VisionLanguageModel, accelerator: Accelerator, step: int) -> dict[str, float]:
        """Return the task's metrics, and log a few answers. Every rank must call this, and answers its share.

        Args:
            vlm: The model, in evaluation mode.
            accelerator: The trainer's accelerator.
            step: The number of steps so far.
        """
        rank_indices = range(accelerator.process_index, len(self._positions), accelerator.num_processes)
        rank_results = []
        with accelerator.autocast():
            for index, response in iter_responses(
                vlm.model,
                vlm.processor,
                (self.task.build_prompt(self._get_example(index)) for index in rank_indices),
                batch_size=self.args.per_device_eval_batch_size,
                answer_tokens=self.task.max_answer_tokens,
                num_frames=self.args.num_frames,
                grammar=self.task.grammar,
                logprobs=True,
            ):
                if isinstance(response, InputError):
                    raise response
                target = self.task.read_target(self._get_example(rank_indices[index]))
                prediction = self.task.parse(response.answer, target, response.tokens)
                rank_results.append((rank_indices[index], response.answer, prediction, target))
        _, answers, predictions, targets = zip(
            *sorted(gather_object(rank_results), key=lambda row: row[0]), strict=True
        )
        if self.args.should_save:
            references = map(self.task.format_target, targets[:_SAMPLE_ANSWER_COUNT])
            self._log_answers(step, list(zip(answers, references, strict=False)))
        metrics = self.task.compute_metrics(predictions, targets)
        return {name: metrics[name] for name in self.task.metric_names}

    def _get_example(self, index: int) -> Example:
        rows, row_index = self._positions[index]
        return rows.get_example(row_index)

    def _log_answers(self, step: int, answers_and_references: Sequence[tuple[str, str]]) -> None:
        with Path(self.args.output_dir, SAMPLE_ANSWERS_NAME).open("a", encoding="utf-8") as file:
            for (rows, index), (answer, reference) in zip(self._positions, answers_and_references, strict=False):
                record: dict[str, Any] = {"step": step, "row": rows.source.get_location(rows.indices[index])}
                file.write(json.dumps(record | {"prediction": answer, "reference": reference}) + "\n")
                line = (
                    f"  {record['row']}: {answer[:_MAX_PRINTED_LENGTH]} (reference: {reference[:_MAX_PRINTED_LENGTH]})"
                )
                tqdm.write(escape_control_characters(line), sys.stderr)
