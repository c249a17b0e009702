"""What the layers and functions compute, against loops, SciPy and known values."""

import numpy as np
import pytest
import scipy.signal
import scipy.special

import stampflow.graph as sg

both_backends = pytest.mark.parametrize("backend", ["numpy", "fused"])


def run(symbol, backend, is_train=False, **values):
    return symbol.simple_bind("null", backend=backend, **values).forward(is_train)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


@both_backends
def test_convolution_is_a_correlation(backend):
    x, weight, bias = normal(3, 4, 9, 8), normal(6, 2, 3, 2), normal(6)
    steps = {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2}
    (actual,) = run(sg.conv2d(sg.variable("x"), weight=weight, bias=bias, **steps), backend, x=x)
    padded, spread = np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)]), np.zeros((6, 2, 5, 2))
    spread[:, :, ::2] = weight
    for image, k in np.ndindex(3, 6):
        full = scipy.signal.correlate(padded[image, k // 3 * 2 :][:2], spread[k], "valid")[0]
        np.testing.assert_allclose(actual[image, k], full[::2, ::3] + bias[k], atol=1e-5)


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (5, 2)])
def test_a_convolution_that_keeps_the_width_has_the_same_gradients_compiled(size, dilation):
    padding = size // 2 * dilation
    symbol = sg.conv2d(sg.variable("x"), 4, size, padding=padding, dilation=dilation)
    results = []
    for backend in ("numpy", "fused"):
        executor = symbol.simple_bind(backend=backend, x=normal(19, 3, 6, 4))
        outputs = executor.forward()
        executor.backward(normal(19, 4, 6, 4))
        results.append([*outputs, *executor.grad_dict.values()])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


@both_backends
def test_pooling_with_padding_and_a_short_last_window(backend):
    x, image = sg.variable("x"), normal(2, 3, 6, 5)
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
    pools = sg.max_pool(x, **window), sg.avg_pool(x, **window, count_include_pad=False)
    top, mean = run(sg.group(pools), backend, x=image)
    assert top.shape == (2, 3, 4, 3)
    for i, j in np.ndindex(4, 3):
        pixels = image[..., max(2 * i - 1, 0) : 2 * i + 2, max(2 * j - 1, 0) : 2 * j + 2]
        np.testing.assert_equal(top[..., i, j], pixels.max((2, 3)))
        np.testing.assert_allclose(mean[..., i, j], pixels.mean((2, 3)), atol=1e-6)


@both_backends
def test_batch_norm_moves_its_statistics_in_training_and_uses_them_otherwise(backend):
    x = normal(8, 3, 2) * 3 + 5
    executor = sg.batch_norm(sg.variable("x"), name="bn").simple_bind("null", backend=backend, x=x)
    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    np.testing.assert_allclose(executor.forward(True)[0], (x - mean) / variance**0.5, atol=1e-4)
    mean, variance = 0.1 * mean, 0.9 + 0.1 * variance
    np.testing.assert_allclose(executor.forward()[0], (x - mean) / variance**0.5, atol=1e-4)
    np.testing.assert_allclose(executor.aux_dict["bn_moving_var"], variance.ravel(), 1e-5)


@both_backends
def test_dropout_keeps_the_mean_and_its_gradient_has_its_mask(backend):
    symbol = sg.dropout(sg.variable("x"), 0.25)
    executor = symbol.simple_bind(backend=backend, x=np.ones(20_000))
    assert (executor.forward()[0] == 1).all()
    first = executor.forward(True)[0].copy()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    executor.backward()
    assert np.array_equal(executor.grad_dict["x"], first)
    assert not np.array_equal(executor.forward(True)[0], first)
    assert np.array_equal(run(symbol, "numpy", True, x=np.ones(20_000))[0], first)


@both_backends
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_accurate_over_the_whole_range(backend, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(1e-30, 1e30, 3001), np.linspace(0, 120, 4001)
    edges = [limits.smallest_subnormal, limits.tiny, limits.max, np.inf, np.nan, 1, 709.7, 88.7]
    values = np.concatenate([*sizes, edges]).astype(dtype)
    values = np.concatenate([values, -values])
    peers = {
        "exp": np.exp,
        "log": np.log,
        "log1p": np.log1p,
        "tanh": np.tanh,
        "sigmoid": scipy.special.expit,
        "softplus": lambda x: np.logaddexp(x, 0),
        "normal_cdf": scipy.special.ndtr,
    }
    x = sg.variable("x", dtype=dtype)
    results = run(sg.group([sg.create(name, x) for name in peers]), backend, x=values)
    for (name, peer), actual in zip(peers.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = peer(values.astype("float64")).astype(dtype)
        tolerance = 1e-12 if dtype == "float64" else 5 * limits.eps
        np.testing.assert_allclose(actual, expected, tolerance, limits.tiny, err_msg=name)


@both_backends
def test_the_cross_entropies_cannot_overflow(backend):
    x = sg.variable("x")
    losses = sg.softmax_cross_entropy(x, [0, 0]), sg.sigmoid_cross_entropy(x, np.eye(2, 3) > 0)
    logits = [[-1e4, 1e4, 0], [1e4, -1e4, -1e4]]
    executor = sg.group(losses).simple_bind(backend=backend, x=logits)
    hard, binary = executor.forward()
    assert hard.tolist() == [2e4, 0]
    np.testing.assert_allclose(binary, [[1e4, 1e4, np.log(2)], [1e4, 1e4, 0]], 1e-6)
    executor.backward()
    assert executor.grad_dict["x"].tolist() == [[-2, 2, 0.5], [1, -1, 0]]


@both_backends
def test_masked_logits_and_nan(backend):
    x = sg.variable("x")
    values = np.array([[0, -np.inf, 1], [np.nan, 0, 1]], "float32")
    functions = sg.softmax(x), sg.logsumexp(x, 1), sg.max(x, 1), sg.relu(x), sg.maximum(0, x)
    peers = scipy.special.softmax(values, 1), scipy.special.logsumexp(values, 1), values.max(1)
    for actual, expected in zip(
        run(sg.group(functions), backend, x=values),
        [*peers, np.maximum(values, 0), np.maximum(values, 0)],
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, 1e-6)


@both_backends
def test_bilinear_and_layer_norm(backend):
    x, y, weight, bias = normal(5, 2), normal(5, 3), normal(4, 2, 3), normal(1, 4)
    symbol = sg.layer_norm(sg.bilinear(sg.variable("x"), y, weight, bias))
    forms = np.array([[x[b] @ w @ y[b] for w in weight] for b in range(5)]) + bias
    expected = (forms - forms.mean(1, keepdims=True)) / forms.std(1, keepdims=True)
    np.testing.assert_allclose(run(symbol, backend, x=x)[0], expected, atol=1e-4)


def test_long_reductions_keep_their_precision():
    x, values = sg.variable("x"), normal(3, 40_000, 5) + 1000
    axes = [None, 1, (1, 2), (0, 2), 0]
    symbol = sg.group([f(x, axis) for axis in axes for f in (sg.sum, sg.max)])
    expected = [f(values.astype("float64"), axis) for axis in axes for f in (np.sum, np.max)]
    for actual, true in zip(run(symbol, "fused", x=values), expected, strict=True):
        np.testing.assert_allclose(actual, true, 2e-7)


@both_backends
@pytest.mark.parametrize("bad", [3, -1, 0.5, np.nan])
def test_an_id_out_of_range_is_named(backend, bad):
    symbol = sg.embedding(sg.variable("ids"), 3, 2, name="table")
    with pytest.raises(sg.GraphError, match=r"'table' .* at \[1\] is .* from 0 to 2"):
        run(symbol, backend, ids=[0, bad])


def test_a_float_that_an_integer_cannot_hold_is_not_cast():
    with pytest.raises(sg.GraphError, match="int32 cannot hold the value nan"):
        run(sg.cast(sg.variable("x"), "int32"), "fused", x=[1.5, np.nan])


@pytest.mark.parametrize("layer", [sg.batch_norm, sg.layer_norm, sg.softmax, sg.logsumexp])
def test_float16_does_not_overflow_in_long_sums(layer):
    values, results = normal(1, 1, 70_000).astype("float16") / 64, []
    values *= 1 if layer in (sg.softmax, sg.logsumexp) else 16_000
    for dtype in ("float16", "float32"):
        executor = layer(sg.variable("x", dtype=dtype)).simple_bind(backend="numpy", x=values)
        (output,) = executor.forward(True)
        executor.backward(1000 * normal(*output.shape) if output.ndim else 1000.0)
        results.append([output, executor.grad_dict["x"]])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 2e-3, 1e-6)


@both_backends
def test_with_ceil_mode_the_only_window_may_be_short(backend):
    symbol = sg.max_pool(sg.variable("x"), 3, 2, ceil_mode=True)
    assert run(symbol, backend, x=[[[[1, 4], [3, 2]]]])[0].tolist() == [[[[4]]]]


@pytest.mark.parametrize("axis", [None, 0, 2, (0, 2)])
def test_a_compiled_mean_does_not_overflow_with_its_sum(axis):
    x = np.random.default_rng(0).uniform(2e38, 3e38, (5, 3, 70)).astype(np.float32)
    (found,) = sg.mean(sg.variable("x"), axis).simple_bind("null", x=x).forward()
    np.testing.assert_allclose(found, x.mean(axis, np.float64), rtol=1e-6)
