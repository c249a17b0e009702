"""The arguments of a translation rule: symbols with PyTorch's shapes, and the node's context."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from ....core.errors import GraphError
from ...ops.broadcasting import broadcast_like, broadcast_to
from ...ops.logic import cast
from ...ops.reduction import count
from ...ops.sequences import arange_like
from ...ops.shaping import expand_dims, reshape, reshape_like
from ...symbol import Operand, Symbol

#: The origin of a bag's offsets. In our graph they are the lengths of padded lists.
OFFSETS = "stampflow.bag_offsets"


@dataclass(frozen=True)
class Rows:
    """A size that is `factor * rows + offset`."""

    factor: int
    offset: int = 0


Size: TypeAlias = int | Rows


def read_size(size: Any) -> Size:
    return _read_expression(size.node.expr) if isinstance(size, torch.SymInt) else int(size)


@functools.lru_cache(maxsize=256)
def _read_expression(expression: Any) -> Size:
    """Each symbol of an export is the number of rows, unless it stands for a tensor's value."""
    symbols, step = expression.free_symbols, 5040
    if any(symbol.name.startswith("u") for symbol in symbols):
        raise GraphError("a size depends on a tensor's values")
    a, b, c = (int(expression.subs(dict.fromkeys(symbols, n))) for n in (step, 2 * step, 1009))
    factor, offset = (b - a) // step, 2 * a - b
    if factor * 1009 + offset != c:
        raise GraphError("a size is not proportional to the number of rows")
    return Rows(factor, offset) if factor else offset


def name_torch_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Value(Symbol):
    """A symbol with the sizes and the dtype that PyTorch found, and the op that made it there."""

    __slots__ = ("dims", "origin", "torch_dtype")
    dims: tuple[Size, ...]
    torch_dtype: str
    origin: str

    @classmethod
    def of(cls, symbol: Symbol, tensor: Any, origin: str = "") -> "Value":
        value = cls(symbol.heads)
        value.dims, value.origin = tuple(map(read_size, tensor.shape)), origin
        value.torch_dtype = name_torch_dtype(tensor.dtype)
        return value

    def size(self, axis: int) -> int:
        """Return a size that must not depend on the number of rows."""
        if isinstance(size := self.dims[axis], Rows):
            raise GraphError("it works along the rows, whose number varies")
        return size


@dataclass(frozen=True)
class Context:
    """What a rule knows of the node that it translates."""

    #: PyTorch's fake result: a tensor, or a sequence of them.
    result: Any
    #: Any symbol whose first axis is the rows.
    rows: Symbol
    is_training: bool
    #: The names of the buffers that training changes. A rule adds those that its op does.
    changing: set[str]
    #: Whether an embedding's rows may be updated only when they are read.
    is_sparse: bool

    @property
    def dims(self) -> tuple[Size, ...]:
        """The sizes of the first result."""
        first = self.result[0] if isinstance(self.result, list | tuple) else self.result
        return tuple(map(read_size, first.shape))

    def mode(self, flag: bool) -> bool | None:
        """Return an op's `training`. What is on in the training trace follows the mode."""
        return None if flag and self.is_training else bool(flag)

    def number(self, size: Any) -> Operand:
        """Return a size as an operand, and anything else as it is."""
        if not isinstance(size, Rows):
            return size
        return count(cast(self.rows, "float32"), 0) * size.factor + size.offset

    def positions(self, size: Size) -> Symbol:
        return arange_like(self.zeros([size]))

    def zeros(self, dims: Sequence[Size]) -> Symbol:
        zeros = broadcast_to(np.float32(0), [1 if isinstance(n, Rows) else n for n in dims])
        for axis, size in enumerate(dims):
            if isinstance(size, Rows):
                if size.offset:
                    raise GraphError("a size is not proportional to the number of rows")
                column = expand_dims(arange_like(self.rows), 1) * np.zeros(size.factor, np.float32)
                zeros = zeros + reshape(column, [-1, *[1] * (len(dims) - axis - 1)])
        return zeros

    def fill(self, x: Operand, dims: Sequence[Size] | None = None, dtype: str = "") -> Symbol:
        """Broadcast to these sizes and this dtype, which are by default those of the result."""
        like = self.zeros(self.dims if dims is None else dims)
        dtype = dtype or name_torch_dtype(self.result.dtype)
        return broadcast_like(self.number(x), cast(like, dtype))

    def reshape(self, x: Symbol, dims: Sequence[Size] | None = None) -> Symbol:
        dims = self.dims if dims is None else dims
        if sum(isinstance(n, Rows) for n in dims) > 1:
            return reshape_like(x, self.zeros(dims))
        return reshape(x, [-1 if isinstance(n, Rows) else n for n in dims])
