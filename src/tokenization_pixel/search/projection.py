"""Projects patches onto their highest-variance discrete cosine transform (DCT) coefficients.

On images these retain nearly as much variance as principal components do. They are far cheaper to compute, because the
transform is separable: it runs along the rows and then along the columns.
"""

import math

import torch
from torch import Tensor

from pixelvl_core.media.patches import PATCH_DIMENSION, PATCH_SIZE
from tokenization_pixel.search.distances import to_centred_int8

_ROW_VALUES = PATCH_DIMENSION // PATCH_SIZE
_VARIANCE_SAMPLE_SIZE = 512
_COLOUR_BASIS = ((1, 1, 1), (1, 0, -1), (1, -2, 1))

# A float32 lower bound on a squared distance d is below `d * BOUND_MARGIN[0] + BOUND_MARGIN[1]`. The relative error of
# its sum is below 2**-15. The two vectors' errors total less than 0.005, which adds at most
# 0.01 * sqrt(d) <= 0.00005 * d + 0.5.
BOUND_MARGIN = (1.0002, 1.0)


def select_coefficients(vectors: Tensor, count: int) -> Tensor:
    """Return the ids of the `count` DCT coefficients of highest variance among uint8 `vectors`, in descending order."""
    sample = vectors[:: math.ceil(len(vectors) / _VARIANCE_SAMPLE_SIZE)]
    full_projection = Projection(torch.arange(PATCH_DIMENSION, device=vectors.device))
    deviations = full_projection(sample)[:, :-1].std(0, correction=0)
    quantized_deviations = deviations.mul(1024).round()  # so that rounding errors do not break ties
    return quantized_deviations.argsort(descending=True, stable=True)[:count]


def truncate_projection(projected: Tensor, width: int) -> Tensor:
    """Keep the first `width - 1` coordinates and the norm of the others. This never increases a distance."""
    residual_norms = projected[:, width - 1 :].norm(dim=1, keepdim=True)
    return torch.cat([projected[:, : width - 1], residual_norms], dim=1)


class Projection:
    """An orthonormal map from patches to the DCT coefficients with the ids `coefficients`, accurate to float64."""

    def __init__(self, coefficients: Tensor) -> None:
        device = coefficients.device
        horizontal_frequencies, self.horizontal_ids = (coefficients % _ROW_VALUES).unique(return_inverse=True)
        vertical_frequencies, self.vertical_ids = (coefficients // _ROW_VALUES).unique(return_inverse=True)
        positions = torch.arange(PATCH_SIZE, dtype=torch.float64)
        cosines = torch.cos(math.pi / PATCH_SIZE * positions[:, None] * (positions + 0.5))
        # The first and largest matmul has 8-bit integer operands, which even TF32 and bfloat16 multiply exactly.
        # A small float64 matmul with `correction` then orthonormalizes its rows.
        integer_basis = torch.kron((127 * cosines).round(), torch.tensor(_COLOUR_BASIS).double())
        integer_basis = integer_basis[horizontal_frequencies.cpu()]
        self.horizontal_basis = integer_basis.float().to(device)
        self.correction = torch.linalg.cholesky(integer_basis @ integer_basis.T).inverse().to(device)
        self.vertical_basis = torch.nn.functional.normalize(cosines)[vertical_frequencies.cpu()].to(device)

    def __len__(self) -> int:
        return len(self.vertical_ids)

    def __call__(self, vectors: Tensor) -> Tensor:
        """Map uint8 [N, 3072] to float64 [N, len(self) + 1]: the coefficients, then the norm of the residual.

        The distance between two projected vectors is a lower bound on the distance between the originals.
        """
        projected = self.vertical_basis.new_empty(len(vectors), len(self) + 1)
        batch_size = 256 if vectors.is_cpu else 1 << 15
        with torch.autocast(vectors.device.type, enabled=False):
            for start in range(0, len(vectors), batch_size):
                batch = slice(start, start + batch_size)
                pixel_rows = to_centred_int8(vectors[batch]).float().view(-1, _ROW_VALUES)
                spectrum = (self.horizontal_basis @ pixel_rows.T).double().view(-1, PATCH_SIZE) @ self.vertical_basis.T
                spectrum = self.correction @ spectrum.view(len(self.horizontal_basis), -1)
                spectrum = spectrum.unflatten(1, (-1, len(self.vertical_basis)))  # [horizontal, batch, vertical]
                projected[batch, :-1] = spectrum[self.horizontal_ids, :, self.vertical_ids].T
                # The squared norms. Sums of 1,024 squares are exact in float32.
                projected[batch, -1] = pixel_rows.square_().view(-1, 3, 1024).sum(2).double().sum(1)
        projected[:, -1].sub_(projected[:, :-1].norm(dim=1).square_()).clamp_(min=0).sqrt_()
        return projected

    def compute_basis(self) -> Tensor:
        """Return the same map as one float64 matrix [len(self), 3072], which applies to pixel values minus 128."""
        horizontal = (self.correction @ self.horizontal_basis.double())[self.horizontal_ids]
        vertical = self.vertical_basis[self.vertical_ids]
        return (vertical[:, :, None] * horizontal[:, None, :]).flatten(1)
