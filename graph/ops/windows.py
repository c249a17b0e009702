"""Where the windows of a convolution or a pooling lie."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ..ir.params import as_sizes
from ..native.windows import Axis

Pair: TypeAlias = tuple[int, int]


def as_pair(value: Any) -> Any:
    """Return one number as (n, n), and a sequence as a tuple."""
    value = as_sizes(value)
    return value if value is None or isinstance(value, tuple) else (value, value)


def count_windows(
    size: int | None, taps: int | None, stride: int, padding: int, dilation: int, ceil: bool = False
) -> int | None:
    """Return how many windows fit along an axis, if that is known.

    With `ceil`, a last window may hang over the padding, if it starts before that.
    """
    if size is None or taps is None:
        return None
    room = size + 2 * padding - (taps - 1) * dilation - 1
    if room <= (-stride if ceil else -1) or not size or not taps:
        raise ShapeError(f"a window of {taps} does not fit the size {size}, padded by {padding}")
    count = room // stride + 1
    return count + (ceil and room % stride != 0 and count * stride < size + padding)


def pad_image(x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """Return the image with room for every tap of every window."""
    reaches = [(a.n_windows - 1) * a.stride + (a.n_taps - 1) * a.dilation + 1 for a in axes]
    pairs = zip(axes, reaches, strict=True)
    margins = [(a.padding, max(0, reach - a.size - a.padding)) for a, reach in pairs]
    return np.pad(x, [(0, 0)] * (x.ndim - 2) + margins, constant_values=fill)


def unpad_image(padded: Array, axes: Sequence[Axis]) -> Array:
    """Undo `pad_image`."""
    rows, columns = (slice(a.padding, a.padding + a.size) for a in axes)
    return padded[..., rows, columns]


def view_taps(padded: Array, axes: Sequence[Axis]) -> Iterator[Array]:
    """Yield, for each tap in row order, a view of what it sees in every window."""
    for taps in itertools.product(*(range(a.n_taps) for a in axes)):
        pairs = zip(taps, axes, strict=True)
        rows, columns = (slice(tap * a.dilation, None, a.stride) for tap, a in pairs)
        yield padded[..., rows, columns][..., : axes[0].n_windows, : axes[1].n_windows]
