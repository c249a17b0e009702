"""Constant folding, expansion into simpler ops, and the merging of common subexpressions."""

from collections.abc import Sequence

from ...core.errors import StampflowError
from ..ir.evaluation import evaluate
from ..ir.inference import blame, infer_node
from ..ir.node import Operation, Output
from ..ir.op import as_tuple
from ..ir.sources import Blank, Constant, RandomKey
from ..symbol import Symbol, apply, as_symbol
from .rewrite import Rule, check_replacement, rewrite
from .specialize import settle_inputs

#: A result that is larger than this, and than its inputs, is cheaper to compute than to store.
_FOLDED_ELEMENTS = 1024


def simplify(symbol: Symbol) -> Symbol:
    """One sweep does all, since each rule opens the way for the others."""
    return rewrite(symbol, settle_inputs(), fold_constants, expand, merge_common())


def fold_constants(node: Operation) -> Sequence[Output] | None:
    sources = [source.operation for source in node.inputs]
    if not sources or not all(isinstance(source.op, Constant | Blank) for source in sources):
        return None
    if node.op.in_mode(True) is not node.op:
        return None
    typed = tuple(_with_types(source) for source in sources)
    types = infer_node(node, tuple(value.type for value in typed), node.types)[1]
    stored = sum(value.type.size for value in typed if isinstance(value.operation.op, Constant))
    if not all(t.is_static and t.size <= max(stored, _FOLDED_ELEMENTS) for t in types):
        return None
    results = evaluate(node.derive(typed), [source.op.kernel().view() for source in sources])
    return [apply(Constant(result)).heads[0] for result in results]


def _with_types(source: Operation) -> Output:
    copy = source.derive(())
    copy.types = infer_node(source, ())[1]
    return Output(copy, 0)


def expand(node: Operation) -> Sequence[Output] | None:
    if node.types is None or not all(v.type.is_static for v in (*node.inputs, *node.outputs)):
        return None
    try:
        results = node.op.expand(*map(Symbol, node.inputs))
    except StampflowError as error:
        raise blame(node, [source.type for source in node.inputs], error) from None
    if results is None:
        return None
    replacement = [head for result in as_tuple(results) for head in as_symbol(result).heads]
    check_replacement(node, replacement)
    return replacement


def merge_common() -> Rule:
    """Nodes of different placement groups stay apart."""
    seen: dict[object, Operation] = {}

    def merge(node: Operation) -> Sequence[Output] | None:
        if isinstance(node.op, RandomKey):
            return None
        return seen.setdefault((node.op, node.inputs, node.group), node).outputs

    return merge
