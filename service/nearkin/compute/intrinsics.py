"""Operations that numba lacks, written in portable LLVM IR: prefetching and integer dot products.

Only kernels can call them. Each function here receives numba types, and returns a signature and a code
generator, as `numba.extending.intrinsic` requires.
"""

from typing import Any

from llvmlite import ir

from nearkin.kernels import intrinsic_kernel, load_numba

_types = load_numba().types
_cgutils = load_numba().core.cgutils
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_CACHE_LINE_BYTES = 64
_LANES = 16
"""The number of products for each row in one iteration of `compute_integer_dots`."""


@intrinsic_kernel
def prefetch(_: Any, array_type: Any) -> Any:
    """`prefetch(array)`: start loading a contiguous array into the cache, without waiting for it.

    A graph search reads memory at random, and spends most of its time on cache misses.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array = context.make_array(array_type)(context, builder, arguments[0])
        _emit_prefetch_range(
            builder, builder.ptrtoint(array.data, _INT64), builder.mul(array.nitems, array.itemsize)
        )
        return context.get_dummy_value()

    return _types.void(array_type), generate_code


@intrinsic_kernel
def prefetch_row(_: Any, array_type: Any, row_type: Any) -> Any:
    """`prefetch_row(array, row)`: prefetch `array[row]`. A `row` that is out of bounds is harmless."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array = context.make_array(array_type)(context, builder, arguments[0])
        row_bytes = builder.extract_value(array.strides, 0)
        address = builder.add(builder.ptrtoint(array.data, _INT64), builder.mul(arguments[1], row_bytes))
        if array_type.ndim == 1:
            _emit_prefetch(builder, address)
        else:
            _emit_prefetch_range(builder, address, row_bytes)
        return context.get_dummy_value()

    return _types.void(array_type, _types.int64), generate_code


def _emit_prefetch_range(builder: Any, address: Any, byte_count: Any) -> None:
    # The iteration count does not depend on the alignment of `address`, so the loop is predictable.
    with _cgutils.for_range_slice(builder, _INT64(0), byte_count, _INT64(_CACHE_LINE_BYTES)) as (offset, _):
        _emit_prefetch(builder, builder.add(address, offset))
    _emit_prefetch(builder, builder.sub(builder.add(address, byte_count), _INT64(1)))


def _emit_prefetch(builder: Any, address: Any) -> None:
    pointer = ir.PointerType(ir.IntType(8))
    signature = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
    # The constants mean: for reading, into every cache level, as data.
    builder.call(function, [builder.inttoptr(address, pointer), _INT32(0), _INT32(3), _INT32(1)])


@intrinsic_kernel
def compute_integer_dots(_: Any, rows_type: Any, weights_type: Any) -> Any:
    """`compute_integer_dots(rows, weights)`: return `row @ weights` for each of a tuple of 4 `rows`.

    The rows are contiguous uint8 or int16, `weights` is contiguous int16, and the sums wrap in int32.
    Adjacent products are added in pairs, which LLVM compiles to multiply-add instructions such as `vpmaddwd`.
    """
    result_type = _types.UniTuple(_types.int32, 4)

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        rows = _cgutils.unpack_tuple(builder, arguments[0])
        row_pointers = [context.make_array(rows_type.dtype)(context, builder, row).data for row in rows]
        weights = context.make_array(weights_type)(context, builder, arguments[1])
        length = weights.nitems

        def load_as_int32(data: Any, dtype: Any, start: Any, lanes: int) -> Any:
            vector = ir.VectorType(context.get_data_type(dtype), lanes)
            pointer = builder.bitcast(builder.gep(data, [start]), vector.as_pointer())
            extend = builder.sext if dtype.signed else builder.zext
            return extend(builder.load(pointer, align=1, typ=vector), ir.VectorType(_INT32, lanes))

        def compute_products(start: Any, lanes: int) -> list[Any]:
            factors = load_as_int32(weights.data, weights_type.dtype, start, lanes)
            return [
                builder.mul(load_as_int32(pointer, rows_type.dtype.dtype, start, lanes), factors)
                for pointer in row_pointers
            ]

        def concatenate_vectors(first: Any, second: Any) -> Any:
            count = 2 * first.type.count
            return builder.shuffle_vector(first, second, ir.VectorType(_INT32, count)([*range(count)]))

        def add_adjacent(vector: Any) -> Any:
            count = vector.type.count
            even, odd = (ir.VectorType(_INT32, count // 2)([*range(start, count, 2)]) for start in (0, 1))
            return builder.add(
                builder.shuffle_vector(vector, vector, even), builder.shuffle_vector(vector, vector, odd)
            )

        def concatenate_four(vectors: list[Any]) -> Any:
            return concatenate_vectors(concatenate_vectors(*vectors[:2]), concatenate_vectors(*vectors[2:]))

        sums = [_cgutils.alloca_once_value(builder, ir.VectorType(_INT32, _LANES // 2)(None)) for _ in rows]
        vector_length = builder.and_(length, _INT64(-_LANES))
        with _cgutils.for_range_slice(builder, _INT64(0), vector_length, _INT64(_LANES)) as (start, _):
            for row_sums, products in zip(sums, compute_products(start, _LANES), strict=True):
                builder.store(builder.add(builder.load(row_sums), add_adjacent(products)), row_sums)
        reduced = concatenate_four([builder.load(row_sums) for row_sums in sums])
        while reduced.type.count > len(rows):
            reduced = add_adjacent(reduced)
        totals = _cgutils.alloca_once_value(builder, reduced)
        with _cgutils.for_range_slice(builder, vector_length, length, _INT64(1)) as (index, _):
            builder.store(
                builder.add(builder.load(totals), concatenate_four(compute_products(index, 1))), totals
            )
        dots = [builder.extract_element(builder.load(totals), _INT32(i)) for i in range(len(rows))]
        return context.make_tuple(builder, result_type, dots)

    return result_type(rows_type, weights_type), generate_code
