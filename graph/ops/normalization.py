"""Batch, layer and group normalisation, and the ops that follow the mode."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, ShapeError
from ..ir.op import check_at_least, register_op
from ..ir.shapes import (
    NamedShapes,
    PartialShape,
    Shape,
    Shapes,
    check_axis,
    check_rank,
    merge_shapes,
)
from ..native.rows import layer_norm_gradient_rows, layer_norm_rows, suits_rows
from ..native.tasks import Plan
from ..symbol import Operand, Symbol, apply
from .base import CompositeOp, Op, SameShapeOp
from .broadcasting import sum_like
from .logic import cast
from .reduction import count, mean
from .shaping import View, reshape, reshape_like
from .unary import sqrt


@register_op("by_mode")
class ByMode(Op):
    """One input in training and the other in inference. The "fused" backend prunes the other."""

    training: bool | None = None
    inputs = ("in_training", "in_inference")
    operands = "alike"

    def shape(self, in_training: Shape, in_inference: Shape) -> PartialShape:
        return merge_shapes(in_training, in_inference)

    def kernel(self, in_training: Array, in_inference: Array) -> Array:
        return in_training if self.training else in_inference

    def gradient(self, g: Symbol, y: Symbol, *_: Symbol) -> list[Symbol]:
        zeros = apply("broadcast_like", 0, g)
        return [apply(self, g, zeros), apply(self, zeros, g)]

    def expand(self, in_training: Symbol, in_inference: Symbol) -> Symbol:
        return in_training if self.training else in_inference


@register_op("sf.assign")
class Assign(SameShapeOp):
    """Gives `x` as it is, and in training sets the variable `state` to `value`."""

    training: bool | None = None
    inputs, states = ("x", "state", "value"), ("state",)

    def shape(self, x: Shape, *others: Shape) -> Shape:
        merge_shapes(*others)
        return x

    def updates_states(self) -> bool:
        return self.training is not False

    def kernel(self, x: Any, state: Any, value: Any) -> list[Any]:
        return [x, value if self.training else state]

    def gradient(self, g: Symbol, y: Symbol, *_: Symbol) -> list[Symbol | None]:
        return [g, None, None]

    def expand(self, x: Symbol, state: Symbol, value: Symbol) -> list[Symbol]:
        return self.kernel(x, state, cast(value, state.dtype))


@register_op("along_axis")
class AlongAxis(View):
    """A vector shaped so that it broadcasts along one axis of `like`."""

    axis: int
    inputs = ("x", "like")

    def shape(self, x: Shape, like: Shape) -> Shape:
        axis = check_axis(self.axis, len(like))
        merge_shapes(x, (like[axis],))
        return (*x, *(1,) * (len(like) - axis - 1))


class _Normalization(SameShapeOp):
    """The base of normalisations, whose other inputs are vectors along `axis`."""

    operands = "wide floats"
    axis: int
    epsilon: float

    def check(self) -> None:
        check_at_least(0, epsilon=self.epsilon)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        x = merge_shapes(inputs[0], outputs[0])
        size = None if x is None else x[check_axis(self.axis, len(x))]
        return {"x": x, **dict.fromkeys(self.inputs[1:], (size,))}

    def initial_value(self, name: str, shape: tuple[int, ...]) -> float | None:
        return None if name == "x" else float(name in ("gamma", "moving_var"))

    def align_arrays(self, x: Array, *vectors: Array) -> list[Array]:
        shape = AlongAxis(self.axis).shape(vectors[0].shape, x.shape)
        return [vector.reshape(shape) for vector in vectors]  # type: ignore[arg-type]

    def align(self, vector: Symbol, x: Symbol) -> Symbol:
        return apply(AlongAxis(self.axis), vector, x)


@register_op("layer_norm")
class LayerNorm(_Normalization, CompositeOp):
    axis: int = -1
    epsilon: float = 1e-5
    inputs = ("x", "gamma", "beta")

    def kernel(self, x: Array, gamma: Array, beta: Array) -> Any:
        gamma, beta = self.align_arrays(x, gamma, beta)
        centred = x - _mean(x, (self.axis,))
        return centred / np.sqrt(_mean(centred**2, (self.axis,)) + self.epsilon) * gamma + beta

    def gradient(self, g: Any, y: Any, *inputs: Symbol) -> list[Symbol | None]:
        x, gamma, beta = (apply("cast_like", value, y) for value in inputs)
        if self.axis != -1:
            return super().gradient(g, y, x, gamma, beta)
        by_x, by_gamma = apply(LayerNormGradient(self.epsilon), g, x, gamma)
        return [by_x, sum_like(by_gamma, gamma), sum_like(g, beta)]

    def compose(self, x: Symbol, gamma: Symbol, beta: Symbol) -> Symbol:
        normal = standardize(x, self.axis, self.epsilon)[0]
        return normal * self.align(gamma, x) + self.align(beta, x)

    def expand(self, x: Symbol, gamma: Symbol, beta: Symbol) -> Symbol | None:
        return None if suits_rows(x.type, self.axis) else self.compose(x, gamma, beta)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        size, width, epsilon = inputs[0].size, inputs[1].size, np.array(self.epsilon)
        return layer_norm_rows.plan(size // width, 2 * size, *outputs, *inputs, epsilon, width)


@register_op("sf.layer_norm_gradient")
class LayerNormGradient(CompositeOp):
    """For a norm over the last axis: the gradient of `x`, and each row's part in that of gamma."""

    epsilon: float = 1e-5
    inputs, outputs = ("g", "x", "gamma"), ("by_x", "by_gamma")
    operands = "wide floats"

    def shape(self, g: Shape, x: Shape, gamma: Shape) -> list[PartialShape]:
        AlongAxis(-1).shape(gamma, x)
        return [merge_shapes(g, x)] * 2

    def kernel(self, g: Array, x: Array, gamma: Array) -> list[Array]:
        centred, scaled = x - _mean(x, (-1,)), g * gamma
        scale = 1 / np.sqrt(_mean(centred**2, (-1,)) + self.epsilon)
        normal = centred * scale
        by_x = (scaled - _mean(scaled, (-1,)) - normal * _mean(scaled * normal, (-1,))) * scale
        return [by_x, g * normal]

    def compose(self, g: Symbol, x: Symbol, gamma: Symbol) -> list[Symbol]:
        (normal, scale), scaled = standardize(x, -1, self.epsilon), g * gamma
        level, slope = mean(scaled, -1, keepdims=True), mean(scaled * normal, -1, keepdims=True)
        return [(scaled - level - normal * slope) * scale, g * normal]

    def expand(self, g: Symbol, x: Symbol, gamma: Symbol) -> list[Symbol] | None:
        return None if suits_rows(x.type) else self.compose(g, x, gamma)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        size, width, epsilon = inputs[0].size, inputs[2].size, np.array(self.epsilon)
        arguments: list[Any] = [*outputs, *inputs, epsilon, width]
        return layer_norm_gradient_rows.plan(size // width, 4 * size, *arguments)


@register_op("sf.group_norm")
class GroupNorm(_Normalization, CompositeOp):
    axis: int = 1
    epsilon: float = 1e-5
    groups: int = 1
    inputs = ("x", "gamma", "beta")

    def check(self) -> None:
        super().check()
        check_at_least(1, groups=self.groups)
        if self.axis != 1:
            raise GraphError("the channels must be axis 1")

    def shape(self, x: Shape, *_: Shape) -> Shape:
        check_rank("x", x, 2, or_more=True)
        if (x[1] or 0) % self.groups:
            raise ShapeError(f"{x[1]} channels do not divide into {self.groups} groups")
        return x

    def kernel(self, x: Array, gamma: Array, beta: Array) -> Any:
        gamma, beta = self.align_arrays(x, gamma, beta)
        grouped = x.reshape(len(x), self.groups, math.prod(x.shape[1:]) // self.groups)
        centred = grouped - _mean(grouped, (2,))
        normal = centred / np.sqrt(_mean(centred**2, (2,)) + self.epsilon)
        return normal.reshape(x.shape) * gamma + beta

    def compose(self, x: Symbol, gamma: Symbol, beta: Symbol) -> Symbol:
        normal = standardize(reshape(x, (None, self.groups, -1)), 2, self.epsilon)[0]
        return reshape_like(normal, x) * self.align(gamma, x) + self.align(beta, x)


def standardize(x: Symbol, axis: int | tuple[int, ...], epsilon: float) -> tuple[Symbol, Symbol]:
    """Return `x` with mean 0 and variance 1 along axes, and what it was multiplied by."""
    centred = x - mean(x, axis, keepdims=True)
    scale = 1 / sqrt(mean(centred * centred, axis, keepdims=True) + epsilon)
    return centred * scale, scale


def _mean(x: Array, axes: tuple[int, ...]) -> Any:
    total = x.sum(axes, np.float64, keepdims=True)
    return (total / math.prod(x.shape[i] for i in axes)).astype(x.dtype)


@register_op("batch_norm")
class BatchNorm(_Normalization):
    axis: int = 1
    epsilon: float = 1e-5
    momentum: float = 0.9
    training: bool | None = None
    #: Whether the moving variance follows the batch's unbiased one, as PyTorch's does.
    unbiased: bool = False
    inputs = ("x", "gamma", "beta", "moving_mean", "moving_var")
    states = ("moving_mean", "moving_var")

    def check(self) -> None:
        super().check()
        if not 0 <= self.momentum <= 1:
            raise GraphError(f"momentum must be from 0 to 1, not {self.momentum}")

    def updates_states(self) -> bool:
        return self.training is not False

    def kernel(self, x: Array, *vectors: Array) -> list[Array]:
        gamma, beta, *moving = self.align_arrays(x, *vectors)
        centre, variance = (value.astype(x.dtype) for value in moving)
        if self.training:
            self._check_batch(x.size)
            others = tuple(i for i in range(x.ndim) if i != self.axis % x.ndim)
            centre = _mean(x, others)
            variance = _mean((x - centre) ** 2, others)
            pairs = zip(moving, (centre, self._correct(variance, x.size, gamma.size)), strict=True)
            moving = [self.momentum * old + (1 - self.momentum) * new for old, new in pairs]
        y = (x - centre) / np.sqrt(variance + self.epsilon) * gamma + beta
        return [y, *(value.ravel() for value in moving)]

    def gradient(self, g: Symbol, y: Symbol, x: Symbol, *vectors: Symbol) -> list[Symbol | None]:
        x, *wide = (apply("cast_like", value, y) for value in (x, *vectors))
        gamma, _, moving_mean, moving_var = (self.align(vector, x) for vector in wide)
        by_mode = ByMode(self.training)
        batch_mean, batch_var = self._measure(x, gamma)
        scale = 1 / sqrt(apply(by_mode, batch_var, moving_var) + self.epsilon)
        normal = (x - apply(by_mode, batch_mean, moving_mean)) * scale
        by_gamma, by_beta = sum_like(g * normal, gamma), sum_like(g, gamma)
        share = count(gamma, None) / count(x, None)
        # In training the statistics move with x, which takes their part out of its gradient.
        corrected = g - by_beta * share - normal * (by_gamma * share)
        by_x = apply(by_mode, corrected, g) * (gamma * scale)
        by_gamma, by_beta = reshape_like(by_gamma, vectors[0]), reshape_like(by_beta, vectors[1])
        return [by_x, by_gamma, by_beta, None, None]

    def expand(self, x: Symbol, *vectors: Symbol) -> list[Symbol]:
        gamma, beta, centre, variance = (self.align(cast(v, x.dtype), x) for v in vectors)
        moving = list(vectors[2:])
        if self.training:
            self._check_batch(x.type.size)
            centre, variance = self._measure(x, gamma)
            news = centre, self._correct(variance, x.type.size, gamma.type.size)
            moving = [
                cast(self.momentum * old + (1 - self.momentum) * reshape_like(new, old), old.dtype)
                for old, new in zip(moving, news, strict=True)
            ]
        return [(x - centre) * (1 / sqrt(variance + self.epsilon)) * gamma + beta, *moving]

    def _measure(self, x: Symbol, like: Symbol) -> tuple[Symbol, Symbol]:
        """Return the batch's mean and biased variance."""
        like = apply("cast_like", like, x * 1.0)
        n = count(x, None) / count(like, None)
        centre = sum_like(x, like) / n
        return centre, sum_like((x - centre) * (x - centre), like) / n

    def _correct(self, variance: Any, size: int, n_channels: int) -> Any:
        n = size // n_channels
        return variance * (n / max(n - 1, 1)) if self.unbiased else variance

    def _check_batch(self, size: int) -> None:
        if not size:
            raise GraphError("an empty batch has no statistics to train on")


def batch_norm(
    x: Operand,
    gamma: Operand = None,
    beta: Operand = None,
    moving_mean: Operand = None,
    moving_var: Operand = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training: bool | None = None,
    name: str | None = None,
) -> Symbol:
    """Normalise each channel along `axis`: by the batch in training, else by the moving statistics.

    Training sets `moving = momentum * moving + (1 - momentum) * batch`, with the biased variance.
    `training` overrides the pass's `is_train`.
    """
    op = BatchNorm(axis, epsilon, momentum, training)
    return apply(op, x, gamma, beta, moving_mean, moving_var, name=name)


def layer_norm(
    x: Operand,
    gamma: Operand = None,
    beta: Operand = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Symbol:
    """Normalise over `axis` to mean 0 and variance 1, then scale by `gamma` and add `beta`."""
    return apply(LayerNorm(axis, epsilon), x, gamma, beta, name=name)


def group_norm(
    x: Operand,
    groups: int,
    gamma: Operand = None,
    beta: Operand = None,
    *,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Symbol:
    """Normalise each row of (batch, channels, ...) within each of `groups` runs of channels."""
    return apply(GroupNorm(1, epsilon, groups), x, gamma, beta, name=name)
