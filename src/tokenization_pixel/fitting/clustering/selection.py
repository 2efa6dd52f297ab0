"""Algorithm 1's selection of the patches that k-means clusters."""

import torch
from torch import Tensor

_DISTANCE_DECIMALS = 5


def distinct_distances(clusters: Tensor, distances: Tensor) -> Tensor:
    """Lines 5-7: keep one patch per distance within each cluster, so that repeated patches count once.

    Args:
        clusters: int64 [N], each patch's cluster.
        distances: [N], each patch's distance to its centre. They are compared to 5 decimals.

    Returns:
        A bool [N] mask of the patches to keep.
    """
    rounded_distances = (distances.double() * 10**_DISTANCE_DECIMALS).round().long()
    groups = clusters * (int(rounded_distances.max()) + 1) + rounded_distances
    return _rank_within_groups(groups) == 0


def long_tail(clusters: Tensor, size: int, threshold: int) -> Tensor:
    """Lines 14-16: find the long-tail clusters.

    Args:
        clusters: int64 [N], each patch's cluster.
        size: The number of clusters.
        threshold: The paper's delta.

    Returns:
        A bool [size] mask of the clusters with fewer than `threshold` members.
    """
    return clusters.bincount(minlength=size) < threshold


def stratified_sample(clusters: Tensor, distances: Tensor, bins: int, per_bin: int, order: Tensor) -> Tensor:
    """Line 19: sample each cluster evenly across distances.

    Args:
        clusters: int64 [N], each patch's cluster.
        distances: [N], each patch's distance to its centre.
        bins: The number of equal-width bins between each cluster's minimum and maximum distance.
        per_bin: The maximum number of patches to keep from each bin.
        order: A random permutation of the N patches. Earlier patches in it are kept first.

    Returns:
        A bool [N] mask of the patches to keep.
    """
    zeros = distances.new_zeros(int(clusters.max()) + 1)
    minima = zeros.scatter_reduce(0, clusters, distances, "amin", include_self=False)[clusters]
    maxima = zeros.scatter_reduce(0, clusters, distances, "amax", include_self=False)[clusters]
    bin_ids = ((distances - minima) / (maxima - minima).clamp(min=1e-12) * bins).long().clamp(max=bins - 1)
    keep_mask = torch.empty_like(clusters, dtype=torch.bool)
    keep_mask[order] = _rank_within_groups((clusters * bins + bin_ids)[order]) < per_bin
    return keep_mask


def select_for_cache(
    clusters: Tensor, distances: Tensor, is_long_tail: Tensor, bins: int, per_bin: int, order: Tensor
) -> Tensor:
    """Lines 13-20: return a mask of all long-tail patches, and a stratified sample of the other distinct patches."""
    is_distinct = distinct_distances(clusters, distances)
    keep_mask = torch.zeros_like(is_distinct)
    keep_mask[is_distinct] = stratified_sample(
        clusters[is_distinct], distances[is_distinct], bins, per_bin, order[is_distinct].argsort()
    )
    return keep_mask | is_long_tail[clusters]


def _rank_within_groups(groups: Tensor) -> Tensor:
    """Return, for each entry of `groups`, the number of earlier entries with the same value."""
    sorted_groups, order = groups.sort(stable=True)
    ranks = torch.empty_like(groups)
    ranks[order] = torch.arange(len(groups), device=groups.device) - torch.searchsorted(sorted_groups, sorted_groups)
    return ranks
