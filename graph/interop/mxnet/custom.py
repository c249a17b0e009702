"""MXNet's `Custom` nodes, for which ops that the user has registered stand in."""

import contextlib
from typing import Any

from ....core.errors import GraphError
from ...ir.op import BaseOp, find_op, list_ops, make_op
from ...ir.params import check_param, list_params
from ...symbol import Symbol, apply
from .attributes import parse_bounds, parse_flag, parse_integer, parse_number
from .translations import Call, translates

_PACKAGE = __name__.partition(".")[0] + "."


@translates("Custom")
def _custom(call: Call) -> Symbol:
    op_class = _find_custom(call.read("op_type", str))
    hints = list_params(op_class)
    params = {k: _parse_as(k, call.texts[k], hint) for k, hint in hints.items() if k in call.texts}
    call.ignore(*params)
    op = make_op(op_class.name, params)
    return apply(op, *call.inputs(*op.input_names(len(call.all_inputs()))))


def _find_custom(op_type: str) -> type[BaseOp]:
    """A built-in op never stands in: one of the same name need not do the same."""
    names, prefixed = list_ops(), f"custom.{op_type}"
    if prefixed in names:
        return find_op(prefixed)
    if op_type in names and not find_op(op_type).__module__.startswith(_PACKAGE):
        return find_op(op_type)
    raise GraphError(
        f"the custom op {op_type!r:.80} is not registered; define it as an Op with "
        f"@register_op({prefixed if op_type in names else op_type!r:.80}) before loading"
    )


def _parse_as(key: str, text: str, hint: Any) -> Any:
    """Return the first reading of the text that fits the parameter's annotation."""
    if text == "None":
        with contextlib.suppress(GraphError):
            return check_param(key, None, hint)
    for parse in (parse_integer, parse_number, parse_flag, parse_bounds):
        with contextlib.suppress(ValueError):
            return check_param(key, parse(text), hint)
    return text
