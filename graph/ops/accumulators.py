"""Ops that create, add to and flush accumulators, which the executor's registry holds by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ... import accumulators
from ...accumulators import AccumulatorRegistry
from ...accumulators.stats import check_shapes
from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import register_op
from ..ir.scopes import check_name
from ..ir.shapes import NamedShapes, PartialShape, Shape, Shapes, check_rank, merge_sizes
from ..ir.types import INTEGERS, TensorType
from ..symbol import Operand, Symbol, apply, list_tensors
from .base import Op

_Sizes: TypeAlias = tuple[int, ...]
_Handle: TypeAlias = tuple[str, _Sizes, _Sizes]
_ROWS = ("partition_ids", "feature_ids", "gradients", "hessians")


@dataclass(frozen=True)
class AccumulatorHandle:
    """Names an accumulator, and gives its slots' shapes to the shape rules."""

    name: str
    gradient_shape: Sequence[int] = ()
    hessian_shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_name(self.name)
        shapes = check_shapes(self.gradient_shape, self.hessian_shape)
        object.__setattr__(self, "gradient_shape", shapes[0])
        object.__setattr__(self, "hessian_shape", shapes[1])


def _as_param(handle: AccumulatorHandle) -> _Handle:
    if not isinstance(handle, AccumulatorHandle):
        raise GraphError(f"expected an AccumulatorHandle, not {handle!r:.80}")
    return handle.name, tuple(handle.gradient_shape), tuple(handle.hessian_shape)


def _row_shapes(
    shapes: Sequence[PartialShape], slot: Sequence[Shape], suffix: str = ""
) -> dict[str, PartialShape]:
    """Return the shapes of one add's four arrays, which have one number of rows."""
    rows = None
    for shape in shapes:
        rows = merge_sizes(rows, shape[0] if shape else None, "numbers of rows")
    tails = ((), (2,), *slot)
    return {name + suffix: (rows, *tail) for name, tail in zip(_ROWS, tails, strict=False)}


def _unpack(stats: accumulators.Stats) -> list[Array]:
    return [getattr(stats, name) for name in _ROWS]


class _RowsOp(Op):
    """The base of ops on rows of statistics. All inputs but gradients and hessians are integers."""

    differentiable = False
    output_dtypes: ClassVar[tuple[str, ...]] = ("bool",)

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        return tuple(t.dtype for t in types)

    def dtype(self, *dtypes: str) -> tuple[str, ...]:
        for name, dtype in zip(self.input_names(len(dtypes)), dtypes, strict=True):
            if dtype not in INTEGERS and (dtype == "str" or not name.startswith(_ROWS[2:])):
                raise GraphError(f"{name} cannot be {dtype}")
        return self.output_dtypes

    def variable_dtype(self, name: str) -> str | None:
        return None if name.startswith(_ROWS[2:]) else "int64"


class _AccumulatorOp(_RowsOp):
    """The base of ops that use accumulators in the executor's registry."""

    stateful = uses_accumulators = True

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        names = self.input_names(len(inputs))
        return {name: () for name in names if not name.startswith(_ROWS)}

    def shape(self, *_: Shape) -> Any:
        return ()

    def find(self, registry: AccumulatorRegistry, handle: _Handle) -> accumulators.StatsAccumulator:
        accumulator = registry[handle[0]]
        if (shapes := (accumulator.gradient_shape, accumulator.hessian_shape)) != handle[1:]:
            raise ShapeError(
                f"{handle[0]!r} was created with the shapes {shapes}, not {handle[1:]}"
            )
        return accumulator


class _SingleAccumulatorOp(_AccumulatorOp):
    handle: _Handle

    def list_accumulators(self) -> list[str]:
        return [self.handle[0]]


@register_op("accumulator_create")
class Create(_SingleAccumulatorOp):
    inputs = ("stamp",)

    def kernel(self, registry: AccumulatorRegistry, stamp: Array) -> bool:
        registry.create(self.handle[0], int(stamp), *self.handle[1:])
        return True


@register_op("accumulator_is_initialized")
class IsInitialized(_SingleAccumulatorOp):
    inputs = ()

    def kernel(self, registry: AccumulatorRegistry) -> bool:
        return registry.is_initialized(self.handle[0])


@register_op("accumulator_add")
class Add(_AccumulatorOp):
    handles: tuple[_Handle, ...]
    has_sender: bool = False

    def list_accumulators(self) -> list[str]:
        return [name for name, *_ in self.handles]

    def input_names(self, count: int) -> tuple[str, ...]:
        rows = (f"{name}{i}" for i in range(len(self.handles)) for name in _ROWS)
        return ("stamp", *rows, *["sender"] * self.has_sender)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        shapes = dict(super().input_shapes(inputs, outputs))
        for i, handle in enumerate(self.handles):
            shapes |= _row_shapes(inputs[1 + 4 * i : 5 + 4 * i], handle[1:], str(i))
        return shapes

    def shape(self, *_: Shape) -> Shape:
        return (len(self.handles),)

    def kernel(self, registry: AccumulatorRegistry, stamp: Array, *rest: Array) -> Array:
        targets = [self.find(registry, handle) for handle in self.handles]
        n_arrays = 4 * len(targets)
        partitions, features, gradients, hessians = (rest[i:n_arrays:4] for i in range(4))
        sender = int(rest[-1]) if self.has_sender else None
        rows = partitions, features, gradients, hessians
        return np.array(accumulators.add_many(targets, int(stamp), *rows, sender), bool)


@register_op("accumulator_flush")
class Flush(_SingleAccumulatorOp):
    inputs: ClassVar[tuple[str, ...]] = ("stamp", "next_stamp")
    outputs: ClassVar[tuple[str, ...]] = ("num_updates", *_ROWS)
    output_dtypes: ClassVar[tuple[str, ...]] = ("int64",) * 3 + ("float64",) * 2

    def shape(self, *_: Shape) -> list[PartialShape]:
        scalars: list[PartialShape] = [()] * (len(self.outputs) - 4)
        return [*scalars, *_row_shapes([], self.handle[1:]).values()]

    def kernel(self, registry: AccumulatorRegistry, *stamps: Array) -> list[Any]:
        stats = self.find(registry, self.handle).flush(*map(int, stamps))
        return [stats.num_updates, *_unpack(stats)]


@register_op("accumulator_serialize")
class Serialize(Flush):
    inputs = ()
    outputs = ("stamp", *Flush.outputs)
    output_dtypes = ("int64", *Flush.output_dtypes)

    def kernel(self, registry: AccumulatorRegistry, *_: Array) -> list[Any]:
        stats = self.find(registry, self.handle).serialize()
        return [stats.stamp, stats.num_updates, *_unpack(stats)]


@register_op("accumulator_deserialize")
class Deserialize(_SingleAccumulatorOp):
    inputs = Serialize.outputs

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {**super().input_shapes(inputs, outputs), **_row_shapes(inputs[2:], self.handle[1:])}

    def kernel(self, registry: AccumulatorRegistry, *arrays: Array) -> bool:
        stamp, num_updates, partitions, features, gradients, hessians = arrays
        rows = partitions, features, gradients, hessians
        stats = accumulators.Stats(int(stamp), int(num_updates), *rows)
        self.find(registry, self.handle).deserialize(stats)
        return True


@register_op("make_summary")
class MakeSummary(_RowsOp):
    inputs = outputs = _ROWS
    output_dtypes = Flush.output_dtypes[1:]

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return _row_shapes(inputs, [])

    def shape(self, _: Shape, __: Shape, gradients: Shape, hessians: Shape) -> list[PartialShape]:
        check_rank("gradients", gradients, 1, or_more=True)
        check_rank("hessians", hessians, 1, or_more=True)
        if (len(gradients) == 1) != (len(hessians) == 1):
            raise ShapeError("a slot's gradient and hessian must be both scalars or both tensors")
        return list(_row_shapes([], [gradients[1:], hessians[1:]]).values())

    def kernel(self, *arrays: Array) -> list[Array]:
        return _unpack(accumulators.make_summary(*arrays))


def accumulator_create(
    handle: AccumulatorHandle, stamp: Operand, *, name: str | None = None
) -> Symbol:
    """Create an empty accumulator. One that exists stays as it is."""
    return apply(Create(_as_param(handle)), stamp, name=name)


def accumulator_is_initialized(handle: AccumulatorHandle, *, name: str | None = None) -> Symbol:
    """Whether an accumulator exists."""
    return apply(IsInitialized(_as_param(handle)), name=name)


def accumulator_add(
    handles: AccumulatorHandle | Sequence[AccumulatorHandle],
    stamp: Operand,
    partition_ids: Operand,
    feature_ids: Operand,
    gradients: Operand,
    hessians: Operand,
    sender: Operand = None,
    *,
    name: str | None = None,
) -> Symbol:
    """Add rows, and give a bool per handle: whether they were accepted.

    With a list of handles, the four arrays are lists too. An integer `sender` is counted once.
    """
    lists = [partition_ids, feature_ids, gradients, hessians]
    if not isinstance(handles, Sequence):
        handles, lists = [handles], [[entry] for entry in lists]
    if any(len(entries) != len(handles) for entries in lists):
        raise GraphError(f"{len(handles)} handles need as many entries in each of {_ROWS}")
    op = Add(tuple(map(_as_param, handles)), sender is not None)
    rows = list_tensors(entry for entries in zip(*lists, strict=True) for entry in entries)
    return apply(op, stamp, *rows, *[sender] * op.has_sender, name=name)


def accumulator_flush(
    handle: AccumulatorHandle, stamp: Operand, next_stamp: Operand, *, name: str | None = None
) -> Symbol:
    """Give num_updates, partition_ids, feature_ids, gradients and hessians, and start anew."""
    return apply(Flush(_as_param(handle)), stamp, next_stamp, name=name)


def accumulator_serialize(handle: AccumulatorHandle, *, name: str | None = None) -> Symbol:
    """Give the stamp, and then what a flush would. Sums are rounded, and senders are left out."""
    return apply(Serialize(_as_param(handle)), name=name)


def accumulator_deserialize(
    handle: AccumulatorHandle,
    stamp: Operand,
    num_updates: Operand,
    partition_ids: Operand,
    feature_ids: Operand,
    gradients: Operand,
    hessians: Operand,
    *,
    name: str | None = None,
) -> Symbol:
    """Replace the whole state by the outputs of `accumulator_serialize`."""
    inputs = stamp, num_updates, partition_ids, feature_ids, gradients, hessians
    return apply(Deserialize(_as_param(handle)), *inputs, name=name)


def make_summary(
    partition_ids: Operand,
    feature_ids: Operand,
    gradients: Operand,
    hessians: Operand,
    *,
    name: str | None = None,
) -> Symbol:
    """Give the same four arrays with a row per slot, summed exactly. It has no state."""
    return apply(MakeSummary(), partition_ids, feature_ids, gradients, hessians, name=name)
