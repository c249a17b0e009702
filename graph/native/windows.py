"""Compiled convolution and pooling, on images laid out as (batch, channels, height, width).

A convolution unfolds one image at a time into a matrix with a column per output pixel. That matrix
stays in the cache for its product, which one for the whole batch would not.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer, select
from ...core.cpu.jit import Array, inline
from .products import DEPTH, PRODUCTS_PER_WORK, call_product, find_product
from .reductions import plan_reduction
from .tasks import Plan, Scratch, TaskKernel
from .vectors import copy, fold_products, multiply_add

#: The weight's gradient is summed over this many parts of the batch, and then over those.
_WEIGHT_PARTS = 8


class Axis(NamedTuple):
    """Windows along one axis. Tap `t` of window `o` is at `o*stride + t*dilation - padding`."""

    size: int
    n_windows: int
    n_taps: int
    stride: int
    padding: int
    dilation: int


def plan_convolution(
    result: Literal["output", "input", "weight"], x: Array, w: Array, y: Array, axes: list[Axis]
) -> Plan:
    """Plan the output `y`, or the gradient `x` or `w`, as computed from the other two."""
    if x.dtype not in (np.float32, np.float64):
        return None
    n_groups, depth, n_pixels = x.shape[1] // w.shape[1], w[0].size, y[0, 0].size
    product, panels = find_product(x.dtype)
    geometry = np.array([*axes[0], *axes[1], n_groups, w.shape[1], len(w) // n_groups])
    columns = Scratch(x.dtype, depth * n_pixels)
    work = y.size * depth // PRODUCTS_PER_WORK + len(x) * n_groups * depth * n_pixels
    if result != "weight":
        count, is_forward = len(x) * n_groups, result == "output"
        loop = _convolve.bind(count, work, x, w, y, product, panels, geometry, columns, is_forward)
        return [replace(loop, flushes_subnormals=True)]
    n = min(len(x), _WEIGHT_PARTS)
    parts = np.empty((n, w.size), w.dtype)
    total = plan_reduction(w, parts, 0, 0, is_max=False)
    assert total is not None
    loop = _correlate.bind(n, work, x, parts, y, product, panels, geometry, columns, len(x), n)
    return [replace(loop, flushes_subnormals=True), *total]


def plan_pool_argmax(out: Array, x: Array, axes: list[Axis]) -> Plan:
    """Plan the index of each window's first maximum.

    A tap in the padding is moved to the nearest pixel, which is in its window too.
    """
    starts = [np.arange(a.n_windows) * a.stride - a.padding for a in axes]
    rows, columns = (
        np.add.outer(range(a.n_taps), starts[i]).clip(0, a.size - 1) for i, a in enumerate(axes)
    )
    taps = (rows[:, None, :, None] * axes[1].size + columns[:, None]).astype(np.int32).ravel()
    n_planes, n_windows = math.prod(x.shape[:2]), out[0, 0].size
    work, n_taps = 3 * n_planes * len(taps), len(taps) // n_windows
    best = Scratch(x.dtype, 2 * n_windows)
    return _pool_argmax.plan(n_planes, work, out, x, taps, best, x[0, 0].size, n_windows, n_taps)


def plan_pool_pick(x: Array, y: Array, indices: Array, is_forward: bool) -> Plan:
    """Plan copying each plane's pixels at `indices` to `y`, or adding `y` into a zeroed `x`."""
    if indices.dtype != np.int32:
        return None
    n_planes, work = math.prod(x.shape[:2]), x.size + 2 * y.size
    return _pool_pick.plan(n_planes, work, x, y, indices, x[0, 0].size, y[0, 0].size, is_forward)


def plan_pool_mean(x: Array, y: Array, counts: Array, axes: list[Axis], is_forward: bool) -> Plan:
    """Plan the windows' means `y`, or spreading the gradient `y` over a zeroed `x`."""
    counts, geometry = counts.astype(np.float64), np.array(axes).ravel()
    return _pool_mean.plan(math.prod(x.shape[:2]), 8 * x.size, x, y, counts, geometry, is_forward)


@inline
def _read_axis(axes: Pointer, which: int) -> tuple[int, int, int, int, int, int]:
    a = pointer(axes, 6 * which)
    return a[0], a[1], a[2], a[3], a[4], a[5]


@inline
def _find_inside(size: int, n_windows: int, stride: int, offset: int) -> tuple[int, int]:
    """Return the range of windows whose tap, at `window * stride + offset`, is in the image."""
    first = min(n_windows, max(0, (stride - 1 - offset) // stride))
    return first, max(first, min(n_windows, (size - offset + stride - 1) // stride))


@inline
def _move_taps(
    image: Pointer, columns: Pointer, n_channels: int, axes: Pointer, unfold: int
) -> None:
    """Copy an image into its matrix of taps, or add the matrix back into the image."""
    height, out_height, n_rows, stride_y, pad_y, dilation_y = _read_axis(axes, 0)
    width, out_width, n_columns, stride_x, pad_x, dilation_x = _read_axis(axes, 1)
    n_pixels, is_one_run = out_height * out_width, stride_y == stride_x == 1 and out_width == width
    for i in range(n_rows):
        top, bottom = _find_inside(height, out_height, stride_y, i * dilation_y - pad_y)
        for j in range(n_columns):
            left, right = _find_inside(width, out_width, stride_x, j * dilation_x - pad_x)
            corner = (i * dilation_y - pad_y) * width + j * dilation_x - pad_x + left * stride_x
            for channel in range(n_channels):
                taps = pointer(columns, ((channel * n_rows + i) * n_columns + j) * n_pixels)
                plane = pointer(image, channel * height * width + corner)
                if is_one_run and top < bottom and left < right:
                    inside = pointer(taps, top * width + left)
                    count = (bottom - top - 1) * width + right - left
                    if unfold:
                        for p in range(top * width + left):
                            taps[p] = 0
                        for p in range(top * width + left + count, n_pixels):
                            taps[p] = 0
                    first_row = pointer(plane, top * width)
                    _move_run(first_row, inside, count, right - left, width, unfold)
                    continue
                if unfold and (bottom - top) * (right - left) < n_pixels:
                    for p in range(n_pixels):
                        taps[p] = 0
                for row in range(top, bottom):
                    pixels = pointer(plane, row * stride_y * width)
                    tap_row = pointer(taps, row * out_width + left)
                    for p in range(right - left):
                        if unfold:
                            tap_row[p] = pixels[p * stride_x]
                        else:
                            pixels[p * stride_x] += tap_row[p]


@inline
def _move_run(
    pixels: Pointer, taps: Pointer, count: int, n_inside: int, width: int, unfold: int
) -> None:
    """Rows of one width move as one run, in which the columns that wrap around are zeroed."""
    if unfold:
        copy(taps, pixels, count)
    for column in range(n_inside, width):
        p = column
        while p < count:
            taps[p] = 0
            p += width
    for p in range(0 if unfold else count):
        pixels[p] += taps[p]


@inline
def _add_multiple(out: Pointer, factor: float, x: Pointer, count: int, adds: int) -> None:
    for p in range(0 if adds else count):
        out[p] = 0
    for p in range(count):
        out[p] = multiply_add(factor, x[p], out[p])


@TaskKernel
def _convolve(
    start: int, stop: int, x: Pointer, w: Pointer, y: Pointer, product: int, panels: Pointer,
    axes: Pointer, columns: Pointer, is_forward: int,
) -> int:  # fmt: skip
    """`axes` has two `Axis`, then the number of groups, and a group's channels and filters."""
    n_groups, n_channels, n_filters = axes[12], axes[13], axes[14]
    n_pixels, depth = axes[1] * axes[7], n_channels * axes[2] * axes[8]
    image_size = n_channels * axes[0] * axes[6]
    for unit in range(start, stop):
        image, maps = pointer(x, unit * image_size), pointer(y, unit * n_filters * n_pixels)
        filters = pointer(w, unit % n_groups * n_filters * depth)
        if is_forward:
            _move_taps(image, columns, n_channels, axes, 1)
            if n_filters == 1 and depth <= DEPTH:  # As when it is depthwise. The bits are the same.
                for tap in range(depth):
                    _add_multiple(
                        maps, filters[tap], pointer(columns, tap * n_pixels), n_pixels, tap
                    )
            else:
                sizes = 0, 0, n_filters, n_pixels, depth, 0
                call_product(product, panels, maps, filters, columns, sizes)
        else:
            if n_filters == 1:
                for tap in range(depth):
                    _add_multiple(pointer(columns, tap * n_pixels), filters[tap], maps, n_pixels, 0)
            else:
                sizes = 1, 0, depth, n_pixels, n_filters, 0
                call_product(product, panels, columns, filters, maps, sizes)
            for p in range(image_size):
                image[p] = 0
            _move_taps(image, columns, n_channels, axes, 0)
    return 0


@TaskKernel
def _correlate(
    start: int, stop: int, x: Pointer, parts: Pointer, y: Pointer, product: int, panels: Pointer,
    axes: Pointer, columns: Pointer, n_images: int, n_parts: int,
) -> int:  # fmt: skip
    n_groups, n_channels, n_filters = axes[12], axes[13], axes[14]
    n_pixels, depth = axes[1] * axes[7], n_channels * axes[2] * axes[8]
    for part in range(start, stop):
        first = n_images * part // n_parts * n_groups
        for unit in range(first, n_images * (part + 1) // n_parts * n_groups):
            image = pointer(x, unit * n_channels * axes[0] * axes[6])
            _move_taps(image, columns, n_channels, axes, 1)
            maps = pointer(y, unit * n_filters * n_pixels)
            total = pointer(parts, (part * n_groups + unit % n_groups) * n_filters * depth)
            sizes = 0, 1, n_filters, depth, n_pixels, 1 if unit >= first + n_groups else 0
            if n_filters == 1:
                for tap in range(depth):
                    term = fold_products(maps, pointer(columns, tap * n_pixels), n_pixels)
                    total[tap] = total[tap] + term if sizes[5] else term
            else:
                call_product(product, panels, total, maps, columns, sizes)
    return 0


@inline
def _span(axes: Pointer, which: int, window: int) -> tuple[int, int]:
    size, _, n_taps, stride, padding, _ = _read_axis(axes, which)
    first = window * stride - padding
    return max(first, 0), min(first + n_taps, size)


@TaskKernel
def _pool_argmax(
    start: int, stop: int, out: Pointer, x: Pointer, taps: Pointer, best: Pointer,
    size: int, n_windows: int, n_taps: int,
) -> int:  # fmt: skip
    """Each tap's pixels are gathered first, so that comparing them vectorises."""
    candidates = pointer(best, n_windows)
    for plane in range(start, stop):
        pixels, indices = pointer(x, plane * size), pointer(out, plane * n_windows)
        for i in range(n_windows):
            indices[i], best[i] = taps[i], pixels[taps[i]]
        for tap in range(1, n_taps):
            tap_indices = pointer(taps, tap * n_windows)
            for i in range(n_windows):
                candidates[i] = pixels[tap_indices[i]]
            for i in range(n_windows):
                wins = (not candidates[i] <= best[i]) & (best[i] == best[i])  # The first NaN wins.
                index = select(wins, tap_indices[i], indices[i])
                indices[i], best[i] = index, select(wins, candidates[i], best[i])
    return 0


@TaskKernel
def _pool_pick(
    start: int, stop: int, x: Pointer, y: Pointer, indices: Pointer,
    size: int, out_size: int, is_forward: int,
) -> int:  # fmt: skip
    for plane in range(start, stop):
        pixels = pointer(x, plane * size)
        for p in range(0 if is_forward else size):
            pixels[p] = 0
        for i in range(plane * out_size, (plane + 1) * out_size):
            if not 0 <= indices[i] < size:
                return 1
            if is_forward:
                y[i] = pixels[indices[i]]
            else:
                pixels[indices[i]] += y[i]
    return 0


@TaskKernel
def _pool_mean(
    start: int, stop: int, x: Pointer, y: Pointer, counts: Pointer, axes: Pointer, is_forward: int
) -> int:
    height, out_height, width, out_width = axes[0], axes[1], axes[6], axes[7]
    for plane in range(start, stop):
        pixels = pointer(x, plane * height * width)
        means = pointer(y, plane * out_height * out_width)
        for p in range(0 if is_forward else height * width):
            pixels[p] = 0
        for row in range(out_height):
            top, bottom = _span(axes, 0, row)
            for column in range(out_width):
                left, right = _span(axes, 1, column)
                window = row * out_width + column
                total = 0.0 if is_forward else means[window] / counts[window]
                for i in range(top, bottom):
                    for p in range(i * width + left, i * width + right):
                        if is_forward:
                            total += pixels[p]
                        else:
                            pixels[p] += total
                if is_forward:
                    means[window] = total / counts[window]
    return 0
