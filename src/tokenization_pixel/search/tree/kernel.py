"""The Numba kernel of `CodeTree`."""

import numba
import numpy as np

LEAF_SIZE = 64  # rows
COARSE_WIDTH = 16  # dimensions of the coarse bound

_jit = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract", "nsz", "nnan"})


@_jit
def search_tree(
    branch_boxes: np.ndarray,  # float32 [2, COARSE_WIDTH, branches]: the minimum and maximum of each coordinate
    leaf_boxes: np.ndarray,  # float32 [branches, 2, COARSE_WIDTH, leaves]
    leaves: np.ndarray,  # float32 [branches, leaves, COARSE_WIDTH, LEAF_SIZE]
    rows: np.ndarray,  # float32 [branches, leaves, LEAF_SIZE, width]
    row_ids: np.ndarray,  # int64 [branches, leaves, LEAF_SIZE]
    codewords: np.ndarray,  # uint8 [K, values]. If values is 0, the distance to `rows` is final.
    coarse_queries: np.ndarray,  # float32 [N, COARSE_WIDTH]
    queries: np.ndarray,  # float32 [N, width]
    patches: np.ndarray,  # uint8 [N, values]
    margin: tuple[float, float],
    max_exact_distances: int,
) -> np.ndarray:
    """Return each query's nearest row id, or -1 if that needs more than `max_exact_distances` integer distances."""
    query_count, branch_count = len(queries), len(leaves)
    best_distances = np.full(query_count, np.inf)
    best_codes = np.full(query_count, -1)
    limits = np.full(query_count, 1e20, np.float32)
    exact_counts = np.zeros(query_count, np.int64)
    nearest_branches = np.empty(query_count, np.int64)
    branch_bounds = np.empty((query_count, branch_count), np.float32)
    leaf_bounds = np.empty(leaves.shape[1], np.float32)
    row_bounds = np.empty(LEAF_SIZE, np.float32)
    for query in range(query_count):
        _compute_box_bounds(branch_boxes, coarse_queries[query], branch_bounds[query])
        nearest_branches[query] = branch_bounds[query].argmin()

    # Branches are the outer loop, so that each stays in the CPU cache for all its queries. The first pass searches only
    # each query's nearest branch, to get a low limit early. The second pass searches the other branches.
    for iteration in range(2 * branch_count):
        branch, is_first_pass = iteration % branch_count, iteration < branch_count
        for query in range(query_count):
            if (nearest_branches[query] == branch) != is_first_pass:
                continue
            if branch_bounds[query, branch] > limits[query] or exact_counts[query] > max_exact_distances:
                continue
            _compute_box_bounds(leaf_boxes[branch], coarse_queries[query], leaf_bounds)
            first_leaf = leaf_bounds.argmin() if is_first_pass else 0
            for leaf_step in range(len(leaf_bounds)):
                leaf = first_leaf ^ leaf_step  # leaves are numbered as in a binary tree, so this order moves outward
                if leaf_bounds[leaf] > limits[query]:
                    continue
                if not _compute_row_bounds(leaves[branch, leaf], coarse_queries[query], limits[query], row_bounds):
                    continue
                first_slot = row_bounds.argmin() if best_codes[query] < 0 else 0
                for slot_step in range(LEAF_SIZE):
                    slot = first_slot ^ slot_step
                    if row_bounds[slot] > limits[query]:
                        continue
                    distance = np.float64(_compute_float_distance(queries[query], rows[branch, leaf, slot]))
                    if distance > limits[query]:
                        continue
                    code = row_ids[branch, leaf, slot]
                    if codewords.shape[1]:
                        distance = _compute_integer_distance(patches[query], codewords[code])
                        exact_counts[query] += 1
                    best_distance = best_distances[query]
                    if distance < best_distance or (distance == best_distance and code < best_codes[query]):
                        best_distances[query], best_codes[query] = distance, code
                        limits[query] = distance * margin[0] + margin[1]
    return np.where(exact_counts > max_exact_distances, -1, best_codes)


@_jit
def _compute_box_bounds(boxes: np.ndarray, query: np.ndarray, bounds: np.ndarray) -> None:
    """Fill `bounds` with the squared distance from `query` to each of `boxes`."""
    bounds[:] = 0
    for axis in range(COARSE_WIDTH):
        value, minima, maxima = query[axis], boxes[0, axis], boxes[1, axis]
        for box in range(len(bounds)):
            difference = value - min(max(value, minima[box]), maxima[box])
            bounds[box] += difference * difference


@_jit
def _compute_row_bounds(leaf: np.ndarray, query: np.ndarray, limit: np.float32, bounds: np.ndarray) -> bool:
    """Fill `bounds` with the squared distance from `query` to each row of `leaf`. Return whether any is <= `limit`."""
    values = leaf.reshape(-1)  # constant strides let the compiler vectorize
    has_candidate = False
    for slot in range(LEAF_SIZE):
        total = np.float32(0)
        for axis in range(COARSE_WIDTH):
            difference = query[axis] - values[axis * LEAF_SIZE + slot]
            total += difference * difference
        bounds[slot] = total
        has_candidate |= bool(total <= limit)
    return has_candidate


@_jit
def _compute_float_distance(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(left)):
        difference = left[i] - right[i]
        total += difference * difference
    return total


@_jit
def _compute_integer_distance(left: np.ndarray, right: np.ndarray) -> np.float64:
    total = np.int32(0)
    for i in range(len(left)):
        difference = np.int16(np.int16(left[i]) - np.int16(right[i]))  # without the casts, Numba widens to 64 bits
        total = np.int32(total + np.int32(difference * difference))
    return np.float64(total)
