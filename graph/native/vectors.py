"""The vector code of matrix products and of sums along a row, in LLVM's IR for the CPU at hand.

A tile of the result is `TILE_ROWS` rows by two vectors, which fills the CPU's vector registers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...core.cpu.intrinsics import call_by_name, intrinsic
from ...core.cpu.simd import CPU_FEATURES, TRIPLE

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)

_IS_X86 = TRIPLE.startswith("x86_64")
#: Without it each product is rounded before it is added, which gives other bits.
HAS_FMA = "fma" in CPU_FEATURES or not _IS_X86
#: Machines that agree on this compute the same bits.
ARITHMETIC = f"{'with' if HAS_FMA else 'without'} fused multiply-add"
VECTOR_BYTES = 64 if "avx512f" in CPU_FEATURES else 32 if "avx" in CPU_FEATURES else 16
TILE_ROWS = 12 if "avx512f" in CPU_FEATURES or not _IS_X86 else 6
#: The side of the squares that `transpose_square` turns.
SQUARE = 8
_LINE_BYTES = 64


@intrinsic
def n_lanes(_typing: Any, pointer: Any) -> Any:
    """How many of the numbers that `pointer` points to make one vector."""
    lanes = VECTOR_BYTES * 8 // pointer.dtype.bitwidth
    return types.int64(pointer), lambda *_: _INT64(lanes)


@intrinsic
def copy(_typing: Any, target: Any, source: Any, _count: Any) -> Any:
    """`copy(target, source, count)`. With a constant count it becomes a few vector moves."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *args, itemsize=target.dtype.bitwidth // 8)

    return types.void(target, source, types.int64), emit


class _Vectors:
    """Emits operations on vectors of `lanes` numbers."""

    def __init__(self, context: Any, builder: Any, dtype: Any, lanes: int) -> None:
        self.builder, self.lanes, self._bits = builder, lanes, dtype.bitwidth
        self.type = ir.VectorType(context.get_value_type(dtype), lanes)

    def at(self, base: Any, index: Any, step: Any = 1, offset: int = 0) -> Any:
        """Emit the address of `base[index * step + offset]`."""
        index, step = (_INT64(n) if isinstance(n, int) else n for n in (index, step))
        position = self.builder.add(self.builder.mul(index, step), _INT64(offset))
        return self.builder.gep(base, [position])

    def load(self, address: Any) -> Any:
        return self.builder.load(self.builder.bitcast(address, self.type.as_pointer()), align=1)

    def store(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.builder.bitcast(address, self.type.as_pointer()), align=1)

    def shuffle(self, first: Any, second: Any, order: list[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_INT32, len(order)), order)
        return self.builder.shuffle_vector(first, second, mask)

    def broadcast(self, address: Any) -> Any:
        one = self.builder.insert_element(self.type(None), self.builder.load(address), _INT32(0))
        return self.shuffle(one, one, [0] * self.lanes)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        if not HAS_FMA:
            return self.builder.fadd(self.builder.fmul(a, b), total)
        name = f"llvm.fma.v{self.lanes}f{self._bits}"
        return call_by_name(self.builder, name, self.type, [a, b, total])

    def prefetch(self, address: Any) -> None:
        read, second_level, data = _INT32(0), _INT32(2), _INT32(1)
        args = [self.builder.bitcast(address, cgutils.voidptr_t), read, second_level, data]
        call_by_name(self.builder, "llvm.prefetch.p0", ir.VoidType(), args)


@intrinsic
def transpose_square(_typing: Any, target: Any, _target_step: Any, source: Any, _step: Any) -> Any:
    """`transpose_square(target, its_row_step, source, its_row_step)`, in registers."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        vectors = _Vectors(context, builder, source.dtype, SQUARE)
        rows = [vectors.load(vectors.at(args[2], i, args[3])) for i in range(SQUARE)]
        for width in (4, 2, 1):  # Swap the corners of squares of this width.
            for i in (i for i in range(SQUARE) if not i & width):
                pair = rows[i], rows[i + width]
                low = [SQUARE + j - width if j & width else j for j in range(SQUARE)]
                rows[i] = vectors.shuffle(*pair, low)
                rows[i + width] = vectors.shuffle(*pair, [j + width for j in low])
        for i, row in enumerate(rows):
            vectors.store(row, vectors.at(args[0], i, args[1]))

    return types.void(target, types.int64, source, types.int64), emit


@intrinsic
def multiply_add(_typing: Any, a: Any, _b: Any, _total: Any) -> Any:
    """`a * b + total` in the type of `a`, rounded as the products of matrices are."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if not HAS_FMA:
            return builder.fadd(builder.fmul(args[0], args[1]), args[2])
        return call_by_name(builder, f"llvm.fma.f{a.bitwidth}", args[0].type, list(args))

    return a(a, a, a), emit


@intrinsic
def xor_bits(_typing: Any, x: Any, _mask: Any) -> Any:
    """`xor_bits(x, mask)`: the float `x`, with the bits of the integer `mask` flipped."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = ir.IntType(x.bitwidth)
        flipped = builder.xor(builder.bitcast(args[0], bits), builder.trunc(args[1], bits))
        return builder.bitcast(flipped, args[0].type)

    return x(x, types.int64), emit


@intrinsic
def power_of_low_bits(_typing: Any, _rounded: Any) -> Any:
    """`2**k` as a float32, given the float32 `k + 1.5 * 2**23`, whose low bits are `k`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        exponent = builder.shl(builder.bitcast(args[0], _INT32), _INT32(23))
        return builder.bitcast(builder.add(exponent, _INT32(127 << 23)), args[0].type)

    return types.float32(types.float32), emit


def _define_fold(start: float, step: Callable[..., Any], join: Callable[..., Any]) -> Any:
    """Return `fold(x, y, count)`, which folds two rows into 16 lanes, and then those in halves.

    The order is the same on every CPU. `step(builder, total, x, y)` and `join(builder, a, b)` emit.
    """

    def fold(_typing: Any, x: Any, y: Any, _count: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            v, (left, right, count) = _Vectors(context, builder, x.dtype, 16), args
            lanes = cgutils.alloca_once(builder, v.type)
            builder.store(v.type([start] * 16), lanes)
            whole = builder.and_(count, _INT64(-16))
            with cgutils.for_range_slice(builder, _INT64(0), whole, _INT64(16)) as (i, _):
                pair = v.load(v.at(left, i)), v.load(v.at(right, i))
                builder.store(step(builder, builder.load(lanes), *pair), lanes)
            vector = builder.load(lanes)
            for half in (8, 4, 2, 1):
                halves = (v.shuffle(vector, vector, [*range(i, i + half)]) for i in (0, half))
                vector = join(builder, *halves)
            total = cgutils.alloca_once_value(builder, builder.extract_element(vector, _INT32(0)))
            with cgutils.for_range_slice(builder, whole, count, _INT64(1)) as (i, _):
                pair = builder.load(v.at(left, i)), builder.load(v.at(right, i))
                builder.store(step(builder, builder.load(total), *pair), total)
            return builder.load(total)

        return x.dtype(x, y, types.int64), emit

    return intrinsic(fold)


def _add(builder: Any, total: Any, x: Any, *_: Any) -> Any:
    return builder.fadd(total, x)


def _keep_larger(builder: Any, top: Any, x: Any, *_: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, top), x, top)


#: The sum of `x * y`; the sum of `x`; and the greatest of `x` that is not NaN.
fold_products = _define_fold(0.0, lambda b, total, x, y: b.fadd(total, b.fmul(x, y)), _add)
fold_sum = _define_fold(0.0, _add, _add)
fold_max = _define_fold(float("-inf"), _keep_larger, _keep_larger)


@intrinsic
def mix_rows(_typing: Any, out: Any, x: Any, matrix: Any, _sizes: Any) -> Any:
    """`mix_rows(out, x, matrix, (n_out, out_step, n_in, step, count))`: `out = matrix @ x`.

    The matrix is stored as 6 by 6. `count`, the length of a row, is a multiple of `SQUARE`.
    """

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        v = _Vectors(context, builder, out.dtype, SQUARE)
        n_out, out_step, n_in, step, count = cgutils.unpack_tuple(builder, args[3])
        totals = [cgutils.alloca_once(builder, v.type) for _ in range(6)]
        with cgutils.for_range_slice(builder, _INT64(0), count, _INT64(SQUARE)) as (at, _):
            for total in totals:
                builder.store(v.type(None), total)
            with cgutils.for_range(builder, n_in) as loop:
                row = v.load(v.at(v.at(args[1], at), loop.index, step))
                for i, total in enumerate(totals):
                    factor = v.broadcast(v.at(args[2], loop.index, 1, 6 * i))
                    builder.store(v.multiply_add(factor, row, builder.load(total)), total)
            for i, total in enumerate(totals):
                with builder.if_then(builder.icmp_signed(">", n_out, _INT64(i))):
                    v.store(builder.load(total), v.at(v.at(args[0], at), i, out_step))

    return types.void(out, x, matrix, types.UniTuple(types.int64, 5)), emit


def define_tile(n_vectors: int, row_step: int, depth_step: int) -> Callable[..., None]:
    """Return `tile(out, a, b, prefetched, (depth, add, out_step, prefetch_step, shift))`.

    It sets a tile of `out` to `a @ b`, or adds that. `a[i, p]` lies at `i * row_step + p *
    depth_step`, and a row of `b` takes two vectors' room. Meanwhile it prefetches `depth / 4` cache
    lines at `prefetched`, from rows of `2 ** shift` lines.
    """

    def tile(_typing: Any, out: Any, a: Any, b: Any, prefetched: Any, _sizes: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            v = _Vectors(context, builder, out.dtype, VECTOR_BYTES * 8 // out.dtype.bitwidth)
            sizes = cgutils.unpack_tuple(builder, args[4])
            _emit_tile(v, n_vectors, (row_step, depth_step), *args[:4], *sizes)

        return types.void(out, a, b, prefetched, types.UniTuple(types.int64, 5)), emit

    return intrinsic(tile)


def _emit_tile(v: _Vectors, n_vectors: int, a_steps: tuple[int, int], *args: Any) -> None:
    out, a, b, prefetched, depth, add, out_step, prefetch_step, shift = args
    builder, columns = v.builder, range(0, n_vectors * v.lanes, v.lanes)
    cells = [(i, j) for i in range(TILE_ROWS) for j in columns]
    totals = {cell: cgutils.alloca_once_value(builder, v.type(None)) for cell in cells}

    def accumulate(left: Any, right: Any) -> None:
        factors = {j: v.load(v.at(right, j)) for j in columns}
        for i in range(TILE_ROWS):
            number = v.broadcast(v.at(left, i, a_steps[0]))
            for j, factor in factors.items():
                total = v.multiply_add(number, factor, builder.load(totals[i, j]))
                builder.store(total, totals[i, j])

    n_iterations, last = builder.lshr(depth, _INT64(2)), _INT64(TILE_ROWS - 1)
    with cgutils.for_range_slice(builder, _INT64(0), n_iterations, _INT64(1)) as (iteration, _):
        # The tile's rows are prefetched one at a time. All at once, they would stall the CPU.
        row = builder.select(builder.icmp_signed("<", iteration, last), iteration, last)
        for j in columns:
            v.prefetch(v.at(out, row, out_step, j))
        row = builder.lshr(iteration, shift)
        line = builder.sub(iteration, builder.shl(row, shift))
        line_size = v.lanes * _LINE_BYTES // VECTOR_BYTES
        v.prefetch(v.at(v.at(prefetched, row, prefetch_step), line, line_size))
        for p in range(4):
            left = v.at(a, iteration, 4 * a_steps[1], p * a_steps[1])
            accumulate(left, v.at(b, iteration, 8 * v.lanes, 2 * p * v.lanes))
    n_done = builder.shl(n_iterations, _INT64(2))
    with cgutils.for_range_slice(builder, n_done, depth, _INT64(1)) as (p, _):
        accumulate(v.at(a, p, a_steps[1]), v.at(b, p, 2 * v.lanes))

    with builder.if_else(builder.trunc(add, ir.IntType(1))) as branches:
        for branch, is_added in zip(branches, (True, False), strict=True):
            with branch:
                for (i, j), total in totals.items():
                    address, value = v.at(out, i, out_step, j), builder.load(total)
                    v.store(builder.fadd(v.load(address), value) if is_added else value, address)
