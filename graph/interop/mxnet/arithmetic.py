"""Translations of the ops that work element by element."""

import functools
from collections.abc import Callable

from ....core.errors import GraphError
from ...build import create
from ...ops.arithmetic import clip
from ...ops.broadcasting import broadcast_like, broadcast_to
from ...ops.logic import cast, where
from ...ops.shaping import identity, reshape, reshape_like, stop_gradient
from ...ops.unary import abs, exp, gelu, sqrt
from ...symbol import Operand, Symbol, apply
from .shape_ops import PadRank
from .translations import Call, translates

#: The stems of MXNet's names for our ops, where they differ. Its oldest names are in title case.
_STEMS = {"add": "plus", "subtract": "minus", "multiply": "mul", "divide": "div"}
_STEMS |= {"less": "lesser", "less_equal": "lesser_equal"}
_ELEMWISE = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
_REVERSIBLE = ("subtract", "divide", "mod", "power")

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def cast_like(x: Operand, like: Symbol) -> Symbol:
    """Cast to the dtype of `like`. MXNet's ops keep their input's dtype, even by truncating."""
    return apply("cast_like", x, like)


def _combine(op_name: str, a: Symbol, b: Symbol, *, broadcast: bool) -> Symbol:
    if op_name in _COMPARISONS:
        # The sum is never computed. It lends its dtype, and its rule for the shapes.
        return cast_like(apply(op_name, a, b), create("add", a, b, broadcast=broadcast))
    y = create(op_name, a, b, broadcast=broadcast)
    if op_name in ("maximum", "minimum"):
        return where(a == b, a, y)  # In a tie, the left input gets the whole gradient.
    return cast_like(y, a) if op_name == "divide" else y


def _on_tensors(op_name: str, broadcast: bool, call: Call) -> Symbol:
    return _combine(op_name, *call.inputs("lhs", "rhs"), broadcast=broadcast)


def _with_scalar(op_name: str, is_reversed: bool, call: Call) -> Symbol:
    x, value = call.input(), call.number("scalar")
    if not call.flag("is_int", True):
        x = x * 1.0  # Integers become floats, where otherwise the scalar is truncated.
    # Filled to the input's shape, so that shapes are inferred through the op in both directions.
    scalar = broadcast_like(value, x)
    return _combine(op_name, *((scalar, x) if is_reversed else (x, scalar)), broadcast=False)


def _register_binary(op_name: str) -> None:
    stem = _STEMS.get(op_name, op_name)
    old_stem = stem.title()
    exact, broadcasting = [f"_{stem}", f"_{old_stem}"], [f"broadcast_{stem}"]
    if short := _ELEMWISE.get(op_name):
        exact += [f"elemwise_{short}", f"_{short}"]
        broadcasting.append(f"broadcast_{short}")
    translates(*exact)(functools.partial(_on_tensors, op_name, False))
    translates(*broadcasting)(functools.partial(_on_tensors, op_name, True))
    for prefix in ("", "r") if op_name in _REVERSIBLE else ("",):
        names = f"_{prefix}{stem}_scalar", f"_{prefix.upper()}{old_stem.replace('_', '')}Scalar"
        translates(*names)(functools.partial(_with_scalar, op_name, bool(prefix)))


_SAME_NAME = ("abs", "exp", "log", "log1p", "negative", "sqrt", "relu", "sigmoid", "tanh")
_UNARY: dict[str, Callable[[Symbol], Symbol]] = {
    **{name: functools.partial(apply, name) for name in _SAME_NAME},
    **dict.fromkeys(("identity", "_copy"), identity),
    **dict.fromkeys(("stop_gradient", "BlockGrad"), stop_gradient),
    "square": lambda x: create("multiply", x, x, broadcast=False),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "softsign": lambda x: x / (1 + abs(x)),
    "zeros_like": lambda x: broadcast_like(0, x),
    "ones_like": lambda x: broadcast_like(1, x),
}


def _on_tensor(function: Callable[[Symbol], Symbol], call: Call) -> Symbol:
    return function(call.input())


for _op_name in (*_ELEMWISE, "mod", "power", "maximum", "minimum", *_COMPARISONS):
    _register_binary(_op_name)
for _op_name, _function in _UNARY.items():
    translates(_op_name)(functools.partial(_on_tensor, _function))


@translates("add_n", "ElementWiseSum")
def _add_n(call: Call) -> Symbol:
    if not (terms := call.all_inputs()):
        raise GraphError("it needs an input")
    return functools.reduce(functools.partial(create, "add", broadcast=False), terms)


@translates("Activation")
def _activation(call: Call) -> Symbol:
    name = call.choice("act_type", "relu", "sigmoid", "tanh", "softrelu", "softsign", required=True)
    return apply("softplus", call.input()) if name == "softrelu" else _UNARY[name](call.input())


@translates("LeakyReLU")
def _leaky_relu(call: Call) -> Symbol:
    act_type = call.choice("act_type", "leaky", "prelu", "elu", "selu", "gelu")
    slope = call.number("slope", 0.25)
    call.ignore("lower_bound", "upper_bound")  # They belong to "rrelu".
    if act_type == "prelu":
        x, gamma = call.inputs("data", "gamma")
        slopes = apply(PadRank(), reshape(reshape(gamma, (None,)), (1, -1)), x)
        return reshape_like(where(x > 0, x, x * slopes), x)
    x = call.input()
    if act_type == "gelu":
        return gelu(x)
    if act_type == "leaky":
        return where(x > 0, x, x * slope)
    below = exp(where(x > 0, 0, x)) - 1
    if act_type == "elu":
        return where(x > 0, x, slope * below)
    return _SELU_SCALE * where(x > 0, x, _SELU_ALPHA * below)


@translates("clip")
def _clip(call: Call) -> Symbol:
    x = call.input()
    return cast_like(clip(x, call.number("a_min"), call.number("a_max")), x)


@translates("where")
def _where(call: Call) -> Symbol:
    """A condition that is a vector chooses whole rows."""
    condition, x, y = call.inputs("condition", "x", "y")
    return where(apply(PadRank(), condition, create("add", x, y, broadcast=False)), x, y)


def _fill(value: float | None, call: Call) -> Symbol:
    call.inputs()
    call.ignore("ctx")
    if min(shape := call.integers("shape"), default=0) < 1:
        call.refuse("shape", "every size must be known")
    number = call.number("value") if value is None else value
    return broadcast_to(cast(number, call.dtype()), shape)


translates("_zeros")(functools.partial(_fill, 0.0))
translates("_ones")(functools.partial(_fill, 1.0))
translates("_full")(functools.partial(_fill, None))
translates("Cast", "cast")(lambda call: cast(call.input(), call.dtype(required=True)))
