"""Reverse-mode differentiation. Gradients are ordinary nodes, so they can be differentiated too."""

from collections.abc import Container, Mapping, Sequence

from ..ir.node import Operation, Output, add_node, data_edges, walk
from ..ir.op import GradientRule
from ..ir.scopes import ScopeOverride


def gradient_scope(node: Operation) -> ScopeOverride:
    """Return the scope in which the nodes of `node`'s gradient get their name and attributes."""
    return ScopeOverride(
        name=f"{node.name}_grad",
        location=node.location,
        attrs=node.attrs,
        control_inputs=node.control_inputs,
    )


def differentiate(
    heads: Sequence[Output],
    out_grads: Sequence[Output | None],
    targets: Sequence[Output],
    rules: Mapping[str, GradientRule] | None = None,
) -> list[Output]:
    """Like `backpropagate`, but every target gets a gradient, of exactly its shape and dtype."""
    results = []
    for x, gradient in zip(targets, backpropagate(heads, out_grads, targets, rules), strict=True):
        with gradient_scope(x.operation):
            results.append(add_node("sum_like", gradient, x)[0] if gradient else _zeros_like(x))
    return results


def backpropagate(
    heads: Sequence[Output],
    out_grads: Sequence[Output | None],
    targets: Sequence[Output],
    rules: Mapping[str, GradientRule] | None = None,
    stop_at: Container[Operation] = (),
) -> list[Output | None]:
    """Add the backward nodes, and return each target's gradient, or None if none reaches it.

    `out_grads` are the gradients of `heads`. `rules` replace the ops' gradient rules, by name. The
    graph alone decides the order of the sums.
    """
    rules, target_set = rules or {}, set(targets)
    nodes = walk((head.operation for head in heads), stop_at, data_edges)
    on_path: set[Operation] = set()
    totals: dict[Output, Output] = {}

    def needs_grad(value: Output) -> bool:
        return value in target_set or value.operation in on_path

    def accumulate(values: Sequence[Output], gradients: Sequence[Output | None]) -> None:
        for value, gradient in zip(values, gradients, strict=False):
            if gradient is not None and needs_grad(value):
                total = totals.get(value)
                totals[value] = add_node("add", total, gradient)[0] if total else gradient

    for node in nodes:
        if (node.op.differentiable or node.op.name in rules) and any(map(needs_grad, node.inputs)):
            on_path.add(node)
    accumulate(heads, out_grads)
    for node in reversed(nodes):
        outputs = node.outputs[: node.num_outputs]
        if node in on_path and (node.op.starts_gradient() or any(y in totals for y in outputs)):
            with gradient_scope(node):
                gs = [totals.get(output) or _zeros_like(output) for output in outputs]
                accumulate(node.inputs, node.op.build_gradient(node, gs, rules.get(node.op.name)))
    return [totals.get(target) for target in targets]


def _zeros_like(x: Output) -> Output:
    return add_node("broadcast_like", 0, x)[0]
