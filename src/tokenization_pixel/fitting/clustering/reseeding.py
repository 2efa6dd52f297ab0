"""Reinitializes the centres of undersized, empty or duplicate clusters, except the first `anchor_count`."""

import torch
from torch import Tensor

from tokenization_pixel.fitting.clustering.patch_set import PatchSet
from tokenization_pixel.fitting.clustering.selection import distinct_distances

_UNDERSIZED_RATIO = 4  # a cluster is undersized if the median cluster is at least this many times larger


def split_worst_clusters(
    means: Tensor, patches: PatchSet, clusters: Tensor, errors: Tensor, anchor_count: int = 0
) -> Tensor:
    """Use the means of undersized clusters to split the clusters with the highest total error.

    Each new mean is 1% of the way from the split cluster's mean to its farthest member. A mean on that member itself
    would make a codeword of one outlier, which no later patch is assigned to.
    """
    if anchor_count == len(means):
        return means
    counts = clusters.bincount(minlength=len(means))
    is_undersized = counts <= counts[anchor_count:].median() // _UNDERSIZED_RATIO
    is_undersized[:anchor_count] = False
    total_errors = torch.zeros_like(counts).index_add_(0, clusters, errors).masked_fill_(is_undersized, 0)
    split_count = int(min(is_undersized.sum(), total_errors.count_nonzero()))
    worst_clusters = total_errors.argsort(descending=True, stable=True)[:split_count]
    # Each key packs a patch's error and index, so that `amax` yields the index of each cluster's farthest member.
    keys = errors * len(errors) + torch.arange(len(errors), device=errors.device)
    max_keys = torch.zeros_like(counts).scatter_reduce_(0, clusters, keys, "amax")
    farthest_points = patches.gather_points(max_keys[worst_clusters] % len(errors))[:, :-1]
    new_means = means[worst_clusters].lerp(farthest_points, 0.01)
    return means.index_put((is_undersized.nonzero()[:split_count, 0],), new_means)


def reseed_centres(
    centres: Tensor,
    previous_centres: Tensor,
    patches: PatchSet,
    clusters: Tensor,
    errors: Tensor,
    anchor_count: int = 0,
) -> Tensor:
    """Replace empty and duplicate `centres` in place with the highest-error patches, then with `previous_centres`."""
    deduplicator = RowDeduplicator(centres[:anchor_count])
    used_ids = clusters.unique()
    used_ids = used_ids[used_ids >= anchor_count]
    distinct_ids = used_ids[deduplicator.add(centres[used_ids], len(used_ids))]
    needs_reseeding = torch.ones(len(centres), dtype=torch.bool, device=centres.device)
    needs_reseeding[:anchor_count] = False
    needs_reseeding[distinct_ids] = False
    if not needs_reseeding.any():
        return centres
    pending_ids = needs_reseeding.nonzero()[:, 0]
    distinct_indices = distinct_distances(clusters, errors).nonzero()[:, 0]
    error_order = errors[distinct_indices].argsort(descending=True, stable=True)
    worst_indices = distinct_indices[error_order[: 2 * len(pending_ids)]]
    for candidates in (patches.gather_patches(worst_indices), previous_centres):
        new_indices = deduplicator.add(candidates, len(pending_ids))
        centres[pending_ids[: len(new_indices)]] = candidates[new_indices]
        pending_ids = pending_ids[len(new_indices) :]
    return centres


class RowDeduplicator:
    """A set of uint8 rows, stored as hashes."""

    def __init__(self, rows: Tensor) -> None:
        self._hashes: set[int] = set()
        self.add(rows, len(rows))

    def add(self, rows: Tensor, max_count: int) -> Tensor:
        """Add the first `max_count` of `rows` that are not in the set, and return their indices."""
        new_indices: list[int] = []
        for index, row in enumerate(rows.cpu().numpy()):
            if len(new_indices) == max_count:
                break
            row_hash = hash(row.tobytes())
            if row_hash not in self._hashes:
                self._hashes.add(row_hash)
                new_indices.append(index)
        return torch.tensor(new_indices, dtype=torch.int64, device=rows.device)
