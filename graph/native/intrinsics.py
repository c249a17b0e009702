"""The machine operations that tasks and their runner need. They can be called from kernels only."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _numba_intrinsic

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba_intrinsic
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _call(builder: Any, address: Any, result: Any, args: list[Any]) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@_intrinsic
def address_to(_typing: Any, _address: Any, scalar_class: Any) -> Any:
    """`address_to(integer, np.float32)`: that address as a pointer to such numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(scalar_class.instance_type)(types.int64, scalar_class), emit


@_intrinsic
def select(typing: Any, _condition: Any, first: Any, second: Any) -> Any:
    """`select(condition, a, b)`: `a if condition else b`, with no branch."""
    common = typing.unify_types(first, second)
    return common(types.boolean, common, common), lambda _c, builder, _s, a: builder.select(*a)


@_intrinsic
def call_gemm(_typing: Any, _gemm: Any, _sizes: Any, a: Any, b: Any, c: Any, _beta: Any) -> Any:
    """`call_gemm(address, (flip_a, flip_b, m, n, k, lda, ldb, ldc), a, b, c, beta)`.

    Calls CBLAS for the row-major `c = a @ b + beta * c`. Sizes go as 64 bits, of which a build
    with 32-bit integers reads the low half.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        gemm, sizes, left, right, out, beta = args
        flip_a, flip_b, m, n, k, lda, ldb, ldc = cgutils.unpack_tuple(builder, sizes)
        row_major, as_is = _INT64(101), _INT64(111)  # 112 is "transposed".
        flips = [builder.add(as_is, flip) for flip in (flip_a, flip_b)]
        rest = [m, n, k, beta.type(1.0), left, lda, right, ldb, beta, out, ldc]
        _call(builder, gemm, ir.VoidType(), [row_major, *flips, *rest])
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, 8), a, b, c, c.dtype), emit


@_intrinsic
def call_task(_typing: Any, _address: Any, arguments: Any, _scratch: Any) -> Any:
    """`call_task(address, int64_pointer, scratch_address)`: run a task and return its status."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _call(builder, args[0], _INT64, list(args[1:]))

    return types.int64(types.int64, arguments, types.int64), emit


@_intrinsic
def yield_cpu(_typing: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""

    def emit(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        kind = ir.FunctionType(_INT32, [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])
        return context.get_dummy_value()

    return types.void(), emit


@_intrinsic
def load_acquire(_typing: Any, pointer: Any) -> Any:
    """Read an int64, and see all that its writer did before writing it."""
    return types.int64(pointer), lambda _c, builder, _s, a: builder.load_atomic(a[0], "acquire", 8)


@_intrinsic
def store_release(_typing: Any, pointer: Any, _value: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        builder.store_atomic(args[1], args[0], "release", 8)
        return context.get_dummy_value()

    return types.void(pointer, types.int64), emit


@_intrinsic
def fetch_increment(_typing: Any, pointer: Any) -> Any:
    """Add 1 to an int64 atomically, and return what it was."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], _INT64(1), "acq_rel")

    return types.int64(pointer), emit
