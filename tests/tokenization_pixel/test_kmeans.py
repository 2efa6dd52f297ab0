import numpy as np
import pytest
import torch

import tiny
from tokenization_pixel.fitting.clustering.assignment import build_faiss_index, build_native_index
from tokenization_pixel.fitting.clustering.kmeans import (
    Anchors,
    assign_clusters,
    centre_shift,
    kmeans,
    shrink_residuals,
)
from tokenization_pixel.fitting.clustering.patch_set import PatchSet, to_points
from tokenization_pixel.fitting.clustering.reseeding import reseed_centres, split_worst_clusters
from tokenization_pixel.fitting.ranks import Ranks
from tokenization_pixel.fitting.storage import Storage
from tokenization_pixel.search.projection import Projection
from tokenization_pixel.search.scanning import ScanTable

GREY_LEVEL_STEP = 3072**0.5  # the change in the first coefficient per grey level


def make_grey_patches(*values):
    return tiny.create_flat_patches((value,) * 3 for value in values).flatten(1)


def make_anchors(*levels_and_weights):
    return Anchors(
        make_grey_patches(0, *(grey for grey, _ in levels_and_weights))[1:],
        torch.tensor([weight for _, weight in levels_and_weights]),
    )


@pytest.fixture
def make_patch_set(tmp_path):
    def build_patch_set(patches):
        chunks = zip(torch.arange(len(patches)).split(3), patches.split(3), strict=True)
        return PatchSet(Projection(torch.arange(16)), Storage(10_000, tmp_path), Ranks()).extend(len(patches), chunks)

    return build_patch_set


def build_scan_index(centres):
    """The search that the native backend uses on a GPU."""
    return lambda points: torch.cat([scores.find_best_rows() for _, scores in ScanTable(centres).scan(points)])


@pytest.mark.parametrize("size", [1, 77, 1500])
@pytest.mark.parametrize("backend", [build_native_index, build_faiss_index, build_scan_index])
def test_backend_matches_float64_nearest_centre(backend, size):
    if backend is build_faiss_index:
        pytest.importorskip("faiss")
    points, centres = torch.randn(2, 1500, 40, generator=torch.Generator().manual_seed(0)) / torch.arange(1, 41)
    expected = torch.cdist(points.double(), centres[:size].double()).argmin(1)
    assert torch.equal(backend(centres[:size])(points), expected)


def test_assign_clusters_returns_errors_counts_and_sums(make_patch_set):
    patches = make_patch_set(make_grey_patches(10, 200, 14, 14))
    assignment = assign_clusters(
        patches, to_points(make_grey_patches(190, 11), patches.projection)[:, :-1], build_native_index
    )
    assert assignment.clusters.tolist() == [1, 0, 1, 1] and assignment.counts.tolist() == [1, 3]
    assert (assignment.errors.sqrt() / GREY_LEVEL_STEP).tolist() == pytest.approx([1, 10, 3, 3], abs=0.02)
    assert (assignment.sums[:, 0] / GREY_LEVEL_STEP).tolist() == pytest.approx([200 - 128, 38 - 3 * 128], abs=0.03)


def test_kmeans_moves_each_centre_to_its_cluster_mean(make_patch_set):
    centres = kmeans(
        make_patch_set(make_grey_patches(10, 12, 14, 100, 104, 200, 210)),
        make_grey_patches(255, 0, 90),
        3,
        build_native_index,
        make_anchors(),
    )
    assert torch.equal(centres, make_grey_patches(205, 12, 102))


def test_kmeans_weights_anchors_and_keeps_unused_ones(make_patch_set):
    anchors = make_anchors((0, torch.inf), (90, 4.0), (160, 1.0))
    centres = kmeans(
        make_patch_set(make_grey_patches(10, 12, 100, 104, 240, 250)),
        make_grey_patches(0, 90, 160, 255),
        3,
        build_native_index,
        anchors,
    )
    assert torch.equal(centres, make_grey_patches(0, (4 * 90 + 100 + 104) // 6, 160, 245))


def test_undersized_cluster_mean_splits_highest_error_cluster(make_patch_set):
    patches = make_patch_set(make_grey_patches(27, 29, 118, 123, 143))
    means = to_points(make_grey_patches(28, 128, 255), patches.projection)[:, :-1]
    split = split_worst_clusters(means, patches, torch.tensor([0, 0, 1, 1, 1]), torch.tensor([1, 1, 100, 25, 225]))
    assert (split[:, 0] / GREY_LEVEL_STEP).tolist() == pytest.approx([-100, 0, 0.15], abs=0.01)


def test_reseed_replaces_empty_and_duplicate_centres_with_highest_error_patches(make_patch_set):
    clusters, errors = torch.tensor([0, 1, 0, 0, 1]), torch.tensor([0, 1, 240, 240, 80]) ** 2
    centres = reseed_centres(
        make_grey_patches(10, 10, 0),
        make_grey_patches(1, 2, 3),
        make_patch_set(make_grey_patches(10, 11, 250, 250, 90)),
        clusters,
        errors,
    )
    assert torch.equal(centres, make_grey_patches(10, 250, 90))


def test_reseed_falls_back_to_previous_centres_when_patches_are_identical(make_patch_set):
    zeros = torch.zeros(2, dtype=torch.int64)
    assert torch.equal(
        reseed_centres(
            make_grey_patches(5, 0, 0),
            make_grey_patches(5, 6, 7),
            make_patch_set(make_grey_patches(5, 5)),
            zeros,
            zeros,
        ),
        make_grey_patches(5, 6, 7),
    )


def test_shrink_residuals_removes_noise_and_keeps_shared_detail():
    generator, basis = torch.Generator().manual_seed(0), Projection(torch.arange(16)).compute_basis()
    noise = 20 * torch.randn(9, 3072, generator=generator, dtype=torch.float64)
    noise -= noise @ basis.T @ basis
    members = torch.stack([noise[1:], noise[0] + noise[1:], noise[0].expand(8, -1)])
    means = shrink_residuals(100 + members.mean(1), basis, torch.full((3,), 8), members.square().sum((1, 2))) - 100
    assert means[0].norm() < 0.1 * members[0].mean(0).norm()
    assert (means[1] - noise[0]).norm() < (members[1].mean(0) - noise[0]).norm()
    torch.testing.assert_close(means[2], noise[0])


def test_centre_shift_is_root_mean_square_change():
    assert centre_shift(make_grey_patches(0, 7), make_grey_patches(51, 7)) == pytest.approx(np.sqrt(0.2**2 / 2))


def test_constant_positional_encoding_does_not_change_assignment():
    patches = torch.from_numpy(np.stack([tiny.create_image(32, 32, seed) for seed in range(60)])).flatten(1) // 2
    offset = (63 + 63 * torch.arange(3072).sin()).byte()
    unshifted, shifted = (Projection(torch.arange(64))(p)[:, :-1].float() for p in (patches, patches + offset))
    assert torch.equal(build_native_index(unshifted[:9])(unshifted), build_native_index(shifted[:9])(shifted))
