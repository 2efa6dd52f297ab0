"""Scores projected queries against every row of a table, and selects the rows with the lowest scores."""

from collections.abc import Iterator

import torch
from torch import Tensor

_GROUP_SIZE = 32


class Scores:
    """`|row|^2 - 2 query . row` for a batch of queries, which is the squared distance minus `|query|^2`.

    torch vectorizes `amin` but not `argmin` or `nonzero`, so those run only on the minima of groups of rows.
    """

    def __init__(self, scores: Tensor) -> None:
        self.grouped = scores.unflatten(1, (_GROUP_SIZE, -1))  # row = member * group_count + group
        self.group_count = self.grouped.shape[2]
        self.group_minima = self.grouped.amin(1)

    def find_best_rows(self) -> Tensor:
        """Return the index of the lowest-scoring row for each query."""
        groups = self.group_minima.argmin(1)
        query_ids = torch.arange(len(groups), device=groups.device)
        members = self.grouped[query_ids, :, groups].argmin(1)
        return members * self.group_count + groups

    def find_candidate_rows(self, count: int) -> Tensor:
        """Return [queries, at most `count`] row indices: the best row of each of the lowest-scoring groups."""
        groups = self.group_minima.topk(min(count, self.group_count), largest=False, sorted=False).indices
        query_ids = torch.arange(len(groups), device=groups.device)
        members = self.grouped[query_ids[:, None], :, groups].argmin(2)
        return members * self.group_count + groups

    def find_pairs_within(self, limits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `(query_ids, row_ids)` of the pairs whose score is at most `limits[query_id]`."""
        query_ids, groups = (self.group_minima <= limits[:, None]).nonzero(as_tuple=True)
        pair_ids, members = (self.grouped[query_ids, :, groups] <= limits[query_ids, None]).nonzero(as_tuple=True)
        return query_ids[pair_ids], members * self.group_count + groups[pair_ids]


class ScanTable:
    """Stores `rows` as `[-2 row, |row|^2]`, so that one matmul scores a batch of queries."""

    def __init__(self, rows: Tensor) -> None:
        table = torch.cat([-2 * rows, rows.square().sum(1, keepdim=True)], dim=1)
        padding = table.new_zeros(-len(rows) % _GROUP_SIZE, table.shape[1])
        padding[:, -1] = 1e30  # padding rows complete the last group and are never selected
        self.table = torch.cat([table, padding])

    def scan(self, queries: Tensor) -> Iterator[tuple[slice, Scores]]:
        """Yield the slice and the scores of each batch of `queries`, in their dtype. The batches share one buffer."""
        table = self.table.to(queries.dtype).T
        buffer_elements = 1 << 22 if queries.is_cpu else 1 << 26
        batch_size = max(128, buffer_elements // len(self.table))
        buffer = queries.new_empty(min(batch_size, len(queries)), len(self.table))
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            padded_queries = torch.nn.functional.pad(queries[batch], (0, 1), value=1)
            yield batch, Scores(torch.mm(padded_queries, table, out=buffer[: len(padded_queries)]))
