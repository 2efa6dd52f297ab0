import torch

from pixelvl.models.tower_cache import TowerCache, compute_device_digest


def test_features_beyond_memory_capacity_round_trip_through_disk(tmp_path):
    views, encoded_views = torch.randn(6, 4, 8).unbind(), []

    def encode_views(views, _):
        encoded_views.extend(views)
        return [(2 * view).bfloat16() for view in views]

    cache = TowerCache(2 * 64, disk=(tmp_path, 3 * 64))
    for _ in range(2):
        for view in reversed(views):
            assert cache.run(encode_views, [view], [None])[0].equal((2 * view).bfloat16())
    assert len(encoded_views) == 6 and len(cache.spill_file.entries) == 3 and not any(tmp_path.iterdir())


def test_device_digest_changes_with_values_and_order():
    view = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    variants = [view.flip(0), view.mT, -view, view.roll(1), torch.zeros_like(view), torch.ones_like(view)]
    variants += [view.flatten().index_fill(0, torch.tensor(index), 0) for index in range(0, view.numel(), 97)]
    digests = [tuple(compute_device_digest(tensor).tolist()) for tensor in (view.clone(), view, *variants)]
    assert digests[0] == digests[1] and len({*digests}) == len(digests) - 1
