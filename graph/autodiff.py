"""Reverse-mode differentiation. Gradients are ordinary nodes, so they can be differentiated too."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, overload

from ..core.errors import GraphError, list_choices
from .ir.inference import blame
from .ir.node import Operation, Output, data_edges, index_variables, walk, walk_from
from .ir.op import as_tuple
from .ir.params import check_kind
from .ir.scopes import SCOPE, Within
from .symbol import Operand, Symbol, apply, as_symbol

#: Called like `Op.gradient`, with the op first: `rule(op, g, y, *inputs)`.
GradientRule: TypeAlias = Callable[..., Any]


@overload
def grad(y: Symbol, xs: Symbol | str, out_grads: Any = None) -> Symbol: ...  # type: ignore[overload-overlap]
@overload
def grad(y: Symbol, xs: Sequence[Symbol | str], out_grads: Any = None) -> list[Symbol]: ...
def grad(y: Symbol, xs: Any, out_grads: Any = None) -> Symbol | list[Symbol]:
    """Return the gradient of the sum of all of `y` with respect to each of `xs`.

    `xs` holds symbols or the names of variables; for just one, a symbol is returned. `out_grads`
    weighs each output of `y`. Integers, and whatever `y` does not depend on, get zeros.
    """
    if not isinstance(y, Symbol):
        raise GraphError(f"grad differentiates a Symbol, not {y!r:.80}")
    check_kind("xs", xs, Iterable, "a symbol, a name, or a list of those")
    is_one = isinstance(xs, Symbol | str)
    items = list(xs) if isinstance(xs, Symbol) or not is_one else [xs]
    variables = index_variables(walk_from(y.heads))
    targets = [_find_target(item, variables) for item in items]
    weights = [1] * len(y) if out_grads is None else out_grads
    weights = list(weights if isinstance(weights, Symbol) else as_tuple(weights))
    if len(weights) != len(y):
        raise GraphError(f"y has {len(y)} output(s), but out_grads has {len(weights)}")

    # A tape runs each node as it is made. Here it waits, since a rule also makes unwanted ones.
    recorder = SCOPE.get().recorder
    with Within(recorder=None):
        seeds = [_seed(weight, head) for weight, head in zip(weights, y, strict=True)]
        results = differentiate(y.heads, seeds, targets, getattr(recorder, "gradient_rules", {}))
    heads = [recorder(result.operation)[0] if recorder else result.as_output for result in results]
    return Symbol(heads, y.backend) if is_one else [Symbol(head, y.backend) for head in heads]


def _seed(weight: Operand, head: Symbol) -> Symbol:
    with deriving(head.operation):
        return apply("broadcast_like", weight, head)


def _find_target(item: object, variables: Mapping[str, Operation]) -> Output:
    """A variable is known by its name, so one from before a copy or a save still serves."""
    if isinstance(item, str):
        if item not in variables:
            raise GraphError(f"y has no input {item!r}; {list_choices(item, variables)}")
        return variables[item].output(0)
    if not isinstance(item, Symbol):
        raise GraphError(f"xs must hold symbols or names, not {item!r:.80}")
    node, index = item.as_output
    return Output(variables.get(node.name, node) if node.is_variable else node, index)


def deriving(node: Operation, name: str | None = None) -> Within:
    """Return the scope of the nodes that make up the gradient of `node`."""
    return Within(
        name=name or f"{node.name}_grad",
        location=node.location,
        attrs=node.attrs,
        control_inputs=node.control_inputs,
    )


def differentiate(
    heads: Sequence[Output],
    seeds: Sequence[Symbol | None],
    targets: Sequence[Output],
    rules: Mapping[str, GradientRule],
) -> list[Symbol]:
    """Return a gradient for every target, of exactly its shape and dtype."""
    results = []
    for target, found in zip(targets, backpropagate(heads, seeds, targets, rules), strict=True):
        with deriving(target.operation):
            x = Symbol(target)
            results.append(zeros_like(x) if found is None else apply("sum_like", found, x))
    return results


def zeros_like(x: Symbol) -> Symbol:
    return apply("broadcast_like", 0, x)


def backpropagate(
    heads: Sequence[Output],
    seeds: Sequence[Symbol | None],
    targets: Sequence[Output],
    rules: Mapping[str, GradientRule],
    skip: Container[Operation] = (),
) -> list[Symbol | None]:
    """Return each target's gradient, or None. The graph alone decides the order of the sums."""
    nodes = walk((head.operation for head in heads), skip, data_edges)
    wanted, active = set(targets), set()

    def carries(value: Output) -> bool:
        return value in wanted or value.operation in active

    for node in nodes:
        if (node.op.differentiable or node.op.name in rules) and any(map(carries, node.inputs)):
            active.add(node)

    totals: dict[Output, Symbol] = {}

    def collect(values: Sequence[Output], gradients: Sequence[Operand]) -> None:
        for value, gradient in zip(values, gradients, strict=False):
            if gradient is not None and carries(value):
                gradient = as_symbol(gradient)
                totals[value] = totals[value] + gradient if value in totals else gradient

    collect(heads, seeds)
    for node in reversed(nodes):
        outputs = node.outputs[: node.num_outputs]
        if node in active and any(output in totals for output in outputs):
            with deriving(node):
                gs = [totals[o] if o in totals else zeros_like(Symbol(o)) for o in outputs]
                collect(node.inputs, _apply_rule(node, gs, rules.get(node.op.name)))
    return [totals.get(target) for target in targets]


def _apply_rule(node: Operation, gs: list[Symbol], rule: GradientRule | None) -> Sequence[Operand]:
    y = Symbol(node)
    known = (gs[0], y) if len(gs) == 1 else (gs, list(y))
    try:
        gradients = as_tuple(
            (rule or type(node.op).gradient)(node.op, *known, *map(Symbol, node.inputs))
        )
    except GraphError as error:
        raise blame(node, (), error) from None
    if not node.op.count_read(node.num_inputs) <= len(gradients) <= node.num_inputs:
        raise GraphError(
            f"the gradient rule of {node} gave {len(gradients)} result(s) for {node.num_inputs} "
            "inputs; give None for an input that has no gradient"
        )
    return gradients


def pull_back(
    function: Callable[..., Any], gs: Sequence[Symbol], inputs: Sequence[Symbol]
) -> list[Symbol | None]:
    """Return the gradients of `function(*inputs)`, from the rules of the ops that it is made of."""
    leaves = [apply("identity", x) for x in inputs]  # Distinct, even if one symbol comes twice.
    heads = [result.as_output for result in as_tuple(function(*leaves))]
    targets = [leaf.as_output for leaf in leaves]
    return backpropagate(heads, gs, targets, {}, {target.operation for target in targets})
