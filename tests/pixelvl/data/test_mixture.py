from collections import Counter
from itertools import islice

import numpy as np
import pytest

from pixelvl.data.data_loader import GlobalBatchConfig
from pixelvl.data.mixture import MapStyleSource, Mixture, fill_packs


def list_epoch_rows(mixture, epoch):
    return [row for pack in mixture.iterate_packs(epoch) for row in pack]


def test_unweighted_epoch_is_new_permutation_of_all_rows():
    mixture = Mixture([MapStyleSource(range(7)), MapStyleSource(range(30))])
    all_rows = [(0, index) for index in range(7)] + [(1, index) for index in range(30)]
    assert sorted(list_epoch_rows(mixture, 0)) == sorted(list_epoch_rows(mixture, 1)) == all_rows
    assert list_epoch_rows(mixture, 0) != list_epoch_rows(mixture, 1) == list_epoch_rows(mixture, 1)


def test_weights_set_fractions_and_epochs_cover_all_rows():
    mixture = Mixture([MapStyleSource(range(10)), MapStyleSource(range(30))], [3, 1])
    assert Counter(source for source, _ in list_epoch_rows(mixture, 0)) == {0: 30, 1: 10}
    counts = Counter(row for epoch in range(3) for row in list_epoch_rows(mixture, epoch))
    assert [counts[1, index] for index in range(30)] == [1] * 30


def test_streams_mix_by_weight_and_repeat():
    streams = [lambda *_, name=name: [({"rows": 0}, [(name, 1)] * 5)] for name in "ab"]
    counts = Counter(pack[0] for pack in islice(Mixture(streams, [1, 4]).iterate_packs(0), 4000))
    assert counts["a"] / 4000 == pytest.approx(0.2, abs=0.02)


def test_fill_packs_keeps_all_rows_with_high_utilization():
    lengths = np.random.default_rng(0).lognormal(6, 1, 3000).astype(int).clip(1, 8192)
    packs = list(fill_packs(enumerate(lengths), 8192))
    assert sorted(row for pack in packs for row in pack) == list(range(3000))
    assert max(lengths[pack].sum() for pack in packs) <= 8192
    assert lengths.sum() / (8192 * len(packs)) > 0.95


@pytest.mark.parametrize(
    "shape", [GlobalBatchConfig(12), GlobalBatchConfig(3, 4), GlobalBatchConfig(2, 2, 3), GlobalBatchConfig(1, 1, 12)]
)
def test_step_rows_are_independent_of_batch_layout(shape):
    by_rank = [list(shape.iterate_batches(([row] for row in range(26)), rank)) for rank in range(shape.world_size)]
    assert {len(batches) for batches in by_rank} == {3 * shape.accumulation_steps}
    for step, expected in enumerate([range(12), range(12, 24), range(24, 26)]):
        step_slice = slice(step * shape.accumulation_steps, (step + 1) * shape.accumulation_steps)
        assert sorted(row for batches in by_rank for batch in batches[step_slice] for row in batch) == list(expected)
