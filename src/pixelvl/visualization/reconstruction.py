"""Reconstructs an image from its codes, and from a model's next-patch predictions."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from pixelvl.loading import load_model, load_processor, locate_vlm
from pixelvl.models.batches import Batch
from pixelvl.models.image_options import set_image_options
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.pixel_head_files import read_pixel_config
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl.outputs import write_file_atomically
from pixelvl.utils.devices import get_default_device
from pixelvl.visualization.image_grid import compute_panel_size, draw_panels
from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import ImageSource, load_image
from pixelvl_core.media.patches import PATCH_SHAPE, from_patches
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.processing.view_layout import Size
from pixelvl_core.storage.adapter_records import CODEBOOK_RECORD_NAME, read_record
from tokenization_pixel import PixelCodebook

_CODEWORDS_PER_BLOCK = 4096  # converted to floating point at a time


@dataclass(frozen=True)
class Reconstruction:
    """An image and its two reconstructions, which have 32 x 32 pixels for each token.

    Attributes:
        image: The original.
        from_codebook: The nearest codeword of each patch.
        from_model: The model's prediction of each patch.
        codes: [rows, columns], the model's targets.
        predicted_codes: [rows, columns], the most probable codes.
        codebook_psnr: The PSNR of `from_codebook` in dB, against the original at that size.
        model_psnr: The same for `from_model`.
    """

    image: Image.Image
    from_codebook: Image.Image
    from_model: Image.Image
    codes: Tensor
    predicted_codes: Tensor
    codebook_psnr: float
    model_psnr: float

    def get_panels(self) -> dict[str, Image.Image]:
        """Return the three images by label, at the original's aspect ratio."""
        panels = {
            "Image": self.image,
            f"Codebook, {self.codebook_psnr:.1f} dB": self.from_codebook,
            f"Model, {self.model_psnr:.1f} dB": self.from_model,
        }
        return {label: panel.resize(compute_panel_size(self.image)) for label, panel in panels.items()}

    def side_by_side(self) -> Image.Image:
        """Return the three labelled images as one."""
        return draw_panels(self.get_panels())


@torch.no_grad()
def reconstruct(model: Model, processor: Processor, image: ImageSource, *, likeliest: bool = False) -> Reconstruction:
    """Predict each patch from the previous position, with teacher forcing. This is not image generation.

    Args:
        model: A model with a codebook and a pixel head.
        processor: The model's processor. If it splits the image, the tiles are reassembled.
        image: The image to reconstruct.
        likeliest: Whether to draw the most probable codeword, instead of the probability-weighted mean.

    Returns:
        The reconstructions, with their codes and PSNRs.
    """
    vlm = VisionLanguageModel(model, processor)
    codebook = vlm.pixel_state.require_codebook()
    image = load_image(image)
    inputs, views = vlm.family.get_target_views(processor, image)
    arrange = partial(_arrange_in_grid, views=views, tile_grid=vlm.family.get_tile_grid(processor, image.size[::-1]))

    predicted_codes, predicted_patches = [], []
    for probabilities in vlm.predict_patch_probabilities(Batch(inputs=inputs)):
        predicted_codes.append(probabilities.argmax(1).cpu())
        if likeliest:
            predicted_patches.append(codebook.codewords[predicted_codes[-1]].cpu())
        else:
            predicted_patches.append(_compute_mean_patches(probabilities, codebook))

    patches = torch.cat([view.flatten(0, 1) for view in views])
    target_image = to_pil_image(from_patches(arrange(patches)))
    codes = arrange(codebook.encode_patches(patches))
    from_codebook = codebook.decode(codes)
    from_model = to_pil_image(from_patches(arrange(torch.cat(predicted_patches))))
    return Reconstruction(
        image=image,
        from_codebook=from_codebook,
        from_model=from_model,
        codes=codes,
        predicted_codes=arrange(torch.cat(predicted_codes)),
        codebook_psnr=_compute_psnr(target_image, from_codebook),
        model_psnr=_compute_psnr(target_image, from_model),
    )


def save_reconstruction(
    model: Location, image: ImageSource, out: str | os.PathLike[str], *, likeliest: bool = False, **image_options: Any
) -> Reconstruction:
    """Load a model, reconstruct an image, and save the images side by side.

    Args:
        model: The directory or Hub id of a model or an adapter that has a codebook.
        image: The image to reconstruct.
        out: A new PNG, JPEG or WebP file.
        likeliest: See `reconstruct`.
        **image_options: Passed to `set_image_options`.

    Returns:
        The result of `reconstruct`.
    """
    output_file = Path(out)
    if output_file.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"Cannot infer an image format from {str(out)!r}. End the name with .png, .jpg or .webp.")
    with write_file_atomically(output_file) as temporary_file:
        image = load_image(image)
        location = locate_vlm(model)
        processor = load_processor(location)
        set_image_options(processor, **image_options)
        has_codebook = read_pixel_config(location).codebook_size or (
            location.base and read_record(location.name, CODEBOOK_RECORD_NAME)
        )
        if not has_codebook:
            raise InputError(f"{location.name!r} has no codebook. Train it with `pixelvl train uvu-pretrain`.")
        loaded_model = load_model(location, processor=processor).to(get_default_device())
        result = reconstruct(loaded_model, processor, image, likeliest=likeliest)
        result.side_by_side().save(temporary_file)
    return result


def _compute_mean_patches(probabilities: Tensor, codebook: PixelCodebook) -> Tensor:
    """Map [tokens, codes] probabilities to the [tokens, 32, 32, 3] expected patches."""
    weight_blocks = probabilities.split(_CODEWORDS_PER_BLOCK, 1)
    codeword_blocks = codebook.codewords.flatten(1).split(_CODEWORDS_PER_BLOCK)
    means = probabilities.new_zeros(len(probabilities), codeword_blocks[0].shape[1])
    for weights, codewords in zip(weight_blocks, codeword_blocks, strict=True):
        means += weights @ codewords.to(weights)
    return means.round().byte().view(-1, *PATCH_SHAPE).cpu()


def _arrange_in_grid(values: Tensor, views: list[Tensor], tile_grid: Size) -> Tensor:
    """Reshape [tokens of all views, ...] to [rows, columns, ...] of the joined tiles, or else of the largest view."""
    view_shapes = [view.shape[:2] for view in views]
    chunks = values.split([shape.numel() for shape in view_shapes])
    grids = [chunk.unflatten(0, shape) for chunk, shape in zip(chunks, view_shapes, strict=True)]
    tile_count = tile_grid[0] * tile_grid[1]
    if tile_count < 2 or len(grids) < tile_count:
        return max(grids, key=torch.numel)
    tiles = torch.stack(grids[:tile_count]).unflatten(0, tile_grid)  # [tile rows, tile columns, rows, columns, ...]
    return tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1)


def _compute_psnr(target: Image.Image, reconstruction: Image.Image) -> float:
    with np.errstate(divide="ignore"):  # equal images give infinity
        return float(peak_signal_noise_ratio(np.asarray(target), np.asarray(reconstruction)))
