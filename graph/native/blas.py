"""Matrix products by NumPy's own BLAS, called on one thread per tile.

BLAS gives other bits on another number of threads. Ours do not: the shapes alone decide the tiles.
"""

import ctypes
import functools
import importlib
import threading
from typing import Any

import numpy as np
import threadpoolctl

from ...core.intrinsics import Pointer, pointer
from ...core.jit import Array
from .intrinsics import call_gemm
from .tasks import Batch, Routine

#: Multiply-adds that take as long as one unit of a task's work.
PRODUCTS_PER_WORK = 10
#: Each tile packs its operands anew, so small tiles waste time. A product of this many
#: multiply-adds is halved once, and again for as long as a side is longer than `_LONGEST_SIDE`.
_SPLIT_PRODUCTS = 1 << 21
_LONGEST_SIDE = 512


@functools.cache
def _find_libraries() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


@functools.cache
def find_gemm(dtype: np.dtype[Any]) -> int | None:
    """Return the address of CBLAS's product, or None if NumPy's BLAS has none that we can steer."""
    letter = {"float32": "s", "float64": "d"}.get(dtype.name)
    if letter is None or not _find_libraries():
        return None
    # A lookup in NumPy's extension also searches the libraries that it is linked against.
    numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for form in ("scipy_cblas_{}gemm64_", "cblas_{}gemm64_", "scipy_cblas_{}gemm", "cblas_{}gemm"):
        if function := getattr(numpy, form.format(letter), None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


class _OneThread:
    """Holds BLAS to one thread for as long as any caller is inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._before: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._before = [(library, library.num_threads) for library in _find_libraries()]
                for library, threads in self._before:
                    if threads != 1:
                        library.set_num_threads(1)
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            for library, threads in () if self._callers else self._before:
                if threads != 1:
                    library.set_num_threads(threads)


ONE_BLAS_THREAD = _OneThread()


def choose_tile(m: int, n: int, k: int) -> tuple[int, int]:
    tile = [m, n]
    while tile[0] * tile[1] * k >= _SPLIT_PRODUCTS and max(tile) >= 32:
        if tile != [m, n] and max(tile) <= _LONGEST_SIDE:
            break
        longer = int(tile[1] > tile[0])
        tile[longer] = -(-tile[longer] // 16) * 8
    return tile[0], tile[1]


def plan_product(out: Array, a: Array, b: Array, flip_a: bool, flip_b: bool) -> Batch | None:
    """Return tasks for `out = a @ b`, on matrices or on stacks of them that broadcast."""
    gemm = find_gemm(out.dtype)
    *stack, m, n = out.shape
    k = a.shape[-2 if flip_a else -1]
    if gemm is None or max(m, n, k) >= 2**31:
        return None

    def locate_matrices(x: Array) -> Array:
        starts = np.arange(0, x.size, x.shape[-2] * x.shape[-1]).reshape(x.shape[:-2])
        return np.broadcast_to(starts, stack).flatten()

    a_starts, b_starts = locate_matrices(a), locate_matrices(b)
    tile_m, tile_n = choose_tile(m, n, k) if len(a_starts) < 8 else (m, n)
    count = len(a_starts) * -(-m // tile_m) * -(-n // tile_n)
    sizes = flip_a, flip_b, m, n, k, tile_m, tile_n
    work = out.size * k // PRODUCTS_PER_WORK
    return _multiply.batch(count, work, gemm, out, a, b, a_starts, b_starts, *sizes)


@Routine
def _multiply(
    start: int,
    stop: int,
    gemm: int,
    out: Pointer,
    a: Pointer,
    b: Pointer,
    a_starts: Pointer,
    b_starts: Pointer,
    flip_a: int,
    flip_b: int,
    m: int,
    n: int,
    k: int,
    tile_m: int,
    tile_n: int,
) -> int:
    down, across = (m + tile_m - 1) // tile_m, (n + tile_n - 1) // tile_n
    lda, ldb = m if flip_a else k, k if flip_b else n
    for tile in range(start, stop):
        matrix, place = divmod(tile, down * across)
        i, j = place // across * tile_m, place % across * tile_n
        sizes = flip_a, flip_b, min(tile_m, m - i), min(tile_n, n - j), k, lda, ldb, n
        left = pointer(a, a_starts[matrix] + (i if flip_a else i * k))
        right = pointer(b, b_starts[matrix] + (j * k if flip_b else j))
        call_gemm(gemm, sizes, left, right, pointer(out, (matrix * m + i) * n + j), 0.0)
    return 0
