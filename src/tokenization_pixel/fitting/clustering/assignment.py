"""Backends that assign each point, float32 [N, components], to its nearest centre during a fit."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from pixelvl_core.errors import InputError
from tokenization_pixel.search.scanning import ScanTable

FindNearest = Callable[[Tensor], Tensor]  # points -> the id of each point's nearest centre
Backend = Callable[[Tensor], FindNearest]  # centres -> a search function over them


def build_native_index(centres: Tensor) -> FindNearest:
    """Search with a k-d tree on a CPU, and with a matmul on a GPU."""
    if centres.is_cpu:
        from tokenization_pixel.search.tree.kd_tree import CodeTree  # Numba is slow to import

        return CodeTree(centres).find_nearest
    table = ScanTable(centres)
    return lambda points: torch.cat([scores.find_best_rows() for _, scores in table.scan(points)])


def build_faiss_index(centres: Tensor) -> FindNearest:
    """Search with a flat Faiss index, as the paper does. It uses the GPU of `centres` if Faiss has GPU support."""
    import faiss

    index: faiss.Index = faiss.IndexFlatL2(centres.shape[1])
    if centres.is_cuda and faiss.get_num_gpus():
        index = faiss.index_cpu_to_gpus_list(index, gpus=[centres.device.index])
    index.add(centres.cpu().numpy())

    def find_nearest(points: Tensor) -> Tensor:
        _, centre_ids = index.search(points.cpu().numpy(), 1)
        return torch.from_numpy(centre_ids[:, 0]).to(points.device)

    return find_nearest


def get_backend(name: str) -> Backend:
    backends = {"native": build_native_index, "faiss": build_faiss_index}
    if name not in backends:
        raise InputError(f"Unknown backend {name!r}. Choose from: {', '.join(backends)}.")
    if name == "faiss" and find_spec("faiss") is None:
        raise InputError("backend='faiss' requires Faiss. Install pixelvl's extra `faiss` or `faiss-gpu`.")
    return backends[name]
