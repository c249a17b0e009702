"""Vector operations that LLVM would not find in a loop. They can be called from kernels only."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from .intrinsics import call_by_name, intrinsic

TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
#: What the CPU that kernels are compiled for can do, such as "avx512f".
CPU_FEATURES = frozenset(name[1:] for name in _FEATURES.split(",") if name.startswith("+"))
#: How many numbers `partition_vector` takes at once, or 0 if this CPU has no quick way to do that.
PARTITION_WIDTH = 32 if "avx512vbmi2" in CPU_FEATURES else 8 if "avx2" in CPU_FEATURES else 0
#: How many rows `route_rows` routes at once.
ROUTED_ROWS = 256

_BYTE, _SHORT, _INT32, _INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def _load(builder: Any, address: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _compress(builder: Any, values: Any, mask: Any) -> Any:
    name = "llvm.x86.avx512.mask.compress.v32i16"
    return call_by_name(builder, name, values.type, [values, values.type(None), mask])


def _shuffle_to_front(builder: Any, values: Any, mask: Any) -> Any:
    """Do for 8 numbers what `_compress` does, with a table of the bytes that each mask keeps."""
    name, vector_type = "stampflow_shuffles", ir.VectorType(_BYTE, 16)
    if name not in builder.module.globals:
        selections = ([byte for byte in range(16) if bits >> byte // 2 & 1] for bits in range(256))
        shuffles = [vector_type([*front, *[0] * (16 - len(front))]) for front in selections]
        cgutils.global_constant(builder.module, name, ir.ArrayType(vector_type, 256)(shuffles))
    index = builder.zext(builder.bitcast(mask, _BYTE), _INT64)
    shuffle = builder.load(builder.gep(builder.module.globals[name], [_INT64(0), index]))
    arguments = [builder.bitcast(values, vector_type), shuffle]
    return call_by_name(builder, "llvm.x86.ssse3.pshuf.b.128", vector_type, arguments)


@intrinsic
def partition_vector(_typing: Any, shorts: Any, flags: Any, firsts: Any, seconds: Any) -> Any:
    """Partition a vector of uint16: to `firsts` if its byte in `flags` is not 0, else `seconds`.

    Returns the number of the former. It writes `PARTITION_WIDTH` numbers to each, whatever that is.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if not PARTITION_WIDTH:
            return _INT64(0)
        values = _load(builder, args[0], ir.VectorType(_SHORT, PARTITION_WIDTH))
        marks = _load(builder, args[1], ir.VectorType(_BYTE, PARTITION_WIDTH))
        is_first = builder.icmp_unsigned("!=", marks, marks.type(None))
        compress = _compress if PARTITION_WIDTH == 32 else _shuffle_to_front
        for mask, address in ((is_first, args[2]), (builder.not_(is_first), args[3])):
            _store(builder, compress(builder, values, mask), address)
        bits = builder.bitcast(is_first, ir.IntType(PARTITION_WIDTH))
        return builder.zext(builder.ctpop(bits), _INT64)

    return types.int64(shorts, flags, firsts, seconds), emit


@intrinsic
def route_rows(_typing: Any, bins: Any, tests: Any, _n_tests: Any, nodes: Any) -> Any:
    """Route `ROUTED_ROWS` rows down a tree from node 0, and write the node that each reaches.

    A test is five uint32. With `(start, shift, limit, parent, child)`, row `i` goes from `parent`
    to `child` if the signed byte `bins[start + i] - shift` exceeds `limit`. The last four are one
    byte, four times.
    """

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        byte_vector = ir.VectorType(_BYTE, ROUTED_ROWS)
        int_vector = ir.VectorType(_INT32, ROUTED_ROWS // 4)
        state = cgutils.alloca_once_value(builder, byte_vector(None))
        builder.store(byte_vector(None), state)

        def broadcast(value: Any) -> Any:
            single = builder.insert_element(int_vector(None), value, _INT32(0))
            repeated = builder.shuffle_vector(single, single, int_vector(None))
            return builder.bitcast(repeated, byte_vector)

        with cgutils.for_range(builder, args[2]) as loop:
            test = builder.gep(args[1], [builder.mul(loop.index, _INT64(5))])
            start, *others = (builder.load(builder.gep(test, [_INT64(i)])) for i in range(5))
            shift, limit, parent, child = map(broadcast, others)
            column = builder.gep(args[0], [builder.zext(start, _INT64)])
            row_bins = _load(builder, column, byte_vector)
            exceeds = builder.icmp_signed(">", builder.sub(row_bins, shift), limit)
            before = builder.load(state)
            moves = builder.and_(exceeds, builder.icmp_signed("==", before, parent))
            builder.store(builder.select(moves, child, before), state)
        _store(builder, builder.load(state), args[3])

    return types.void(bins, tests, types.int64, nodes), emit
