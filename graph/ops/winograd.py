"""The gradients of a 3x3 convolution by Winograd's method, with a quarter of the products.

A 4x4 tile of the output is `A.T @ ((G @ w @ G.T) * (B.T @ x @ B)) @ A`, for the 6x6 tile `x` around
it. That rounds about ten times as much as the plain sum, so the output itself does not use it.
These ops only come from expanding gradients.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import ShapeError
from ..ir.op import register_op
from ..ir.shapes import Shape, check_rank, merge_shapes, multiply_sizes
from ..ir.types import TensorType
from ..native.tasks import Plan
from ..native.tiles import plan_tiles
from ..native.vectors import SQUARE
from ..symbol import Symbol, apply
from .base import Op
from .linear import MatMul

#: The polynomials are evaluated here and at infinity. These points round least.
_POINTS = np.array([0, 1, -1, 0.5, -2])
_OTHERS = [np.delete(_POINTS, i) for i in range(5)]
_A = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]])
_GAPS = np.array([[math.prod(p - others)] for p, others in zip(_POINTS, _OTHERS, strict=True)])
_G = np.vstack([np.vander(_POINTS, 3, increasing=True) / _GAPS, [0, 0, 1]])
_B_T = np.array([*([*np.poly(others)[::-1], 0] for others in _OTHERS), np.poly(_POINTS)[::-1]])
_MATRICES = {"input": _B_T, "output": _A, "filter": _G, "flipped filter": _G[:, ::-1]}
#: With fewer channels, or fewer tiles to a filter, the transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_TILES = 48, 32


class _Tiling(Op):
    """The base of the two transforms. Tiles are (36, images * tiles, channels)."""

    kind: Literal["input", "output", "filter", "flipped filter"]
    differentiable = False
    operands = "floats"

    def tiled_shape(self, image: Shape) -> Shape:
        check_rank("an image", image, 4)
        if "filter" in self.kind:
            merge_shapes(image[2:], (3, 3))
        counts = (None if n is None else -(-n // 4) for n in image[2:])
        return 36, multiply_sizes([image[0], *counts]), image[1]

    def plan_transform(self, image: Array, tiles: Array, *, cuts: bool) -> Plan:
        if image.dtype != np.float32 or image.shape[1] % SQUARE:
            return None
        matrix = _MATRICES[self.kind]
        return plan_tiles(
            image, tiles, matrix if cuts else matrix.T, int(self.kind == "input"), cuts
        )


@register_op("sf.to_tiles")
class ToTiles(_Tiling):
    def shape(self, x: Shape) -> Shape:
        return self.tiled_shape(x)

    def kernel(self, x: Array) -> Array:
        matrix, margin = _MATRICES[self.kind], int(self.kind == "input")
        padded, side = np.pad(x, [(0, 0)] * 2 + [(margin, 5)] * 2), matrix.shape[1]
        corners = itertools.product(range(0, x.shape[2], 4), range(0, x.shape[3], 4))
        tiles = [matrix @ padded[..., i : i + side, j : j + side] @ matrix.T for i, j in corners]
        return np.stack(tiles, 1).transpose(3, 4, 0, 1, 2).reshape(36, -1, x.shape[1])

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return self.plan_transform(inputs[0], outputs[0], cuts=True)


@register_op("sf.from_tiles")
class FromTiles(_Tiling):
    inputs, unread = ("tiles", "like"), ("like",)

    def shape(self, tiles: Shape, like: Shape) -> Shape:
        if self.kind == "input":
            raise ShapeError("the tiles of an input overlap")
        merge_shapes(tiles, self.tiled_shape(like))
        return like

    def kernel(self, tiles: Array, like: Array) -> Array:
        (n, channels, height, width), matrix = like.shape, _MATRICES[self.kind]
        grid = tiles.reshape(6, 6, n, -(-height // 4), -1, channels)
        pixels = np.einsum("ia,jb,ijnyxc->ncyaxb", matrix, matrix, grid)
        rows = pixels.reshape(n, channels, math.prod(pixels.shape[2:4]), -1)
        return np.asarray(rows[..., :height, :width])

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        return self.plan_transform(outputs[0], inputs[0], cuts=False)


def suits_tiles(x: TensorType, weight: TensorType) -> bool:
    """Whether the method pays for a convolution that keeps the image's size."""
    (n, _, height, width), channels = x.sizes, weight.sizes[:2]
    is_wide = all(count >= _LEAST_CHANNELS and count % SQUARE == 0 for count in channels)
    is_large = min(height, width) >= 6 and n * -(-height // 4) * -(-width // 4) >= _LEAST_TILES
    return x.dtype == "float32" and weight.sizes[2:] == (3, 3) and is_wide and is_large


def differentiate_input(g: Symbol, weight: Symbol, like: Symbol) -> Symbol:
    products = apply(ToTiles("input"), g) @ apply(ToTiles("flipped filter"), weight)
    return apply(FromTiles("output"), products, like)


def differentiate_weight(g: Symbol, x: Symbol, like: Symbol) -> Symbol:
    products = apply(MatMul(True, False), apply(ToTiles("output"), g), apply(ToTiles("input"), x))
    return apply(FromTiles("filter"), products, like)
