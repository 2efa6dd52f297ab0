"""The codebook interface that the models use. `tokenization_pixel.PixelCodebook` implements it."""

from typing import Any, Protocol

from torch import Tensor


class Codebook(Protocol):
    """A set of K pixel patches, the codewords, whose indices are the pixel head's classes."""

    @property
    def codewords(self) -> Tensor:
        """uint8 [K, 32, 32, 3]."""

    @property
    def counts(self) -> Tensor:
        """[K], the number of training patches assigned to each code."""

    @property
    def frequencies(self) -> Tensor:
        """[K], the smoothed `counts`, normalized to sum to 1."""

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the codewords."""

    def encode_patches(self, patches: Tensor, /) -> Tensor:
        """Return the code of each patch."""

    def compute_features(self) -> Tensor:
        """Return [K, n] low-dimensional features of the codewords."""

    def is_descendant_of(self, other: Any, /) -> bool:
        """Return whether this codebook equals or extends the codebook `other`."""
