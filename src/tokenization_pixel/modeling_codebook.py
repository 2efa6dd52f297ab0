"""The pixel codebook as a Hugging Face model."""

import hashlib
import os
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import to_pil_image

from pixelvl_core.errors import InputError
from pixelvl_core.media.image_loading import ImageSource, load_pixels
from pixelvl_core.media.patches import PATCH_SHAPE, from_patches, pad_to_patches, to_patches
from pixelvl_core.storage.bundling import build_auto_map, bundle_code
from pixelvl_core.storage.stored_model import StoredModel
from tokenization_pixel.configuration_codebook import PixelCodebookConfig
from tokenization_pixel.search.exact import CodeSearch
from tokenization_pixel.search.projection import Projection, select_coefficients


class PixelCodebook(StoredModel):
    """K raw RGB patches. A patch's code is the id of its exact nearest codeword. Ties go to the lowest id.

    Args:
        config: The configuration. The buffers start as zeros; `from_pretrained` and `from_codewords` fill them.

    Attributes:
        codewords: uint8 [K, 32, 32, 3].
        counts: int64 [K], the number of occurrences of each code in a sample of the fitting images.
    """

    config: PixelCodebookConfig
    main_input_name = "patches"
    input_modalities = ("image",)
    # The codebook has no attention. These flags let a parent model select any attention implementation.
    _supports_sdpa = _supports_flex_attn = _supports_flash_attn = True
    search_class = CodeSearch  # `tokenization_pixel/__init__.py` replaces this with the faster `TreeSearch`

    def __init__(self, config: PixelCodebookConfig) -> None:
        super().__init__(config)
        # Dtype casts, optimizers and sharding wrappers all ignore integer buffers.
        self.codewords = nn.Buffer(torch.zeros(config.codebook_size, *PATCH_SHAPE, dtype=torch.uint8))
        self.counts = nn.Buffer(torch.zeros(config.codebook_size, dtype=torch.int64))
        self._search: CodeSearch | None = None
        self._search_cache_key: tuple[int, int] | None = None
        self.post_init()

    @classmethod
    def from_codewords(cls, codewords: Tensor | np.ndarray, counts: Tensor | None = None) -> Self:
        """Create a codebook from existing codewords.

        Args:
            codewords: uint8 [K, 32, 32, 3].
            counts: int64 [K], the number of occurrences of each code. The default is all zeros.

        Returns:
            A codebook on the CPU that holds copies of both.
        """
        codewords = _to_patch_tensor(codewords, "codewords")
        codebook = cls(PixelCodebookConfig(codebook_size=len(codewords)))
        codebook.codewords.copy_(codewords)
        if counts is not None:
            codebook.counts.copy_(counts)
        return codebook

    @property
    def device(self) -> torch.device:
        return self.codewords.device

    @property
    def dtype(self) -> torch.dtype:
        """transformers requires a floating-point dtype and infers it from parameters, but the codebook has none."""
        return torch.float32

    @property
    def frequencies(self) -> Tensor:
        """The code frequencies f_k, with add-one smoothing so that none is zero."""
        return (self.counts + 1) / (self.counts + 1).sum()

    @property
    def fingerprint(self) -> str:
        """The first 16 hex digits of the SHA-256 of the codewords, in id order."""
        return hashlib.sha256(self.codewords.cpu().contiguous().numpy().data).hexdigest()[:16]

    def is_descendant_of(self, other: "PixelCodebook") -> bool:
        """Check whether every code of `other` keeps its meaning in this codebook.

        Args:
            other: The possible ancestor.

        Returns:
            True if this codebook equals `other`, or was grown or refined from it.
        """
        has_same_prefix = torch.equal(self.codewords[: len(other.codewords)].cpu(), other.codewords.cpu())
        return has_same_prefix or other.fingerprint in (self.config.ancestors or [])

    def compute_features(self, components: int = 32) -> Tensor:
        """Compute a low-dimensional embedding of each codeword.

        Args:
            components: The number of highest-variance DCT coefficients to use.

        Returns:
            float32 [K, components + 1]. The coefficients are centred and scaled to a mean squared norm of 1. The last
            column is `(squared norm - 1) / 2`, with which a linear score can express the distance to any point.
        """
        codewords = self.codewords.flatten(1).cpu()
        weights = self.frequencies.cpu()
        projection = Projection(select_coefficients(codewords, components))
        points = projection(codewords)[:, :-1].float()
        points -= weights @ points
        points /= (weights @ points.square().sum(1)).sqrt().clamp(min=1)
        return torch.cat([points, (points.square().sum(1, keepdim=True) - 1) / 2], dim=1)

    def encode_patches(self, patches: Tensor | np.ndarray) -> Tensor:
        """Find the nearest codeword of each patch.

        Args:
            patches: uint8 [N, 32, 32, 3].

        Returns:
            The int64 [N] codes, on the device of `patches`.
        """
        patches = _to_patch_tensor(patches, "patches")
        search = self._get_search()
        return search.find_nearest(patches.flatten(1).to(search.codewords.device)).to(patches.device)

    def forward(self, patches: Tensor) -> Tensor:
        """Same as `encode_patches`."""
        return self.encode_patches(patches)

    def encode(self, image: ImageSource) -> Tensor:
        """Encode an image without resizing it.

        Args:
            image: A path, a PIL image or an array. Its last row and column are repeated up to a multiple of 32 pixels.

        Returns:
            The int64 [rows, cols] codes.
        """
        patches = to_patches(pad_to_patches(load_pixels(image)))
        return self.encode_patches(patches.flatten(0, 1)).view(patches.shape[:2])

    def decode(self, codes: Tensor | np.ndarray) -> Image.Image:
        """Reconstruct an image from its codes.

        Args:
            codes: Integers of shape [rows, cols], from 0 to K - 1.

        Returns:
            An RGB image in which each code is 32 x 32 pixels.
        """
        codes = torch.as_tensor(codes, device=self.device)
        size = len(self.codewords)
        if codes.ndim != 2 or codes.is_floating_point() or not codes.numel():
            raise InputError(f"codes are {codes.dtype} {list(codes.shape)}. Pass integers of shape [rows, cols].")
        if codes.min() < 0 or codes.max() >= size:
            raise InputError(f"codes range from {int(codes.min())} to {int(codes.max())}. Use 0 to {size - 1}.")
        return to_pil_image(from_patches(self.codewords[codes.long()]).cpu())

    def save_code(self, directory: str | os.PathLike[str]) -> None:
        """Write the modules that `trust_remote_code=True` loads into `directory`, and set `config.auto_map`."""
        self.config.auto_map = build_auto_map(AutoConfig=PixelCodebookConfig, AutoModel=PixelCodebook)
        bundle_code(PixelCodebook, directory)

    def _get_search(self) -> CodeSearch:
        """Return the cached search index. It is rebuilt after `codewords` is moved or modified in place."""
        version = 0 if self.codewords.is_inference() else self.codewords._version
        cache_key = (self.codewords.data_ptr(), version)
        if self._search is None or self._search_cache_key != cache_key:
            codewords = self.codewords.flatten(1)
            # The search needs float64, which MPS does not support.
            self._search = self.search_class(codewords if codewords.is_cuda else codewords.cpu())
            self._search_cache_key = cache_key
        return self._search


def _to_patch_tensor(values: Tensor | np.ndarray, name: str) -> Tensor:
    patches = torch.as_tensor(np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values)
    if patches.dtype != torch.uint8 or patches.shape[1:] != PATCH_SHAPE:
        raise InputError(f"{name} are {patches.dtype} {list(patches.shape)}. Pass uint8 of shape [N, 32, 32, 3].")
    return patches
