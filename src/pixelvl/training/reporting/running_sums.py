"""Sums of loss terms and target counts between two logging steps."""

from collections.abc import Iterable

import torch
from accelerate import Accelerator
from torch import Tensor

from pixelvl_core.tensor_transfer import to_device


class RunningSums:
    """Separate sums for training and evaluation. Unlike a mean of batch means, their ratios ignore the batch size.

    Args:
        names: The names of the sums.
        accelerator: The trainer's accelerator, on whose device the sums are stored.
    """

    def __init__(self, names: Iterable[str], accelerator: Accelerator) -> None:
        self.names, self.accelerator = tuple(names), accelerator
        self.sums = torch.zeros(2, len(self.names), device=accelerator.device)  # evaluation, training

    def add_values(self, training: bool, **values: Tensor) -> None:
        """Add each scalar to the sum of the same name, without synchronizing the device."""
        for name, value in values.items():
            self.sums[int(training), self.names.index(name)] += to_device(value.detach().float(), self.sums.device)

    def pop_totals(self, training: bool) -> dict[str, float]:
        """Return the sums over all ranks, and reset them. Every rank must call this."""
        totals = self.accelerator.reduce(self.sums[int(training)], "sum").tolist()
        self.sums[int(training)] = 0
        return dict(zip(self.names, totals, strict=True))
