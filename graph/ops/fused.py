"""A chain of elementwise ops as one node, which becomes one generated loop."""

from collections.abc import Callable, Sequence
from typing import Any

from ...core.cpu.jit import Array
from ...core.errors import GraphError
from ..ir.evaluation import convert_operands, run_kernel
from ..ir.inference import apply_rules
from ..ir.leaves import Constant
from ..ir.op import BaseOp, numbered, register_op
from ..ir.shapes import Shape
from ..ir.types import TensorType, name_dtype
from ..native.loops import plan_loop
from ..native.tasks import Plan
from ..symbol import Symbol, apply
from .base import CompositeOp
from .elementwise import ElementwiseOp


@register_op("fused")
class Fused(CompositeOp):
    """Several elementwise ops, which the fusion pass has merged.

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
