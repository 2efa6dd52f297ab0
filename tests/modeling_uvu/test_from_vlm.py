import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from modeling_uvu import uvu_from_vlm
from pixelvl.building import make_uvu
from tokenization_pixel import PixelCodebook


def load_model_and_processor(location):
    model = AutoModelForImageTextToText.from_pretrained(location, dtype=torch.float32).requires_grad_(False)
    return model, AutoProcessor.from_pretrained(location)


def assert_logits_match(converted, source, messages, split):
    (model, processor), (source_model, source_processor) = converted, source
    inputs = tiny.encode_conversations(processor, messages, **({} if split else {"do_image_splitting": False}))
    expected = tiny.encode_conversations(source_processor, messages, do_image_splitting=split)
    assert torch.equal(inputs.input_ids, expected.input_ids)
    assert (model(**inputs).logits - source_model(**expected).logits).abs().max() < 1e-3


@pytest.mark.parametrize("split", [False, True])
def test_from_vlm_matches_tiny_source_logits_at_any_image_size(tmp_path, vlm_dir, codebook_dir, split):
    make_uvu(tmp_path, from_vlm=vlm_dir, codebook=codebook_dir)
    converted, source = load_model_and_processor(tmp_path), load_model_and_processor(vlm_dir)
    for width, height in [(64, 64), (300, 100), (101, 303), *np.random.default_rng(0).integers(20, 400, (12, 2))]:
        images = [tiny.create_image(width, height), tiny.create_image(height, 77, seed=1)]
        assert_logits_match(
            converted,
            source,
            tiny.create_conversation(images=images, answer="red") + tiny.create_conversation("Why?"),
            split,
        )


@pytest.mark.pretrained
class TestSmolVLM:
    @pytest.fixture(scope="class")
    @classmethod
    def converted(cls):
        model, processor = uvu_from_vlm("HuggingFaceTB/SmolVLM-256M-Instruct")
        return model.requires_grad_(False), processor

    def test_from_vlm_matches_source_logits(self, tmp_path, converted):
        image_file = str(tmp_path / "coffee.jpg")
        Image.fromarray(data.coffee()).save(image_file)
        conversation = tiny.create_conversation("What is it?", [image_file])
        source = load_model_and_processor("HuggingFaceTB/SmolVLM-256M-Instruct")
        assert_logits_match(converted, source, conversation, split=False)
        # The tower takes seconds for each tile, so the logits of split images are compared on the tiny model.
        actual, expected = (tiny.encode_conversations(processor, conversation) for _, processor in (converted, source))
        assert torch.equal(actual.input_ids, expected.input_ids)

    def test_new_pixel_head_preserves_text_loss(self, converted):
        model, processor = converted
        codewords = torch.randint(256, (4096, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        model.set_codebook(PixelCodebook.from_codewords(codewords, torch.arange(4096)))
        chat = tiny.create_conversation("What is it?", [data.chelsea()], "A cat with green eyes.")
        inputs = tiny.encode_conversations(processor, chat, False, do_image_splitting=False)
        labels = inputs.input_ids.clone()
        labels[:, :-8] = -100
        joint = model(**inputs, labels=labels, pixel_labels=torch.full_like(labels, -100)).text_loss
        assert 0 <= joint - model(**inputs, labels=labels).loss < 1e-3
