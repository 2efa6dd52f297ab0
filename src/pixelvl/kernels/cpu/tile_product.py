"""A bfloat16 tile matmul with float32 accumulation. Numba has no bfloat16, so this emits AVX-512's VDPBF16PS."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

TILE_SIZE = 64
_BLOCK_ROWS = 4  # with TILE_SIZE columns, the accumulators fill half of the vector registers
_LANES = 16


@intrinsic
def multiply_tiles(typing_context: Any, sums: Any, left: Any, right: Any, accumulate: Any) -> Any:
    """Compute `sums = accumulate * sums + left @ right` for contiguous arrays.

    `sums` is float32 [m, TILE_SIZE], with m a multiple of `_BLOCK_ROWS`. `left` [m, k] and `right` [k, TILE_SIZE] are
    uint32. Each of their elements packs two bfloat16 values that are adjacent along k.
    """
    return types.void(sums, left, right, types.boolean), _generate_ir


def _generate_ir(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: tuple[ir.Value, ...]) -> None:
    sums, left, right = (context.make_array(signature.args[n])(context, builder, args[n]) for n in range(3))
    height, depth = cgutils.unpack_tuple(builder, left.shape)
    float_vector = ir.VectorType(ir.FloatType(), _LANES)
    pair_vector = ir.VectorType(ir.IntType(32), _LANES)
    index_type = depth.type
    dot_product = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(float_vector, [float_vector, pair_vector, pair_vector]),
        "llvm.x86.avx512bf16.dpbf16ps.512",
    )

    def get_vector_pointer(array: Any, row: ir.Value, column: int, vector_type: ir.Type) -> ir.Value:
        offset = builder.add(builder.mul(row, index_type(TILE_SIZE)), index_type(column))
        return builder.bitcast(builder.gep(array.data, [offset]), vector_type.as_pointer())

    columns = range(0, TILE_SIZE, _LANES)
    accumulators = {
        (row, column): cgutils.alloca_once(builder, float_vector) for row in range(_BLOCK_ROWS) for column in columns
    }
    with cgutils.for_range_slice(builder, index_type(0), height, index_type(_BLOCK_ROWS)) as (first_row, _):
        rows = [builder.add(first_row, index_type(row)) for row in range(_BLOCK_ROWS)]
        for (row, column), accumulator in accumulators.items():
            previous_sums = builder.load(get_vector_pointer(sums, rows[row], column, float_vector), align=4)
            builder.store(builder.select(args[3], previous_sums, float_vector(None)), accumulator)
        with cgutils.for_range(builder, depth) as loop:
            right_vectors = {
                column: builder.load(get_vector_pointer(right, loop.index, column, pair_vector), align=4)
                for column in columns
            }
            for row in range(_BLOCK_ROWS):
                offset = builder.add(builder.mul(rows[row], depth), loop.index)
                pair = builder.load(builder.gep(left.data, [offset]))
                single_lane = builder.insert_element(pair_vector(None), pair, index_type(0))
                broadcast = builder.shuffle_vector(single_lane, single_lane, pair_vector(None))
                for column in columns:
                    total = builder.call(
                        dot_product, [builder.load(accumulators[row, column]), broadcast, right_vectors[column]]
                    )
                    builder.store(total, accumulators[row, column])
        for (row, column), accumulator in accumulators.items():
            builder.store(builder.load(accumulator), get_vector_pointer(sums, rows[row], column, float_vector), align=4)
