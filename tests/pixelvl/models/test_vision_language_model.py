"""`VisionLanguageModel` against the wrapped model's own forward pass, on one unpadded row at a time."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from pixelvl.data.collator import ConversationCollator
from pixelvl.loading import load_codebook, load_model, load_processor
from pixelvl.models.batches import Batch
from pixelvl.models.tower_cache import TowerCache
from pixelvl.models.vision_language_model import VisionLanguageModel

NATIVE_MODELS = ["uvu_dir", "haplo_dir", "warm_dir"]
PACKABLE_MODELS = [*NATIVE_MODELS, "smolvlm", "qwen3_vl", "gemma3", "gemma4"]


def create_rows():
    conversations = [
        tiny.create_conversation(images=[tiny.create_image(150, 70)], answer="red green"),
        tiny.create_conversation("Hi", answer="blue"),
        tiny.create_conversation(images=[tiny.create_image(60, 170, 1)], answer="white, green and blue"),
    ]
    return [{"messages": conversation} for conversation in conversations]


def create_batch(vlm, is_packed=False):
    inputs = ConversationCollator(vlm.processor, None)(create_rows())
    batch = Batch.from_dict(inputs)
    if not is_packed:
        return batch
    return replace(batch, inputs=batch.inputs | {"position_ids": vlm.compute_position_ids(inputs)}).pack()


def compute_reference_log_probs(model, processor):
    """Return float64 log-probabilities for each row, aligned with its tokens, and 0 where it has no target."""
    log_probs_by_row = []
    for row in create_rows():
        inputs = ConversationCollator(processor, None)([row])
        labels = inputs.pop("labels")[0, 1:]
        log_softmax = model(**inputs, use_cache=False).logits[0, :-1].double().log_softmax(-1)
        log_probs = log_softmax.gather(1, labels.clamp(min=0)[:, None])[:, 0] * (labels >= 0)
        log_probs_by_row.append(torch.nn.functional.pad(log_probs, (1, 0)))
    return log_probs_by_row


def compute_gradients(model, value):
    model.zero_grad()
    value.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: gradient for name, gradient in gradients.items() if gradient is not None and gradient.any()}


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        *((name, is_packed) for name in PACKABLE_MODELS for is_packed in (False, True)),
        ("qwen3_5", False),
        ("llava_next", False),
    ],
)
def test_token_log_probs_and_gradients_match_log_softmax_of_logits(request, stock_dir, name, is_packed):
    directory = request.getfixturevalue(name) if name in NATIVE_MODELS else stock_dir(name)
    vlm = VisionLanguageModel(load_model(directory), load_processor(directory))
    expected_rows = compute_reference_log_probs(vlm.model, vlm.processor)
    if is_packed:
        expected = torch.cat(expected_rows)[None]
    else:
        expected = torch.nn.utils.rnn.pad_sequence(expected_rows, batch_first=True)

    actual = vlm.compute_token_log_probs(create_batch(vlm, is_packed))
    assert (expected < 0).sum() >= 9
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=1e-5)
    weights = torch.rand(expected.shape, generator=torch.Generator().manual_seed(0))
    expected_gradients = compute_gradients(vlm.model, (weights * expected).mean())
    actual_gradients = compute_gradients(vlm.model, (weights * actual).mean())
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-5, rtol=1e-3)


@torch.no_grad()
def test_loss_and_log_probs_apply_logit_softcap(stock_dir):
    vlm = VisionLanguageModel(load_model(stock_dir("gemma4")), load_processor(stock_dir("gemma4")))
    vlm.model.lm_head.weight = torch.nn.Parameter(10 * vlm.model.lm_head.weight)  # so that the logits exceed the cap
    batch = create_batch(vlm)
    is_target = batch.labels[:, 1:] >= 0
    targets = batch.labels[:, 1:][is_target]
    hidden_states = vlm.model.model(**batch.inputs, use_cache=False).last_hidden_state[:, :-1][is_target]
    uncapped_logits = hidden_states.double() @ vlm.model.lm_head.weight.double().T
    softcap = vlm.config.text_config.final_logit_softcapping
    capped_logits = softcap * torch.tanh(uncapped_logits / softcap)
    expected_losses = torch.nn.functional.cross_entropy(capped_logits, targets, reduction="none")
    assert torch.nn.functional.cross_entropy(uncapped_logits, targets) > expected_losses.mean() + 1

    log_probs = vlm.compute_token_log_probs(batch)[:, 1:][is_target]
    torch.testing.assert_close(log_probs.double(), -expected_losses, atol=1e-4, rtol=1e-5)
    assert vlm.compute_loss(batch).loss.item() == pytest.approx(expected_losses.mean().item(), rel=1e-5)


def list_module_members(model):
    """Return the class, attribute names and forward hooks of every module."""
    return {
        name: (type(module), sorted(dir(module)), list(module._forward_hooks), list(module._forward_pre_hooks))
        for name, module in model.named_modules()
    }


@pytest.mark.parametrize("model_type", ["smolvlm", "qwen3_vl", "gemma4", "llava_next"])
def test_wrapping_adds_no_attribute_to_stock_model(tmp_path, stock_dir, codebook_dir, model_type):
    model = AutoModelForImageTextToText.from_pretrained(stock_dir(model_type))
    processor = AutoProcessor.from_pretrained(stock_dir(model_type))
    # transformers itself adds attributes in a model's first forward pass and save.
    model(**ConversationCollator(processor, None)(create_rows()))
    model.save_pretrained(tmp_path / "stock")
    original_members, original_config = list_module_members(model), model.config.to_dict()

    vlm = VisionLanguageModel(model, processor)
    vlm.pixel_state.set_codebook(load_codebook(codebook_dir))
    vlm.compute_loss(create_batch(vlm, vlm.family.supports_packing)).loss.backward()
    with torch.no_grad(), vlm.reuse_tower_features(TowerCache()):
        vlm.compute_token_log_probs(create_batch(vlm))
    with vlm.expose_pixel_head():
        assert model.pixel_head is vlm.pixel_state.pixel_head
    vlm.save(tmp_path / "wrapped")

    assert list_module_members(model) == original_members
    assert model.config.to_dict() == original_config
    assert "save_pretrained" not in vars(model) and "forward" not in vars(model)
