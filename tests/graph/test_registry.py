"""Every registered op, against its own kernel and against finite differences."""

import numpy as np
import pytest

import stampflow.graph as sg
from graph_cases import CASES, check_gradients, list_floats, make_accumulators, real, run, weigh
from stampflow.graph.ir.op import as_tuple, find_op

#: They declare that they have no gradient, and finite differences would disagree.
WITHOUT_GRADIENT = {
    "accumulator_add",
    "accumulator_deserialize",
    "adadelta_update",
    "adam_update",
    "adamax_update",
    "auc",
    "make_summary",
    "momentum_update",
    "next_power",
    "sf.from_tiles",
    "sf.to_tiles",
    "sf.put_rows",
    "sf.sum_by_id",
    "sgd_update",
    "sparse_adam_update",
    "stop_gradient",
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
}
#: Their gradients are not their derivatives. The tests of the importer check those.
MXNET_HEADS = {"mxnet.make_loss", "mxnet.regression_output", "mxnet.softmax_output"}
MXNET_HEADS |= {"mxnet.softmax_output_slope"}
SIZED_BY_VALUES = {"accumulator_flush", "accumulator_serialize", "make_summary"}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.op.name for case in cases])


def test_every_op_has_a_case():
    ours = {name for name in sg.list_ops() if find_op(name).__module__.startswith("stampflow.")}
    assert ours - {"variable"} == {case.op.name for case in CASES}  # Every case has variables.


@each([case for case in CASES if case.op.name != "random_key"])
def test_the_shape_rule_describes_the_kernel(case):
    symbol, values = case.build()
    op, arrays = case.op.in_mode(True), list(values.values())
    dtypes = op.operand_dtypes(*(source.type for source in map(sg.Symbol, symbol.operation.inputs)))
    arrays = [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    results = as_tuple(op.kernel(*[make_accumulators()] * op.uses_accumulators, *arrays))
    assert len(results) == len(symbol) + len(op.states)
    true_shapes = [np.shape(result) for result in results[: len(symbol)]]
    shapes = {name: value.shape for name, value in values.items()}
    depends_on_values = op.name in SIZED_BY_VALUES or op.params() == {"axis": None}
    assert depends_on_values or symbol.infer_shape(**shapes)[1] == true_shapes

    # With any one size unknown, or all, the rule may say less, but nothing false.
    hidden = [{name: (None,) * len(shape) for name, shape in shapes.items()}]
    for name, shape in shapes.items():
        hidden += [{name: (*shape[:i], None, *shape[i + 1 :])} for i in range(len(shape))]
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    for change in [{}, *hidden]:
        arguments, outputs, states = symbol.infer_shape(**shapes | change)
        truths = [*map(shapes.get, names), *true_shapes]
        for actual, true in zip(arguments + states + outputs, truths, strict=True):
            assert actual is None or all(a in (None, b) for a, b in zip(actual, true, strict=True))


@each([case for case in CASES if case.op.name not in WITHOUT_GRADIENT | MXNET_HEADS])
def test_first_and_second_derivatives_match_finite_differences(case):
    symbol, values = case.build()
    check_gradients(symbol, values)
    squares = weigh(sg.group([y * y for y in symbol]), values)
    if names := list_floats(squares, values):
        check_gradients(sg.group(sg.grad(squares, names)), values)


@each([case for case in CASES if case.op.name in WITHOUT_GRADIENT])
def test_an_op_without_a_gradient_says_so_and_gives_zeros(case):
    assert not case.op.differentiable
    symbol, values = case.build()
    loss = weigh(symbol, values)
    for name in list_floats(loss, values):
        assert not run(sg.grad(loss, name), values)[0].any()


def test_the_checker_rejects_a_slightly_wrong_gradient():
    @sg.register_op("test.nearly_square")
    class NearlySquare(sg.ElementwiseOp):
        error: float

        def kernel(self, x):
            return x * x

        def partials(self, g, y, x):
            return g * x * (2 + self.error)

    x, values = sg.variable("x", dtype="float64"), {"x": real(3)}
    check_gradients(sg.apply(NearlySquare(0.0), x), values)
    with pytest.raises(AssertionError):
        check_gradients(sg.apply(NearlySquare(1e-4), x), values)


@each(CASES)
def test_compiled_and_reloaded_it_gives_the_same(case):
    symbol, values = case.build("float32")
    results = []
    for graph, backend in [(symbol, "numpy"), (sg.from_json(symbol.to_json()), "fused")]:
        executor = graph.simple_bind(backend=backend, accumulators=make_accumulators(), **values)
        outputs = executor.forward(True)
        if executor.grad_dict and case.op.name != "mxnet.softmax_output_slope":
            rng = np.random.default_rng(0)
            executor.backward([rng.normal(size=output.shape) for output in outputs])
        results.append([*outputs, *executor.grad_dict.values(), *executor.aux_dict.values()])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 2e-5, 2e-5, strict=True)
