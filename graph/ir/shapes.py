"""Shapes, which may be partly unknown, and the checks and merges that shape rules are made of."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from ...core.errors import ShapeError

#: `None` is a size that is not known yet.
Shape: TypeAlias = tuple[int | None, ...]
#: `None` is a shape of which not even the rank is known.
PartialShape: TypeAlias = Shape | None
Shapes: TypeAlias = Sequence[PartialShape]
NamedShapes: TypeAlias = Mapping[str, PartialShape]


def check_shape(name: str, shape: Any) -> Shape:
    """Return a user's shape as a tuple of Python integers and None."""
    if isinstance(shape, tuple | list):
        sizes = [n for n in shape if n is not None]
        if all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= 0 for n in sizes):
            return tuple(None if n is None else int(n) for n in shape)
    raise ShapeError(
        f"the shape of {name!r} must be a tuple of sizes, with None for an unknown one, "
        f"not {shape!r}"
    )


def merge_shapes(first: PartialShape, second: PartialShape) -> PartialShape:
    """Return all that two descriptions of one shape say. Raises `ShapeError` if they differ."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if len(first) != len(second):
        raise ShapeError(f"the ranks {len(first)} and {len(second)} differ")
    return tuple(merge_sizes(a, b) for a, b in zip(first, second, strict=True))


def merge_sizes(first: int | None, second: int | None, what: str = "sizes") -> int | None:
    """Return whichever of two sizes is known. Raises `ShapeError` if they differ."""
    if first is not None and second is not None and first != second:
        raise ShapeError(f"the {what} {first} and {second} differ")
    return second if first is None else first


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. An unknown size may turn out to be 1, so it yields to any other."""
    rank = max(map(len, shapes))
    result: list[int | None] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        known = sorted({n for n in sizes if n is not None and n != 1})
        if len(known) > 1:
            raise ShapeError(f"the sizes {known[0]} and {known[1]} cannot be broadcast together")
        result.append(known[0] if known else None if None in sizes else 1)
    return tuple(result)


def multiply_sizes(sizes: Iterable[int | None]) -> int | None:
    """Return the product, or None if it depends on an unknown size."""
    listed = list(sizes)
    known = [n for n in listed if n is not None]
    return math.prod(known) if len(known) == len(listed) or 0 in known else None


def check_axis(axis: int, rank: int) -> int:
    """Return the axis counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def check_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return the axes counted from the front, in the order given. `None` means all."""
    if axes is None:
        return tuple(range(rank))
    checked = tuple(check_axis(axis, rank) for axis in ([axes] if isinstance(axes, int) else axes))
    if len(set(checked)) < len(checked):
        raise ShapeError(f"an axis is repeated in {axes}")
    return checked


def check_rank(name: str, shape: Shape, rank: int, *, or_more: bool = False) -> None:
    """Raise `ShapeError` unless the shape has this rank."""
    if len(shape) < rank or (len(shape) > rank and not or_more):
        expected = f"{rank} or more" if or_more else rank
        raise ShapeError(f"{name} needs rank {expected}, not {len(shape)}")
