"""What the passes change, and what they must leave."""

import numpy as np
import pytest

import stampflow.graph as sg
from stampflow.graph.ir.node import walk_from


def rewrite(symbol):
    before = symbol.to_json()
    rewritten = symbol.get_backend_symbol("fused")
    assert symbol.to_json() == before
    return [node.op.name for node in walk_from(rewritten.heads) if node.inputs]


def compile_program(symbol, **shapes):
    return symbol.simple_bind("null", **shapes)._find_program(False)


def test_constants_are_folded_unless_they_would_grow():
    x = sg.variable("x")
    assert rewrite(x @ sg.exp(sg.constant([1.0, 2.0]) * 2)) == ["matmul"]
    assert rewrite(x @ sg.broadcast_to(1.0, (100, 100))) == ["broadcast_to", "matmul"]


def test_common_subexpressions_merge_within_a_placement_group():
    x = sg.variable("x")
    assert rewrite(sg.group(sg.softmax(x), sg.softmax(x))) == ["softmax"]
    assert rewrite(sg.group(sg.softmax(x), sg.softmax(x, 0))) == ["softmax"] * 2
    with sg.attr_scope(ctx_group="other"):
        elsewhere = sg.softmax(x)
    assert rewrite(sg.group(sg.softmax(x), elsewhere)) == ["softmax"] * 2
    assert rewrite(sg.group(sg.dropout(x), sg.dropout(x))) == ["dropout"] * 2


def test_no_rewrite_loses_a_sign_of_zero_or_a_nan():
    x = sg.variable("x")
    executor = sg.group(x * 0.0, x * -0.0, x - x).simple_bind("null", x=[1, np.inf])
    assert str([y.tolist() for y in executor.forward()]) == "[[0.0, nan], [-0.0, nan], [0.0, nan]]"


def test_bias_and_activation_are_one_loop_in_the_products_own_memory():
    hidden = sg.relu(sg.dense(sg.variable("x"), 64))
    program = compile_program(sg.sum(hidden, 1), x=(32, 8))
    assert program.memory.arena_bytes == 32 * 64 * 4


def test_a_deep_network_needs_the_memory_of_two_layers():
    hidden = sg.variable("x")
    for _ in range(20):
        hidden = sg.relu(sg.dense(hidden, 64))
    assert compile_program(hidden, x=(32, 64)).memory.arena_bytes == 2 * 32 * 64 * 4


def test_what_no_output_needs_does_not_run():
    x = sg.variable("x")
    out_of_range = sg.gather(x, [99, 99])
    assert sg.grad(x + out_of_range * 0.0, out_of_range).simple_bind("null", x=(2,)).forward()[
        0
    ].tolist() == [0, 0]


def test_a_custom_elementwise_op_is_fused_like_ours():
    @sg.register_op("test.cube")
    class Cube(sg.ElementwiseOp):
        source = "{0} * {0} * {0}"

        def kernel(self, x):
            return x**3

        def partials(self, g, y, x):
            return 3 * g * x * x

    symbol = sg.apply(Cube(), sg.variable("x") + 1) - 1
    assert rewrite(symbol) == ["fused"]
    assert symbol.simple_bind("null", x=[1, 2]).forward()[0].tolist() == [7, 26]


def test_an_unknown_backend_lists_the_choices():
    with pytest.raises(sg.GraphError, match="no backend 'MKLDNN'.*numpy"):
        sg.variable("x").get_backend_symbol("MKLDNN")
