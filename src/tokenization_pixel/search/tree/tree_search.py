"""The exact search with Numba-compiled bounds. Checkpoints do not bundle it, so they load without Numba."""

from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from tokenization_pixel.search.exact import CodeSearch

if TYPE_CHECKING:
    from tokenization_pixel.search.tree.kd_tree import CodeTree

# Loading the Numba kernel takes about as long as scanning this many (patch, codeword) pairs in torch.
_MIN_PAIRS_FOR_TREE = 1 << 28
_EXACT_DISTANCE_COST = 4  # of one pair, in entries of the brute-force matmul


class TreeSearch(CodeSearch):
    """On a CPU, switches to a `CodeTree` once the workload amortizes loading it. The codes equal `CodeSearch`'s."""

    pair_count = 0

    @cached_property
    def tree(self) -> "CodeTree":
        from tokenization_pixel.search.tree.kd_tree import CodeTree

        return CodeTree(self.projected_codewords, self.codewords)

    def add_workload(self, patch_count: int) -> None:
        """Count `patch_count` patches toward the switch. Call it before a large job to use the tree from the start."""
        self.pair_count += patch_count * len(self.codewords)

    def find_nearest(self, patches: Tensor) -> Tensor:
        self.add_workload(len(patches))
        return super().find_nearest(patches)

    def _search_with_bounds(self, patches: Tensor, projected: Tensor) -> Tensor:
        if not patches.is_cpu or self.pair_count < _MIN_PAIRS_FOR_TREE:
            return super()._search_with_bounds(patches, projected)
        max_exact_distances = max(64, len(self.codewords) // _EXACT_DISTANCE_COST)
        return self.tree.find_nearest(projected, patches, max_exact_distances)
