"""Matrix products whose bits depend on the numbers alone.

Each element is summed in one way: by fused multiply-adds, in order, over runs of `DEPTH` terms, and
then over those runs. So it does not depend on the other rows and columns, on the threads, or on the
width of the CPU's vectors. BLAS promises none of that.

For each run, a strip of the right matrix is packed into panels two vectors wide, which stay in the
L2 cache. A few rows of the left one at a time are packed into L1, and sweep over them.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.cpu.intrinsics import Pointer, address_of, call_address, pointer
from ...core.cpu.jit import Array, inline
from .tasks import ParallelFor, Scratch, TaskKernel
from .vectors import SQUARE, TILE_ROWS, VECTOR_BYTES, copy, define_tile, n_lanes, transpose_square

#: Multiply-adds that take as long as one unit of a task's work.
PRODUCTS_PER_WORK = 12
#: Changing this changes results. Every other size here changes only the speed.
DEPTH = 256
#: Columns in a strip. CPUs with the widest vectors have the cache for wide strips.
_STRIP, _WIDE_STRIP = 256, 512 if VECTOR_BYTES == 64 else 256
#: A transposed left matrix is packed this many rows at a time, so that whole cache lines are read.
_BLOCK = 48
#: The spare room keeps packed rows out of each other's cache sets.
_ROW_STEP = DEPTH + 16
#: Sooner than this many rows before its use, a prefetched block would be evicted again.
_LAST_ROWS = 192
_PANELS = DEPTH * _WIDE_STRIP + _BLOCK * _ROW_STEP + TILE_ROWS * 32

_wide, _narrow = (define_tile(n, _ROW_STEP, 1) for n in (2, 1))
_wide_flipped, _narrow_flipped = (define_tile(n, 1, TILE_ROWS) for n in (2, 1))


def plan_product(
    out: Array, a: Array, b: Array, flip_a: bool, flip_b: bool
) -> list[ParallelFor] | None:
    """Plan `out = a @ b`, on matrices or on stacks of them that broadcast."""
    if out.dtype not in (np.float32, np.float64):
        return None
    *stack, m, n = out.shape
    k = a.shape[-2 if flip_a else -1]

    def locate_matrices(x: Array) -> Array:
        starts = np.arange(0, x.size, x.shape[-2] * x.shape[-1]).reshape(x.shape[:-2])
        return np.broadcast_to(starts, stack).flatten()

    starts = np.column_stack([locate_matrices(a), locate_matrices(b)])
    n_strips = -(-n // (_WIDE_STRIP if m >= 1024 and out.itemsize == 4 else _STRIP))
    width = -(-n // (32 * n_strips)) * 32
    count = len(starts) * -(-m // TILE_ROWS) * -(-n // width)
    work = (out.size * k // PRODUCTS_PER_WORK + out.size + a.size) * out.itemsize // 4
    panels, add = Scratch(out.dtype, _PANELS), 0
    loop = _multiply.bind(
        count, work, panels, out, a, b, starts, width, int(flip_a), int(flip_b), m, n, k, add
    )
    return [replace(loop, tasks_per_thread=1, flushes_subnormals=True)]


@functools.cache
def find_product(dtype: np.dtype[Any]) -> tuple[int, Scratch]:
    """Return the first two arguments of `call_product`, for another task to be given."""
    one = np.zeros((1, 1), dtype)
    loops = plan_product(one, one, one, flip_a=False, flip_b=False)
    assert loops is not None
    return loops[0].address, Scratch(dtype, _PANELS)


@inline
def call_product(
    address: int, panels: Pointer, out: Pointer, a: Pointer, b: Pointer,
    sizes: tuple[int, int, int, int, int, int],
) -> None:  # fmt: skip
    """Multiply two whole matrices. The sizes are (flip_a, flip_b, m, n, k, add)."""
    flip_a, flip_b, m, n, k, add = sizes
    count = (m + TILE_ROWS - 1) // TILE_ROWS * ((n + _STRIP - 1) // _STRIP)
    x, y, z = address_of(out), address_of(a), address_of(b)
    args = 0, count, 0, x, y, z, 0, _STRIP, flip_a, flip_b, m, n, k, add
    call_address(address, args, address_of(panels))


@TaskKernel
def _multiply(
    start: int, stop: int, panels: Pointer, out: Pointer, a: Pointer, b: Pointer, starts: Pointer,
    width: int, flip_a: int, flip_b: int, m: int, n: int, k: int, add: int,
) -> int:  # fmt: skip
    """A unit of the range is a tile's rows across one strip. Units go down each strip in turn."""
    down, across = (m + TILE_ROWS - 1) // TILE_ROWS, (n + width - 1) // width
    while start < stop:
        strip, first = start // down, start % down
        count = min(down - first, stop - start)
        matrix, i, j = strip // across, first * TILE_ROWS, strip % across * width
        left = pointer(a, (starts[2 * matrix] if matrix else 0) + (i if flip_a else i * k))
        right = pointer(b, (starts[2 * matrix + 1] if matrix else 0) + (j * k if flip_b else j))
        n_rows, n_columns = min(count * TILE_ROWS, m - i), min(width, n - j)
        for p in range(0, k, DEPTH):
            depth = min(DEPTH, k - p)
            if flip_b:
                _pack_flipped_right(panels, pointer(right, p), k, depth, n_columns)
            else:
                _pack_right(panels, pointer(right, p * n), n, depth, n_columns)
            rows, step = (pointer(left, p * m), m) if flip_a else (pointer(left, p), k)
            corner, adds = pointer(out, (matrix * m + i) * n + j), 1 if p else add
            # The next run of this strip, or else the first of the next strip.
            q, r = (p + DEPTH, 0) if p + DEPTH < k else (0, width)
            if flip_b:
                ahead = pointer(right, r * k + q), k, min(width, n - j - r)
            else:
                ahead = pointer(right, q * n + r), n, min(DEPTH, k - q) if j + r < n else 0
            _sweep(corner, n, rows, step, flip_a, panels, n_rows, n_columns, depth, adds, ahead)
        start += count
    return 0


@inline
def _pack_right(panels: Pointer, b: Pointer, step: int, depth: int, n_columns: int) -> None:
    """What lies beyond the last column is multiplied too, but never used."""
    width = 2 * n_lanes(b)
    whole = n_columns // width * width
    for p in range(depth):
        for j in range(0, whole, width):
            copy(pointer(panels, j * depth + p * width), pointer(b, p * step + j), width)
        if whole < n_columns:
            rest = pointer(b, p * step + whole)
            copy(pointer(panels, whole * depth + p * width), rest, n_columns - whole)


@inline
def _pack_flipped_right(panels: Pointer, b: Pointer, step: int, depth: int, n_columns: int) -> None:
    width = 2 * n_lanes(b)
    for j in range(0, n_columns, min(SQUARE, width)):
        target = pointer(panels, j // width * width * depth + j % width)
        source = pointer(b, j * step)
        turned = depth // SQUARE * SQUARE if j + SQUARE <= n_columns and width >= SQUARE else 0
        for p in range(0, turned, SQUARE):
            transpose_square(pointer(target, p * width), width, pointer(source, p), step)
        for i in range(min(SQUARE, width, n_columns - j)):
            for p in range(turned, depth):
                target[p * width + i] = source[i * step + p]


@inline
def _pack_left(packed: Pointer, a: Pointer, step: int, depth: int, n_rows: int) -> None:
    whole = depth // 32 * 32
    for i in range(n_rows):
        target, source = pointer(packed, i * _ROW_STEP), pointer(a, i * step)
        for p in range(0, whole, 32):
            copy(pointer(target, p), pointer(source, p), 32)
        if whole < depth:
            copy(pointer(target, whole), pointer(source, whole), depth - whole)


@inline
def _pack_flipped_left(packed: Pointer, a: Pointer, step: int, depth: int, n_rows: int) -> None:
    whole = n_rows // TILE_ROWS * TILE_ROWS
    for p in range(depth):
        target, source = pointer(packed, p * TILE_ROWS), pointer(a, p * step)
        for i in range(0, whole, TILE_ROWS):
            copy(pointer(target, i * _ROW_STEP), pointer(source, i), TILE_ROWS)
        if whole < n_rows:
            copy(pointer(target, whole * _ROW_STEP), pointer(source, whole), n_rows - whole)


@inline
def _sweep(
    out: Pointer, out_step: int, a: Pointer, step: int, flip_a: int, panels: Pointer,
    m: int, n: int, depth: int, add: int, ahead: tuple[Pointer, int, int],
) -> None:  # fmt: skip
    """Multiply the rows of `a` by the packed panels.

    Tiles prefetch the rows of `a` that are packed next. Those of the last rows then prefetch what
    the next panels are packed from, which `ahead` gives as a corner, a step and a count of rows.
    """
    next_b, b_step, b_rows = ahead
    packed, lanes = pointer(panels, DEPTH * _WIDE_STRIP), n_lanes(out)
    edge_tile = pointer(packed, _BLOCK * _ROW_STEP)
    # A tile prefetches 64 cache lines: 16 short rows of a transposed matrix, or 4 long ones.
    shift, per_tile, n_to_fetch, fetched = (2, 16, depth, 0) if flip_a else (4, 4, TILE_ROWS, 0)
    for i in range(0, m, TILE_ROWS):
        n_rows, row_in_block = min(TILE_ROWS, m - i), i % _BLOCK if flip_a else 0
        if not flip_a:
            _pack_left(packed, pointer(a, i * step), step, depth, n_rows)
        elif not row_in_block:
            _pack_flipped_left(packed, pointer(a, i), step, depth, min(_BLOCK, m - i))
        rows, fetched = pointer(packed, row_in_block * _ROW_STEP), fetched if row_in_block else 0
        later = pointer(a, i - row_in_block + _BLOCK if flip_a else (i + TILE_ROWS) * step)
        for j in range(0, n, 2 * lanes):
            columns, n_columns = pointer(panels, j * depth), min(2 * lanes, n - j)
            corner = pointer(out, i * out_step + j)
            is_whole = n_rows == TILE_ROWS and n_columns % lanes == 0
            target, adds, target_step = (corner, add, out_step) if is_whole else (edge_tile, 0, 32)
            prefetched, prefetch_step, lines = rows, 0, shift
            if fetched < n_to_fetch:
                prefetched, prefetch_step = pointer(later, fetched * step), step
                fetched += per_tile
            elif b_rows > 0 and m - i <= _LAST_ROWS:
                prefetched, prefetch_step, lines = next_b, b_step, 4
                next_b, b_rows = pointer(next_b, 4 * b_step), b_rows - 4
            sizes = depth, adds, target_step, prefetch_step, lines
            if flip_a and n_columns > lanes:
                _wide_flipped(target, rows, columns, prefetched, sizes)
            elif flip_a:
                _narrow_flipped(target, rows, columns, prefetched, sizes)
            elif n_columns > lanes:
                _wide(target, rows, columns, prefetched, sizes)
            else:
                _narrow(target, rows, columns, prefetched, sizes)
            for r in range(0 if is_whole else n_rows):
                computed, row = pointer(edge_tile, r * 32), pointer(corner, r * out_step)
                for c in range(n_columns):
                    row[c] = row[c] + computed[c] if add else computed[c]
