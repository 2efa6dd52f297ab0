"""Numba kernels for tiled attention with an online softmax. Scores are float32, laid out as [keys, queries].

Inputs are bfloat16 viewed as uint16, [batch, length, heads, width]. Tiles are padded with zeros.
"""

import numba
import numpy as np
from numpy import float32, ndarray, uint16, uint32

from pixelvl.kernels.cpu.tile_product import TILE_SIZE, multiply_tiles

_JIT_OPTIONS = {"cache": True, "fastmath": {"reassoc", "contract", "nsz", "nnan"}, "error_model": "numpy"}
_jit = numba.njit(**_JIT_OPTIONS)
_parallel_jit = numba.njit(
    parallel={"prange": True} | dict.fromkeys(("numpy", "setitem", "fusion"), False), **_JIT_OPTIONS
)
_MASKED_SCORE = float32(-1e30)
_LOG2_E = float32(np.log2(np.e))


@_jit
def _approximate_exp2(x: float32) -> float32:
    """Return 2**x for x up to about 0. The polynomial's error is below 1% of bfloat16's rounding error."""
    x = max(x, float32(-100))
    exponent = np.rint(x)
    x -= exponent
    polynomial = float32(0.05591742) + x * float32(0.00957010)
    polynomial = float32(0.99999926) + x * (float32(0.69312181) + x * (float32(0.24024745) + x * polynomial))
    return np.int32(float32(polynomial).view(np.int32) + (np.int32(exponent) << 23)).view(float32)


@_jit
def _round_to_bfloat16(x: float32) -> uint32:
    """Return the bits of the nearest bfloat16, in the upper 16 bits."""
    return uint32((float32(x).view(uint32) + uint32(0x8000)) & uint32(0xFFFF0000))


@_jit
def _transpose_into(source: ndarray, target: ndarray) -> None:
    for column in range(source.shape[1]):
        for row in range(source.shape[0]):
            target[column, row] = source[row, column]


@_jit
def _load_tiles(values: ndarray, batch: int, head: int, rows: ndarray, transposed: ndarray) -> None:
    """Copy one head into `rows` [tiles, TILE_SIZE, width], and into `transposed` unless that is empty."""
    for position in range(values.shape[1]):
        source = values[batch, position, head]
        target = rows[position // TILE_SIZE, position % TILE_SIZE]
        for channel in range(len(source)):
            target[channel] = source[channel]
    for tile in range(len(transposed)):
        _transpose_into(rows[tile], transposed[tile])


@_jit
def _mask_scores(scores: ndarray, remaining_keys: int, is_diagonal: bool) -> None:
    """Mask the padding keys and, in a diagonal tile of causal attention, the keys after each query."""
    for key in range(TILE_SIZE if is_diagonal or remaining_keys < TILE_SIZE else 0):
        for query in range(TILE_SIZE if key >= remaining_keys else key * is_diagonal):
            scores[key, query] = _MASKED_SCORE


@_jit
def _update_softmax(scores: ndarray, log2_scale: float32, state: ndarray, weights: ndarray, sums: ndarray) -> None:
    """Add a tile of `scores` to the online softmax, and write its unnormalized `weights`, packed in pairs of keys.

    `state` has each query's running maximum, running sum and a scratch value. The running sum and the output `sums` are
    rescaled to the new maximum.
    """
    running_max, running_sum, scratch = state[0], state[1], state[2]
    flat_scores = scores.reshape(-1)  # with constant strides, these loops are vectorised across the queries
    for query in range(TILE_SIZE):
        scratch[query] = running_max[query]
    for first_key in range(0, TILE_SIZE, 8):
        for query in range(TILE_SIZE):
            maximum = scratch[query]
            for key in range(8):
                maximum = max(maximum, flat_scores[(first_key + key) * TILE_SIZE + query])
            scratch[query] = maximum
    for query in range(TILE_SIZE):
        rescale = _approximate_exp2((running_max[query] - scratch[query]) * log2_scale)
        running_max[query] = scratch[query]
        running_sum[query] *= rescale
        scratch[query] = rescale
    for channel in range(len(sums)):
        for query in range(TILE_SIZE):
            sums[channel, query] *= scratch[query]
    for pair in range(TILE_SIZE // 2):
        for query in range(TILE_SIZE):
            even_score = flat_scores[2 * pair * TILE_SIZE + query] - running_max[query]
            odd_score = flat_scores[(2 * pair + 1) * TILE_SIZE + query] - running_max[query]
            even = _round_to_bfloat16(_approximate_exp2(even_score * log2_scale))
            odd = _round_to_bfloat16(_approximate_exp2(odd_score * log2_scale))
            weights[pair, query] = odd | even >> 16
            running_sum[query] += uint32(even).view(float32) + uint32(odd).view(float32)


@_jit
def _compute_head_output(
    query: ndarray,
    key: ndarray,
    value: ndarray,
    scale: float,
    is_causal: bool,
    output: ndarray,
    log_sums: ndarray,
    job: int,
    jobs_per_head: int,
) -> None:
    _, length, head_count, width = query.shape
    key_length = key.shape[1]
    log2_scale = float32(scale) * _LOG2_E
    batch, head = divmod(job // jobs_per_head, head_count)
    key_head = head * key.shape[2] // head_count
    key_tile_count = -(-key_length // TILE_SIZE)
    query_tile_count = -(-length // TILE_SIZE)
    key_rows = np.zeros((key_tile_count, TILE_SIZE, width), uint16)
    transposed = np.empty((key_tile_count, width, TILE_SIZE), uint16)
    query_rows = np.zeros((query_tile_count, TILE_SIZE, width), uint16)
    _load_tiles(value, batch, key_head, key_rows, transposed)
    _load_tiles(key, batch, key_head, key_rows, transposed[:0])
    _load_tiles(query, batch, head, query_rows, transposed[:0])
    key_pairs, value_pairs = key_rows.view(uint32), transposed.view(uint32)
    queries = np.empty((width // 2, TILE_SIZE), uint32)
    weights = np.empty((TILE_SIZE // 2, TILE_SIZE), uint32)
    scores = np.empty((TILE_SIZE, TILE_SIZE), float32)
    sums = np.empty((width, TILE_SIZE), float32)
    state = np.empty((3, TILE_SIZE), float32)
    for query_tile in range(job % jobs_per_head, query_tile_count, jobs_per_head):
        _transpose_into(query_rows[query_tile].view(uint32), queries)
        sums[:], state[0], state[1] = 0, _MASKED_SCORE, 0
        for tile in range(query_tile + 1 if is_causal else key_tile_count):
            multiply_tiles(scores, key_pairs[tile], queries, False)
            _mask_scores(scores, key_length - tile * TILE_SIZE, is_causal and tile == query_tile)
            _update_softmax(scores, log2_scale, state, weights, sums)
            multiply_tiles(sums, value_pairs[tile], weights, True)
        for index in range(min(TILE_SIZE, length - query_tile * TILE_SIZE)):
            position = query_tile * TILE_SIZE + index
            inverse_sum = float32(1) / state[1, index]
            log_sums[batch, head, position] = state[0, index] * log2_scale + np.log2(state[1, index])
            for channel in range(width):
                output[batch, position, head, channel] = _round_to_bfloat16(sums[channel, index] * inverse_sum) >> 16


@_parallel_jit
def forward(
    query: ndarray,
    key: ndarray,
    value: ndarray,
    scale: float,
    is_causal: bool,
    output: ndarray,
    log_sums: ndarray,
    jobs_per_head: int,
) -> None:
    """Write `output`, and the log2 of each softmax denominator to `log_sums` [batch, heads, length]."""
    for job in numba.prange(len(query) * query.shape[2] * jobs_per_head):
        _compute_head_output(query, key, value, scale, is_causal, output, log_sums, np.int64(job), jobs_per_head)


@_jit
def _compute_head_gradients(
    query: ndarray,
    key: ndarray,
    value: ndarray,
    output_grad: ndarray,
    scale: float,
    is_causal: bool,
    query_stats: ndarray,
    grads: tuple[ndarray, ndarray, ndarray],
    job: int,
) -> None:
    _, _, head_count, width = query.shape
    key_length = key.shape[1]
    log2_scale = float32(scale) * _LOG2_E
    batch, head = divmod(job, head_count)
    query_grad = grads[0][batch, head]
    key_grad = grads[1][batch, head]
    value_grad = grads[2][batch, head]
    key_head = head * key.shape[2] // head_count
    key_tile_count = len(key_grad)
    query_tile_count = len(query_grad)
    channel_tile_count = key_grad.shape[1]
    # Along the first axis, `rows` has the keys and the values, and `query_rows` has the queries and `output_grad`.
    rows = np.zeros((2, key_tile_count, TILE_SIZE, width), uint16)
    transposed = np.empty((key_tile_count, width, TILE_SIZE), uint16)
    query_rows = np.zeros((2, query_tile_count, TILE_SIZE, width), uint16)
    transposed_queries = np.zeros((2, query_tile_count, channel_tile_count * TILE_SIZE, TILE_SIZE), uint16)
    _load_tiles(key, batch, key_head, rows[0], transposed)
    _load_tiles(value, batch, key_head, rows[1], transposed[:0])
    _load_tiles(query, batch, head, query_rows[0], transposed_queries[0])
    _load_tiles(output_grad, batch, head, query_rows[1], transposed_queries[1])
    row_pairs, transposed_key_pairs = rows.view(uint32), transposed.view(uint32)
    channel_pairs = np.empty((2, width // 2, TILE_SIZE), uint32)
    query_pairs = np.empty((2, channel_tile_count, TILE_SIZE // 2, TILE_SIZE), uint32)
    scores = np.empty((TILE_SIZE, TILE_SIZE), float32)
    weight_grads = np.empty((TILE_SIZE, TILE_SIZE), float32)
    weights = np.empty((TILE_SIZE, TILE_SIZE), uint16)
    score_grads = np.empty((TILE_SIZE, TILE_SIZE), uint16)
    weight_pairs = weights.view(uint32)
    score_grad_pairs = score_grads.view(uint32)
    key_pairs = np.empty((TILE_SIZE // 2, TILE_SIZE), uint32)
    for query_tile in range(query_tile_count):
        log_sums = query_stats[0, batch, head, query_tile]
        deltas = query_stats[1, batch, head, query_tile]
        for operand in range(2):
            _transpose_into(query_rows[operand, query_tile].view(uint32), channel_pairs[operand])
            for channel_tile in range(channel_tile_count):
                start = channel_tile * TILE_SIZE
                source = transposed_queries[operand, query_tile].view(uint32)[start : start + TILE_SIZE]
                _transpose_into(source, query_pairs[operand, channel_tile])
        for tile in range(query_tile + 1 if is_causal else key_tile_count):
            multiply_tiles(scores, row_pairs[0, tile], channel_pairs[0], False)
            multiply_tiles(weight_grads, row_pairs[1, tile], channel_pairs[1], False)
            _mask_scores(scores, key_length - tile * TILE_SIZE, is_causal and tile == query_tile)
            _compute_score_gradients(
                scores, weight_grads, log_sums, deltas, log2_scale, weights, score_grads, key_pairs
            )
            multiply_tiles(query_grad[query_tile], transposed_key_pairs[tile], key_pairs, True)
            for channel_tile in range(channel_tile_count):
                multiply_tiles(key_grad[tile, channel_tile], score_grad_pairs, query_pairs[0, channel_tile], True)
                multiply_tiles(value_grad[tile, channel_tile], weight_pairs, query_pairs[1, channel_tile], True)


@_jit
def _compute_score_gradients(
    scores: ndarray,
    weight_grads: ndarray,
    log_sums: ndarray,
    deltas: ndarray,
    log2_scale: float32,
    weights: ndarray,
    score_grads: ndarray,
    key_pairs: ndarray,
) -> None:
    """Write the softmax `weights` P, and `score_grads` dS = P (dP - delta). `key_pairs` gets dS in pairs of keys."""
    for key in range(TILE_SIZE):
        for query in range(TILE_SIZE):
            weight = _approximate_exp2(scores[key, query] * log2_scale - log_sums[query])
            weights[key, query] = _round_to_bfloat16(weight) >> 16
            score_grads[key, query] = _round_to_bfloat16(weight * (weight_grads[key, query] - deltas[query])) >> 16
    for pair in range(TILE_SIZE // 2):
        for query in range(TILE_SIZE):
            key_pairs[pair, query] = uint32(score_grads[2 * pair + 1, query]) << 16 | score_grads[2 * pair, query]


@_parallel_jit
def backward(
    query: ndarray,
    key: ndarray,
    value: ndarray,
    output_grad: ndarray,
    scale: float,
    is_causal: bool,
    query_stats: ndarray,
    query_grad: ndarray,
    key_value_grads: ndarray,
) -> None:
    """Accumulate the gradients. Those of `query` and `key` omit the factor `scale`.

    `query_stats` [2, batch, heads, tiles, TILE_SIZE] has each query's `log_sums` and its delta, the dot product of the
    output and its gradient. `query_grad` is [batch, heads, tiles, width, TILE_SIZE]. `key_value_grads` is
    [2, batch, heads, tiles, channel tiles, TILE_SIZE, TILE_SIZE].
    """
    for job in numba.prange(len(query) * query.shape[2]):
        grads = (query_grad, key_value_grads[0], key_value_grads[1])
        _compute_head_gradients(query, key, value, output_grad, scale, is_causal, query_stats, grads, np.int64(job))
