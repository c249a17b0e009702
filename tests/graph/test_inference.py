"""Shapes and dtypes, before anything runs and when it does."""

import inspect

import numpy as np
import pytest

import stampflow.graph as sg


def infer(function, *shapes):
    inputs = [sg.variable(f"x{i}", shape) for i, shape in enumerate(shapes)]
    return function(*inputs).infer_shape()[1]


def test_weights_follow_from_the_data_and_the_batch_stays_unknown():
    image = sg.conv2d(sg.variable("data"), 8, 3, padding=1)
    network = sg.dense(sg.max_pool(sg.batch_norm(image), 2), 11, flatten=True)
    arguments, outputs, states = network.infer_shape(data=(None, 3, 10, 6))
    assert arguments == [(None, 3, 10, 6), (8, 3, 3, 3), (8,), (8,), (8,), (11, 120), (11,)]
    assert (outputs, states) == ([(None, 11)], [(8,), (8,)])


def test_knowledge_flows_backwards_too():
    a, b = sg.variable("a", (None, 10)), sg.variable("b", (12, None))
    same = sg.create("add", sg.tanh(sg.transpose(sg.transpose(a))), b, broadcast=False)
    assert same.infer_shape() == ([(12, 10), (12, 10)], [(12, 10)], [])
    assert (a + b).infer_shape() == ([(None, 10), (12, None)], [(12, 10)], [])


def test_the_partial_form_gives_what_is_known():
    network = sg.dense(sg.variable("x"), 3, name="fc") + sg.variable("other")
    with pytest.raises(sg.ShapeError, match=r"\['other'\] cannot be inferred"):
        network.infer_shape(x=(2, 5))
    assert network.infer_shape_partial(x=(2, 5)) == ([(2, 5), (3, 5), (3,), None], [None], [])


def test_an_error_names_the_op_the_shapes_and_the_line():
    line = inspect.currentframe().f_lineno + 1
    product = sg.matmul(sg.variable("a"), sg.variable("b"), name="logits")
    with pytest.raises(sg.ShapeError) as caught:
        sg.relu(product).infer_shape(a=(32, 128), b=(64, 10))
    assert str(caught.value) == (
        f"matmul 'logits' (test_inference.py:{line}): the inner sizes 128 and 64 differ "
        "[a: float32[32,128], b: float32[64,10]]"
    )


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (lambda *x: sg.concat(x, 1), [(None, 2), (3, 4)], [(3, 6)]),
        (lambda *x: sg.concat(x, -1), [(3, None), (3, 4)], [(3, None)]),
        (lambda *x: sg.concat(x, sg.constant(0)), [(3, 2), (3, 2)], [(None, None)]),
        (sg.broadcast_tensors, [(None, 1), (5, 1, 4)], [(5, None, 4)] * 2),
        (sg.broadcast_tensors, [(3,), (None,)], [(3,)] * 2),
        (sg.broadcast_tensors, [(0, 1), (2,)], [(0, 2)] * 2),
        (sg.bilinear, [(None, 2), (7, 3), (4, 2, 3), (1, 4)], [(7, 4)]),
        (lambda x: sg.reshape(x, (None, -1)), [(None, 3, 4)], [(None, 12)]),
    ],
)
def test_unknown_sizes(function, shapes, expected):
    assert infer(function, *shapes) == expected


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (lambda *x: sg.concat(x), [(2, 3), (2,)], "ranks 2 and 1"),
        (lambda *x: sg.concat(x, 2), [(2, 3), (2, 3)], "axis 2 is out of range"),
        (lambda *x: sg.concat(x), [(2, None), (2, 3), (2, 4)], "sizes 3 and 4"),
        (sg.broadcast_tensors, [(), ()], "rank 1 or more"),
        (sg.add, [(2, 3), (2,)], "cannot be broadcast"),
        (sg.bilinear, [(2, 3), (5, 4), (1, 3, 4)], "batch sizes 2 and 5"),
        (sg.bilinear, [(2, 3), (2, 4), (1, 3, 5)], r"weight needs the shape \(1, 3, 4\)"),
        (sg.sigmoid_cross_entropy, [(5, 1), (5,)], "ranks 2 and 1"),
        (lambda x: sg.reshape(x, (5, -1)), [(3, 4)], "cannot be made"),
        (lambda x: sg.split(x, 2), [(3,)], "not 2 equal parts"),
        (lambda x: sg.max(x, 0), [(0, 2)], "no maximum"),
        (lambda x: sg.sum(x, (0, -2)), [(1, 2)], "repeated"),
        (lambda x: sg.conv2d(x, 1, 5), [(1, 1, 4, 4)], "does not fit"),
    ],
)
def test_conflicts(function, shapes, message):
    with pytest.raises(sg.ShapeError, match=message):
        infer(function, *shapes)


def test_bad_requests():
    y = sg.relu(sg.variable("data", (None, 3)))
    with pytest.raises(sg.GraphError, match="no input 'date'.*'data'"):
        y.infer_shape(date=(1, 3))
    with pytest.raises(sg.ShapeError, match=r"has the shape \(None, 3\), not \(1, 4\)"):
        y.infer_shape(data=(1, 4))
    with pytest.raises(sg.ShapeError, match="None for an unknown one"):
        y.infer_shape(data=(-1, 3))


@pytest.mark.parametrize(
    ("function", "dtypes", "expected"),
    [
        (lambda x: x * 2.5, ["float16"], "float16"),
        (lambda x: x + 1, ["uint8"], "uint8"),
        (lambda x: x / 2, ["int64"], "float64"),
        (sg.multiply, ["float32", "int64"], "float32"),
        (sg.add, ["float32", "float64"], "float64"),
        (sg.add, ["int8", "uint8"], "int16"),
        (lambda a, b: a < b, ["float32", "int32"], "bool"),
        (sg.sum, ["bool"], "int64"),
        (lambda x: sg.dense(x, 2), ["float64"], "float64"),
    ],
)
def test_dtypes(function, dtypes, expected):
    y = function(*(sg.variable(f"x{i}", (2,), dtype) for i, dtype in enumerate(dtypes)))
    assert y.infer_type()[1] == [expected]
    assert y.simple_bind(backend="numpy").forward()[0].dtype == expected


def test_a_number_that_its_dtype_cannot_hold_is_refused():
    with pytest.raises(sg.GraphError, match="add .* uint8 cannot hold the value 300"):
        (sg.variable("x", (1,), "uint8") + 300).simple_bind().forward()


@pytest.mark.parametrize("backend", ["numpy", "fused"])
def test_checks_that_must_wait_are_made_at_run_time(backend):
    a, b, axis = sg.variable("a"), sg.variable("b"), sg.variable("axis", (), "int64")
    joined = sg.concat([a, b], axis, name="joined")
    product = sg.matmul(joined, np.ones((2, 1), "float32"), name="product")
    executor = product.simple_bind(backend=backend, a=np.ones((2, 2)), b=np.ones((2, 2)))
    assert executor.forward(axis=0)[0].tolist() == [[2]] * 4
    executor.backward()
    assert executor.grad_dict["b"].tolist() == [[1, 1]] * 2
    with pytest.raises(
        sg.ShapeError, match=r"concat 'joined' .* \(2, 4\), where float32\[\?,2\] is"
    ):
        executor.forward(axis=1)
    with pytest.raises(sg.ShapeError, match=r"concat 'joined' .* axis 2 is out of range"):
        executor.forward(axis=2)
