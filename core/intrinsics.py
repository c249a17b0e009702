"""Machine operations that Numba lacks. They can be called from kernels only."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic as _numba_intrinsic
from numba.extending import lower_builtin, models, register_model

Pointer: TypeAlias = Any

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba_intrinsic
_INT32 = ir.IntType(32)


def _element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of element `args[1]` of the pointer or flattened array `args[0]`."""
    base, base_type = args[0], signature.args[0]
    if isinstance(base_type, types.Array):
        base = context.make_array(base_type)(context, builder, base).data
    return builder.gep(base, [args[1]])


@_intrinsic
def pointer(_typing: Any, base: Any, _offset: Any) -> Any:
    """`pointer(array_or_pointer, offset)`: C's `&base[offset]`.

    Indexing a pointer has none of the wrap-around test that a signed array index costs.
    """
    return types.CPointer(base.dtype)(base, types.int64), _element


@_intrinsic
def prefetch(_typing: Any, base: Any, _offset: Any) -> Any:
    """`prefetch(array_or_pointer, offset)`: start loading that cache line. It never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_element(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, all_levels, data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [address, read, all_levels, data])
        return context.get_dummy_value()

    return types.void(base, types.int64), emit


class _SharedRange(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("stampflow_shared_range", types.int64)


def _model_shared_range(manager: Any, kind: Any) -> Any:
    members = [("next", types.CPointer(types.int64)), ("stop", types.int64), ("step", types.int64)]
    return models.StructModel(manager, kind, members)


def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    taken = builder.atomic_rmw("add", state.next, state.step, "monotonic")
    result.set_valid(builder.icmp_signed("<", taken, state.stop))
    result.yield_(taken)


register_model(_SharedRange)(_model_shared_range)
lower_builtin("iternext", _SharedRange)(iternext_impl(RefType.UNTRACKED)(_advance))


@_intrinsic
def shared_range(_typing: Any, tickets: Any, _stop: Any, _step: Any) -> Any:
    """`shared_range(tickets, stop, step)`: `range(0, stop, step)`, dealt out among threads.

    Each number goes to one of the threads that loop over the same `tickets`: whichever asks first.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state = context.make_helper(builder, signature.return_type)
        state.next = context.make_array(tickets)(context, builder, args[0]).data
        state.stop, state.step = args[1:]
        return state._getvalue()

    return _SharedRange()(tickets, types.int64, types.int64), emit


@_intrinsic
def atomic_swap(_typing: Any, base: Any, _offset: Any, _value: Any) -> Any:
    """`atomic_swap(int64_array, offset, value)`: store `value` and return the old one. A fence."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _element(context, builder, signature, args)
        return builder.atomic_rmw("xchg", address, args[2], "acq_rel")

    return types.int64(base, types.int64, types.int64), emit


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@_intrinsic
def float_to_bits(_typing: Any, _value: Any) -> Any:
    """The int64 with the bits of a float64. Floats of 0 or more keep their order."""
    return types.int64(types.float64), _bitcast


@_intrinsic
def bits_to_float(_typing: Any, _bits: Any) -> Any:
    """The float64 with the bits of an int64."""
    return types.float64(types.int64), _bitcast
