"""The float32 kernels of transformers and convolutions, against NumPy's in float64."""

import numpy as np
import pytest

import stampflow.graph as sg

rng = np.random.default_rng(0)


def compare(build, tolerance=2e-5, **arrays):
    """Return the compiled output, once it and its gradients are seen to match, on any threads."""
    results = []
    for dtype, backend, threads in [("f8", "numpy", 1), ("f4", "fused", 2), ("f4", "fused", 1)]:
        values = {n: a.astype(dtype) if a.dtype.kind == "f" else a for n, a in arrays.items()}
        symbol = build(**{name: sg.variable(name, None, a.dtype) for name, a in values.items()})
        executor = symbol.simple_bind(backend=backend, threads=threads, **values)
        (output,) = executor.forward(True)
        executor.backward(np.random.default_rng(1).normal(size=output.shape))
        results.append([output, *executor.grad_dict.values()])
    for expected, shared, alone in zip(*results, strict=True):
        np.testing.assert_allclose(alone, expected, tolerance, tolerance)
        np.testing.assert_array_equal(shared, alone)
    return results[-1][0]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_several_blocks_with_dropout_and_rows_that_see_nothing(causal):
    q, k, v = (rng.normal(size=(2, 3, n, width)) for n, width in [(101, 9), (70, 9), (70, 20)])
    mask = rng.random((2, 1, 101, 70)) < 0.7
    mask[0, 0, 50] = False

    def attend(q, k, v, mask):
        return sg.attention(q, k, v, mask, causal=causal, dropout=0.2)

    assert not compare(attend, q=q, k=k, v=v, mask=mask)[0, :, 50].any()


def test_attention_is_a_softmax_of_products_and_holds_no_matrix_of_scores():
    q, k, v = rng.normal(size=(3, 2000, 4)).astype("f4")
    executor = sg.attention(*map(sg.variable, "qkv")).simple_bind(q=q, k=k, v=v)
    powers = np.exp(q @ k.T / 2)
    expected = powers / powers.sum(1, keepdims=True) @ v
    np.testing.assert_allclose(executor.forward()[0], expected, atol=1e-5)
    executor.backward()
    assert executor._last.memory.arena_bytes < powers.nbytes / 100


def test_softmax_cross_entropy_and_layer_norm_of_long_rows():
    x, labels = 5 * rng.normal(size=(6, 83)), np.array([0, 82, -100, 5, 7, 7])
    masked = np.where(np.arange(83) == 9, -np.inf, x)
    compare(sg.softmax, x=masked)
    losses = compare(lambda x, y: sg.softmax_cross_entropy(x, y, ignore_index=-100), x=x, y=labels)
    assert (losses > 0).tolist() == [True, True, False, True, True, True]
    shifted = (x + 3000).astype("f4").astype("f8")
    compare(sg.layer_norm, x=shifted, gamma=rng.normal(size=83), beta=rng.normal(size=83))
    with pytest.raises(sg.GraphError, match="the label at .2. is -100"):
        compare(sg.softmax_cross_entropy, logits=x, labels=labels)


@pytest.mark.parametrize("function", [sg.gelu, sg.silu, sg.sin, sg.cos])
def test_activations_over_their_whole_range(function):
    x = np.concatenate([np.linspace(-20, 20, 4001), [-1e4, 1e4]]).astype("f4").astype("f8")
    compare(function, 1e-6, x=x)


def test_large_rearrangements_are_loops_that_move_the_same_elements():
    def rearrange(x):
        parts = sg.split(sg.transpose(x, (0, 2, 1, 3)), 2, 3)
        return sg.pad(sg.slice(sg.concat([parts[1], parts[0]], 3), step=-1), [(1, 2), (0, 3)], 7.0)

    compare(rearrange, x=rng.normal(size=(4, 30, 20, 32)))


@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 48, 13, 10), 1), ((8, 48, 7, 7), 1), ((9, 56, 7, 9), 56)]
)
def test_convolutions_by_tiles_and_depthwise(shape, groups):
    def convolve(x, w):
        return sg.conv2d(x, weight=w, use_bias=False, padding=1, groups=groups)

    w = rng.normal(size=(56, shape[1] // groups, 3, 3)) / 20
    compare(convolve, 3e-5, x=rng.normal(size=shape) / 20, w=w)


def test_plain_sgd_on_an_embedding_makes_nothing_of_the_table_s_size():
    table, ids = sg.variable("table", (10_000, 4)), np.array([[7, 3], [7, 9000]])
    loss = sg.sum(sg.embedding(sg.variable("ids", dtype="int64"), weight=table) ** 2)
    with sg.control_dependencies(sg.sgd_update(table, sg.grad(loss, table), 0.1)):
        step = sg.identity(loss)
    dense, sparse = (step.simple_bind("null", backend=b, ids=ids) for b in ("numpy", "fused"))
    first = sparse.aux_dict["table"] = dense.aux_dict["table"] = rng.normal(size=(10_000, 4))
    np.testing.assert_allclose(sparse.forward(True), dense.forward(True), 1e-6)
    np.testing.assert_array_equal(sparse.aux_dict["table"], dense.aux_dict["table"])
    np.testing.assert_allclose(sparse.aux_dict["table"][7], 0.6 * first[7], 1e-5)
    assert sparse._last.memory.arena_bytes < 1000


def test_a_bag_pools_only_the_ids_of_its_mask():
    table, ids = rng.normal(size=(5, 3)), np.array([[1, 2, -1], [-1, -1, -1]])
    for mode in "sum", "mean", "max":
        bags = sg.embedding_bag(ids, mode=mode, mask=ids >= 0, weight=table)
        expected = [getattr(np, mode)(table[1:3], 0), np.zeros(3)]
        np.testing.assert_allclose(bags.simple_bind("null", backend="numpy").forward()[0], expected)


def test_a_custom_op_can_have_the_name_of_a_newer_function():
    assert "silu" not in sg.list_ops()
    assert sg.create("silu", sg.arange(3.0)).operation.op.name == "sf.silu"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "fused"])
def test_adam_on_the_rows_of_a_batch_is_pytorch_s_sparse_adam(backend):
    torch = pytest.importorskip("torch")
    twin = torch.nn.Embedding(5000, 4, sparse=True)
    table, ids = sg.variable("table", (5000, 4)), sg.variable("ids", (2, 3), "int64")
    gradient = sg.grad(sg.sum(sg.embedding(ids, weight=table) ** 2), table)
    with sg.control_dependencies(sg.adam_update(table, gradient, 0.1, ids=ids)):
        step = sg.identity(False)
    executor = step.simple_bind(
        backend=backend, grad_req="null", table=twin.weight.detach().numpy().copy()
    )
    optimizer = torch.optim.SparseAdam(twin.parameters(), 0.1)
    for batch in np.random.default_rng(0).integers(0, 8, (5, 2, 3)):
        executor.forward(ids=batch)
        optimizer.zero_grad()
        twin(torch.tensor(batch)).square().sum().backward()
        optimizer.step()
    np.testing.assert_allclose(executor.aux_dict["table"], twin.weight.detach(), atol=1e-5)
    assert executor._last.memory.arena_bytes < 2000
