"""Nearest-neighbour search on a CPU, which prunes groups of rows by their bounding boxes."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tokenization_pixel.search.projection import BOUND_MARGIN, truncate_projection
from tokenization_pixel.search.tree.kernel import COARSE_WIDTH, LEAF_SIZE, search_tree

_LEAVES_PER_BRANCH = 32
_PADDING_COORDINATE = 1e12  # fills a leaf's unused slots, and exceeds every distance limit


class CodeTree:
    """The leaves of a k-d tree over the projected vectors `rows`. Ties go to the lowest id.

    If `codewords`, the uint8 vectors that `rows` were projected from, is passed, the search minimizes the exact
    distance to those. Otherwise it minimizes the distance to `rows`.
    """

    def __init__(self, rows: Tensor, codewords: Tensor | None = None) -> None:
        coarse_rows = truncate_projection(rows, COARSE_WIDTH).float()
        row_ids, is_valid = _partition_into_leaves(coarse_rows)
        shape = (-1, min(len(row_ids), _LEAVES_PER_BRANCH), LEAF_SIZE)
        row_ids, is_valid = row_ids.view(shape), is_valid.view(shape)
        leaves = coarse_rows[row_ids].mT
        minima, maxima = leaves.aminmax(dim=3)
        branch_boxes = torch.stack([minima.amin(1), maxima.amax(1)]).mT
        leaf_boxes = torch.stack([minima, maxima], dim=1).mT
        leaves = leaves.masked_fill(~is_valid[:, :, None], _PADDING_COORDINATE)
        codewords = _get_vectors_or_empty(codewords, len(rows))
        tensors = (branch_boxes, leaf_boxes, leaves, rows.float()[row_ids], row_ids, codewords)
        self.arrays = [tensor.contiguous().numpy() for tensor in tensors]  # the first arguments of `search_tree`

    def find_nearest(self, queries: Tensor, patches: Tensor | None = None, max_exact_distances: int = 0) -> Tensor:
        """Return each query's nearest row, or -1 if more than `max_exact_distances` codewords pass both bounds."""
        thread_count = torch.get_num_threads()
        coarse_queries = truncate_projection(queries, COARSE_WIDTH).float()
        inputs = (coarse_queries, queries.float(), _get_vectors_or_empty(patches, len(queries)))
        shards = [tensor.contiguous().tensor_split(2 * thread_count) for tensor in inputs]

        def search_shard(*shard: Tensor) -> Tensor:
            query_arrays = [tensor.numpy() for tensor in shard]
            return torch.from_numpy(search_tree(*self.arrays, *query_arrays, BOUND_MARGIN, max_exact_distances))

        with ThreadPoolExecutor(thread_count) as executor:
            return torch.cat(list(executor.map(search_shard, *shards)))


def _partition_into_leaves(points: Tensor) -> tuple[Tensor, Tensor]:
    """Split `points` at the median of the highest-variance coordinate until each part fits in a leaf.

    Returns the point ids, [leaves, LEAF_SIZE], and a mask of the same shape that is False for repeated ids.
    """
    depth = ((len(points) - 1) // LEAF_SIZE).bit_length()
    slots = torch.arange(LEAF_SIZE << depth)
    point_ids = slots * len(points) // len(slots)  # ids repeat to fill every slot
    for level in range(depth):
        nodes = point_ids.view(1 << level, -1)
        sampled_ids = nodes[:, :: max(1, nodes.shape[1] // 64)]
        split_axes = points[sampled_ids].var(1).argmax(1)
        point_ids = nodes.gather(1, points[nodes, split_axes[:, None]].argsort(stable=True)).flatten()
    first_slots = torch.full((len(points),), len(slots)).scatter_reduce_(0, point_ids, slots, "amin")
    return point_ids.view(-1, LEAF_SIZE), (first_slots[point_ids] == slots).view(-1, LEAF_SIZE)


def _get_vectors_or_empty(vectors: Tensor | None, row_count: int) -> Tensor:
    """Replace None with a zero-width array, so that Numba compiles one signature."""
    return torch.empty(row_count, 0, dtype=torch.uint8) if vectors is None else vectors
