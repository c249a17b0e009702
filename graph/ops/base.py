"""`Op`, which users and the built-in ops subclass, and the bases that share its common rules."""

from collections.abc import Sequence
from typing import Any

from ...core.errors import GraphError
from ..ir.inference import annotate_error
from ..ir.node import Operation, Output, add_node, as_output
from ..ir.op import BaseOp, GradientRule, as_tuple
from ..ir.shapes import NamedShapes, Shape, Shapes
from ..passes.autodiff import backpropagate
from ..symbol import Symbol, as_symbol


class Op(BaseOp):
    """A kind of node: its shape rule, its kernel and its gradient.

    A subclass is a frozen dataclass whose fields are the op's static parameters. They are checked
    against their annotations. Each rule takes one positional argument per input, and returns one
    result, or a sequence if there are several.

    `gradient` and `expand` build graphs, out of symbols. The rules that it inherits work on shapes,
    dtypes and arrays.
    """

    def gradient(self, *args: Any, **kwargs: Any) -> Any:
        """`gradient(g, y, *inputs)`: return a symbol for each input's gradient, or None for none.

        `y` is the output and `g` its gradient. If there are several outputs, both are lists.
        """
        raise GraphError("it has no gradient rule; define one, or set `differentiable = False`")

    def expand(self, *args: Any, **kwargs: Any) -> Any:
        """`expand(*inputs)`: return the same value made of simpler ops, or None to keep this one.

        The "fused" backend applies this, to inputs whose types are static. As with the kernel, new
        states follow the outputs.
        """
        return None

    def build_gradient(
        self, node: Operation, out_grads: Sequence[Output], rule: GradientRule | None
    ) -> list[Output | None]:
        g, y = Symbol(out_grads), Symbol(node)
        g_and_y = (g, y) if len(g) == 1 else (list(g), list(y))
        try:
            rule = rule or type(self).gradient
            gradients = as_tuple(rule(self, *g_and_y, *map(Symbol, node.inputs)))
        except GraphError as error:
            raise annotate_error(node, (), error) from None
        if not self.count_read(node.num_inputs) <= len(gradients) <= node.num_inputs:
            raise GraphError(
                f"the gradient rule of {node} gave {len(gradients)} result(s) for "
                f"{node.num_inputs} inputs; give None for an input that has no gradient"
            )
        return [None if gradient is None else as_output(gradient) for gradient in gradients]

    def build_expansion(self, node: Operation) -> list[Output] | None:
        if (results := self.expand(*map(Symbol, node.inputs))) is None:
            return None
        return [head for result in as_tuple(results) for head in as_symbol(result).heads]


class SameShapeOp(Op):
    """An op whose output has the shape of its first input, so that each gives the other's."""

    def shape(self, x: Shape, *_: Shape) -> Shape:
        return x

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        return {self.inputs[0]: outputs[0]}


class CompositeOp(Op):
    """An op that is defined in terms of other ops, by `compose`.

    Its gradient follows from theirs, and the "fused" backend runs them in its place. Its own kernel
    stays the reference for both.
    """

    def compose(self, *args: Any, **kwargs: Any) -> Any:
        """`compose(*inputs)`: return the same value made of other ops, without knowing shapes."""
        raise NotImplementedError

    def gradient(self, g: Any, y: Any, *inputs: Symbol) -> list[Symbol | None]:
        copies = [add_node("identity", x)[0] for x in inputs]  # Distinct, even if one comes twice.
        heads = [result.as_output for result in as_tuple(self.compose(*map(Symbol, copies)))]
        out_grads = [out_grad.as_output for out_grad in as_tuple(g)]
        gradients = backpropagate(heads, out_grads, copies, stop_at={c.operation for c in copies})
        return [None if gradient is None else Symbol(gradient) for gradient in gradients]

    def expand(self, *args: Any, **kwargs: Any) -> Any:
        return self.compose(*args)
