"""Collective operations among the processes of a distributed fit."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process's device and rank, and the world size. With one process, no method communicates."""

    device: torch.device = torch.device("cpu")
    index: int = 0
    count: int = 1

    @classmethod
    def from_process_group(cls, device: torch.device) -> Self:
        return cls(device, dist.get_rank(), dist.get_world_size())

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum `values` across processes, in place. A fit sums only integers, so the order does not matter."""
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values
