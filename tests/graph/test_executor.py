"""Binding a symbol to arrays, and running it."""

import tracemalloc

import numpy as np
import pytest

import stampflow.graph as sg
from stampflow.core.cpu.threads import ThreadPool
from support import run_python

both_backends = pytest.mark.parametrize("backend", ["numpy", "fused"])


def make_loss(widths):
    hidden = sg.variable("data")
    for i, width in enumerate(widths):
        hidden = sg.dense(sg.relu(hidden) if i else hidden, width, name=f"fc{i}")
    return sg.mean(sg.softmax_cross_entropy(hidden, sg.variable("label", dtype="int64")))


def make_step(widths):
    loss = make_loss(widths)
    weights = [loss.get_internals()[n] for n in loss.list_arguments() if n.startswith("fc")]
    with sg.control_dependencies(list(map(sg.adam_update, weights, sg.grad(loss, weights)))):
        return sg.identity(loss)


def make_batch(rows, columns):
    data = np.random.default_rng(0).normal(size=(rows, columns)).astype("float32")
    return {"data": data, "label": (data[:, 0] * data[:, 1] > 0).astype("int64")}


@both_backends
def test_gradient_requests(backend):
    a, b, c = (sg.variable(name, (2,)) for name in "abc")
    requests = {"a": "write", "b": "add"}
    executor = (a * b * c).simple_bind(requests, backend=backend, a=[1, 2], b=[3, 4], c=[1, 1])
    assert executor.forward()[0].tolist() == executor.outputs[0].tolist() == [3, 8]
    executor.backward()
    executor.backward([np.array([10.0, 0])])
    assert {n: g.tolist() for n, g in executor.grad_dict.items()} == {"a": [30, 0], "b": [11, 2]}


@both_backends
def test_outputs_that_are_inputs_constants_repeats_or_integers(backend):
    x = sg.variable("x", (2,))
    symbol = sg.group(x, x, sg.constant(1.0), x > 1, sg.reshape(x, (2, 1)))
    executor = symbol.simple_bind(backend=backend, x=[1, 2])
    outputs = executor.forward()
    assert [y.tolist() for y in outputs] == [[1, 2], [1, 2], 1, [False, True], [[1], [2]]]
    assert not any(y.flags.writeable for y in outputs)
    executor.backward([[1, 1], None, 5, None, [[10], [20]]])
    assert executor.grad_dict["x"].tolist() == [11, 21]


@both_backends
def test_an_empty_batch(backend):
    executor = sg.relu(sg.dense(sg.variable("x"), 2, name="fc")).simple_bind(
        backend=backend, x=(0, 3)
    )
    assert executor.forward()[0].shape == (0, 2)
    executor.grad_dict["fc_weight"] = np.ones((2, 3))
    executor.backward()
    assert not executor.grad_dict["fc_weight"].any()


def test_bind_works_in_the_callers_arrays():
    x, gradient = np.ones(2, "float32"), np.zeros(2, "float32")
    variable = sg.variable("x")
    executor = (variable * variable).bind([x], {"x": gradient})
    x[:] = 3
    executor.forward()
    executor.backward()
    assert gradient.tolist() == [6, 6]
    for arguments, message in [
        ([{}], r"args lacks \['x'\]"),
        ([[np.ones(2)]], "'x' is float64, not float32"),
        ([[np.ones(4, "float32")[::2]]], "not contiguous"),
        ([[x], [x]], "share memory"),
        ([[x], [np.ones(3, "float32")]], r"its gradient \(3,\)"),
        ([[x], None, "overwrite"], "grad_req cannot be 'overwrite'"),
    ]:
        with pytest.raises(sg.GraphError, match=message):
            variable.bind(*arguments)


def test_missing_arrays_start_sensibly_and_follow_the_seed():
    def build():
        return sg.batch_norm(sg.dense(sg.variable("data"), 100))

    network, data = build(), np.ones((2, 500), "float32")
    arrays = network.infer_executor_arrays({"data": data})
    bound_data, weight, bias, gamma, beta = arrays.args.values()
    assert bound_data is data
    assert weight.std() == pytest.approx((2 / 600) ** 0.5, 0.02)
    starts = [set(array.tolist()) for array in (bias, gamma, beta, *arrays.aux_states.values())]
    assert starts == [{0}, {1}, {0}, {0}, {1}]
    assert network.bind(*arrays, backend="numpy").forward()[0].shape == (2, 100)
    again, other = ([*build().infer_args_map({"data": (2, 500)}, seed=s).values()] for s in (0, 1))
    assert np.array_equal(again[1], weight)
    assert not np.array_equal(other[1], weight)
    with pytest.raises(sg.ShapeError, match=r"not known; give them: data is float32\[\?,5\]"):
        network.simple_bind(data=(None, 5))


def test_bad_calls_change_nothing():
    executor = (sg.variable("x", (2,)) + sg.variable("n", (), "int32")).simple_bind(x=[1, 2], n=0)
    with pytest.raises(sg.GraphError, match="needs a forward pass"):
        executor.backward()
    for inputs, message in [
        ({"x": [5, 5], "m": 1}, "no input 'm'"),
        ({"x": [5, 5], "n": 0.5}, "'n': int32 cannot hold the value 0.5"),
        ({"n": 5, "x": [[5, 5]]}, r"bound with the shape \(2,\), not \(1, 2\)"),
    ]:
        with pytest.raises(sg.GraphError, match=message):
            executor.forward(**inputs)
        assert executor.forward()[0].tolist() == [1, 2]
    with pytest.raises(sg.ShapeError, match="out_grads"):
        executor.backward(np.ones(3))


def test_shared_exec_serves_another_batch_size():
    loss, batch = make_loss([8, 2]), make_batch(16, 4)
    large = loss.simple_bind(**batch)
    large.forward()
    rows = {name: array[:5] for name, array in batch.items()}
    small = loss.simple_bind(shared_exec=large, data=(5, 4))
    assert small.arg_dict["fc0_weight"] is large.arg_dict["fc0_weight"]
    assert small.grad_dict["fc0_weight"] is large.grad_dict["fc0_weight"]
    alone = loss.simple_bind(backend="numpy", **{**large.arg_dict, **rows})
    np.testing.assert_allclose(small.forward(**rows), alone.forward(), 1e-6)
    assert small._last._arena is large._last._arena
    with pytest.raises(sg.GraphError, match="call forward again"):
        large.backward()
    with pytest.raises(sg.ShapeError, match=r"'fc0_weight' is float32\[8,4\] in shared_exec"):
        loss.simple_bind(shared_exec=large, data=(5, 3))


@both_backends
def test_a_pass_that_fails_names_the_value_and_updates_nothing(backend):
    batch = make_batch(16, 4)
    executor = make_step([8, 2]).simple_bind("null", backend=backend, **batch)
    executor.forward(True)
    before = {name: array.copy() for name, array in executor.aux_dict.items()}
    batch["label"][3] = 2
    with pytest.raises(sg.GraphError, match=r"test_executor.py:\d+\): the \w+ at \[3\] is 2, but"):
        executor.forward(True, **batch)
    np.testing.assert_equal(dict(executor.aux_dict), before)


@both_backends
def test_nodes_read_a_variable_as_it_was_unless_they_wait_for_its_update(backend):
    w = sg.variable("w", ())
    first, second = sg.sgd_update(w, 1.0, -1.0), sg.sgd_update(w, w, -1.0)
    with sg.control_dependencies(second):
        after = sg.identity(w)
    executor = sg.group(first, w, after).simple_bind(backend=backend, w=10.0)
    assert executor.forward() == [11, 10, 21]
    assert executor.forward() == [22, 21, 43]


@both_backends
def test_backward_sees_the_weight_that_forward_used(backend):
    x, w = sg.variable("x", (2,)), sg.variable("w", (2,))
    with sg.control_dependencies(sg.sgd_update(w, w, 0.5)):
        done = sg.identity(0.0)
    executor = sg.group(x * w, done).simple_bind(backend=backend, x=[1, 1], w=[4, 8])
    executor.forward()
    executor.backward()
    assert (executor.grad_dict["x"].tolist(), executor.aux_dict["w"].tolist()) == ([4, 8], [2, 4])


def test_training_learns_and_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    helped, work = [], ThreadPool._help
    monkeypatch.setattr(ThreadPool, "_help", lambda *a: helped.append(True) or work(*a))
    batch, results = make_batch(512, 100), []
    for threads in (1, 2, 5):
        executor = make_step([300, 200, 2]).simple_bind("null", threads=threads, **batch)
        losses = [float(executor.forward(True)[0]) for _ in range(40)]
        assert losses[-1] < losses[0] / 10
        assert any(helped) == (threads > 1)
        results.append([array.tobytes() for array in executor.aux_dict.values()])
    assert results[0] == results[1] == results[2]


def test_executors_on_several_threads_and_in_a_forked_child_have_helpers_of_their_own():
    program = """
import os, numpy as np, stampflow.graph as sg
from concurrent.futures import ThreadPoolExecutor

def run(threads):
    y = sg.tanh(sg.dense(sg.tanh(sg.dense(sg.variable("x"), 256)), 256))
    executor = y.simple_bind("null", x=(256, 256), threads=threads)
    return {executor.forward()[0].tobytes() for _ in range(50)}

expected = run(1)
with ThreadPoolExecutor(3) as callers:
    assert list(callers.map(run, (2, 3, 4))) == [expected] * 3
assert run(3) == expected
if not os.fork():
    os._exit(run(3) != expected)
assert os.wait()[1] == 0
"""
    run_python("-c", program)


def test_a_steady_step_allocates_no_arrays():
    batch = make_batch(4096, 64)
    executor = make_step([128, 64, 2]).simple_bind("null", threads=1, **batch)
    executor.forward(True, **batch)
    tracemalloc.start()
    try:
        executor.forward(True, **batch)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4096  # A few Python objects. One byte per row would be more.
    assert len(executor._last.forward) == 1  # The whole step is one native call.


def test_a_missing_gradient_rule_stops_backward_only():
    @sg.register_op("test.no_rule")
    class NoRule(sg.ElementwiseOp):
        def kernel(self, x):
            return x + 1

    executor = sg.apply(NoRule(), sg.variable("x"), name="mine").simple_bind(x=[1.0])
    assert executor.forward()[0] == [2]
    with pytest.raises(sg.GraphError, match="test.no_rule 'mine' .* no gradient rule"):
        executor.backward()


@both_backends
def test_a_kernel_that_breaks_its_rules_is_named(backend):
    @sg.register_op("test.unruly")
    class Unruly(sg.Op):
        fault: str

        def shape(self, x):
            return x

        def kernel(self, x):
            if self.fault == "writes":
                x[0] = 0
            return x[:1] if self.fault == "shape" else 1 // 0

    for fault, message in [("writes", "read-only"), ("shape", "gave the shape"), ("", "ZeroDiv")]:
        symbol = sg.apply(Unruly(fault), sg.variable("x"))
        with pytest.raises(sg.GraphError, match=f"test.unruly .*{message}"):
            symbol.simple_bind("null", backend=backend, x=(2,)).forward()


def test_a_long_chain_needs_no_recursion():
    x = y = sg.variable("x", (), "float64")
    for _ in range(2500):
        y = sg.negative(y * 1.001)
    executor = sg.from_json(sg.group(y, sg.grad(y, x)).to_json()).simple_bind(
        "null", backend="numpy", x=2.0
    )
    np.testing.assert_allclose(executor.forward(), [2 * 1.001**2500, 1.001**2500])


def test_inputs_can_be_swapped_through_their_own_arrays():
    executor = (sg.variable("a") - sg.variable("b")).simple_bind(backend="numpy", a=1.0, b=2.0)
    assert executor.forward(a=executor.arg_dict["b"], b=executor.arg_dict["a"]) == [1]


def test_a_node_that_waits_for_two_updates_reads_the_later():
    w = sg.variable("w", ())
    first, second = (sg.sgd_update(w, 1.0, 1.0) for _ in range(2))
    with sg.control_dependencies(second, first):
        after = sg.identity(w)
    assert sg.group(first, after).simple_bind(backend="numpy", w=0.0).forward() == [-1, -2]


def test_sharing_never_swaps_a_weight_for_a_new_one():
    product = sg.variable("x") @ sg.variable("w", (None, 4))
    with pytest.raises(sg.ShapeError, match="'w' is float32"):
        product.simple_bind(x=(2, 5), shared_exec=product.simple_bind(x=(2, 3)))
    first = make_step([2]).simple_bind("null", data=(4, 3))
    again = make_step([2]).simple_bind("null", data=(9, 3), shared_exec=first)
    assert all(again.aux_dict[name] is array for name, array in first.aux_dict.items())


def test_a_source_that_cannot_be_compiled_names_the_node():
    @sg.register_op("test.misspelt")
    class Misspelt(sg.ElementwiseOp):
        source = "sine({0})"

        def kernel(self, x):
            return np.sin(x)

    with pytest.raises(sg.GraphError, match="test.misspelt 'mine' .* check the `source`"):
        sg.apply(Misspelt(), sg.variable("x"), name="mine").simple_bind("null", x=(2,)).forward()
