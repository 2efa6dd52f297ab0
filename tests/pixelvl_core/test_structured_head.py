import math

import pytest
import torch

import tiny
from pixelvl_core.loss.pixel_head import calibrate_pixel_head
from pixelvl_core.loss.structured_head import StructuredPixelHead
from pixelvl_core.media.patch_features import FEATURE_COUNT, get_feature_basis, get_feature_scales
from pixelvl_core.media.patches import merge_patches, to_patches
from pixelvl_core.modeling.pixel_skip import compute_token_features
from tokenization_pixel import PixelCodebook


def make_grayscale_codebook(*levels, counts=None):
    return PixelCodebook.from_codewords(tiny.create_flat_patches([(level,) * 3 for level in levels]), counts)


def make_head(codebook, old_head=None):
    head = StructuredPixelHead(16, len(codebook.codewords))
    head.initialize_weights(codebook, old_head)
    return head


def test_initialized_head_predicts_frequencies_before_and_after_calibration():
    torch.manual_seed(0)
    head = make_head(make_grayscale_codebook(0, 90, 255, counts=torch.tensor([69, 19, 9])))
    text_head = torch.nn.Linear(16, 500, bias=False)
    before_patch, before_text = torch.randn(2, 400, 16) + 3 * torch.randn(2, 1, 16)
    assert torch.allclose(head(before_patch).exp(), torch.tensor([0.7, 0.2, 0.1]), atol=1e-5)
    head.standardize(before_patch)
    calibrate_pixel_head(head, text_head, before_patch, before_text)
    patch_probabilities, text_probabilities = (
        torch.cat([text_head(states), head(states)], 1).softmax(1)[:, 500:] for states in (before_patch, before_text)
    )
    assert patch_probabilities.sum(1).mean() > 0.95 and text_probabilities.sum(1).mean() < 0.001
    assert torch.allclose(head(before_patch).softmax(1), torch.tensor([0.7, 0.2, 0.1]), atol=1e-5)


def test_logits_match_formula():
    """Black and white have the luminance -2.5 and 2.5, and no other feature."""
    head = make_head(make_grayscale_codebook(0, 255))
    head.bias.data[0] = 1  # the predicted luminance
    head.bias.data[FEATURE_COUNT] = math.log(2)  # its log precision
    head.bias.data[-1] = 3  # the logsumexp
    black, white = ((1 + 0.6 * (luminance - 1) ** 2) ** -4 for luminance in (-2.5, 2.5))
    expected = [3 + math.log(score / (black + white)) for score in (black, white)]
    assert head(torch.zeros(16)).tolist() == pytest.approx(expected, abs=1e-4)


def test_training_on_one_code_generalizes_to_similar_codes_in_extended_codebook():
    head, state = make_head(make_grayscale_codebook(0, 245, 255)), torch.ones(1, 16)
    optimizer = torch.optim.Adam(head.parameters(), 0.002)
    for _ in range(10):
        logsumexp, target_logit = head(state, torch.tensor([2]))
        (logsumexp - target_logit).backward()
        optimizer.step()
    extended_head = make_head(make_grayscale_codebook(0, 245, 255, 10, 250), head)
    dark, light, _, new_dark, new_light = extended_head(state)[0].softmax(0).tolist()
    assert min(light, new_light) > 2 * max(dark, new_dark)  # none of the four was ever a target


def test_token_features_match_projection_of_token_pixels():
    torch.manual_seed(0)
    image = torch.randn(3, 48, 72)
    merged = merge_patches(to_patches(image, 8).flatten(2), 3).flatten(0, 1)
    expected = torch.einsum("cij,ijcf->f", image[:, 24:, 24:48], get_feature_basis(24)) * get_feature_scales()
    torch.testing.assert_close(compute_token_features(merged, 3, 8)[4], expected, atol=1e-5, rtol=1e-5)
