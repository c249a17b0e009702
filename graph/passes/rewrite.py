"""Rebuilding a graph node by node, with rules that may replace each node."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..ir.inference import infer_node
from ..ir.node import Operation, Output, walk_from
from ..ir.scopes import SCOPE, Scope

#: Returns the values that replace a node's outputs, or None to leave it to the next rule.
Rule: TypeAlias = Callable[[Operation], Sequence[Output] | None]


def rewrite_node(node: Operation, rules: Sequence[Rule], is_typed: bool) -> Sequence[Output]:
    """Return the node's replacement, which takes its name, line and attributes.

    The nodes that a rule makes go through the rules in turn, and get types if the graph has them.
    """
    record = functools.partial(_apply_rules, rules, is_typed)
    token = SCOPE.set(Scope(node.attrs, (), node.name, node.location, record))
    try:
        return record(node)
    finally:
        SCOPE.reset(token)


def _apply_rules(rules: Sequence[Rule], is_typed: bool, node: Operation) -> Sequence[Output]:
    if is_typed and node.types is None:
        node.types = infer_node(node, tuple([source.type for source in node.inputs]))[1]
    for rule in rules:
        if (replacement := rule(node)) is not None:
            return replacement
    return node.outputs


def resubmit(node: Operation) -> Sequence[Output]:
    """From within a rule, put a changed node through the rules."""
    recorder = SCOPE.get().recorder
    assert recorder is not None
    return recorder(node)  # type: ignore[no-any-return]


def rewrite(heads: Sequence[Output], *rules: Rule) -> list[Output]:
    """Apply the rules to each node, inputs first. What nothing uses afterwards is thereby pruned.

    Nodes whose place in the order matters are left as they are.
    """
    nodes = walk_from(heads)
    is_typed = all(node.types is not None for node in nodes)
    pinned = find_pinned(nodes, is_typed)
    replacements: dict[Operation, Sequence[Output]] = {}
    for node in nodes:
        copy = relink(node, replacements)
        replacements[node] = copy.outputs if node in pinned else rewrite_node(copy, rules, is_typed)
    return [replacements[node][index] for node, index in heads]


def relink(node: Operation, replacements: dict[Operation, Sequence[Output]]) -> Operation:
    """Return the node on the values that have replaced its inputs: itself, if none has changed."""
    inputs = tuple([replacements[source][index] for source, index in node.inputs])
    controls = tuple([replacements[earlier][0].operation for earlier in node.control_inputs])
    is_same = inputs == node.inputs and controls == node.control_inputs
    return node if is_same else node.copy_with(inputs, controls)


def find_pinned(nodes: Sequence[Operation], is_typed: bool) -> set[Operation]:
    """Return the nodes that no pass may replace: variables, and those whose order matters.

    In a graph with types, updates have become plain values, and control edges are gone.
    """
    pinned = set()
    for node in nodes:
        if node.op.stateful or node.is_variable or (node.op.states and not is_typed):
            pinned.add(node)
        if node.control_inputs:
            pinned.update((node, *node.control_inputs))
    return pinned
