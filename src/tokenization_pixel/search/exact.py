"""Exact nearest-codeword search in plain torch: a coarse and a fine lower bound, then exact integer distances."""

import torch
from torch import Tensor

from tokenization_pixel.search.distances import compute_int8_products, compute_pair_distances, to_centred_int8
from tokenization_pixel.search.projection import BOUND_MARGIN, Projection, select_coefficients, truncate_projection
from tokenization_pixel.search.scanning import ScanTable

_COARSE_WIDTH = 64  # dimensions of the coarse bound, which is computed for every codeword
_FINE_WIDTH = 128  # dimensions of the fine bound
# Twice the worst-case float32 error of a score, relative to (|patch| + |codeword|)^2. The factor of 2 covers the
# rounding of the inputs.
_SCORE_RELATIVE_ERROR = (_COARSE_WIDTH + 8) * 2.0**-23
# The cost of one (patch, codeword) pair, in entries of the brute-force matmul.
_FINE_BOUND_COST = 4
_EXACT_DISTANCE_COST = 32
_BRUTE_FORCE_FIXED_COST = 32  # reading every codeword costs as much as this many patches in that matmul
_INITIAL_CANDIDATE_COUNT = 32
_CODE_BITS = 32


class CodeSearch:
    """Finds the nearest of uint8 `codewords` [K, 3072] by squared distance. Ties go to the lowest id."""

    def __init__(self, codewords: Tensor) -> None:
        self.codewords = codewords
        self.projection = Projection(select_coefficients(codewords, _FINE_WIDTH - 1))
        projected = self.projection(codewords)
        self.squared_norms = projected.norm(dim=1).square_().round_().int()
        self.max_norm = self.squared_norms.max().double().sqrt()
        self.projected_codewords = projected.float()
        self.scan_table = ScanTable(truncate_projection(projected, _COARSE_WIDTH).float())

    def find_nearest(self, patches: Tensor) -> Tensor:
        """Return the int64 [N] codes of uint8 `patches` [N, 3072]."""
        with torch.autocast(patches.device.type, enabled=False):
            batches = patches.split(8192 if patches.is_cpu else 1 << 16)
            return torch.cat([self._search_batch(batch) for batch in batches])

    def _search_batch(self, patches: Tensor) -> Tensor:
        codes = self._search_with_bounds(patches, self.projection(patches))
        is_unresolved = codes < 0  # the bounds prune few codewords for a noisy patch
        if is_unresolved.any():
            codes[is_unresolved] = self._search_brute_force(patches[is_unresolved])
        return codes

    def _search_with_bounds(self, patches: Tensor, projected: Tensor) -> Tensor:
        """Return the codes, with -1 for a patch that has so many candidates that brute force is faster."""
        norms = projected.norm(dim=1)
        # A codeword is a candidate only if its coarse bound, score + |patch|^2, is at most the best exact distance so
        # far. Adding `score_offsets` to that distance gives the limit on the score, with a margin for rounding.
        score_offsets = _SCORE_RELATIVE_ERROR * (norms + self.max_norm).square() + 1 - norms.square()
        all_patch_ids = torch.arange(len(patches), device=patches.device)
        best_keys = torch.full_like(all_patch_ids, 1 << 62)
        is_unresolved = torch.zeros_like(all_patch_ids, dtype=torch.bool)
        coarse_queries = truncate_projection(projected, _COARSE_WIDTH).to(_get_scan_dtype(patches.device))
        fine_queries = projected.float()

        def drop_expensive_patches(patch_ids: Tensor, codes: Tensor, pair_cost: int) -> tuple[Tensor, Tensor]:
            """Mark the patches for which brute force is cheaper, and return the pairs of the others."""
            max_candidates = max(16, len(self.codewords) // pair_cost)
            if len(patch_ids) > _BRUTE_FORCE_FIXED_COST * max_candidates:
                is_unresolved.logical_or_(patch_ids.bincount(minlength=len(patches)) > max_candidates)
            keep_mask = ~is_unresolved[patch_ids]
            return patch_ids[keep_mask], codes[keep_mask]

        def update_best_keys(patch_ids: Tensor, codes: Tensor) -> None:
            distances = compute_pair_distances(patches, patch_ids, self.codewords, codes)
            best_keys.scatter_reduce_(0, patch_ids, _pack_keys(distances, codes), "amin")

        def evaluate_top_candidates(patch_ids: Tensor, codes: Tensor) -> Tensor:
            """Evaluate each patch's best candidate exactly. Return the fine bounds, with inf for evaluated pairs."""
            bounds = self._compute_fine_bounds(fine_queries, patch_ids, codes)
            # The bound treats the two residuals as parallel. The estimate treats them as orthogonal.
            estimates = bounds + 2 * fine_queries[patch_ids, -1] * self.projected_codewords[codes, -1]
            min_estimates = estimates.new_full((len(patches),), torch.inf)
            min_estimates.scatter_reduce_(0, patch_ids, estimates, "amin")
            is_top = estimates == min_estimates[patch_ids]
            update_best_keys(patch_ids[is_top], codes[is_top])
            return bounds.masked_fill_(is_top, torch.inf)

        for batch, scores in self.scan_table.scan(coarse_queries):
            initial_codes = scores.find_candidate_rows(_INITIAL_CANDIDATE_COUNT)
            patch_ids = all_patch_ids[batch].repeat_interleave(initial_codes.shape[1])
            evaluate_top_candidates(patch_ids, initial_codes.flatten())

            score_limits = _unpack_distances(best_keys[batch]) + score_offsets[batch]
            patch_ids, codes = scores.find_pairs_within(score_limits.to(coarse_queries.dtype))
            patch_ids = patch_ids + batch.start
            is_new = codes != _unpack_codes(best_keys[patch_ids])
            patch_ids, codes = drop_expensive_patches(patch_ids[is_new], codes[is_new], _FINE_BOUND_COST)

            bounds = evaluate_top_candidates(patch_ids, codes)
            can_win = bounds <= _unpack_distances(best_keys[patch_ids]) * BOUND_MARGIN[0] + BOUND_MARGIN[1]
            patch_ids, codes = drop_expensive_patches(patch_ids[can_win], codes[can_win], _EXACT_DISTANCE_COST)
            update_best_keys(patch_ids, codes)
        return _unpack_codes(best_keys).masked_fill_(is_unresolved, -1)

    def _compute_fine_bounds(self, queries: Tensor, patch_ids: Tensor, codes: Tensor) -> Tensor:
        bounds = []
        for batch_patch_ids, batch_codes in zip(patch_ids.split(1 << 16), codes.split(1 << 16), strict=True):
            bounds.append(queries[batch_patch_ids].sub_(self.projected_codewords[batch_codes]).square_().sum(1))
        return torch.cat(bounds)

    def _search_brute_force(self, patches: Tensor) -> Tensor:
        patches = to_centred_int8(patches)
        block_keys = []
        for start in range(0, len(self.codewords), 1024):
            block = slice(start, start + 1024)
            products = compute_int8_products(patches, to_centred_int8(self.codewords[block]))
            min_scores, codes = products.mul_(-2).add_(self.squared_norms[block]).min(1)
            block_keys.append(_pack_keys(min_scores.long(), codes + start))
        return _unpack_codes(torch.stack(block_keys).amin(0))


def _pack_keys(distances: Tensor, codes: Tensor) -> Tensor:
    """Return int64 keys that sort by distance, then by code."""
    return distances * (1 << _CODE_BITS) + codes


def _unpack_distances(keys: Tensor) -> Tensor:
    return keys >> _CODE_BITS


def _unpack_codes(keys: Tensor) -> Tensor:
    return keys & ((1 << _CODE_BITS) - 1)


def _get_scan_dtype(device: torch.device) -> torch.dtype:
    """Return float32 only if its matmuls are IEEE. TF32 or bfloat16 would exceed `_SCORE_RELATIVE_ERROR`."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64
