"""Graphs that are cut into parts give the bits of the whole."""

import pickle

import numpy as np
import pytest

import stampflow as sf
import stampflow.graph as sg
from random_graphs import SHAPES, make_function
from stampflow.graph.runtime.communication import Send
from support import InProcessCluster


def run(symbol, backend="numpy", **keywords):
    executor = symbol.simple_bind("add", backend=backend, **keywords)
    for _ in range(2):
        outputs = executor.forward(True)
        executor.backward()
    return [*outputs, *executor.grad_dict.values(), *executor.aux_dict.values()], executor


def list_sends(executor):
    return sorted(
        (effect.operation.name, effect.operation.op.part)
        for part in executor._last.parts.values()
        for effect in part.forward.effects
        if isinstance(effect.operation.op, Send)
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_in_random_contexts(seed):
    inputs = [sg.variable(f"x{i}", shape, "float64") for i, shape in enumerate(SHAPES)]
    symbol, rng = sg.group(make_function(1000 + seed, 16)(*inputs)), np.random.default_rng(seed)
    backend = "fused" if seed < 2 else "numpy"
    whole, _ = run(symbol, backend)
    for node in symbol.get_internals():
        if rng.random() < 0.6:
            node.set_attr("ctx_group", rng.choice(list("abc")))
    cluster = InProcessCluster(3)
    contexts = map(cluster.context, range(3)) if seed % 2 else range(3)
    np.testing.assert_equal(
        run(symbol, backend, group2ctx=dict(zip("abc", contexts, strict=True)))[0], whole
    )


def build_layers():
    with sg.attr_scope(ctx_group="first"):
        x = sg.batch_norm(sg.dense(sg.variable("x", (8, 3)), 4), name="norm")
    dropped = sg.dropout(x, name="dropped")
    with sg.attr_scope(ctx_group="second"):
        y = sg.dense(x, 4) * x + dropped
    with sg.attr_scope(ctx_group="third"):
        return sg.identity(sg.add(y, x, name="sum"))


def test_each_value_goes_once_to_each_part_that_needs_it():
    symbol = build_layers()
    actual, executor = run(symbol, group2ctx={"first": "here", "second": "there", "third": "there"})
    np.testing.assert_equal(actual, run(symbol)[0])
    assert list_sends(executor) == [("dropped", 1), ("norm", 1)]
    variables = [
        set(part.list_variables()) & set(symbol.list_inputs())
        for part in executor._last.parts.values()
    ]
    assert [len(names) for names in variables] == [7, 2]
    sent = pickle.loads(pickle.dumps(executor._last.parts[0]))
    assert sent.list_variables().keys() == executor._last.parts[0].list_variables().keys()


def test_a_part_that_is_a_long_chain_pickles_without_recursion():
    y = sg.variable("x", (2,))
    for _ in range(1500):
        y = sg.cast(y < 1, "float32")
    executor = y.simple_bind("null", backend="numpy", group2ctx={"any": 0})
    executor.forward()
    part = executor._last.parts[0]
    copy = pickle.loads(pickle.dumps(part))
    assert [node.op for node in copy.list_nodes()[0]] == [node.op for node in part.list_nodes()[0]]


def test_bad_contexts():
    with pytest.raises(sg.GraphError, match="group 'third', which group2ctx lacks"):
        build_layers().simple_bind(group2ctx={"first": 0, "second": 1})
    with pytest.raises(sg.GraphError, match="all of one cluster"):
        build_layers().simple_bind(group2ctx={"first": 0, "second": InProcessCluster(1).context(0)})
    with pytest.raises(sf.SettingError, match="rank must be .* from 0 to 0"):
        InProcessCluster(1).context(1)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_failure_in_one_part_ends_the_pass_and_changes_nothing(on_cluster):
    w = sg.variable("w", (2,))
    with sg.attr_scope(ctx_group="a"):
        updated = sg.sgd_update(w, w, 0.5)
    with sg.attr_scope(ctx_group="b"):
        picked = sg.gather(updated, sg.variable("i", ()))
    with sg.attr_scope(ctx_group="a"):
        symbol = picked + 1
    contexts = map(InProcessCluster(2).context, (0, 1)) if on_cluster else (0, 1)
    executor = symbol.simple_bind(
        "null", backend="numpy", group2ctx=dict(zip("ab", contexts, strict=True)), w=[4, 8]
    )
    with pytest.raises(sg.GraphError, match="gather .* whole number"):
        executor.forward(i=5)
    assert executor.forward(i=1) == [5]


def test_the_automatic_cut_balances_the_cost_of_training():
    x = sg.variable("x")
    for i, width in enumerate([512, 512, 512, 512, 16, 16, 16]):
        x = sg.relu(sg.dense(x, width, name=f"fc{i}"))
    for n_stages, expected in [(1, "0000"), (2, "0011"), (4, "0123")]:
        groups = x.partition(n_stages, x=(256, 512)).attr_dict()
        assert "".join(groups[f"fc{i}_weight"]["ctx_group"][-1] for i in range(4)) == expected
    assert x.attr_dict() == {}
