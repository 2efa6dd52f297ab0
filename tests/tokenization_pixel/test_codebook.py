import json

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel

import tiny
from pixelvl_core.errors import InputError
from tokenization_pixel import PixelCodebook


@pytest.fixture
def codebook():
    codewords = np.stack([tiny.create_image(32, 32, seed) for seed in range(6)])
    return PixelCodebook.from_codewords(codewords, torch.arange(6) * 100_001)


def test_decode_is_row_major_and_encode_inverts_it(codebook):
    codes = torch.tensor([[0, 1, 2], [5, 4, 3]])
    image = codebook.decode(codes)
    assert image.size == (96, 64)
    assert np.array_equal(image.crop((32, 32, 64, 64)), codebook.codewords[4])
    assert torch.equal(codebook.encode(image), codes)


@pytest.mark.parametrize(("size", "expected_shape"), [((1, 1), (1, 1)), ((1, 500), (16, 1)), ((65, 32), (1, 3))])
def test_encode_pads_image_to_patch_grid(codebook, size, expected_shape):
    assert codebook.encode(Image.new("L", size)).shape == expected_shape


def test_from_pretrained_in_bfloat16_preserves_buffers(tmp_path, codebook):
    codebook.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.codewords.dtype == torch.uint8
    assert torch.equal(loaded.codewords, codebook.codewords) and torch.equal(loaded.counts, codebook.counts)


def test_search_index_is_rebuilt_after_codewords_change(codebook):
    patch = codebook.codewords[3:4].clone()
    assert codebook.encode_patches(patch).item() == 3
    codebook.codewords.copy_(codebook.codewords.flip(0))
    assert codebook.encode_patches(patch).item() == 2


def test_encode_patches_accepts_empty_input(codebook):
    assert codebook.encode_patches(torch.empty(0, 32, 32, 3, dtype=torch.uint8)).shape == (0,)


def test_invalid_patches_and_codes_raise_input_error(codebook):
    with pytest.raises(InputError, match=r"float32 \[2, 32, 32, 3\]"):
        codebook.encode_patches(torch.rand(2, 32, 32, 3))
    with pytest.raises(InputError, match="Use 0 to 5"):
        codebook.decode(torch.tensor([[0, -1]]))


def test_from_pretrained_rejects_newer_format_version(tmp_path, codebook):
    codebook.save_pretrained(tmp_path)
    config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format_version 99"):
        PixelCodebook.from_pretrained(tmp_path)
