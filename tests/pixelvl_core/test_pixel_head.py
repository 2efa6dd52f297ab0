import pytest
import torch

import tiny
from pixelvl_core.loss.pixel_head import PixelHead, calibrate_pixel_head
from tokenization_pixel import PixelCodebook


def test_initialized_head_predicts_code_frequencies():
    head, frequencies = PixelHead(8, 3), torch.tensor([0.7, 0.2, 0.1])
    head.initialize_weights(torch.randn(500, 8), frequencies)
    assert torch.allclose(head(torch.randn(5, 8)).exp(), frequencies)


def test_calibrate_separates_patches_from_text_once_and_preserves_code_odds():
    torch.manual_seed(0)
    text_head, head, frequencies = torch.nn.Linear(16, 500), PixelHead(16, 3), torch.tensor([0.7, 0.2, 0.1])
    head.initialize_weights(text_head.weight, frequencies)
    before_patch, before_text = torch.randn(2, 400, 16) + 3 * torch.randn(2, 1, 16)
    calibrate_pixel_head(head, text_head, before_patch[:200], before_text[:200])
    patch_probabilities, text_probabilities = (
        torch.cat([text_head(states), head(states)], 1).softmax(1)[:, 500:] for states in (before_patch, before_text)
    )
    assert patch_probabilities.sum(1).mean() > 0.95 and text_probabilities.sum(1).mean() < 0.001
    assert torch.allclose(head(before_patch).softmax(1), frequencies, atol=1e-4)
    calibrated_weight = head.weight.clone()
    calibrate_pixel_head(head, text_head, before_patch[200:], before_text[200:])
    assert torch.equal(head.weight, calibrated_weight)


def test_similar_codewords_get_similar_rows():
    torch.manual_seed(0)
    codebook, head = (
        PixelCodebook.from_codewords(tiny.create_flat_patches([(0, 0, 0), (9, 9, 9), (255, 0, 0)])),
        PixelHead(64, 3),
    )
    head.initialize_weights(torch.randn(500, 64), codebook.frequencies, codebook.compute_features())
    similar_distance, *dissimilar_distances = torch.pdist(head.weight).tolist()
    assert 0 < 5 * similar_distance < min(dissimilar_distances)


def test_initialize_from_head_keeps_rows_and_scales_new_codes_by_frequency():
    old_head, extended_head = PixelHead(3, 2), PixelHead(3, 4)
    old_head.load_state_dict({"weight": torch.tensor([[1.0, 2, 3], [4, 5, 6]]), "bias": torch.tensor([0.5, -1])})
    extended_head.initialize_from_head(old_head, torch.tensor([1, 1]), torch.tensor([0.2, 0.4, 0.3, 0.1]))
    hidden = torch.tensor([0.1, -0.2, 0.3])
    first, second = old_head(hidden).exp().tolist()
    assert extended_head(hidden).exp().tolist() == pytest.approx([first, second, second * 3 / 8, second / 8])
