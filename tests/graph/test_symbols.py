"""Building graphs: operations, constants, symbols and attributes."""

import copy
import operator
import pickle

import numpy as np
import pytest

import stampflow.graph as sg


def evaluate(symbol, **values):
    return symbol.simple_bind("null", backend="numpy", **values).forward()


def make_network():
    hidden = sg.batch_norm(sg.dense(sg.variable("data"), 5, name="fc1"), name="bn")
    return sg.dense(sg.relu(hidden, name="act"), 2, name="fc2")


def test_outputs_are_hashable_pairs_of_operation_and_index():
    node = sg.split(sg.variable("x"), 2, name="halves").operation
    assert {node.output(0), node.output(1), sg.Output(node, 1)} == {(node, 0), (node, 1)}
    assert node.output(1).name == "halves:1"
    assert (node.num_inputs, node.num_outputs, node.input(0).name) == (1, 2, "x:0")


@pytest.mark.parametrize("index", [-1, 2, 1.0, True, "0", None])
def test_a_bad_index_raises(index):
    node = (sg.variable("a") + sg.variable("b")).operation
    for find in (node.input, node.output, lambda i: sg.Symbol(sg.Output(node, i))):
        with pytest.raises(IndexError, match=r"add .* so it has no (in|out)put"):
            find(index)


def test_a_control_edge_is_no_input_but_its_node_runs():
    x, total = sg.variable("x"), sg.variable("total")
    update = sg.sgd_update(total, x, -1.0)
    with sg.control_dependencies(update):
        y = sg.identity(x)
    assert y.operation.num_inputs == 1
    assert y.operation.control_inputs == (update.operation,)
    executor = y.simple_bind(backend="numpy", x=2.0, total=1.0)
    assert (executor.forward(), executor.aux_dict["total"]) == ([2], 3)


def test_an_input_can_be_bound_later_but_only_once_and_in_no_cycle():
    x = sg.variable("x")
    node = sg.Operation("subtract", [x, None], name="late")
    doubled = sg.Symbol(node) * 2
    with pytest.raises(sg.GraphError, match=r"input 1 \(b\) of subtract 'late' .* is not bound"):
        doubled.list_arguments()
    for descendant in (sg.Symbol(node), doubled):
        with pytest.raises(sg.GraphError, match="cycle"):
            node.bind_input(1, descendant)
    with pytest.raises(sg.GraphError, match="cycle"):
        node.add_control_input(doubled.operation)
    node.bind_input(1, sg.constant(1.0))
    assert evaluate(doubled, x=4.0) == [6]
    with pytest.raises(sg.GraphError, match="already bound"):
        node.bind_input(1, x)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1.5,), np.array(1.5, "float32")),
        ((3, (2, 1)), np.array([[3], [3]])),
        (([1, 2, 3, 4], (2, 2)), np.array([[1, 2], [3, 4]])),
        (([[True], [False]],), np.array([[True], [False]])),
        (([["a", "é"], ["", "c"]],), np.array([["a", "é"], ["", "c"]], "T")),
        (([],), np.zeros(0, "float32")),
        (([[], []],), np.zeros((2, 0), "float32")),
        (([1, 2.5], None, "float64"), np.array([1, 2.5])),
        (([np.nan, -np.inf, -0.0],), np.array([np.nan, -np.inf, -0.0], "float32")),
        ((np.array([2**64 - 1], "uint64"),), np.array([2**64 - 1], "uint64")),
    ],
)
def test_constants(arguments, expected):
    symbol = sg.constant(*arguments)
    for graph in (symbol, sg.from_json(symbol.to_json())):
        np.testing.assert_array_equal(evaluate(graph)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2.0],), r"items \[0\] and \[1\] .* one type, not int64 and float32"),
        (([[1], ["a"]],), "one type, not int64 and str"),
        (([[[1, 2], [3]]],), r"items \[0, 0\] and \[0, 1\] .* one shape, not \(2,\) and \(1,\)"),
        (([1, None],), r"at \[1\], not None"),
        (([1, 2, 3], (2, 2)), "do not fill the shape"),
        ((2**63,), "too large|cannot hold"),
        ((1e60,), r"float32 cannot hold the value 1e\+60"),
        ((1.5, None, "int32"), "int32 cannot hold the value 1.5"),
        ((1j,), "expected a number"),
    ],
)
def test_bad_constants(arguments, message):
    with pytest.raises(sg.GraphError, match=message):
        sg.constant(*arguments)


def test_a_constant_is_a_copy():
    array = np.ones(2)
    symbol = sg.constant(array)
    array[:] = 5
    assert evaluate(symbol)[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_operators_follow_numpy_with_scalars_and_arrays_on_either_side(name):
    function, x = getattr(operator, name), sg.variable("x")
    values = np.array([0.5, 2, 3], "float32")
    for other in (2, 2.5, values[::-1]):
        actual = evaluate(sg.group(function(x, other), function(other, x)), x=values)
        for ours, theirs in zip(
            actual, [function(values, other), function(other, values)], strict=True
        ):
            np.testing.assert_allclose(ours, theirs, 1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("backend", ["numpy", "fused"])
def test_a_remainder_has_the_sign_of_the_divisor_and_is_zero_for_zero(dtype, backend):
    symbol = sg.variable("a", dtype=dtype) % sg.variable("b", dtype=dtype)
    executor = symbol.simple_bind(backend=backend, a=[7, -7, 7, -7, 7], b=[3, 3, -3, -3, 0])
    assert executor.forward()[0].tolist() == [1, 2, -2, -1, 0]


def test_a_symbol_has_no_truth_value():
    with pytest.raises(sg.GraphError, match="use `where` in place of `if`"):
        bool(sg.variable("x") > 0)


def test_lists_of_names():
    network = make_network()
    arguments = ["data", "fc1_weight", "fc1_bias", "bn_gamma", "bn_beta", "fc2_weight", "fc2_bias"]
    states = ["bn_moving_mean", "bn_moving_var"]
    assert network.list_arguments() == arguments
    assert network.list_auxiliary_states() == states
    assert network.list_inputs() == arguments[:5] + states + arguments[5:]
    assert (network.name, network.list_outputs()) == ("fc2", ["fc2_output"])
    internals = network.get_internals()
    assert internals.list_outputs()[2:5] == ["fc1_bias", "fc1_output", "bn_gamma"]
    assert internals["act_output"].list_arguments() == arguments[:5]


def test_selecting_outputs():
    x = sg.variable("x")
    both = sg.group(sg.split(x, 2, name="part"), x)
    assert (both.name, both.num_outputs) == (None, 3)
    assert both.list_outputs() == ["part_output0", "part_output1", "x"]
    assert both[1].heads == both[-2].heads == both["part_output1"].heads
    with pytest.raises(IndexError, match="3 output"):
        both[3]
    with pytest.raises(IndexError, match="did you mean 'part_output1'"):
        both["part_output"]
    with pytest.raises(sg.GraphError, match="3 outputs where one is needed"):
        both + 1


def test_two_variables_of_one_name_are_refused_with_both_lines():
    with pytest.raises(sg.GraphError, match=r"named 'w', from test_symbols.py:\d+ and test_sym"):
        (sg.variable("w") + sg.variable("w")).infer_shape(w=(1,))


def test_attributes_and_their_scopes():
    with sg.attr_scope(ctx_group="first", note="outer"), sg.attr_scope(note="inner"):
        layer = sg.dense(sg.variable("x"), 2, name="fc")
    assert layer.list_attr() == {"ctx_group": "first", "note": "inner"}
    assert layer.attr_dict()["fc_weight"] == layer.list_attr()
    assert sg.relu(layer).list_attr() == {}
    layer.set_attr("note", "changed")
    layer.set_attrs({"__ctx_group__": "second"}, colour="red")
    assert (layer.attr("note"), layer.attr("colour"), layer.attr("absent")) == (
        "changed",
        "red",
        None,
    )
    assert layer.attr("ctx_group") == layer.operation.group == "second"
    assert layer.attr_dict()["x"]["note"] == "inner"
    assert sg.grad(layer, "fc_bias").operation.input(0).operation.group == "second"
    with pytest.raises(sg.GraphError, match="strings"):
        layer.set_attr("rate", 0.1)


@pytest.mark.parametrize(
    "clone", [sg.Symbol.copy, copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_has_attributes_of_its_own(clone):
    network = make_network()
    other = clone(network)
    assert other.to_json() == network.to_json()
    other.get_internals()["data"].set_attr("note", "mine")
    assert network.attr_dict() == {}


def test_substituting_a_variable_composes_graphs():
    x, z = sg.variable("x"), sg.variable("z")
    square = x * x
    assert evaluate(square.substitute(x=z + 1), z=2.0) == [9]
    assert square.list_arguments() == ["x"]


def test_creation_by_name():
    x = sg.variable("x")
    layer = sg.create("dense", x, units=1, bias=[10.0], name="fc")
    assert evaluate(layer, x=[[1.0, 2.0]], fc_weight=[[3.0, 4.0]])[0].tolist() == [[21]]
    for arguments, keywords, message in [
        (["dens"], {}, "no op named 'dens'.*dense"),
        (["dense", x], {"unit": 3}, "no parameter or open input 'unit'.*units"),
        (["dense", x], {"units": "3"}, "dense: units must be an integer or None, not '3'"),
        (["reshape", x], {}, "needs the parameter 'dims'"),
        (["relu", x, x], {}, "takes 1 inputs"),
    ]:
        with pytest.raises(sg.GraphError, match=message):
            sg.create(*arguments, **keywords)


def test_text_and_graphviz():
    with sg.attr_scope(ctx_group="head"):
        y = sg.sum(sg.variable('a "b"\\'), axis=1, name="total")
    assert y.to_text(**{'a "b"\\': (None, 3)}).splitlines()[1:] == [
        "total = sum(a \"b\"\\, axis=1) -> float32[?] {'ctx_group': 'head'}",
        "return total",
    ]
    dot = y.to_dot()
    for part in ("digraph {", "subgraph cluster_0 {", r'[label="a \"b\"\\"', "n0 -> n1"):
        assert part in dot
    assert "matmul" in str(sg.variable("a", (2, 3)) @ sg.variable("b", (4, 5)))


def test_registering_an_op_is_checked():
    class NoKernel(sg.Op):
        def shape(self, x):
            return x

    class Unsavable(NoKernel):
        table: dict

        def kernel(self, x):
            return x

    for name, op_class, message in [
        ("test.no_kernel", NoKernel, "needs a `kernel`"),
        ("test.unsavable", Unsavable, "'table' .* could not be saved"),
        ("relu", Unsavable, "already registered"),
        ("a b", Unsavable, "takes a name"),
    ]:
        with pytest.raises(sg.GraphError, match=message):
            sg.register_op(name)(op_class)
    with pytest.raises(sg.GraphError, match="must be registered"):
        sg.apply(NoKernel(), 1.0)


def test_creation_by_name_takes_the_keywords_and_the_defaults_of_the_function():
    x = sg.variable("x")
    assert sg.create("conv2d", x, filters=2, kernel_size=3).infer_shape(x=(1, 1, 4, 4))[1] == [
        (1, 2, 2, 2)
    ]
    assert sg.create("reshape", x, shape=np.array([2, 3])).infer_shape(x=(6,))[1] == [(2, 3)]
    for update in (sg.create("adam_update", x, 1.0, 0.1), sg.apply("adam_update", x, 1.0, 0.1)):
        executor = update.simple_bind(backend="numpy", x=1.0)
        np.testing.assert_allclose(
            [float(executor.forward()[0]) for _ in range(3)], [0.9, 0.8, 0.7], 1e-5
        )
    assert sg.create("dropout", x, rate=0.5).list_arguments() == ["x"]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.simple_bind(x=(1,), shared_exec=3),
        lambda x: x.simple_bind(x=(1,), accumulators=3),
        lambda x: x.infer_args_map([1]),
        lambda x: pickle.dumps(x.simple_bind(x=(1,))),
        lambda x: sg.grad(x, None),
        lambda x: sg.concat(3),
        lambda x: sg.gather(x, [True]).infer_type(),
        lambda x: sg.adam_update(x, x).infer_type(x="float16"),
        lambda x: sg.run_model(3, []),
        lambda x: sg.run_model(print, [], registry={"relu": 3}),
        lambda x: sg.update_weights(None, None, 0.1),
        lambda x: sg.update_weights([], [], np.ones(2)),
    ],
)
def test_wrong_arguments_get_our_error(call):
    with pytest.raises(sg.GraphError):
        call(sg.variable("x"))
