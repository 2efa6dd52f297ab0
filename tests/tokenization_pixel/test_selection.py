import torch

from tokenization_pixel.fitting.clustering.selection import (
    distinct_distances,
    long_tail,
    select_for_cache,
    stratified_sample,
)


def test_distinct_distances_keeps_one_patch_per_distance_and_cluster():
    clusters = torch.tensor([0, 0, 0, 0, 1, 1])
    distances = torch.tensor([1.0, 1.000001, 1.00002, 1.0, 1.0, 1.0])
    assert distinct_distances(clusters, distances).tolist() == [True, False, True, False, True, False]


def test_long_tail_selects_clusters_below_threshold():
    assert long_tail(torch.tensor([0, 0, 0, 1, 1]), size=3, threshold=3).tolist() == [False, True, True]


def test_stratified_sample_uses_equal_width_distance_bins():
    distances = torch.tensor([10, 10.1, 10.2, 10.3, 12.5, 13.8, 13.9, 14, 7, 7])
    clusters = torch.tensor([0] * 8 + [1] * 2)
    keep_mask = stratified_sample(clusters, distances, bins=4, per_bin=2, order=torch.arange(10).flip(0))
    assert keep_mask.nonzero().flatten().tolist() == [2, 3, 4, 6, 7, 8, 9]


def test_select_for_cache_keeps_long_tail_and_subsamples_other_clusters():
    clusters = torch.tensor([0, 0, 1, 1, 1, 1, 1])
    distances = torch.tensor([5.0, 5, 1, 1, 1.1, 9, 9])
    keep_mask = select_for_cache(clusters, distances, torch.tensor([True, False]), 2, 1, torch.arange(7))
    assert keep_mask.tolist() == [True, True, True, False, False, True, False]
