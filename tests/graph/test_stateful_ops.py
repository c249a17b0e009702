"""Accumulators, streaming AUC and optimizers, each against a plain twin or a peer."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import stampflow as sf
import stampflow.graph as sg
from support import make_rows

both_backends = pytest.mark.parametrize("backend", ["numpy", "fused"])


def in_order(*makers):
    """Make each node after the one before it."""
    symbols = []
    for make in makers:
        with sg.control_dependencies(symbols[-1:]):
            symbols.append(make())
    return symbols


@both_backends
@pytest.mark.parametrize("shapes", [((), ()), ((2,), (2, 2))])
def test_equal_adds_are_neither_merged_nor_folded_nor_pruned(backend, shapes):
    handle, rows = sg.AccumulatorHandle("sums", *shapes), make_rows(50, 0, *shapes)
    *_, flushed = in_order(
        lambda: sg.accumulator_create(handle, 1),
        lambda: sg.accumulator_add(handle, 1, *rows),
        lambda: sg.group([sg.accumulator_add(handle, stamp, *rows) for stamp in (1, 1, 0)]),
        lambda: sg.accumulator_flush(handle, 1, 2),
    )
    assert flushed.infer_shape()[1][:4] == [(), (None,), (None, 2), (None, *shapes[0])]
    executor = flushed.get_backend_symbol(backend).simple_bind()
    twin = sf.accumulators.StatsAccumulator(1, *shapes)
    for _ in range(3):
        twin.add(1, *rows)
    stats = twin.flush(1, 2)
    expected = [3, stats.partition_ids, stats.feature_ids, stats.gradients, stats.hessians]
    np.testing.assert_equal(executor.forward(), expected)
    with pytest.raises(sf.StampflowError, match=r"accumulator_flush .*test_stateful_ops.py.*stamp"):
        executor.forward()


@both_backends
def test_state_moves_between_accumulators_and_a_stale_handle_skips_no_other(backend):
    old, new = sg.AccumulatorHandle("old"), sg.AccumulatorHandle("new")
    rows = [0, 0], [[3, 0], [3, 0]], [1.0, 2.0], [0.5, 0.25]
    steps = in_order(
        lambda: sg.accumulator_is_initialized(old),
        lambda: sg.group(sg.accumulator_create(old, 1), sg.accumulator_create(new, 2)),
        lambda: sg.accumulator_add([old, new], 2, *([part] * 2 for part in rows), sender=7),
        lambda: sg.accumulator_add(new, 2, *rows, sender=7),
        lambda: sg.accumulator_deserialize(old, *sg.accumulator_serialize(new)),
        lambda: sg.accumulator_serialize(old),
    )
    symbol = sg.group(steps[0], steps[2], steps[3], steps[5], sg.make_summary(*rows))
    actual = [y.tolist() for y in symbol.simple_bind(backend=backend).forward()]
    summary = [[0], [[3, 0]], [3], [0.75]]
    assert actual == [False, [False, True], [False], 2, 1, *summary, *summary]


def test_an_accumulators_shape_rules():
    handle = sg.AccumulatorHandle("sums", (2,), (2, 2))
    add = sg.accumulator_add(handle, 1, *(sg.variable(name, None, "int64") for name in "pfgh"))
    assert add.infer_shape(p=(5,))[0] == [(5,), (5, 2), (5, 2), (5, 2, 2)]
    for shapes in ({"p": (5, 1)}, {"p": (5,), "f": (4, 2)}, {"f": (5, 3)}, {"g": (5, 3)}):
        with pytest.raises(sg.ShapeError, match="accumulator_add"):
            add.infer_shape(**shapes)


@pytest.mark.parametrize(
    ("curve", "peer"), [("ROC", roc_auc_score), ("PR", average_precision_score)]
)
@pytest.mark.parametrize("slide_steps", [0, 2])
def test_streaming_auc_matches_scikit_learn_on_the_binned_scores(curve, peer, slide_steps):
    rng = np.random.default_rng(0)
    scores = rng.random((5, 200))
    labels = np.where(rng.random((5, 200)) < 0.1, -1, rng.random((5, 200)) < scores)
    symbol = sg.auc(sg.variable("p", None, "float64"), sg.variable("y"), curve, 15, slide_steps)
    executor = symbol.simple_bind(p=(200, 2), y=(200, 1))
    assert {a.shape for a in executor.aux_dict.values()} == {(49,) if slide_steps else (1, 16)}
    for step, (p, y) in enumerate(zip(scores, labels, strict=True)):
        (actual,) = executor.forward(p=np.column_stack([1 - p, p]), y=y[:, None])
        window = slice(max(0, step + 1 - slide_steps) if slide_steps else 0, step + 1)
        is_labelled = labels[window] >= 0
        assert actual == pytest.approx(
            peer(labels[window][is_labelled], np.floor(scores[window] * 15)[is_labelled])
        )


def test_auc_is_zero_with_one_class_and_refuses_a_score_out_of_range():
    executor = sg.auc(sg.variable("p"), sg.variable("y")).simple_bind(p=[[0.0], [1.0]], y=[1, 1])
    assert executor.forward() == [0]
    with pytest.raises(sg.GraphError, match="row 1 predicts 1.5"):
        executor.forward(p=[[0.5], [1.5]])
    assert [state.sum() for state in executor.aux_dict.values()] == [2, 0]


def plain_nesterov(w, gradients):
    velocity = 0
    for g in gradients:
        g = g + 0.01 * w
        velocity = 0.9 * velocity + g
        w = w - 0.1 * (g + 0.9 * velocity)
    return w


def plain_adam(w, gradients):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - 0.1 * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.01 * w)
    return w


def plain_adamax(w, gradients):
    m = u = 0
    for t, g in enumerate(gradients, 1):
        m, u = 0.9 * m + 0.1 * g, np.maximum(abs(g), 0.999 * u + 0.01)
        w = w - 0.1 / (1 - 0.9**t) * m / u
    return w


def plain_adadelta(w, gradients):
    a = b = 0
    for g in gradients:
        a = 0.9 * a + 0.1 * g**2
        d = -g * np.sqrt((b + 1e-6) / (a + 1e-6))
        b, w = 0.9 * b + 0.1 * d**2, w + 0.1 * d
    return w


@both_backends
@pytest.mark.parametrize(
    ("update", "settings", "twin"),
    [
        (sg.sgd_update, {}, lambda w, gradients: w - 0.1 * gradients.sum(0)),
        (sg.sgd_update, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}, plain_nesterov),
        (sg.adam_update, {"weight_decay": 0.01}, plain_adam),
        (sg.adamax_update, {"epsilon": 0.01}, plain_adamax),
        (sg.adadelta_update, {}, plain_adadelta),
    ],
)
def test_optimizers_follow_their_equations(backend, update, settings, twin):
    start, *gradients = np.random.default_rng(0).normal(size=(21, 3))
    symbol = update(sg.variable("w"), sg.variable("g"), sg.variable("rate"), **settings)
    executor = symbol.simple_bind("null", backend=backend, w=start, rate=0.1)
    for g in gradients:
        (actual,) = executor.forward(g=g)
    np.testing.assert_allclose(actual, twin(start, np.array(gradients)), 1e-5)
    assert np.array_equal(actual, executor.aux_dict["w"])
    with pytest.raises(sg.ShapeError, match="sizes 3 and 1 differ|sizes 1 and 3 differ"):
        symbol.infer_shape(w=(3,), g=(1,))
