import pytest
import torch

from pixelvl.training.pixel_supervision.targets import balance_targets

FREQUENCIES = torch.tensor([0.6, 0.3, 0.1])


def test_balance_targets_keeps_fraction_of_each_view_regardless_of_padding():
    labels = torch.tensor([-100, *[0, 1, 2, 0] * 2, -100, -100, 1, 2, 0, -100])
    view_indices = (torch.arange(15) > 9).long()
    sampled = balance_targets(labels, view_indices, FREQUENCIES, 0.5, [1])
    assert [(part >= 0).sum() for part in (sampled[:10], sampled[10:])] == [4, 2]
    assert torch.equal(sampled[sampled >= 0], labels[sampled >= 0])
    padded = [torch.cat([torch.full((5,), -100), row]) for row in (labels, view_indices)]
    assert torch.equal(balance_targets(*padded, FREQUENCIES, 0.5, [1])[5:], sampled)


def test_balance_targets_samples_by_inverse_frequency():
    labels = torch.tensor([0, 1, 2, -100] * 6000)
    sampled = balance_targets(labels, torch.arange(24000) // 4, FREQUENCIES, 0.3, [0])
    assert (sampled[sampled >= 0].bincount() / 6000).tolist() == pytest.approx([1 / 9, 2 / 9, 6 / 9], abs=0.02)


def test_balance_targets_leaves_text_only_row_unchanged():
    assert balance_targets(torch.full((4,), -100), torch.zeros(4), FREQUENCIES, 0.5, [0]).tolist() == [-100] * 4
