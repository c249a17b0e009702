"""Random graphs give the same values and gradients however they are run."""

import os

import numpy as np
import pytest

import stampflow.graph as sg

#: Each graph compiles loops of its own, so a longer search sets this higher.
N_COMPILED = int(os.environ.get("STAMPFLOW_RANDOM_GRAPHS", "6"))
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

        for kind in rng.random(n_nodes):
            if kind < 0.3:
                values.append(pick(UNARY)(pick_value()))
            elif kind < 0.5:
                values.append(pick(ON_AXES)(pick_value(len)))
            elif kind < 0.65:
                values.append(pick(ON_SQUARES)(*(pick_value(is_square) for _ in "ab")))
            else:
                values.append(pick(BINARY)(pick_value(), pick_value()))
        return [values[-1], pick(values), pick(values)]

    return function


def is_square(shape):
    return shape[-2:] == (4, 4)


def with_gradients(function):
    def both(*inputs):
        outputs = function(*inputs)
        return [*outputs, *sg.grad(sg.group(outputs), list(inputs))]

    return both


def run_bound(symbol, arrays, backend):
    """Run twice, since the second pass meets what the first left in the buffers."""
    named = {f"x{i}": array for i, array in enumerate(arrays)}
    used = {name: named[name] for name in symbol.list_arguments()}
    executor = symbol.simple_bind(backend=backend, **{n: 1 - x for n, x in used.items()})
    for inputs in ({}, used):
        outputs = executor.forward(**inputs)
        executor.backward()
    executor.backward()
    return [*outputs, *(executor.grad_dict.get(n, np.zeros_like(x)) for n, x in named.items())]


def set_up(seed, n_nodes):
    rng = np.random.default_rng(seed)
    arrays = [np.array(rng.normal(size=shape)) for shape in SHAPES]
    function = make_function(seed, n_nodes)
    inputs = [sg.variable(f"x{i}", shape, "float64") for i, shape in enumerate(SHAPES)]
    eager = sg.run_model(with_gradients(function), arrays)
    return function, arrays, sg.group(function(*inputs)), eager


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-11, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_eager_unfused_rewritten_and_reloaded_agree(seed):
    _, arrays, symbol, eager = set_up(seed, 30)
    reloaded = sg.from_json(symbol.to_json())
    assert reloaded.to_json() == symbol.to_json()
    rewritten = sg.from_json(symbol.get_backend_symbol("fused").to_json())
    for graph in (symbol, reloaded, rewritten):
        assert_agree(run_bound(graph, arrays, "numpy"), eager)


@pytest.mark.parametrize("seed", range(N_COMPILED))
def test_fused_and_traced_agree_with_eager(seed):
    function, arrays, symbol, eager = set_up(1000 + seed, 16)
    assert_agree(run_bound(symbol, arrays, "fused"), eager)
    if seed % 3 == 0:
        assert_agree(sg.run_model(with_gradients(function), arrays, use_function=True), eager)
    if seed % 3 == 1:
        assert_agree(run_bound(symbol.get_backend_symbol("fused"), arrays, None), eager)
