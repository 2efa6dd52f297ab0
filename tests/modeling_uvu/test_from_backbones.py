import numpy as np
import pytest
import torch
from skimage import data
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import tiny
from modeling_uvu import uvu_from_backbones
from modeling_uvu.towers import run_tower
from pixelvl_core.errors import InputError
from tokenization_pixel import PixelCodebook


def assert_matches_sources(output_directory, vision, llm, image):
    """Check that a saved model matches its sources' features and logits, and that its logits depend on the image."""
    new_model, processor = uvu_from_backbones(vision, llm)
    new_model.save_pretrained(output_directory)
    model = AutoModelForImageTextToText.from_pretrained(output_directory).requires_grad_(False)
    assert str(output_directory.parent) not in (output_directory / "config.json").read_text()

    messages = [{"role": "user", "content": "What colour is it? 123"}]
    ids = AutoTokenizer.from_pretrained(llm).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    inputs = tiny.encode_conversations(processor, messages)
    assert inputs.input_ids[0].tolist() == ids
    expected = AutoModelForCausalLM.from_pretrained(llm, dtype=torch.float32)(inputs.input_ids).logits
    assert torch.allclose(model(**inputs).logits[..., : expected.shape[-1]], expected, atol=1e-4)

    source = AutoModel.from_pretrained(vision)
    source, settings = getattr(source, "vision_model", source), processor.image_processor
    square_inputs = settings(image, return_tensors="pt")
    grid = tuple(square_inputs.image_grid_thw[0, 1:].tolist())
    if source.config.model_type == "siglip2_vision_model":
        expected = source(square_inputs.pixel_values[None], torch.ones(1, grid[0] * grid[1]), torch.tensor([grid]))
    else:
        pixels = (torch.tensor(image) / 255 - torch.tensor(settings.image_mean)) / torch.tensor(settings.image_std)
        expected = source(pixels.permute(2, 0, 1)[None])
    features = run_tower(model.model.vision_tower, [square_inputs.pixel_values], [grid])[0]
    assert torch.allclose(features, expected.last_hidden_state[0, -len(features) :], atol=1e-3)

    wide_inputs = [
        tiny.encode_conversations(processor, tiny.create_conversation(images=[tiny.create_image(900, 300, seed)]))
        for seed in (0, 1)
    ]
    assert wide_inputs[0].image_grid_thw[0, 2] > 2 * wide_inputs[0].image_grid_thw[0, 1]
    assert not torch.allclose(*(model(**inputs).logits[0, -1] for inputs in wide_inputs))


@pytest.mark.parametrize(
    ("tower", "side", "llm", "tied"),
    [
        ("siglip2", 64, "qwen2", True),
        ("siglip", 64, "llama", False),
        ("clip", 64, "mistral", False),
        ("dinov2", 56, "qwen3", True),
        ("siglip", 64, "smollm3", True),
    ],
)
def test_from_backbones_matches_tiny_sources(tmp_path, tower, side, llm, tied):
    sources = tiny.save_tower(tmp_path / "tower", tower), tiny.save_llm(tmp_path / "llm", llm, tied)
    assert_matches_sources(tmp_path / "uvu", *sources, data.astronaut()[:side, :side])


@pytest.mark.pretrained
def test_from_backbones_matches_pretrained_siglip_and_smollm2(tmp_path):
    sources = "google/siglip-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_matches_sources(tmp_path / "uvu", *sources, data.astronaut()[:224, :224])

    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "uvu").requires_grad_(False)
    model.set_codebook(PixelCodebook.from_codewords(np.stack([tiny.create_image(32, 32, seed) for seed in range(256)])))
    ids = AutoTokenizer.from_pretrained(sources[1])("The capital of France is Paris.", return_tensors="pt").input_ids
    joint = model(ids, labels=ids, pixel_labels=torch.full_like(ids, -100)).text_loss
    assert 0 <= joint - model(ids, labels=ids).loss < 1e-2


def test_from_backbones_is_deterministic(tower_dir, llm_dir):
    first, second = (uvu_from_backbones(tower_dir, llm_dir)[0].state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_from_backbones_error_names_unsupported_model_type(tower_dir, llm_dir):
    with pytest.raises(InputError, match=r"is a qwen2 model.*SigLIP"):
        uvu_from_backbones(llm_dir, llm_dir)
    with pytest.raises(InputError, match=r"is a siglip2 model.*llama"):
        uvu_from_backbones(tower_dir, tower_dir)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_from_backbones_rejects_language_model_without_tokenizer(tmp_path, tower_dir, model_type):
    tiny.create_text_config(model_type, tiny.create_tokenizer()).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lacks its tokenizer"):
        uvu_from_backbones(tower_dir, tmp_path)
