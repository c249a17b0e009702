"""Constant folding, expansion into simpler ops, and the merging of common subexpressions."""

from collections.abc import Sequence
from functools import partial

from ...core.errors import GraphError, StampflowError
from ..ir.evaluation import evaluate
from ..ir.inference import annotate_error, infer_node
from ..ir.leaves import Constant, Placeholder, RandomKey
from ..ir.node import Operation, Output, add_node
from .rewrite import rewrite
from .specialize import coerce_inputs

#: A result that is larger than this, and than its inputs, is cheaper to compute than to store.
_FOLDED_ELEMENTS = 1024


def simplify(heads: Sequence[Output]) -> list[Output]:
    """Apply all the simplifying rules in one sweep, since each opens the way for the others."""
    return rewrite(heads, partial(coerce_inputs, {}), fold_constants, expand, partial(merge, {}))


def fold_constants(node: Operation) -> Sequence[Output] | None:
    """The rule that computes a node whose inputs are all constants."""
    sources = [source.operation for source in node.inputs]
    if not sources or not all(isinstance(source.op, Constant | Placeholder) for source in sources):
        return None
    if node.op.in_mode(True) is not node.op:
        return None
    typed = tuple(Output(s.copy_with((), types=infer_node(s, ())[1]), 0) for s in sources)
    types = infer_node(node, tuple(value.type for value in typed), node.types)[1]
    stored = sum(value.type.size for value in typed if isinstance(value.operation.op, Constant))
    if not all(t.is_static and t.size <= max(stored, _FOLDED_ELEMENTS) for t in types):
        return None
    results = evaluate(node.copy_with(typed), [source.op.kernel().view() for source in sources])
    return [add_node(Constant(result))[0] for result in results]


def expand(node: Operation) -> Sequence[Output] | None:
    """The rule that replaces a node by the simpler ops that its op's `expand` gives."""
    if node.types is None or not all(v.type.is_static for v in (*node.inputs, *node.outputs)):
        return None
    try:
        expansion = node.op.build_expansion(node)
    except StampflowError as error:
        raise annotate_error(node, [source.type for source in node.inputs], error) from None
    if expansion is not None and (types := tuple(v.type for v in expansion)) != node.types:
        expected, actual = (", ".join(map(str, each)) for each in (node.types, types))
        raise GraphError(f"{node} gives {expected}, but its expansion gives {actual}")
    return expansion


def merge(seen: dict[object, Operation], node: Operation) -> Sequence[Output] | None:
    """The rule that merges equal nodes, unless they are in different placement groups."""
    if isinstance(node.op, RandomKey):
        return None
    return seen.setdefault((node.op, node.inputs, node.group), node).outputs
