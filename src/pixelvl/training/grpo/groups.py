"""Validates prompts, and repeats them into the groups that TRL's trainer expects."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.examples import Example
from pixelvl.data.mixture import Pack
from pixelvl.data.parsing import RowParser
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.screening import RowValidator, UsableRows


class _PromptRows(UsableRows):
    def get_example(self, index: int) -> Example:
        return self.source.parser.parse(self.source.rows[self.indices[index]], needs_answer=False)


class PromptValidator(RowValidator):
    """Also accepts rows without an answer, for rewards that need none."""

    def select_usable(self, source: Rows) -> UsableRows:
        return _PromptRows(**vars(super().select_usable(source)))

    def _parse_row(self, parser: RowParser, row: Any) -> Example:
        return parser.parse(row, needs_answer=False)

    def _compute_cache_key(self, source: Rows) -> str | None:
        key = super()._compute_cache_key(source)
        return key and compute_fingerprint([key, "prompt"])


@dataclass(frozen=True)
class GroupBatchConfig(GlobalBatchConfig):
    """The order of TRL's sampler. Batch sizes count completions, and each item is a rank's part of a generation batch.

    Attributes:
        num_generations: The completions of each prompt.
        steps_per_generation: The batches into which a generation batch is split.
        num_iterations: The passes over those batches.
        fills_last_batch: Complete an epoch's last step with the epoch's first rows, where TRL would drop it.
            Otherwise only as many rows are added as give each rank an equal part.
    """

    num_generations: int = 1
    steps_per_generation: int = 1
    num_iterations: int = 1
    fills_last_batch: bool = True

    @property
    def prompts_per_generation(self) -> int:
        return self.batch_size * self.world_size * self.steps_per_generation // self.num_generations

    @property
    def generation_period(self) -> int:
        """The number of batches between two generations."""
        return self.steps_per_generation * self.num_iterations

    def count_steps(self, pack_count: int) -> int:
        return self._count_generations(pack_count) * self.generation_period // self.accumulation_steps

    def iterate_batches(self, packs: Iterator[Pack], rank: int) -> Iterator[list[Any]]:
        rows = [row for pack in packs for row in pack]
        row_count = self._count_generations(len(rows)) * self.prompts_per_generation
        if not self.fills_last_batch:
            multiple = self.world_size // math.gcd(self.world_size, self.num_generations)
            row_count = math.ceil(len(rows) / multiple) * multiple
        remaining_rows = islice(cycle(rows), row_count)
        while prompts := list(islice(remaining_rows, self.prompts_per_generation)):
            repeated = [row for row in prompts for _ in range(self.num_generations)]
            rank_size = len(repeated) // self.world_size
            for _ in range(self.generation_period):  # TRL reads the first, and then uses its buffer
                yield repeated[rank * rank_size : (rank + 1) * rank_size]

    def _count_generations(self, row_count: int) -> int:
        generations_per_step = max(1, self.accumulation_steps // self.generation_period)
        round_count = math.floor if self.drop_last else math.ceil
        return round_count(row_count / (self.prompts_per_generation * generations_per_step)) * generations_per_step
