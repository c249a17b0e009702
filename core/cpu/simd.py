"""Operations on whole vectors, where LLVM would not find them in a loop. For kernels only."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from .intrinsics import call_by_name, intrinsic

TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
#: What the CPU that kernels are compiled for can do, such as "avx512f".
CPU_FEATURES = frozenset(name[1:] for name in _FEATURES.split(",") if name.startswith("+"))
#: The numbers that `deal_out` takes, or 0 if this CPU has no quick way to do that.
DEALT = 32 if "avx512vbmi2" in CPU_FEATURES else 8 if "avx2" in CPU_FEATURES else 0
#: The rows that `descend` takes.
DESCENDING = 256

_BYTE, _SHORT, _INT32, _INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _compress(builder: Any, values: Any, mask: Any) -> Any:
    name = "llvm.x86.avx512.mask.compress.v32i16"
    return call_by_name(builder, name, values.type, [values, values.type(None), mask])


def _shuffle_to_front(builder: Any, values: Any, mask: Any) -> Any:
    """Do for 8 numbers what `_compress` does, with a table of the bytes that each mask keeps."""
    name, kind = "stampflow_shuffles", ir.VectorType(_BYTE, 16)
    if name not in builder.module.globals:
        kept = ([byte for byte in range(16) if bits >> byte // 2 & 1] for bits in range(256))
        shuffles = [kind([*own, *[0] * (16 - len(own))]) for own in kept]
        cgutils.global_constant(builder.module, name, ir.ArrayType(kind, 256)(shuffles))
    index = builder.zext(builder.bitcast(mask, _BYTE), _INT64)
    shuffle = builder.load(builder.gep(builder.module.globals[name], [_INT64(0), index]))
    arguments = [builder.bitcast(values, kind), shuffle]
    return call_by_name(builder, "llvm.x86.ssse3.pshuf.b.128", kind, arguments)


@intrinsic
def deal_out(_typing: Any, shorts: Any, flags: Any, firsts: Any, seconds: Any) -> Any:
    """Copy the uint16 whose byte in `flags` is not 0 to `firsts`, and the rest to `seconds`.

    Returns the number of the former. It writes `DEALT` numbers to each, whatever that is.
    """

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if not DEALT:
            return _INT64(0)
        values = _load(builder, args[0], ir.VectorType(_SHORT, DEALT))
        marks = _load(builder, args[1], ir.VectorType(_BYTE, DEALT))
        is_first = builder.icmp_unsigned("!=", marks, marks.type(None))
        keep = _compress if DEALT == 32 else _shuffle_to_front
        for mask, address in ((is_first, args[2]), (builder.not_(is_first), args[3])):
            _store(builder, keep(builder, values, mask), address)
        return builder.zext(builder.ctpop(builder.bitcast(is_first, ir.IntType(DEALT))), _INT64)

    return types.int64(shorts, flags, firsts, seconds), emit


@intrinsic
def descend(_typing: Any, bins: Any, tests: Any, _n_tests: Any, places: Any) -> Any:
    """Put `DESCENDING` rows, which begin at place 0, through tests of five uint32 each.

    With `(start, shift, limit, here, there)`, row `i` goes from place `here` to `there` if the
    signed byte `bins[start + i] - shift` exceeds `limit`. The last four are one byte, four times.
    """

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind, words = ir.VectorType(_BYTE, DESCENDING), ir.VectorType(_INT32, DESCENDING // 4)
        state = cgutils.alloca_once_value(builder, kind(None))
        builder.store(kind(None), state)

        def spread(word: Any) -> Any:
            single = builder.insert_element(words(None), word, _INT32(0))
            return builder.bitcast(builder.shuffle_vector(single, single, words(None)), kind)

        with cgutils.for_range(builder, args[2]) as loop:
            test = builder.gep(args[1], [builder.mul(loop.index, _INT64(5))])
            start, *others = (builder.load(builder.gep(test, [_INT64(i)])) for i in range(5))
            shift, limit, here, there = map(spread, others)
            own = _load(builder, builder.gep(args[0], [builder.zext(start, _INT64)]), kind)
            exceeds = builder.icmp_signed(">", builder.sub(own, shift), limit)
            before = builder.load(state)
            moves = builder.and_(exceeds, builder.icmp_signed("==", before, here))
            builder.store(builder.select(moves, there, before), state)
        _store(builder, builder.load(state), args[3])
        return context.get_dummy_value()

    return types.void(bins, tests, types.int64, places), emit
