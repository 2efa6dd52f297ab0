"""Seeded stochastic rounding of trained weights to a 16-bit dtype.

Rounding to the nearest value discards every update smaller than half a unit in the last place, which in bfloat16 is
most of a short fine-tuning run. Stochastic rounding preserves the update in expectation.
"""

import zlib

import torch
from torch import Tensor

_ROUNDED_DTYPES = (torch.bfloat16, torch.float16)
_CHUNK_ELEMENTS = 1 << 20  # bounds the temporary memory at a few tens of megabytes


@torch.no_grad()
def round_stochastically(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Cast `tensor` to `dtype`, choosing between each value's two neighbors so that the expected error is zero.

    Values that `dtype` represents, infinities and NaN are unchanged. Overflow is as in `Tensor.to`.

    Args:
        tensor: A floating-point tensor on any device. It is not modified.
        dtype: The result's dtype. Any other than bfloat16 and float16 gets an ordinary cast.
        name: The tensor's name, which is the random seed: equal values and names give equal results.

    Returns:
        A CPU tensor of the same shape. It may share memory with `tensor` if that needs no conversion.
    """
    if dtype not in _ROUNDED_DTYPES or tensor.dtype == dtype:
        return tensor.to("cpu", dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    working_dtype = torch.promote_types(tensor.dtype, torch.float32)
    result = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    chunks = tensor.reshape(-1).split(_CHUNK_ELEMENTS)
    for chunk, output in zip(chunks, result.view(-1).split(_CHUNK_ELEMENTS), strict=True):
        output.copy_(_round_chunk(chunk.to("cpu", working_dtype), dtype, generator))
    return result


def _round_chunk(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest
    if not error.any():  # frozen weights of a model that was stored in `dtype`
        return nearest
    other_neighbor = torch.nextafter(nearest, (error.sign() * torch.inf).to(dtype))
    # The probability is NaN for exact and non-finite values, so the comparison below keeps `nearest` for them.
    probability = error / (other_neighbor.to(values.dtype) - nearest)
    uniform = torch.rand(values.shape, generator=generator, dtype=torch.float32, device="cpu")
    return torch.where(uniform < probability, other_neighbor, nearest)
