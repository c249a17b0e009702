"""Random graphs give the same values and gradients however they are run."""

import os

import numpy as np
import pytest

import stampflow.graph as sg
from random_graphs import SHAPES, make_function

#: Each graph compiles loops of its own, so a longer search sets this higher.
N_COMPILED = int(os.environ.get("STAMPFLOW_RANDOM_GRAPHS", "6"))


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


def assert_agree(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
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
