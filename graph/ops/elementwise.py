"""Ops that compute each element from the same elements of their inputs: the base, and chains."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.evaluation import convert_operands, run_kernel
from ..ir.inference import apply_rules
from ..ir.leaves import Constant
from ..ir.op import BaseOp, as_tuple, make_op, numbered, register_op
from ..ir.shapes import NamedShapes, PartialShape, Shape, Shapes, broadcast_shapes, merge_shapes
from ..ir.types import TensorType, name_dtype
from ..native.loops import Formula, plan_loop
from ..native.tasks import SCALAR_CLASSES, Plan
from ..symbol import Symbol, apply
from .base import CompositeOp, Op

_Function = TypeVar("_Function", bound=Callable[..., Any])


class ElementwiseOp(Op):
    """An op that broadcasts its inputs, and computes each element from theirs.

    A subclass defines `kernel`, `partials` and, to be fused, `source`.
    """

    operands, is_elementwise = "numbers", True
    #: A Numba expression for one element. `{0}`, `{1}`, ... are the inputs, and `{T}` makes a
    #: number of the output's dtype. `math`, `np` and `select(condition, a, b)` are available.
    source: ClassVar[str | None] = None

    def shape(self, *args: Any, **kwargs: Any) -> Any:
        return broadcast_shapes(*args)

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        """An input that may be broadcast could have several shapes, so only a lone one is known."""
        return {self.inputs[0]: outputs[0]} if len(inputs) == 1 else {}

    def partials(self, *args: Any, **kwargs: Any) -> Any:
        """Like `gradient`, but each result may have the output's shape: it is summed back."""
        return super().gradient()

    def gradient(self, g: Symbol, y: Symbol, *inputs: Symbol) -> list[Symbol | None]:
        partials = as_tuple(self.partials(g, y, *inputs))
        if sum(not _is_python_number(x) for x in inputs) == 1:
            return list(partials)
        pairs = zip(partials, inputs, strict=True)
        return [None if partial is None else apply("sum_like", partial, x) for partial, x in pairs]

    def choose_source(self, *dtypes: str) -> str | None:
        """Return the template for these inputs, or None if only the kernel can compute them."""
        return self.source

    def can_fuse(self, dtypes: Sequence[str] | None) -> bool:
        return dtypes is None or self.find_formula((), dtypes) is not None

    def find_formula(self, operands: tuple[int, ...], dtypes: Sequence[str]) -> Formula | None:
        """Return this op as a step of a generated loop, or None if it cannot be one."""
        dtype, template = name_dtype(self.dtype(*dtypes)), self.choose_source(*dtypes)
        if template is None or not SCALAR_CLASSES.keys() >= {dtype, *dtypes}:
            return None
        return Formula(template, operands, dtype)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        dtypes = [name_dtype(x.dtype) for x in inputs]
        formula = self.find_formula(tuple(range(len(inputs))), dtypes)
        return [plan_loop([formula], [len(inputs)], outputs, inputs)] if formula else None


def define_op(
    name: str, base: type[ElementwiseOp], kernel: Callable[..., Any], source: str, **members: Any
) -> ElementwiseOp:
    """Register an op that is only a kernel, a source and a few other members, and return it."""
    members |= {"kernel": staticmethod(kernel), "source": source}
    # No module names the class, so pickle finds it in the registry.
    members["__reduce__"] = lambda op: (make_op, (name, op.params()))
    op_class: type[ElementwiseOp] = type(name.title().replace("_", ""), (base,), members)
    return register_op(name)(op_class)()


def name_function(function: _Function, name: str) -> _Function:
    """Give a function that a factory made its public name, for `help` and for pickle."""
    function.__name__ = function.__qualname__ = name
    return function


def _is_python_number(x: Symbol) -> bool:
    op = x.operation.op
    return isinstance(op, Constant) and op.weak


def read_scalar(x: Symbol) -> Any:
    """Return the value of a constant of one element, or None for anything else."""
    op = x.operation.op
    return op.value.item() if isinstance(op, Constant) and op.value.size == 1 else None


def share_shape(names: Sequence[str], shapes: Sequence[PartialShape]) -> dict[str, PartialShape]:
    """Return `input_shapes` for inputs that must all have the one shape that `shapes` describe."""
    return dict.fromkeys(names, functools.reduce(merge_shapes, shapes, None))


@register_op("fused")
class Fused(CompositeOp):
    """Several elementwise ops, which the fusion pass has merged into one generated loop.

    A step is an op and the numbers of the values that it takes. The inputs are numbered before the
    steps.
    """

    arity: int
    steps: tuple[tuple[BaseOp, tuple[int, ...]], ...]
    results: tuple[int, ...]
    is_elementwise = True

    def check(self) -> None:
        count = self.arity + len(self.steps)
        has_results = self.results and all(0 <= result < count for result in self.results)
        if not 1 <= self.arity <= 1024 or not has_results:
            raise GraphError("it needs inputs, and results that are among its values")
        for number, (op, operands) in enumerate(self.steps, self.arity):
            if not isinstance(op, ElementwiseOp | Constant) or op.stateful or op.states:
                raise GraphError(f"{op.name} is not an elementwise op")
            if len(operands) != len(op.inputs) or not all(0 <= i < number for i in operands):
                raise GraphError(f"{op.name} cannot take the values {operands}")

    def input_names(self, count: int) -> tuple[str, ...]:
        return numbered("x", self.arity)

    def output_names(self, count: int) -> tuple[str, ...]:
        return numbered("output", len(self.results)) if len(self.results) > 1 else ("output",)

    def _trace(self, inputs: Sequence[Any], step: Callable[[BaseOp, list[Any]], Any]) -> list[Any]:
        values = list(inputs)
        for op, operands in self.steps:
            values.append(step(op, [values[i] for i in operands]))
        return values

    def _pick(self, values: Sequence[Any]) -> list[Any]:
        return [values[i] for i in self.results]

    def shape(self, *shapes: Shape) -> Any:
        results = self._pick(self._trace(shapes, lambda op, operands: op.shape(*operands)))
        return results if len(results) > 1 else results[0]

    def dtype(self, *dtypes: str) -> list[str]:
        types = self._trace([TensorType(None, dtype) for dtype in dtypes], _infer_step)
        return [t.dtype for t in self._pick(types)]

    def kernel(self, *arrays: Array) -> list[Array]:
        def run(op: BaseOp, operands: list[tuple[TensorType, Array]]) -> tuple[TensorType, Array]:
            types, values = [t for t, _ in operands], [value for _, value in operands]
            result = _infer_step(op, types)
            return result, run_kernel(op, convert_operands(op, types, values), [result], None)[0]

        pairs = self._trace([(TensorType.of(array), array) for array in arrays], run)
        return [value for _, value in self._pick(pairs)]

    def compose(self, *inputs: Symbol) -> list[Symbol]:
        return self._pick(self._trace(inputs, lambda op, operands: apply(op, *operands)))

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Plan:
        """Every step has a formula: a node that was fused without types is expanded before this."""
        dtypes, formulas = [name_dtype(x.dtype) for x in inputs], []
        for op, operands in self.steps:
            assert isinstance(op, ElementwiseOp)
            formula = op.find_formula(operands, [dtypes[i] for i in operands])
            assert formula is not None
            formulas.append(formula)
            dtypes.append(formula.dtype)
        return [plan_loop(formulas, self.results, outputs, inputs)]


def _infer_step(op: BaseOp, types: Sequence[TensorType]) -> TensorType:
    return op.type if isinstance(op, Constant) else apply_rules(op, tuple(types), None)[1][0]
