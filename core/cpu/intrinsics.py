"""Machine operations that Numba lacks. They can be called from kernels only."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic as _numba_intrinsic
from numba.extending import lower_builtin, models, register_model

Pointer: TypeAlias = Any

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _numba_intrinsic
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _data(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of the first element of the pointer or array `args[0]`."""
    if isinstance(signature.args[0], types.Array):
        return context.make_array(signature.args[0])(context, builder, args[0]).data
    return args[0]


def _element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of element `args[1]` of the pointer or flattened array `args[0]`."""
    return builder.gep(_data(context, builder, signature, args), [args[1]])


@intrinsic
def pointer(_typing: Any, base: Any, _offset: Any) -> Any:
    """`pointer(array_or_pointer, offset)`: C's `&base[offset]`.

    Indexing a pointer has none of the wrap-around test that a signed array index costs.
    """
    return types.CPointer(base.dtype)(base, types.int64), _element


@intrinsic
def stack_array(_typing: Any, size: Any, scalar_class: Any) -> Any:
    """`stack_array(256, np.float64)`: a pointer to that many numbers, until the kernel returns."""
    if not isinstance(size, types.IntegerLiteral):
        return None  # Numba then asks again, with the constant's value.

    def emit(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        scalar = context.get_data_type(scalar_class.instance_type)
        return cgutils.alloca_once(builder, scalar, size=size.literal_value)

    return types.CPointer(scalar_class.instance_type)(size, scalar_class), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    arguments = [builder.bitcast(address, cgutils.voidptr_t), _INT32(0), _INT32(3), _INT32(1)]
    call_by_name(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)  # Data, to read and keep.


@intrinsic
def prefetch(_typing: Any, base: Any, _offset: Any) -> Any:
    """`prefetch(array_or_pointer, offset)`: start loading that cache line. It never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, _element(context, builder, signature, args))

    return types.void(base, types.int64), emit


class _SharedRange(types.SimpleIteratorType):  # type: ignore[misc]
    """The Numba type of the iterator that `shared_range` returns."""

    def __init__(self) -> None:
        super().__init__("stampflow_shared_range", types.int64)


def _model_shared_range(manager: Any, numba_type: Any) -> Any:
    members = [("next", types.CPointer(types.int64)), ("stop", types.int64), ("step", types.int64)]
    return models.StructModel(manager, numba_type, members)


def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    state = context.make_helper(builder, signature.args[0], args[0])
    drawn = builder.atomic_rmw("add", state.next, state.step, "monotonic")
    result.set_valid(builder.icmp_signed("<", drawn, state.stop))
    result.yield_(drawn)


register_model(_SharedRange)(_model_shared_range)
lower_builtin("iternext", _SharedRange)(iternext_impl(RefType.UNTRACKED)(_advance))


@intrinsic
def shared_range(_typing: Any, counter: Any, _stop: Any, _step: Any) -> Any:
    """`shared_range(counter, stop, step)`: `range(0, stop, step)`, shared out among threads.

    Each number goes to one of the threads that loop over the same `counter`: whichever asks first.
    The counter is an int64 array or pointer, and starts at 0.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state = context.make_helper(builder, signature.return_type)
        state.next = _data(context, builder, signature, args)
        state.stop, state.step = args[1:]
        return state._getvalue()

    return _SharedRange()(counter, types.int64, types.int64), emit


@intrinsic
def atomic_swap(_typing: Any, base: Any, _offset: Any, _value: Any) -> Any:
    """`atomic_swap(int64_array, offset, value)`: store `value` and return the old one. A fence."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _element(context, builder, signature, args)
        return builder.atomic_rmw("xchg", address, args[2], "acq_rel")

    return types.int64(base, types.int64, types.int64), emit


@intrinsic
def atomic_add(_typing: Any, base: Any, _offset: Any, _value: Any) -> Any:
    """`atomic_add(int64_array, offset, value)`: add `value` and return the old sum. A fence."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _element(context, builder, signature, args)
        return builder.atomic_rmw("add", address, args[2], "acq_rel")

    return types.int64(base, types.int64, types.int64), emit


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def float_to_bits(_typing: Any, _value: Any) -> Any:
    """The int64 with the bits of a float64. Floats of 0 or more keep their order."""
    return types.int64(types.float64), _bitcast


@intrinsic
def bits_to_float(_typing: Any, _bits: Any) -> Any:
    """The float64 with the bits of an int64."""
    return types.float64(types.int64), _bitcast


def call_by_name(builder: Any, name: str, return_type: Any, args: list[Any]) -> Any:
    """Emit a call of an LLVM intrinsic or of a function of the C library."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@intrinsic
def select(typing: Any, _condition: Any, first: Any, second: Any) -> Any:
    """`select(condition, a, b)`: `a if condition else b`, with no branch."""
    common = typing.unify_types(first, second)
    return common(types.boolean, common, common), lambda _c, builder, _s, a: builder.select(*a)


@intrinsic
def yield_cpu(_typing: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        call_by_name(builder, "sched_yield", _INT32, [])

    return types.void(), emit


@intrinsic
def read_clock_ns(_typing: Any) -> Any:
    """Return the time of the monotonic clock, in nanoseconds."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        slot = cgutils.alloca_once(builder, _INT64, size=2)
        call_by_name(builder, "clock_gettime", _INT32, [_INT32(time.CLOCK_MONOTONIC), slot])
        seconds, rest = (builder.load(builder.gep(slot, [_INT64(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, _INT64(10**9)), rest)

    return types.int64(), emit


@intrinsic
def load_acquire(_typing: Any, pointer: Any) -> Any:
    """Read an int64, and see all that its writer did before writing it."""
    return types.int64(pointer), lambda _c, builder, _s, a: builder.load_atomic(a[0], "acquire", 8)


@intrinsic
def store_release(_typing: Any, pointer: Any, _value: Any) -> Any:
    """Write an int64, after all that this thread wrote before."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(pointer, types.int64), emit


@intrinsic
def swap_if(_typing: Any, pointer: Any, _expected: Any, _value: Any) -> Any:
    """`swap_if(pointer, expected, value)`: store `value` if the int64 is as expected. Say if so."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


@intrinsic
def use_widest_vectors(_typing: Any) -> Any:
    """Let this kernel's loops use 512 bits where there are that many, which LLVM avoids."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        # llvmlite's own `add` knows only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


@intrinsic
def address_of(_typing: Any, pointer: Any) -> Any:
    """`address_of(pointer)`: the pointer as an integer."""
    return types.int64(pointer), lambda _c, builder, _s, a: builder.ptrtoint(a[0], _INT64)


@intrinsic
def address_to(_typing: Any, _address: Any, scalar_class: Any) -> Any:
    """`address_to(integer, np.float32)`: that address as a pointer to such numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(scalar_class.instance_type)(types.int64, scalar_class), emit


@intrinsic
def call_address(_typing: Any, _address: Any, task_args: Any, _scratch: Any) -> Any:
    """`call_address(address, args, scratch_address)`: call a C function and return its status.

    `args` is a pointer to int64, or a tuple of them.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        address, arguments, scratch = args
        if isinstance(task_args, types.UniTuple):
            slot = cgutils.alloca_once_value(builder, arguments)
            arguments = builder.bitcast(slot, _INT64.as_pointer())
        function_type = ir.FunctionType(_INT64, [arguments.type, _INT64])
        function = builder.inttoptr(address, function_type.as_pointer())
        return builder.call(function, [arguments, scratch])

    return types.int64(types.int64, task_args, types.int64), emit


@intrinsic
def flush_subnormals(_typing: Any, _mode: Any) -> Any:
    """`before = flush_subnormals(-1)` makes this thread treat subnormal numbers as 0.

    `flush_subnormals(before)` undoes it. Some CPUs take a hundred times as long over such a number.
    """

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        triple = context.codegen().magic_tuple()[0]
        if triple.startswith(("aarch64", "arm64")):
            before = call_by_name(builder, "llvm.aarch64.get.fpcr", _INT64, [])
            bit = _INT64(1 << 24)
            mode = builder.or_(builder.and_(before, builder.not_(bit)), builder.and_(args[0], bit))
            call_by_name(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), [mode])
            return before
        if not triple.startswith("x86_64"):
            return _INT64(0)
        slot, both_bits = cgutils.alloca_once(builder, _INT32), _INT32(0x8040)
        address = builder.bitcast(slot, cgutils.voidptr_t)
        call_by_name(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [address])
        before = builder.load(slot)
        new_bits = builder.and_(builder.trunc(args[0], _INT32), both_bits)
        builder.store(builder.or_(builder.and_(before, builder.not_(both_bits)), new_bits), slot)
        call_by_name(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
        return builder.zext(before, _INT64)

    return types.int64(types.int64), emit
