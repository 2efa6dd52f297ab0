"""UVU's Algorithm 1. Line numbers refer to the paper's supplement."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from pixelvl_core.errors import InputError
from pixelvl_core.media.patches import PATCH_DIMENSION
from tokenization_pixel.fitting.clustering.assignment import get_backend
from tokenization_pixel.fitting.clustering.kmeans import Anchors, assign_clusters, centre_shift, kmeans
from tokenization_pixel.fitting.clustering.patch_set import PatchSet, to_points
from tokenization_pixel.fitting.clustering.reseeding import RowDeduplicator
from tokenization_pixel.fitting.clustering.selection import distinct_distances, long_tail, select_for_cache
from tokenization_pixel.fitting.images.image_pool import ImagePool
from tokenization_pixel.fitting.images.sampling import sample_patches
from tokenization_pixel.fitting.ranks import Ranks
from tokenization_pixel.fitting.settings import FitSettings
from tokenization_pixel.fitting.storage import Storage
from tokenization_pixel.search.projection import Projection, select_coefficients
from tokenization_pixel.search.tree.tree_search import TreeSearch

_DISTANCE_BIN_COUNT = 4
_MAX_INITIALIZATION_ATTEMPTS = 64  # mostly blank images need many samples to yield enough distinct patches


@dataclass(frozen=True)
class FitState:
    """The state that one round passes to the next."""

    centres: Tensor  # uint8 [K, 3072]
    coefficients: Tensor  # the ids of the DCT coefficients that assignment uses
    shifts: list[float] = field(default_factory=list)  # the centre shift of each finished round


def has_converged(shifts: Sequence[float], tolerance: float) -> bool:
    """Line 24: test whether the centres have stopped moving.

    Args:
        shifts: The centre shift of each finished round.
        tolerance: The shift below which the fit stops.

    Returns:
        True if the last shift is below `tolerance`.
    """
    return bool(shifts) and shifts[-1] < tolerance


@dataclass(frozen=True)
class Algorithm:
    """Fits `new_codeword_count` centres in addition to `anchors`.

    Each step seeds its own random generator, so a resumed fit reproduces the remaining steps.
    """

    pool: ImagePool
    new_codeword_count: int
    anchors: Anchors
    settings: FitSettings
    seed: int
    storage: Storage
    ranks: Ranks

    def initialize(self) -> FitState:
        """Lines 1-8: run k-means on the deduplicated first batch, from random centres."""
        rng = self._make_rng(0)
        state = self.sample_initial_centres(rng)
        batch = self.sample_patch_set(self.settings.first_batch, state, rng)
        clusters, distances = self._assign_patches(batch, state)
        distinct_patches = self._make_patch_set(state).move_from(batch, distinct_distances(clusters, distances))
        del clusters, distances  # k-means allocates its own
        return replace(state, centres=self.run_kmeans(distinct_patches, state))

    def run_round(self, state: FitState) -> FitState:
        """Lines 10-23: fill the cache and run k-means on it."""
        cache = self._fill_cache(state, self._make_rng(1 + len(state.shifts)))
        centres = self.run_kmeans(cache, state)
        return replace(state, centres=centres, shifts=[*state.shifts, centre_shift(state.centres, centres)])

    def is_done(self, state: FitState) -> bool:
        return len(state.shifts) >= self.settings.rounds or has_converged(state.shifts, self.settings.tolerance)

    def count_codes(self, state: FitState) -> Tensor:
        """Return the number of occurrences of each code in a new sample of `sample_size` patches."""
        search = TreeSearch(state.centres)
        search.add_workload(self.settings.sample_size)
        counts = state.centres.new_zeros(len(state.centres), dtype=torch.int64)
        rng = self._make_rng(1 + len(state.shifts))
        for _, patches in self._sample_local_chunks(self.settings.sample_size, rng):
            counts += search.find_nearest(patches.to(counts.device)).bincount(minlength=len(counts))
        return self.ranks.all_reduce(counts)

    def sample_initial_centres(self, rng: np.random.Generator) -> FitState:
        """Line 3: sample distinct patches as centres, and select the coefficients from them and the anchors."""
        required_count = self.new_codeword_count
        target_count = max(required_count, 512)  # a small codebook needs extra patches to select its coefficients
        sample_size = max(2 * required_count, 1024)
        deduplicator = RowDeduplicator(self.anchors.codewords)
        distinct_batches = []
        distinct_count = 0
        for _ in range(_MAX_INITIALIZATION_ATTEMPTS):
            patches = torch.zeros(sample_size, PATCH_DIMENSION, dtype=torch.uint8)
            permutation = torch.from_numpy(rng.permutation(sample_size))
            for indices, chunk in self._sample_local_chunks(sample_size, rng):
                patches[permutation[indices]] = chunk
            patches = self.ranks.all_reduce(patches.to(self.ranks.device))
            new_indices = deduplicator.add(patches, target_count - distinct_count)
            distinct_batches.append(patches[new_indices])
            distinct_count += len(new_indices)
            if distinct_count >= required_count:
                break
        else:
            raise InputError(
                f"{required_count:,} new codewords need {required_count:,} distinct patches, but a sample of the "
                f"images contained {distinct_count:,}. Add more varied images, or request fewer codewords."
            )
        distinct_patches = torch.cat(distinct_batches)
        old_codewords = self.anchors.codewords
        coefficient_sample = torch.cat([distinct_patches[:512], old_codewords[:: max(1, len(old_codewords) // 256)]])
        centres = torch.cat([old_codewords, distinct_patches[:required_count]])
        return FitState(centres, select_coefficients(coefficient_sample, self.settings.components))

    def sample_patch_set(self, count: int, state: FitState, rng: np.random.Generator) -> PatchSet:
        return self._make_patch_set(state).extend(count, self._sample_local_chunks(count, rng))

    def run_kmeans(self, patches: PatchSet, state: FitState) -> Tensor:
        # The anchors' weights are frequencies in the old data. Scaled, the old data weighs as much as `patches`.
        anchors = replace(self.anchors, weights=self.anchors.weights * len(patches))
        backend = get_backend(self.settings.backend)
        return kmeans(patches, state.centres, self.settings.kmeans_iterations, backend, anchors)

    def _fill_cache(self, state: FitState, rng: np.random.Generator) -> PatchSet:
        """Lines 10-22. The number of samples is capped, so repetitive images may leave the cache partly filled."""
        settings = self.settings
        cache = self._make_patch_set(state)
        is_long_tail = None
        movable_count = self.new_codeword_count + self.anchors.movable_count
        # A cluster contributes at most twice the mean cluster size.
        max_per_bin = math.ceil(2 * settings.sample_size / (movable_count * _DISTANCE_BIN_COUNT))
        max_sample_count = 4 * math.ceil(settings.cache_size / settings.sample_size)
        for _ in range(max_sample_count):
            patches = self.sample_patch_set(settings.sample_size, state, rng)
            clusters, distances = self._assign_patches(patches, state)
            if is_long_tail is None:
                is_long_tail = long_tail(clusters, len(state.centres), settings.tail_threshold)
            order = torch.from_numpy(rng.permutation(len(patches))).to(clusters.device)
            keep_mask = select_for_cache(clusters, distances, is_long_tail, _DISTANCE_BIN_COUNT, max_per_bin, order)
            selected_indices = order[keep_mask[order]]
            keep_mask[selected_indices[settings.cache_size - len(cache) :]] = False  # these would overflow the cache
            cache.move_from(patches, keep_mask)
            if len(cache) == settings.cache_size:
                break
        return cache

    def _assign_patches(self, patches: PatchSet, state: FitState) -> tuple[Tensor, Tensor]:
        """Lines 4 and 11: return each patch's cluster, and its distance to the centre with pixel values in [0, 1]."""
        means = to_points(state.centres, patches.projection)[:, :-1]
        assignment = assign_clusters(patches, means, get_backend(self.settings.backend))
        return assignment.clusters, assignment.errors.double().sqrt_().div_(255)

    def _make_patch_set(self, state: FitState) -> PatchSet:
        return PatchSet(Projection(state.coefficients), self.storage, self.ranks)

    def _sample_local_chunks(self, count: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        return sample_patches(self.pool, count, self.settings, rng)

    def _make_rng(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, step])
