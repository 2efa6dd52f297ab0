import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

import tiny
from pixelvl_core.errors import InputError
from pixelvl_core.media import image_loading
from pixelvl_core.media.image_loading import load_image


def test_load_image_returns_same_pixels_for_every_source_type(tmp_path):
    image, file = tiny.create_image(), tmp_path / "a.png"
    image.save(file)
    array, encoded = np.asarray(image), base64.b64encode(file.read_bytes()).decode()
    sources = [file, str(file), file.read_bytes(), encoded, f"data:image/png;base64,{encoded}", array, array / 255]
    for source in [*sources, torch.tensor(array).permute(2, 0, 1)]:
        assert np.array_equal(load_image(source), array)


def test_load_image_applies_exif_rotation_once(tmp_path):
    upright, exif = tiny.create_image(), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(load_image(tmp_path / "a.png"), upright)
    assert np.array_equal(load_image(load_image(Image.open(tmp_path / "a.png"))), upright)


@pytest.mark.parametrize(
    ("mode", "value", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), (255, 204, 204)),
        ("LA", (0, 0), (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("I;16", 257 * 100, (100, 100, 100)),
        ("F", 0.2, (51, 51, 51)),
        ("1", 1, (255, 255, 255)),
    ],
)
def test_load_image_converts_modes_to_rgb_on_white(mode, value, expected):
    assert load_image(Image.new(mode, (2, 2), value)).getpixel((0, 0)) == expected


def test_load_image_error_names_invalid_file(tmp_path):
    jpeg = io.BytesIO()
    tiny.create_image(400, 400).save(jpeg, "JPEG")
    (tmp_path / "half.jpg").write_bytes(jpeg.getvalue()[:3000])
    (tmp_path / "text.jpg").write_text("hello")
    for name, cause in {"half.jpg": "truncated", "text.jpg": "not an image", "none.jpg": "does not exist"}.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            load_image(tmp_path / name)


def test_load_image_rejects_image_above_pixel_limit(monkeypatch):
    monkeypatch.setattr(image_loading, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="over 1,000 pixels"):
        load_image(tiny.create_image())


def test_load_image_matches_between_path_and_pil_for_unusual_files(test_data):
    files = list((test_data / "images").rglob("*.*"))
    assert len(files) > 150
    for file in files:
        with Image.open(file) as opened:
            image = load_image(file)
            assert image.mode == "RGB"
            assert np.array_equal(image, load_image(opened)), file
