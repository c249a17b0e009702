"""The base of ops that other ops can stand in for."""

from typing import Any

from ..autodiff import pull_back
from ..ir.op import Op, as_tuple
from ..symbol import Symbol


class CompositeOp(Op):
    """`compose` builds the same value without knowing shapes. The gradient follows from it, and the
    "fused" backend runs it. The op's own kernel stays the reference for both.
    """

    def compose(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def gradient(self, g: Any, y: Any, *inputs: Symbol) -> list[Symbol | None]:
        return pull_back(self.compose, as_tuple(g), inputs)

    def expand(self, *args: Any, **kwargs: Any) -> Any:
        return self.compose(*args)
