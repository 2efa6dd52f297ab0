"""Converts images to the flattened patches that a model reads, and to the raw patches of its pixel targets."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image
from transformers import BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict
from transformers.processing_utils import ImagesKwargs
from transformers.utils import is_torchvision_greater_or_equal

from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import ImageSource, load_image, load_pixels
from pixelvl_core.media.patches import PATCH_SIZE, to_patches
from pixelvl_core.processing.view_layout import Size, ViewLayout

ImagesWithLayouts = list[tuple[Tensor, ViewLayout]]  # uint8 [3, height, width] images, each with its layout


class ViewKwargs(ImagesKwargs, total=False):  # type: ignore[call-arg]
    """The settings shared by both models' image processors.

    Args:
        patch_size (`int`):
            The side of a vision patch, in pixels. Must match the model.
        merge_size (`int`):
            The side of an image token, in patches. Must match the model.
        do_image_splitting (`bool`):
            Whether to split an image into tiles.
        max_tiles (`int`, *optional*):
            The maximum number of tiles per image. A larger image is scaled down to fit.
        do_upscale (`bool`):
            If `False`, an image smaller than `size` is split at its original size, into fewer tiles.
        return_pixel_patches (`bool`):
            Whether to also return `pixel_patches`, uint8 [tokens, 32, 32, 3], for a codebook to encode.
    """

    patch_size: int
    merge_size: int
    do_image_splitting: bool
    max_tiles: int | None
    do_upscale: bool
    return_pixel_patches: bool


class ViewImageProcessor(TorchvisionBackend):
    """Base class of the image processors. A view is one tile or one entire image, as the model receives it.

    A subclass implements `layout`, and defines the settings `patch_size` and `merge_size`.
    """

    resample = Image.Resampling.BICUBIC
    do_rescale = True
    do_normalize = True
    image_mean = (0.5, 0.5, 0.5)
    image_std = (0.5, 0.5, 0.5)
    return_pixel_patches = False

    def get_layout(self, size: Size, /, **kwargs: Any) -> ViewLayout:
        """Compute how an image is resized and split into views.

        Args:
            size: The image's (height, width).
            **kwargs: Overrides of the stored settings.

        Returns:
            The image's layout.
        """
        raise NotImplementedError

    def fetch_images(self, images: Any) -> Any:
        """Apply `load_image` to an image, or recursively to a list or batch of them."""
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) > 3:
            return [self.fetch_images(image) for image in images]
        return load_image(images)

    def process_image(self, image: ImageSource, device: torch.device | str | None = None, **kwargs: Any) -> Tensor:
        """Load `image` as uint8 [3, height, width]. It stays channels-last in memory, where resizing is fastest."""
        return load_pixels(image).to(device)

    def resize(self, image: Tensor, size: SizeDict, resample: int | None = None, **kwargs: Any) -> Tensor:
        """Resize `image` with torchvision, or with Pillow where the source model's processor does."""
        if self._needs_pillow(resample):
            return pil_to_tensor(to_pil_image(image).resize((size.width, size.height), resample)).to(image.device)
        return super().resize(image, size, resample, **kwargs)

    def _needs_pillow(self, resample: int | None) -> bool:
        # Older torchvision falls back to bicubic. SmolVLM's processor then uses Pillow, and its logits depend on that.
        return resample == Image.Resampling.LANCZOS and not is_torchvision_greater_or_equal("0.27")

    def _preprocess(self, images: list[Tensor], **kwargs: Any) -> BatchFeature:
        images_with_layouts = [(image, self.get_layout((image.shape[1], image.shape[2]), **kwargs)) for image in images]
        return BatchFeature(self._build_model_inputs(images_with_layouts, kwargs), tensor_type=kwargs["return_tensors"])

    def _build_model_inputs(self, images: ImagesWithLayouts, settings: dict[str, Any]) -> dict[str, Tensor]:
        views = [(view, layout) for image, layout in images for view in self._extract_views(image, layout, settings)]
        patches = [to_patches(self._normalize_view(view, settings), settings["patch_size"]) for view, _ in views]
        inputs = {
            "pixel_values": torch.cat([view.flatten(2).flatten(0, 1) for view in patches]),
            "image_grid_thw": torch.tensor([(1, *view.shape[:2]) for view in patches]),
        }
        if settings["return_pixel_patches"]:
            inputs["pixel_patches"] = torch.cat([self._extract_pixel_patches(view, layout) for view, layout in views])
        return inputs

    def _normalize_view(self, view: Tensor, settings: dict[str, Any]) -> Tensor:
        do_normalize, mean, std = settings["do_normalize"], settings["image_mean"], settings["image_std"]
        # Loading converts floats in [0, 1] to [0, 255], so they need rescaling even if the caller disabled it.
        do_rescale = settings["do_rescale"] or (do_normalize and torch.tensor(mean).max() <= 1)
        return self.rescale_and_normalize(view, do_rescale, settings["rescale_factor"], do_normalize, mean, std)

    def _extract_views(self, image: Tensor, layout: ViewLayout, settings: dict[str, Any]) -> list[Tensor]:
        """Return the tiles in row-major order, followed by the entire image at the size of one tile."""
        for size in layout.resize_steps:
            image = self.resize(image, SizeDict(*size), settings["resample"])
        height, width = (tokens * settings["patch_size"] * settings["merge_size"] for tokens in layout.grid)
        rows, cols = layout.tiles
        tiles = [
            image[:, row * height : (row + 1) * height, col * width : (col + 1) * width]
            for row in range(rows)
            for col in range(cols)
        ]
        return [*tiles, self.resize(image, SizeDict(height, width), settings["resample"])]

    def _extract_pixel_patches(self, view: Tensor, layout: ViewLayout) -> Tensor:
        """Resize `view` to one codebook patch per token, and return the patches."""
        size = SizeDict(*(tokens * PATCH_SIZE for tokens in layout.grid))
        return to_patches(self.resize(view, size, Image.Resampling.BICUBIC)).flatten(0, 1)


def get_longest_edge(size: SizeDict | Mapping[str, int] | None, hint: str) -> int | None:
    """Return `size["longest_edge"]`. Any other key raises an `InputError` that ends with `hint`."""
    entries = dict(size or {})
    longest_edge = entries.pop("longest_edge", None)
    if entries:
        raise InputError(f"size contains {entries}, but only longest_edge is supported. {hint}")
    return longest_edge
