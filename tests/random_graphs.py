"""Seeded random functions of symbols."""

import numpy as np

import stampflow.graph as sg

SHAPES = [(4, 4), (4, 4), (4,), (4, 1), (2, 4, 4), ()]

# Every value broadcasts with every other, and stays small, so rounding errors do not grow.
UNARY = [
    sg.tanh,
    sg.relu,
    sg.sigmoid,
    sg.identity,
    sg.stop_gradient,
    lambda x: -x,
    lambda x: 0.5 * x + 1,
    lambda x: sg.log1p(x * x),
    lambda x: sg.clip(x, -0.5, 0.75),
    lambda x: sg.cast(sg.cast(x, "float64") / 3, x.dtype),
    lambda x: sg.mean(x),
    lambda x: sg.dropout(x, 0.3, key=3, training=True),
]
ON_AXES = [
    sg.softmax,
    lambda x: sg.sum(x, -1, keepdims=True) / 4,
    lambda x: sg.max(x, 0, keepdims=True),
    lambda x: sg.logsumexp(x, -1, keepdims=True),
    lambda x: sg.slice(x, step=-1, axis=-1),
    lambda x: sg.reshape(sg.reshape(x, -1) * 0.9, x.shape),
    lambda x: sg.gather(x, [-1], -1),
]
ON_SQUARES = [
    lambda a, b: a @ b / 4,
    lambda a, b: sg.transpose(a, [*range(len(a.shape) - 2), -1, -2]) @ b / 4,
    lambda a, b: sg.concat([sg.split(x, 2, -1)[1] for x in sg.broadcast_tensors(a, b)], -1),
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * sg.tanh(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: sg.where(a > 0.123, a, b),
    lambda a, b: a * (b < 0.321),
]


def make_function(seed, n_nodes):
    """Return a function from a symbol per shape to a few outputs."""

    def function(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)

        def pick(items):
            return items[rng.integers(len(items))]

        def pick_value(is_fit=lambda shape: True):
            fit = [value for value in values if is_fit(value.shape)]
            return pick(fit[-3:] if rng.random() < 0.6 else fit)

        for draw in rng.random(n_nodes):
            if draw < 0.3:
                values.append(pick(UNARY)(pick_value()))
            elif draw < 0.5:
                values.append(pick(ON_AXES)(pick_value(len)))
            elif draw < 0.65:
                values.append(pick(ON_SQUARES)(*(pick_value(is_square) for _ in "ab")))
            else:
                values.append(pick(BINARY)(pick_value(), pick_value()))
        return [values[-1], pick(values), pick(values)]

    return function


def is_square(shape):
    return shape[-2:] == (4, 4)
