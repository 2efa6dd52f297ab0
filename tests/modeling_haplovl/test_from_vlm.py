import pytest
import torch
from PIL import Image
from skimage import data
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from modeling_haplovl import haplovl_from_vlm

LONG_TEXT = "The quick brown fox jumps over the lazy dog. " * 30


def create_images_after_text(images):
    conversation = tiny.create_conversation(images=images)
    conversation[0]["content"].insert(0, {"type": "text", "text": LONG_TEXT})
    return conversation


def assert_matches_source(location, conversations, splits):
    source = AutoModelForImageTextToText.from_pretrained(location, dtype=torch.float32)
    source_processor, (model, processor) = AutoProcessor.from_pretrained(location), haplovl_from_vlm(location)
    for conversation in conversations:
        for split in splits:
            source_inputs = tiny.encode_conversations(source_processor, conversation, do_image_splitting=split)
            inputs = tiny.encode_conversations(processor, conversation, do_image_splitting=split)
            assert torch.equal(inputs["input_ids"], source_inputs["input_ids"])
            with torch.no_grad():
                expected, actual = source(**source_inputs).logits, model(**inputs).logits
            torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)
            kl_divergence = (expected.softmax(-1) * (expected.log_softmax(-1) - actual.log_softmax(-1))).sum(-1)
            assert kl_divergence.max() < 1e-5


def test_from_vlm_matches_source_logits(vlm_dir):
    images = [tiny.create_image(200, 90), tiny.create_image(50, 70, 1)]
    conversations = [
        tiny.create_conversation(),
        create_images_after_text(images[:1]),
        tiny.create_conversation(images=images),
    ]
    assert_matches_source(vlm_dir, conversations, [False, True])


@pytest.mark.pretrained
def test_from_vlm_matches_pretrained_smolvlm_logits():
    conversations = [tiny.create_conversation(), create_images_after_text([Image.fromarray(data.coffee())])]
    assert_matches_source("HuggingFaceTB/SmolVLM-256M-Instruct", conversations, [False])
