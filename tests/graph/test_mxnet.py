"""MXNet's JSON, written here and checked against NumPy. `scripts/check-mxnet.py` asks MXNet."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stampflow import graph
from stampflow.graph import GraphError, ShapeError

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def node(op, name, *inputs, **attrs):
    entries = [[i, 0, 0] if isinstance(i, int) else i for i in inputs]
    return {"op": op, "name": name, "inputs": entries, "attrs": {k: str(attrs[k]) for k in attrs}}


def var(name, **attrs):
    return node("null", name, **attrs)


def dump(*nodes, heads=None, version=10901, **more):
    document = {
        "nodes": nodes,
        "arg_nodes": [i for i, n in enumerate(nodes) if n["op"] == "null"],
        "heads": [[len(nodes) - 1, 0, 0]] if heads is None else heads,
        "attrs": {"mxnet_version": ["int", version]} if version else {},
    }
    return json.dumps(document | more)


def read(*nodes, **keywords):
    return graph.from_json(dump(*nodes, **keywords))


def single(op, count, **attrs):
    return read(*map(var, "cabde"[:count]), node(op, "n", *range(count), **attrs))


def bind(op, arrays, attrs):
    symbol, names = single(op, len(arrays), **attrs), list("cabde"[: len(arrays)])
    assert symbol.list_inputs() == names
    return symbol.simple_bind(backend="numpy", **dict(zip(names, arrays, strict=True)))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def f32(values):
    return np.array(values, "float32")


X, A, B, P = normal(2, 3, 4), normal(3, 4), normal(3, 4), f32([[0.5, 1, 2, 3]])
INTS, IDS = np.int32([-7, -1, 0, 7]), f32([-4, 1.9, 2, 5])
IMAGE = np.arange(16, dtype="float32").reshape(1, 1, 4, 4)
WINDOW = {"kernel": (3, 3), "stride": (2, 2)}

FORWARD = [
    ("elemwise_add", [A, B], {}, A + B),
    ("_Minus", [A, B], {}, A - B),
    ("broadcast_mul", [A, P], {}, A * P),
    ("broadcast_div", [A, P], {}, A / P),
    ("broadcast_power", [P, A], {}, P**A),
    ("broadcast_mod", [f32([-7, 7, 7]), f32([3, -3, 0])], {}, f32([2, -2, 0])),
    ("_Maximum", [A, B], {}, np.maximum(A, B)),
    ("broadcast_lesser", [A, B], {}, f32(A < B)),
    ("_rminus_scalar", [A], {"scalar": 2}, 2 - A),
    ("_RDivScalar", [P], {"scalar": "1e1"}, 10 / P),
    ("_minimum_scalar", [A], {"scalar": "inf"}, A),
    ("_GreaterEqualScalar", [INTS], {"scalar": 0}, np.int32([0, 0, 1, 1])),
    ("_div_scalar", [INTS], {"scalar": 2.5}, np.int32([-3, 0, 0, 3])),
    ("_mul_scalar", [INTS], {"scalar": 0.5, "is_int": False}, INTS * 0.5),
    ("add_n", [A, B, A], {"num_args": 3}, A + B + A),
    ("add_n", [A], {"num_args": 1}, A),
    ("rsqrt", [P], {}, P**-0.5),
    ("square", [A], {}, A * A),
    ("Activation", [A], {"act_type": "softrelu"}, np.log1p(np.exp(A))),
    ("Activation", [A], {"act_type": "softsign"}, A / (1 + abs(A))),
    ("LeakyReLU", [A], {}, np.where(A > 0, A, A / 4)),
    ("LeakyReLU", [A], {"act_type": "elu", "slope": 2}, np.where(A > 0, A, 2 * np.expm1(A))),
    ("LeakyReLU", [f32([-1, 1])], {"act_type": "selu"}, f32([-1.1113307, 1.050701])),
    ("LeakyReLU", [X, A[:, 0]], {"act_type": "prelu"}, np.where(X > 0, X, X * A[:, :1])),
    ("clip", [INTS], {"a_min": -2, "a_max": 6}, np.int32([-2, -1, 0, 6])),
    ("Cast", [IDS], {"dtype": "int8"}, np.int8([-4, 1, 2, 5])),
    ("where", [f32([1, 0, 2]), A, B], {}, np.stack([A[0], B[1], A[2]])),
    ("_full", [], {"shape": "(2,)", "value": 3, "dtype": "int32"}, np.int32([3, 3])),
    ("sum", [X], {}, X.sum().reshape(1)),
    ("sum", [INTS], {"axis": 0}, np.int32([-1])),
    ("sum", [X], {"axis": "()", "exclude": True}, X.sum().reshape(1)),
    ("mean", [X], {"axis": 0, "exclude": True}, X.mean((1, 2))),
    ("mean", [X], {"axis": 1, "exclude": 1, "keepdims": 1}, X.mean((0, 2), keepdims=True)),
    ("max", [X], {"axis": "[-1, -2]", "exclude": "true"}, X.max(0)),
    ("max", [X], {"axis": "(0L, 2L)", "keepdims": True}, X.max((0, 2), keepdims=True)),
    ("dot", [A[0], B[0]], {}, f32([A[0] @ B[0]])),
    ("dot", [A, X], {"transpose_b": True}, np.tensordot(A, X, (1, 2))),
    ("dot", [X, X], {"transpose_a": True}, np.tensordot(X, X, (0, 0))),
    ("batch_dot", [X, X], {"transpose_b": True}, X @ X.mT),
    ("Reshape", [X], {"shape": (-1, 0)}, X.reshape(8, 3)),
    ("Reshape", [X], {"shape": (-1, 0), "reverse": True}, X.reshape(6, 4)),
    ("Reshape", [X], {"shape": (-3, -4, -1, 2)}, X.reshape(6, 2, 2)),
    ("Reshape", [X], {"shape": (2, -2, 1)}, X.reshape(2, 3, 4, 1)),
    ("Reshape", [X], {"shape": (), "target_shape": (9, 0), "keep_highest": 1}, X.reshape(2, 12)),
    ("Flatten", [X], {}, X.reshape(2, 12)),
    ("expand_dims", [A], {"axis": -1}, A[..., None]),
    ("squeeze", [X[:1, :, :1]], {}, X[0, :, 0]),
    ("squeeze", [A[0, :1]], {"axis": 0}, A[0, :1]),
    ("transpose", [X], {"axes": ()}, X.T),
    ("broadcast_to", [A[:, :1]], {"shape": (0, 2)}, A[:, [0, 0]]),
    ("slice", [X], {"begin": (1, None), "end": (9, 0), "step": (None, -1)}, X[1:, :0:-1]),
    ("slice_axis", [X], {"axis": -1, "begin": -3, "end": None}, X[..., -3:]),
    ("Concat", [A, B], {"num_args": 2}, np.hstack([A, B])),
    ("stack", [A, B], {"num_args": 2, "axis": -1}, np.stack([A, B], -1)),
    ("take", [A, IDS], {}, A[[0, 1, 2, 2]]),
    ("take", [A, IDS], {"axis": 1, "mode": "wrap"}, A[:, [0, 1, 2, 1]]),
    ("one_hot", [IDS], {"depth": 2, "off_value": -1}, f32([[-1, -1], [-1, 1], [-1, -1], [-1, -1]])),
    ("Embedding", [IDS, A], {"input_dim": 3, "output_dim": 4}, A[[0, 1, 2, 2]]),
    ("FullyConnected", [X[:, :1], A, B[:, 0]], {"num_hidden": 3}, X[:, 0] @ A.T + B[:, 0]),
    ("FullyConnected", [X, A], {"num_hidden": 3, "no_bias": 1, "flatten": 0}, X @ A.T),
    ("Dropout", [A], {"p": 0.5, "axes": ()}, A),
    ("LayerNorm", [f32([[0, 2]]), f32([2, 4]), f32([1, 1])], {"eps": 3}, f32([[0, 3]])),
    (
        "Convolution",
        [IMAGE, np.ones((1, 1, 2, 2), "float32")],
        {"kernel": (2, 2), "dilate": (3, 2), "num_filter": 1, "no_bias": True, "stride": ()},
        f32([[[[28, 32]]]]),
    ),
    ("Pooling", [IMAGE], {"kernel": (3, 3)}, IMAGE[..., 2:, 2:]),
    ("Pooling", [IMAGE], WINDOW, f32([[[[10]]]])),
    (
        "Pooling",
        [IMAGE],
        {**WINDOW, "pool_type": "avg", "pooling_convention": "full"},
        f32([[[[5, 6.5], [11, 12.5]]]]),
    ),
    ("Pooling", [IMAGE], {"global_pool": True}, f32([[[[15]]]])),
    ("Pooling", [IMAGE], {**WINDOW, "global_pool": True, "pool_type": "avg"}, f32([[[[7.5]]]])),
    ("softmax", [X], {"axis": 1, "temperature": 2}, softmax(X / 2, 1)),
    ("log_softmax", [X], {"temperature": None}, np.log(softmax(X))),
    ("SoftmaxActivation", [X], {"mode": "channel"}, softmax(X, 1)),
    ("SoftmaxOutput", [X, X[..., 0]], {}, softmax(X.reshape(2, 12)).reshape(X.shape)),
    ("LogisticRegressionOutput", [A, B], {}, 1 / (1 + np.exp(-A))),
    ("softmax_cross_entropy", [f32([[0, 0], [0, 99]]), f32([1, 0])], {}, f32([math.log(2e8)])),
]


@pytest.mark.parametrize(
    ("op", "arrays", "attrs", "expected"), FORWARD, ids=[c[0] for c in FORWARD]
)
def test_outputs(op, arrays, attrs, expected):
    executor = bind(op, arrays, attrs)
    assert executor.symbol.list_outputs() == ["n_output"]
    assert_allclose(executor.forward()[0], expected, rtol=1e-5, atol=1e-6, strict=True)
    saved = executor.symbol.to_json()
    assert graph.from_json(saved).to_json() == saved


TIES, LABELS = f32([[1, 3, 3]]), f32([3, 0, 1])
SLOPE = softmax(A) - np.eye(4)[[3, 0, 1]]
PIXELS = f32([[0, 1, 2, 2], [1, 1, 0, 2]])
PIXEL_SLOPE = softmax(X, 1) - np.eye(3)[PIXELS.astype(int)].mT
IGNORING = {"use_ignore": True, "ignore_label": 0, "normalization": "valid"}

# The gradient that reaches the output is 5 everywhere, which a loss head ignores.
BACKWARD = [
    ("max", [TIES], {}, [[0, 5, 5]]),
    ("_maximum_scalar", [TIES], {"scalar": 3}, [[0, 5, 5]]),
    ("Pooling", [TIES[None, None]], {"global_pool": True}, [[[[0, 5, 0]]]]),
    ("BlockGrad", [TIES], {}, [[0, 0, 0]]),
    ("SoftmaxOutput", [A, LABELS], {"grad_scale": 2}, 2 * SLOPE),
    ("SoftmaxOutput", [A, LABELS], {"normalization": "batch"}, SLOPE / 3),
    ("SoftmaxOutput", [A, LABELS], IGNORING, SLOPE * [[0.5], [0], [0.5]]),
    ("SoftmaxOutput", [A, LABELS], {"smooth_alpha": 0.3}, SLOPE + 0.4 * (SLOPE < 0) - 0.1),
    ("SoftmaxOutput", [A, B], {"normalization": "batch"}, softmax(A) - B),
    ("SoftmaxOutput", [A[None], LABELS[None]], {"preserve_shape": True}, SLOPE[None]),
    ("SoftmaxOutput", [X, PIXELS], {"multi_output": True}, PIXEL_SLOPE / 4),
    ("LinearRegressionOutput", [A, B], {"grad_scale": 2}, (A - B) / 2),
    ("LinearRegressionOutput", [A[:, :1], B[:, 0]], {}, (A - B)[:, :1]),
    ("LogisticRegressionOutput", [A, B], {}, (1 / (1 + np.exp(-A)) - B) / 4),
    ("MAERegressionOutput", [A, B], {}, np.sign(A - B) / 4),
    ("MakeLoss", [A], {"grad_scale": 6, "normalization": "batch"}, np.full((3, 4), 2)),
    ("MakeLoss", [TIES], {"normalization": "valid", "valid_thresh": 1}, [[0.5] * 3]),
    ("make_loss", [TIES], {}, [[1, 1, 1]]),
]


@pytest.mark.parametrize(
    ("op", "arrays", "attrs", "expected"), BACKWARD, ids=[c[0] for c in BACKWARD]
)
def test_gradients(op, arrays, attrs, expected):
    executor = bind(op, arrays, attrs)
    executor.backward(np.full_like(executor.forward(True)[0], 5))
    assert_allclose(executor.grad_dict["c"], expected, atol=1e-6)


@pytest.mark.parametrize("blocker", ["BlockGrad", "zeros_like"])
@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (node("MakeLoss", "loss", 0, grad_scale=3), np.full((3, 4), 3)),
        (node("SoftmaxOutput", "loss", 0, 1), softmax(A) - B),
        (node("LinearRegressionOutput", "loss", 0, 1), (A - B) / 4),
    ],
)
def test_a_loss_head_that_no_gradient_reaches_sends_its_own(head, expected, blocker):
    symbol = read(var("x"), var("label"), head, node(blocker, "seen", 2))
    arrays = {name: {"x": A, "label": B}[name] for name in symbol.list_arguments()}
    for copy in (symbol, graph.from_json(symbol.to_json())):
        executor = copy.simple_bind({"x": "write"}, backend="numpy", **arrays)
        executor.forward(True)
        executor.backward()
        assert_allclose(executor.grad_dict["x"], expected, atol=1e-6)


def test_too_few_labels_fail_only_the_backward_pass():
    executor = bind("SoftmaxOutput", [A, LABELS[:2]], {})
    executor.forward(True)
    with pytest.raises(ShapeError, match="needs 3 labels"):
        executor.backward()


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_batch_norm(fixed, frozen):
    gamma, beta, mean, variance = B[0], B[1], B[2], P[0]
    attrs = {"use_global_stats": frozen} | ({} if fixed else {"fix_gamma": False})
    executor = bind("BatchNorm", [A, gamma, beta, mean, variance], attrs)
    centre, spread = (mean, variance) if frozen else (A.mean(0), A.var(0))
    normalized = (A - centre) / np.sqrt(spread + 1e-3)
    assert_allclose(executor.forward(True)[0], normalized * (fixed or gamma) + beta, atol=1e-5)
    assert list(executor.aux_dict) == ["d", "e"]
    assert_allclose(executor.aux_dict["e"], 0.9 * variance + 0.1 * spread, rtol=1e-6)
    executor.backward(B)
    assert_allclose(executor.grad_dict["a"], (B * normalized).sum(0) * (not fixed), atol=1e-5)


def test_dropout_in_mode_always_drops_in_inference():
    (y,) = bind("Dropout", [np.ones(200, "float32")], {"p": 0.75, "mode": "always"}).forward()
    assert set(y) == {0, 4}


@pytest.mark.parametrize("squeezes", [False, True])
def test_split_has_numbered_outputs(squeezes):
    split = node("SliceChannel", "s", 0, num_outputs=3, squeeze_axis=squeezes)
    symbol = read(var("x"), split, heads=[[1, 2, 0], [0, 0, 0], [1, 0, 0]])
    assert symbol.list_outputs() == ["s_output2", "x", "s_output0"]
    last = symbol.simple_bind(backend="numpy", x=X).forward()[0]
    assert_allclose(last, X[:, 2] if squeezes else X[:, 2:], strict=True)


def test_shapes_are_inferred_in_both_directions():
    symbol = read(
        var("a", __shape__=(0, 10), __dtype__=1),
        node("_mul_scalar", "twice", 0, scalar=2),
        var("b", __shape__=(12, -1)),
        node("elemwise_add", "total", 1, 2),
    )
    assert symbol.infer_shape() == ([(12, 10), (12, 10)], [(12, 10)], [])
    assert symbol.infer_type()[0] == [np.float64, np.float64]
    with pytest.raises(ShapeError, match=r"'n' \(the JSON, node 2\)"):
        single("elemwise_add", 2).infer_shape(c=(3, 1), a=(3, 4))


def test_coded_reshape_with_unknown_and_wrong_sizes():
    symbol = single("Reshape", 1, shape=(0, -4, 2, -1, -1))
    assert symbol.infer_shape(c=(None, 6, 5))[1] == [(None, 2, 3, None)]
    for shape in [(4, 7, 5), (4,)]:
        with pytest.raises(ShapeError):
            symbol.infer_shape(c=shape)
    with pytest.raises(ShapeError, match="cannot be made"):
        single("Reshape", 1, shape=(-3,)).infer_shape(c=(2, 3, 4))


def old(op, name, *inputs, attr=None, **param):
    entries = [[i, 0] for i in inputs]
    record = {"op": op, "name": name, "inputs": entries, "param": param, "backward_source_id": -1}
    return record | ({"attr": attr} if attr else {})


LEGACY = [
    old("null", "data", attr={"ctx_group": "first"}),
    old("null", "fc_weight"),
    old("null", "fc_bias"),
    old(
        "FullyConnected",
        "fc",
        *range(3),
        num_hidden="9",
        no_bias="False",
        attr={"num_hidden": "3", "weight_lr_mult": "0.5", "wd_mult": "0", "owner": "me"},
    ),
    old("null", "bn_gamma"),
    old("null", "bn_beta"),
    old("BatchNorm", "bn", 3, 4, 5, eps="0.001", momentum="0.9"),
    old("_PlusScalar", "", 6, scalar="1"),
    old("null", "softmax_label"),
    old("Softmax", "softmax", 7, 8, grad_scale="1", multi_output="False"),
]


def test_a_legacy_file(tmp_path):
    (tmp_path / "net-symbol.json").write_text(dump(*LEGACY, heads=[[9, 0]], version=None))
    with graph.attr_scope(ctx_group="outer"):
        symbol = graph.load(tmp_path / "net-symbol.json")
    arguments = ["data", "fc_weight", "fc_bias", "bn_gamma", "bn_beta", "softmax_label"]
    assert symbol.list_arguments() == arguments
    assert symbol.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    shapes = [(5, 4), (3, 4), (3,), (3,), (3,), (5,)]
    assert symbol.infer_shape(data=(5, 4)) == (shapes, [(5, 3)], [(3,), (3,)])
    assert symbol.attr_dict() == {
        "data": {"__ctx_group__": "first"},
        "fc_weight": {"__lr_mult__": "0.5"},
        "fc": {"__wd_mult__": "0", "owner": "me"},
    }
    assert symbol.get_internals()["bn_output"].list_arguments() == arguments[:-1]
    (y,) = symbol.simple_bind(backend="numpy", data=B, fc_weight=A).forward()
    assert_allclose(y, softmax(B @ A.T / math.sqrt(1.001)), rtol=1e-5)


def test_only_old_files_may_omit_states():
    with pytest.raises(GraphError, match="BatchNorm 'bn'.*takes 5 inputs"):
        read(*LEGACY, version=904)


def test_control_dependencies_are_kept():
    last = node("relu", "last", 0) | {"control_deps": [1]}
    (earlier,) = read(var("x"), node("exp", "first", 0), last).operation.control_inputs
    assert earlier.name == "first"


def test_a_long_chain_needs_no_recursion():
    symbol = read(var("x"), *(node("relu", f"r{i}", i) for i in range(5000)))
    assert symbol.infer_shape(x=(2,))[1] == [(2,)]


def test_text_from_a_file_is_never_code(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    for op, key in [("_plus_scalar", "scalar"), ("Reshape", "shape"), ("Cast", "dtype")]:
        with pytest.raises(GraphError, match=f"attribute {key}"):
            single(op, 1, **{key: code})
    name = f'"""; {code} # {{0}}'
    symbol = read(var(name), node("_plus_scalar", name, 0, scalar=1, __note__=code))
    assert_allclose(symbol.simple_bind("null", **{name: A}).forward()[0], A + 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("op", "count", "attrs", "key"),
    [
        ("relu", 1, {"leak": 1}, "leak"),
        ("Activation", 1, {"act_type": "mish"}, "act_type"),
        ("LeakyReLU", 1, {"act_type": "rrelu"}, "act_type"),
        ("Cast", 1, {"dtype": "bfloat16"}, "dtype"),
        ("sum", 1, {"axis": (0, -1), "exclude": True}, "axis"),
        ("sum", 1, {"axis": 10**15, "exclude": True}, "axis"),
        ("sum", 1, {"keepdims": "maybe"}, "keepdims"),
        ("slice_axis", 1, {"axis": 0, "begin": 0, "end": 0}, "end"),
        ("reshape_like", 2, {"lhs_begin": 1}, "lhs_begin"),
        ("_zeros", 0, {"shape": (0, 8)}, "shape"),
        ("softmax", 2, {"use_length": True}, "use_length"),
        ("Dropout", 1, {"axes": (1,)}, "axes"),
        ("BatchNorm", 5, {"output_mean_var": True}, "output_mean_var"),
        ("FullyConnected", 3, {}, "num_hidden"),
        ("Convolution", 3, {"kernel": (3,), "num_filter": 1}, "kernel"),
        ("Convolution", 3, {"kernel": (3, 3), "num_filter": 1, "layout": "NHWC"}, "layout"),
        ("Pooling", 1, {"kernel": (2, 2), "pool_type": "lp"}, "pool_type"),
        ("Pooling", 1, {"kernel": (1,), "global_pool": True}, "kernel"),
        ("Pooling", 1, {**WINDOW, "pad": (2, 2), "pooling_convention": "full"}, "pooling_conv"),
        ("SoftmaxOutput", 2, {"out_grad": True}, "out_grad"),
    ],
)
def test_an_attribute_is_refused_by_op_node_and_name(op, count, attrs, key):
    with pytest.raises(GraphError, match=rf"^{op} 'n' \(the JSON, .*attribute {key}"):
        single(op, count, **attrs)


RELU = [var("x"), node("relu", "r", 0)]
BROKEN = [
    (dump(var("x"), node("LRN", "a", 0), node("RNN", "b", 1)), "'LRN' .node 'a'., 'RNN'"),
    (dump(node("relu", "a", 1), node("relu", "b", 0)), "node 0: .*cycle"),
    (dump(node("relu", "a", 0)), "cycle"),
    (dump(var("x"), node("relu", "r", 7)), "node 1: a dangling input"),
    (dump(var("x"), node("relu", "r", -1)), "dangling"),
    (dump(var("x"), node("relu", "r", [0, 1])), "relu 'r'.*has no output 1"),
    (dump(var("x"), node("relu", "r", [0, -1])), "has no output -1"),
    (dump(var("x"), node("relu", "r", [0])), "an entry is"),
    (dump(var("x"), node("relu", "r", 0, 0)), "takes 1 inputs"),
    (dump(var("x"), node("Concat", "c", 0, num_args=2)), "num_args is 2"),
    (dump(var("x"), node("Reshape", "r", 0, shape=(-4, 2))), "not valid"),
    (dump(var("x", __dtype__=12)), "variable 'x'.*__dtype__"),
    (dump(var("x\n")), "printable"),
    (dump(var("x") | {"attrs": {"a": 1}}), "must be a string"),
    (dump(*RELU, heads=[[1, 1, 0]]), "heads: .*has no output 1"),
    (dump(*RELU, heads=[[2, 0, 0]]), "heads: a dangling"),
    (dump(*RELU, heads=[]), "heads: there are none"),
    (dump(*RELU, version=20000), "MXNet 2.0 .*newer"),
    (dump(*RELU, attrs={"is_np_shape": ["int", 1]}), "NumPy mode"),
    (dump(*RELU)[:-20], "truncated"),
]


@pytest.mark.parametrize(("text", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_gets_a_clear_error(text, message):
    with pytest.raises(GraphError, match=message):
        graph.from_json(text)


def test_any_wrong_value_in_the_document_is_a_graph_error():
    def list_places(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from list_places(value[key])

    document = json.loads(dump(*LEGACY[:4]))
    n_refused = 0
    for holder, key in list(list_places(document)):
        original = holder[key]
        for holder[key] in (None, True, -1, 1.5, "", "x", [], [[]], {}):
            try:
                graph.from_json(json.dumps(document))
            except GraphError:
                n_refused += 1
        holder[key] = original
    assert n_refused > 200


def test_a_custom_op_must_be_registered(monkeypatch):
    monkeypatch.setattr(graph.ir.op, "_REGISTRY", dict(graph.ir.op._REGISTRY))
    with pytest.raises(GraphError, match="Custom 'n'.*custom op 'scaled' is not registered"):
        single("Custom", 1, op_type="scaled")
    with pytest.raises(GraphError, match=r"register_op\('custom.softmax'\)"):
        single("Custom", 1, op_type="softmax")

    @graph.register_op("scaled")
    class Scaled(graph.Op):
        factor: float
        tag: str = ""

        def shape(self, x):
            return x

        def kernel(self, x):
            return x * self.factor

    executor = bind("Custom", [A], {"op_type": "scaled", "factor": 2, "tag": 7})
    assert executor.symbol.operation.op == Scaled(2.0, "7")
    assert_allclose(executor.forward()[0], 2 * A)
    with pytest.raises(GraphError, match="attribute offset"):
        single("Custom", 1, op_type="scaled", factor=2, offset=1)
