"""The transforms of Winograd's convolution: float32 images into tiles, and tiles into images.

Tiles are (36, images * tiles, channels). A task takes one row of an image's tiles, and turns it so
that the channels come last, and so fill the vectors.
"""

import numpy as np

from ...core.cpu.intrinsics import Pointer, pointer
from ...core.cpu.jit import Array, inline
from .tasks import Plan, Scratch, TaskKernel
from .vectors import SQUARE, mix_rows, transpose_square


def plan_tiles(image: Array, tiles: Array, matrix: Array, margin: int, cuts: bool) -> Plan:
    """Plan `matrix @ tile @ matrix.T` for tiles that start every 4 pixels, less a margin.

    With `cuts` it makes the tiles. Otherwise it makes the image, from tiles that do not overlap.
    """
    n_images, n_channels, height, width = image.shape
    down, across = -(-height // 4), -(-width // 4)
    padded = np.zeros((6, 6), np.float32)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    sizes = np.array([n_channels, height, width, down, across, min(matrix.shape), margin])
    strips = Scratch(np.float32, 12 * (4 * across + 2) * n_channels)
    arguments = image, tiles, padded, sizes, strips, tiles[0].size
    return [(_cut if cuts else _join).bind(n_images * down, 2 * tiles.size, *arguments)]


@inline
def _turn_row(pixels: Pointer, turned: Pointer, sizes: Pointer, is_read: int) -> None:
    """Copy one row of each channel's plane to (width, channels), or back."""
    n_channels, plane, width = sizes[0], sizes[1] * sizes[2], sizes[2]
    for channel in range(0, n_channels, SQUARE):
        row, column = pointer(pixels, channel * plane), pointer(turned, channel)
        for start in range(0, width if width >= SQUARE else 0, SQUARE):
            at = min(start, width - SQUARE)
            if is_read:
                transpose_square(
                    pointer(column, at * n_channels), n_channels, pointer(row, at), plane
                )
            else:
                transpose_square(
                    pointer(row, at), plane, pointer(column, at * n_channels), n_channels
                )
        for at in range(0 if width >= SQUARE else width):
            for i in range(SQUARE):
                if is_read:
                    column[at * n_channels + i] = row[i * plane + at]
                else:
                    row[i * plane + at] = column[at * n_channels + i]


@TaskKernel
def _cut(
    start: int, stop: int, image: Pointer, tiles: Pointer, matrix: Pointer, sizes: Pointer,
    strip: Pointer, tile_step: int,
) -> int:  # fmt: skip
    n_channels, height, width, down, across = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    side, margin = sizes[5], sizes[6]
    step = (4 * (across - 1) + side) * n_channels
    mixed = pointer(strip, 6 * step)
    for unit in range(start, stop):
        planes = pointer(image, unit // down * n_channels * height * width)
        for i in range(side):
            y, row = unit % down * 4 - margin + i, pointer(strip, i * step)
            is_inside = 0 <= y < height
            for j in range(margin * n_channels):
                row[j] = 0
            for j in range((margin + width * is_inside) * n_channels, step):
                row[j] = 0
            if is_inside:
                _turn_row(pointer(planes, y * width), pointer(row, margin * n_channels), sizes, 1)
        mix_rows(mixed, strip, matrix, (6, step, side, step, step))
        for i in range(6):
            for tile in range(across):
                out = pointer(tiles, 6 * i * tile_step + (unit * across + tile) * n_channels)
                source = pointer(mixed, i * step + 4 * tile * n_channels)
                mix_rows(out, source, matrix, (6, tile_step, side, n_channels, n_channels))
    return 0


@TaskKernel
def _join(
    start: int, stop: int, image: Pointer, tiles: Pointer, matrix: Pointer, sizes: Pointer,
    strip: Pointer, tile_step: int,
) -> int:  # fmt: skip
    n_channels, height, width, down, across = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    side = sizes[5]
    step = (4 * (across - 1) + side) * n_channels
    mixed = pointer(strip, 6 * step)
    for unit in range(start, stop):
        for i in range(6):
            for tile in range(across):
                source = pointer(tiles, 6 * i * tile_step + (unit * across + tile) * n_channels)
                out = pointer(mixed, i * step + 4 * tile * n_channels)
                mix_rows(out, source, matrix, (side, n_channels, 6, tile_step, n_channels))
        mix_rows(strip, mixed, matrix, (side, step, 6, step, step))
        planes, top = pointer(image, unit // down * n_channels * height * width), unit % down * 4
        for i in range(min(side, height - top)):
            _turn_row(pointer(planes, (top + i) * width), pointer(strip, i * step), sizes, 0)
    return 0
