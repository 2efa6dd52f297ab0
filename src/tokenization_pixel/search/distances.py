"""Exact squared distances between uint8 vectors."""

import torch
from torch import Tensor

# float32 represents every integer up to 2**24, so sums with this many terms are exact in any order.
_SQUARES_PER_SUM = 256  # of differences up to 255
_PRODUCTS_PER_SUM = 1024  # of int8 values


def to_centred_int8(vectors: Tensor) -> Tensor:
    """Return the uint8 `vectors` minus 128, as int8. Distances are unchanged."""
    return (vectors ^ 128).view(torch.int8)


def compute_pair_distances(patches: Tensor, patch_ids: Tensor, codewords: Tensor, code_ids: Tensor) -> Tensor:
    """Return `|patches[patch_ids] - codewords[code_ids]|^2` as int64. On a CPU, each batch fits in the cache."""
    batch_size = 128 if patches.is_cpu else 1 << 15
    partial_sums = []
    for batch_patch_ids, batch_code_ids in zip(patch_ids.split(batch_size), code_ids.split(batch_size), strict=True):
        difference = patches.index_select(0, batch_patch_ids).float().sub_(codewords.index_select(0, batch_code_ids))
        partial_sums.append(difference.square_().unflatten(1, (-1, _SQUARES_PER_SUM)).sum(2))
    return torch.cat(partial_sums).long().sum(1)


def supports_int8_matmul(device: torch.device) -> bool:
    """Without AVX-512 VNNI, torch's int8 matmul is a scalar loop, about 25 times slower than the float32 one."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def compute_int8_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T` for int8 matrices, exactly, as int32."""
    if supports_int8_matmul(left.device):
        return torch._int_mm(left, right.T)
    products = torch.zeros(len(left), len(right), dtype=torch.int32, device=left.device)
    blocks = zip(left.split(_PRODUCTS_PER_SUM, 1), right.split(_PRODUCTS_PER_SUM, 1), strict=True)
    for left_block, right_block in blocks:
        products += (left_block.float() @ right_block.float().T).int()
    return products
