import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pixelvl_core.errors import InputError
from pixelvl_core.loss import blockwise_softmax, structured_head
from pixelvl_core.loss.joint_loss import compute_joint_loss
from pixelvl_core.modeling.causal_lm import PIXEL_HEADS


def make_loss_inputs(vocab_size=50, codebook_size=30, length=12, hidden_size=16, head_type="free"):
    torch.manual_seed(0)
    target_types = torch.randint(3, (2, length))
    labels = torch.randint(vocab_size, target_types.shape).masked_fill(target_types != 0, -100)
    pixel_labels = torch.randint(codebook_size, target_types.shape).masked_fill(target_types != 1, -100)
    hidden = (3 * torch.randn(2, length, hidden_size)).requires_grad_()
    pixel_head = PIXEL_HEADS[head_type](hidden_size, codebook_size)
    for tensor in pixel_head.state_dict().values():
        tensor.normal_(std=0.2)
    return hidden, labels, nn.Linear(hidden_size, vocab_size, bias=False), pixel_labels, pixel_head


def compute_reference_losses(hidden, labels, text_head, pixel_labels, pixel_head):
    logits = torch.cat([text_head(hidden), pixel_head(hidden)], -1)[:, :-1].transpose(1, 2)
    shifted = torch.where(pixel_labels >= 0, pixel_labels + text_head.out_features, -100)
    return [nn.functional.cross_entropy(logits, targets[:, 1:]) for targets in (labels, shifted)]


@pytest.mark.parametrize(
    ("block_size", "autocast", "tolerance"), [(7, False, 1e-5), (4096, False, 1e-5), (7, True, 2e-2)]
)
@pytest.mark.parametrize("head_type", PIXEL_HEADS)
def test_joint_loss_value_and_gradients_match_float64(monkeypatch, block_size, autocast, tolerance, head_type):
    monkeypatch.setattr(blockwise_softmax, "MAX_BLOCK_ROWS", block_size)
    monkeypatch.setattr(structured_head, "_CPU_BLOCK_ELEMENTS", block_size)
    hidden, labels, text_head, pixel_labels, pixel_head = make_loss_inputs(codebook_size=600, head_type=head_type)
    hidden64 = hidden.detach().double().requires_grad_()
    text_head64, pixel_head64 = copy.deepcopy(text_head).double(), copy.deepcopy(pixel_head).double()
    with torch.autocast("cpu", enabled=autocast):
        text, image, _ = compute_joint_loss(hidden, labels, text_head, pixel_labels, pixel_head)
    expected_text, expected_image = compute_reference_losses(hidden64, labels, text_head64, pixel_labels, pixel_head64)
    gradients = torch.autograd.grad(text + 0.5 * image, [hidden, text_head.weight, *pixel_head.parameters()])
    expected_gradients = torch.autograd.grad(
        expected_text + 0.5 * expected_image, [hidden64, text_head64.weight, *pixel_head64.parameters()]
    )
    for value, expected in zip(
        [text, image, *gradients], [expected_text, expected_image, *expected_gradients], strict=True
    ):
        assert (value - expected).norm() <= tolerance * expected.norm()


def test_softmax_includes_pixel_logits_only_with_pixel_labels():
    _, labels, text_head, pixel_labels, pixel_head = make_loss_inputs()
    hidden = torch.zeros(2, 12, 16)
    nn.init.zeros_(pixel_head.bias)
    assert compute_joint_loss(hidden, labels, text_head, None, pixel_head).text.item() == pytest.approx(math.log(50))
    no_targets = compute_joint_loss(hidden, labels, text_head, torch.full_like(pixel_labels, -100), pixel_head)
    assert (no_targets.text.item(), no_targets.image.item()) == pytest.approx((math.log(80), 0))


def test_joint_loss_and_gradient_are_zero_without_targets():
    hidden, labels, text_head, *_ = make_loss_inputs()
    loss = compute_joint_loss(hidden, torch.full_like(labels, -100), text_head).text
    loss.backward()
    assert loss == 0
    assert not hidden.grad.any() and not text_head.weight.grad.any()


def test_text_correct_counts_argmax_matches():
    hidden, _, text_head, *_ = make_loss_inputs()
    labels = text_head(hidden).argmax(-1).roll(1, 1)
    labels[0, 3] = (labels[0, 3] + 1) % 50
    assert compute_joint_loss(hidden, labels, text_head).text_correct == 2 * 11 - 1


@pytest.mark.parametrize("head_type", PIXEL_HEADS)
def test_joint_loss_never_materializes_full_logits(head_type):
    class MaxTensorSizeTracker(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    arguments = make_loss_inputs(
        vocab_size=50_000, codebook_size=200_000, length=150, hidden_size=4, head_type=head_type
    )
    target_count = int((arguments[1] >= 0).sum() + (arguments[3] >= 0).sum())
    with MaxTensorSizeTracker() as tracker:
        sum(compute_joint_loss(*arguments)[:2]).backward()
    code_terms_size = 61 * 200_000 if head_type == "structured" else 0
    assert 0 < tracker.size <= max(target_count * 4096, code_terms_size)


def test_joint_loss_error_names_out_of_range_label():
    hidden, labels, text_head, pixel_labels, pixel_head = make_loss_inputs()
    pixel_labels[0, 5] = 30
    with pytest.raises(InputError, match="pixel_labels contains 30"):
        compute_joint_loss(hidden, labels, text_head, pixel_labels, pixel_head)
