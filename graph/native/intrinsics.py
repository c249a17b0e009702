"""The machine operations that tasks and their runner need. They can be called from kernels only."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...core.cpu.intrinsics import call_by_name, intrinsic

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def address_of(_typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _c, builder, _s, a: builder.ptrtoint(a[0], _INT64)


@intrinsic
def address_to(_typing: Any, _address: Any, scalar_class: Any) -> Any:
    """`address_to(integer, np.float32)`: that address as a pointer to such numbers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(scalar_class.instance_type)(types.int64, scalar_class), emit


@intrinsic
def call_task(_typing: Any, _address: Any, words: Any, _scratch: Any) -> Any:
    """`call_task(address, words, scratch_address)`: run a task and return its status.

    The words are a pointer to int64, or a tuple of them.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        address, given, scratch = args
        if isinstance(words, types.UniTuple):
            given = builder.bitcast(cgutils.alloca_once_value(builder, given), _INT64.as_pointer())
        kind = ir.FunctionType(_INT64, [given.type, _INT64])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), [given, scratch])

    return types.int64(types.int64, words, types.int64), emit


@intrinsic
def set_flushing(_typing: Any, _mode: Any) -> Any:
    """`before = set_flushing(-1)` makes this thread treat subnormal numbers as 0, on x86.

    `set_flushing(before)` undoes it. Some CPUs take a hundred times as long over such a number.
    """

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if not context.codegen().magic_tuple()[0].startswith("x86_64"):
            return _INT64(0)
        slot, both_bits = cgutils.alloca_once(builder, _INT32), _INT32(0x8040)
        address = builder.bitcast(slot, cgutils.voidptr_t)
        call_by_name(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [address])
        before, wanted = builder.load(slot), builder.and_(builder.trunc(args[0], _INT32), both_bits)
        builder.store(builder.or_(builder.and_(before, builder.not_(both_bits)), wanted), slot)
        call_by_name(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
        return builder.zext(before, _INT64)

    return types.int64(types.int64), emit


@intrinsic
def fetch_increment(_typing: Any, pointer: Any) -> Any:
    """Add 1 to an int64 atomically, and return what it was."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], _INT64(1), "acq_rel")

    return types.int64(pointer), emit
