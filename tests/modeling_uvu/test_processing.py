import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Siglip2ImageProcessor

import tiny
from modeling_uvu.image_processing_uvu import compute_native_grid
from pixelvl_core.errors import InputError


@pytest.mark.parametrize(
    ("size", "grid"), [((96, 160), (3, 5)), ((2000, 4000), (4, 8)), ((1, 1), (2, 2)), ((1, 5000), (1, 32))]
)
def test_native_grid_matches_expected_values(size, grid):
    assert compute_native_grid(size, token_size=32, min_tokens=4, max_tokens=32) == grid


def test_native_grid_preserves_aspect_ratio_within_token_limit():
    for height, width in np.random.default_rng(0).integers(600, 3000, (300, 2)).tolist():
        rows, cols = compute_native_grid((height, width), 32, 64, 256)
        assert 200 <= rows * cols <= 256
        assert rows / cols == pytest.approx(height / width, rel=0.12)


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": True}, {"keep_aspect_ratio": False}])
@pytest.mark.parametrize("size", [(1, 1), (1, 500), (3, 500), (500, 3), (420, 1120), (97, 64)])
def test_processor_and_model_token_counts_match(model, processor, size, options):
    inputs = tiny.encode_conversations(
        processor, tiny.create_conversation(images=[tiny.create_image(*size)]), return_pixel_patches=True, **options
    )
    token_count = int((inputs.input_ids == processor.image_token_id).sum())
    features = model.get_image_features(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    assert token_count == sum(map(len, features)) == len(inputs.pixel_patches)
    assert processor._get_num_multimodal_tokens([size[::-1]], **options).num_image_tokens == [token_count]


def test_patch_layout_matches_siglip2_processor(processor):
    image, image_processor = tiny.create_image(96, 64), processor.image_processor
    reference_processor = Siglip2ImageProcessor(
        image_mean=image_processor.image_mean, image_std=image_processor.image_std, max_num_patches=24
    )
    expected = reference_processor(image, return_tensors="pt")
    assert expected.spatial_shapes.tolist() == [[4, 6]]
    assert torch.allclose(image_processor(image, return_tensors="pt").pixel_values, expected.pixel_values[0], atol=1e-6)


def test_pixel_patches_match_image_crops(processor):
    image = tiny.create_image(96, 64)
    patches = processor.image_processor(image, return_pixel_patches=True, return_tensors="pt").pixel_patches
    assert np.array_equal(patches[4], image.crop((32, 32, 64, 64)))


def test_transparent_image_file_is_composited_on_white(tmp_path, processor):
    Image.new("RGBA", (64, 64)).save(tmp_path / "transparent.png")
    transparent, white = (
        tiny.encode_conversations(processor, tiny.create_conversation(images=[image])).pixel_values
        for image in (str(tmp_path / "transparent.png"), Image.new("RGB", (64, 64), "white"))
    )
    assert torch.equal(transparent, white)


def test_assistant_masks_cover_answers_and_eos_tokens(processor):
    messages = tiny.create_conversation(
        "Is <image> a tag?", [tiny.create_image()], "red <|im_end|>"
    ) + tiny.create_conversation(answer="blue")
    inputs = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", return_assistant_tokens_mask=True
    )
    answers = inputs.input_ids[inputs.assistant_masks.bool()]
    assert processor.decode(answers) == "red <|im_end|><|im_end|>blue<|im_end|>"
    assert (answers == processor.tokenizer.eos_token_id).sum() == 2
    assert (inputs.input_ids == processor.image_token_id).sum() == 6


def test_processor_pads_on_left(processor):
    assert processor(text=["a", "a b c"], padding=True).attention_mask[0][0] == 0


def test_processor_rejects_per_prompt_image_count_mismatch(processor):
    with pytest.raises(InputError, match=r"Prompt 0 has 2 <image> marker\(s\) for 1"):
        processor(text=["<image><image>", "b"], images=[[tiny.create_image()], [tiny.create_image()]])
