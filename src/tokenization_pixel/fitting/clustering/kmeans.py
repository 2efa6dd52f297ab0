"""K-means on a `PatchSet`. Assignment uses projected points, because only encoding must be exact."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pixelvl_core.media.patches import PATCH_DIMENSION
from tokenization_pixel.fitting.clustering.assignment import Backend
from tokenization_pixel.fitting.clustering.patch_set import PatchSet, to_points
from tokenization_pixel.fitting.clustering.reseeding import reseed_centres, split_worst_clusters
from tokenization_pixel.search.distances import compute_pair_distances

_BLOCK_SIZE = 1024  # centres


@dataclass(frozen=True)
class Anchors:
    """Existing codewords. They are the first centres and keep their ids.

    Each counts as `weights` patches in its cluster's mean, so an infinite weight freezes it.
    """

    codewords: Tensor  # uint8 [n, 3072]
    weights: Tensor  # float32 [n]

    def __len__(self) -> int:
        return len(self.codewords)

    @property
    def movable_count(self) -> int:
        """The number of anchors that are not frozen."""
        return int(self.weights.isfinite().sum())


class Assignment(NamedTuple):
    clusters: Tensor  # int64 [patches]
    errors: Tensor  # int64 [patches], the squared distance to the cluster's centre, estimated from the points
    counts: Tensor  # int64 [centres]
    sums: Tensor  # float64 [centres, components + 1]: the sums of the coefficients and of the squared residuals


def assign_clusters(patches: PatchSet, means: Tensor, backend: Backend) -> Assignment:
    """Assign each patch to the nearest of `means`, float32 [centres, components]. Equal patches get equal errors."""
    find_nearest = backend(means)
    rounded_means = means.round()
    # Clusters and errors share one tensor, so that one all-reduce exchanges both.
    results = torch.zeros(2, len(patches), dtype=torch.int64, device=means.device)
    sums = means.new_zeros(len(means), means.shape[1] + 1, dtype=torch.float64)
    for indices, points in patches.iter_points():
        clusters = find_nearest(points[:, :-1].contiguous())
        results[0, indices] = clusters
        points[:, :-1] -= rounded_means[clusters]
        points = points.double()
        points[:, -1].square_()
        sums.index_add_(0, clusters, points)
        results[1, indices] = (points[:, -1] + points[:, :-1].square_().sum(1)).long()
    clusters, errors = patches.ranks.all_reduce(results)
    counts = clusters.bincount(minlength=len(means))
    patches.ranks.all_reduce(sums)
    sums[:, :-1] += counts[:, None] * rounded_means.double()
    return Assignment(clusters, errors, counts, sums)


def kmeans(patches: PatchSet, centres: Tensor, iterations: int, backend: Backend, anchors: Anchors) -> Tensor:
    """Lines 8 and 23: run Lloyd's algorithm.

    Args:
        patches: The patches to cluster.
        centres: The initial centres, distinct rows of uint8 [K, 3072].
        iterations: The number of iterations.
        backend: Builds the nearest-centre search for each iteration.
        anchors: The existing codewords, which are the first rows of `centres`.

    Returns:
        The new centres, distinct rows of uint8 [K, 3072]. Each keeps its id.
    """
    means = to_points(centres, patches.projection)[:, :-1]
    anchor_values = to_points(anchors.codewords, patches.projection)[:, :-1]
    assignment = assign_clusters(patches, means, backend)
    for _ in range(iterations - 1):
        counts = assignment.counts[:, None]
        means = torch.where(counts > 0, (assignment.sums[:, :-1] / counts).float(), means)
        means[: len(anchors)] = _blend_with_anchors(means, anchor_values, anchors.weights, assignment.counts)
        means = split_worst_clusters(means, patches, assignment.clusters, assignment.errors, len(anchors))
        assignment = assign_clusters(patches, means, backend)
    new_centres = _compute_pixel_means(patches, assignment, anchors)
    return reseed_centres(new_centres, centres, patches, assignment.clusters, assignment.errors, len(anchors))


def _blend_with_anchors(means: Tensor, anchor_values: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Return the means of the anchors' clusters, counting each of `anchor_values` as `weights` members."""
    counts = counts[: len(anchor_values)]
    patch_fractions = counts / (counts + weights).clamp(min=1)
    return anchor_values.lerp(means[: len(anchor_values)], patch_fractions[:, None])


def _compute_pixel_means(patches: PatchSet, assignment: Assignment, anchors: Anchors) -> Tensor:
    """Return each cluster's mean patch as uint8 [K, 3072], denoised and blended with its anchor."""
    counts = assignment.counts
    dtype = torch.float32 if 255 * int(counts.max()) <= 2**24 else torch.float64  # exact, and faster than integers
    sums = torch.zeros(len(counts), PATCH_DIMENSION, dtype=dtype, device=counts.device)
    for indices, chunk in patches.iter_patches():
        batch_size = 256 if chunk.is_cpu else len(chunk)
        for rows, clusters in zip(chunk.split(batch_size), assignment.clusters[indices].split(batch_size), strict=True):
            sums.index_add_(0, clusters, rows.to(dtype))
    patches.ranks.all_reduce(sums)
    centres = torch.empty_like(sums, dtype=torch.uint8)
    basis = patches.projection.compute_basis()
    for start in range(0, len(sums), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        means = sums[block].double() / counts[block, None].clamp(min=1)
        means = shrink_residuals(means, basis, counts[block], assignment.sums[block, -1]).float()
        anchor_values = anchors.codewords[block].float()
        means[: len(anchor_values)] = _blend_with_anchors(means, anchor_values, anchors.weights[block], counts[block])
        centres[block] = means.round_().clamp_(0, 255)
    return centres


def shrink_residuals(means: Tensor, basis: Tensor, counts: Tensor, squared_residuals: Tensor) -> Tensor:
    """Shrink each mean's component orthogonal to `basis` by its estimated noise fraction (James-Stein).

    A cluster's members have similar coefficients, but their residuals differ and do not average out in a small cluster.
    The mean of identical members is unchanged.
    """
    residuals = (means - 128).addmm_((means - 128) @ basis.T, basis, alpha=-1)
    energy = residuals.norm(dim=1).square_()
    noise_energy = (squared_residuals / counts.clamp(min=1) - energy) / (counts - 1).clamp(min=1)
    noise_fractions = (noise_energy / energy.clamp(min=1)).clamp_(0, 1)
    return means.addcmul(residuals, noise_fractions[:, None], value=-1)


def centre_shift(before: Tensor, after: Tensor) -> float:
    """Line 24: measure how far the centres moved in a round.

    Args:
        before: The uint8 [K, 3072] centres before the round.
        after: The centres after it.

    Returns:
        The root mean square change of their values, with pixel values in [0, 1].
    """
    ids = torch.arange(len(before), device=before.device)
    squared_change = int(compute_pair_distances(before, ids, after, ids).sum())
    return (squared_change / before.numel()) ** 0.5 / 255
