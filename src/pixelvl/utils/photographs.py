"""The public-domain and CC0 photographs that come with scikit-image, with captions."""

from dataclasses import dataclass

import numpy as np
import skimage.data
from PIL import Image

from pixelvl_core.media.image_loading import load_image


@dataclass(frozen=True)
class Photograph:
    name: str  # in skimage.data
    caption: str  # model-written

    def load(self) -> Image.Image:
        return load_image(getattr(skimage.data, self.name)())


TRAINING_PHOTOGRAPHS = (
    Photograph("astronaut", "An astronaut in an orange suit smiles in front of a flag."),
    Photograph("coffee", "A cup of coffee on a red saucer stands on a wooden table."),
    Photograph("rocket", "A rocket stands on its launch pad against a dark blue sky."),
    Photograph("coins", "Old coins lie in rows on a dark background."),
    Photograph("brick", "A brick surface, in black and white."),
    Photograph("grass", "A patch of grass, in black and white."),
    Photograph("hubble_deep_field", "Distant galaxies are scattered over a black sky."),
    Photograph("immunohistochemistry", "Tissue stained brown and blue, seen through a microscope."),
)
# No stage learns from these: not the codebook, not pre-training and not the adapter.
HELD_OUT_PHOTOGRAPHS = (
    Photograph("chelsea", "A close view of a tabby cat with green eyes."),
    Photograph("camera", "A man in a dark coat looks through a camera on a tripod."),
    Photograph("gravel", "Small stones cover the ground, in black and white."),
    Photograph("clock", "A blurred clock hangs on a grey wall."),
)


def sample_crop(image: Image.Image, rng: np.random.Generator, size: int = 512) -> Image.Image:
    """Crop a random square of 60% to 100% of the shorter side, resize it to `size`, and mirror it with p = 0.5."""
    side = round(min(image.size) * rng.uniform(0.6, 1))
    left, top = (int(rng.integers(length - side + 1)) for length in image.size)
    crop = image.resize((size, size), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else crop
