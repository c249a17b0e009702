"""`run_model` in both of its modes, and `update_weights`."""

import numpy as np
import pytest

import stampflow.graph as sg

both_modes = pytest.mark.parametrize("use_function", [False, True])


@both_modes
def test_values_gradients_and_none_keep_their_positions(use_function):
    def model(x, absent, w):
        assert absent is None
        loss = sg.sum((x @ w) ** 2)
        return [None, loss, None, sg.grad(loss, w), x]

    x, w = np.array([[1.0, 2], [3, 4]]), np.array([0.5, -1])
    first, loss, third, gradient, same = sg.run_model(model, [x, None, w], use_function)
    assert (first, third, loss) == (None, None, ((x @ w) ** 2).sum())
    assert np.array_equal(gradient, 2 * x.T @ x @ w)
    assert np.array_equal(same, x)
    assert not np.shares_memory(same, x)


def test_a_function_is_traced_once_per_signature():
    seen = []

    def model(x):
        seen.append((x.shape, x.dtype))
        return x

    inputs = [np.ones(2), np.zeros(2), np.ones(3), np.ones(2, "float32"), np.ones(2)]
    results = [sg.run_model(model, [x], True)[0] for x in inputs]
    assert seen == [((2,), "float64"), ((3,), "float64"), ((2,), "float32")]
    np.testing.assert_equal(results, inputs)


def test_only_eager_code_can_branch_on_values():
    def model(x):
        y = x * x if x > 0 else -x
        return sg.grad(y, x)

    assert [sg.run_model(model, [x]) for x in (3.0, -3.0)] == [[6], [-1]]
    with pytest.raises(sg.GraphError, match="use_function=False"):
        sg.run_model(model, [3.0], True)


@both_modes
def test_a_registry_overrides_gradients_for_one_call(use_function):
    def model(x):
        return sg.grad(sg.relu(x), x)

    straight_through = {"relu": lambda op, g, y, x: g}
    assert sg.run_model(model, [-1.0], use_function, straight_through) == [1]
    assert sg.run_model(model, [-1.0], use_function) == [0]
    with pytest.raises(sg.GraphError, match="no op named 'Relu'"):
        sg.run_model(model, [-1.0], use_function, {"Relu": print})


def test_dropout_needs_a_seed_and_is_the_same_in_both_modes():
    def model(x):
        return sg.dropout(x), sg.dropout(x)

    def run(use_function, seed):
        return sg.run_model(model, [np.ones(64)], use_function, is_train=True, seed=seed)

    np.testing.assert_equal(run(False, 1), run(True, 1))
    assert len({mask.tobytes() for seed in (1, 2) for mask in run(True, seed)}) == 4
    with pytest.raises(sg.GraphError, match="pass a new `seed`"):
        run(False, None)


@both_modes
def test_an_update_writes_its_input_only_if_the_call_succeeds(use_function):
    def model(w, index):
        sg.sgd_update(w, w, 0.5)
        return sg.gather(w, index)

    w = np.array([4.0, 8])
    assert sg.run_model(model, [w, 1], use_function) == [8]
    with pytest.raises(sg.GraphError, match="must be a whole number from -2 to 1"):
        sg.run_model(model, [w, 2], use_function)
    assert w.tolist() == [2, 4]


@both_modes
def test_a_layer_cannot_make_its_own_weights(use_function):
    with pytest.raises(sg.GraphError, match="'fc_weight' .* pass it as one of the inputs"):
        sg.run_model(lambda x: sg.dense(x, 2, name="fc"), [np.ones((1, 2))], use_function)


def test_update_weights():
    first = np.array([1, 2], "float32")
    weights = [first, np.array(3.0)]
    assert sg.update_weights([np.array([2.0, 2]), 1], weights, 0.5) is weights
    assert [w.tolist() for w in (*weights, first)] == [[0, 1], 2.5, [1, 2]]
    assert weights[0].dtype == "float32"
    for grads, message in [
        ([first], "2 weights, but 1 gradients"),
        ([first, None], "weight 1 is None"),
        ([first, first], r"weight 1 has the shape \(\), but its gradient \(2,\)"),
    ]:
        with pytest.raises(sg.GraphError, match=message):
            sg.update_weights(grads, weights, 0.5)
        assert weights[0].tolist() == [0, 1]


def test_update_weights_trains_an_executor_in_place():
    executor = ((sg.variable("w") - 3) ** 2).simple_bind(backend="numpy", w=0.0)
    for _ in range(30):
        executor.forward()
        executor.backward()
        sg.update_weights(executor.grad_dict, executor.arg_dict, 0.25)
    assert executor.arg_dict["w"] == pytest.approx(3)
