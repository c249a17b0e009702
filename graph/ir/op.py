"""`BaseOp`, which is all that the compiler knows of an op; its parameters; and the registry."""

import contextlib
import math
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from ...core.cpu.jit import Array
from ...core.errors import GraphError, UnknownOpError, list_choices
from .shapes import NamedShapes, Shapes
from .types import TensorType, float_for, promote

#: Called like `Op.gradient`, with the op first: `rule(op, g, y, *inputs)`.
GradientRule: TypeAlias = Callable[..., Any]
_OpClass = TypeVar("_OpClass", bound="type[BaseOp]")
_OPERANDS = ("as given", "alike", "numbers", "floats", "wide floats")
_REGISTRY: dict[str, "type[BaseOp]"] = {}
_HINTS: dict[type, Mapping[str, Any]] = {}
_DESCRIPTIONS = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    type(None): "None",
}


@typing.dataclass_transform(frozen_default=True)
class BaseOp:
    """An op's static parameters, and its rules for shapes, dtypes and arrays.

    Subclass `Op`, which adds the rules that are written with symbols. Only ops without inputs, and
    those that the compiler inserts, derive from this class directly.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    outputs: ClassVar[tuple[str, ...]] = ("output",)
    #: Inputs that must be variables, which the op updates. The kernel returns their new values
    #: after its outputs, and leaves its arguments as they are.
    states: ClassVar[tuple[str, ...]] = ()
    #: Whether the kernel has effects of its own. It then runs once per pass, in a fixed order.
    stateful: ClassVar[bool] = False
    #: False declares that no gradient flows through the op, so it needs no `gradient`.
    differentiable: ClassVar[bool] = True
    #: The inputs' dtypes: "as given", or one common dtype of "alike", "numbers", "floats" or
    #: "wide floats", which are float32 at least.
    operands: ClassVar[str] = "as given"
    #: Inputs, such as indices, that keep their dtype whatever `operands` says.
    unconverted: ClassVar[tuple[str, ...]] = ()
    #: The last inputs, of which only the shape and dtype are needed. They are then not computed.
    unread: ClassVar[tuple[str, ...]] = ()
    #: Whether each element of an output depends only on the same element of each input.
    is_elementwise: ClassVar[bool] = False
    #: Whether the output is the first input's data, unmoved, so that they can share memory.
    is_view: ClassVar[bool] = False
    #: Whether the kernel is first given the executor's `AccumulatorRegistry`.
    uses_accumulators: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        try:
            for name, hint in list_params(type(self)).items():
                object.__setattr__(self, name, check_param(name, getattr(self, name), hint))
            self.check()
        except GraphError as error:
            raise type(error)(f"{getattr(self, 'name', type(self).__name__)}: {error}") from None

    def check(self) -> None:
        """Raise `GraphError` if the parameters' values cannot be used."""

    def input_names(self, count: int) -> tuple[str, ...]:
        """Override `inputs` if they depend on the parameters, or on the `count` given."""
        return self.inputs

    def output_names(self, count: int) -> tuple[str, ...]:
        """Override `outputs` if they depend on the parameters, or on the `count` of inputs."""
        return self.outputs

    def count_read(self, count: int) -> int:
        """Return how many leading inputs the kernel reads. Of the rest it needs only the types."""
        return count - len(self.unread)

    def shape(self, *args: Any, **kwargs: Any) -> Any:
        """Return the output's shape from the inputs', or raise `ShapeError`.

        Ranks are known, but any size may be None. A check that needs such a size is skipped: the
        rule is applied again to the real shapes, before the kernel runs.
        """
        raise NotImplementedError

    def input_shapes(self, inputs: Shapes, outputs: Shapes) -> NamedShapes:
        """Return the shapes that inputs must have, by name, given what is known so far."""
        return {}

    def operand_dtypes(self, *types: TensorType) -> tuple[str, ...]:
        """Return the dtypes in which the kernel is given its inputs."""
        if self.operands == "as given":
            numbers = [t for t in types if t.dtype != "str"]
            return tuple(promote([t, *numbers]) if t.weak else t.dtype for t in types)
        fixed = self.unconverted + self.states
        names = self.input_names(len(types))[: self.count_read(len(types))]
        free = [i for i, name in enumerate(names) if name not in fixed]
        common = promote([types[i] for i in free])
        if self.operands != "alike":
            if common == "str":
                raise GraphError("it takes numbers, not strings")
            number = "int64" if common == "bool" else common
            common = float_for(common) if self.operands.endswith("floats") else number
            common = max(common, "float32") if self.operands == "wide floats" else common
        return tuple(common if i in free else t.dtype for i, t in enumerate(types))

    def dtype(self, *args: Any, **kwargs: Any) -> Any:
        """Return the dtype of every output, or of each. By default it is the first input's."""
        return args[0] if args else "float32"

    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs from read-only NumPy arrays."""
        raise NotImplementedError

    def build_gradient(
        self, node: Any, out_grads: Sequence[Any], rule: GradientRule | None
    ) -> Sequence[Any]:
        """For the compiler: add an `Operation`'s gradient, and return an `Output` per input."""
        raise NotImplementedError

    def build_expansion(self, node: Any) -> Sequence[Any] | None:
        """For the compiler: add simpler nodes that replace an `Operation`, or return None."""
        return None

    def can_fuse(self, dtypes: Sequence[str] | None) -> bool:
        """Return whether the op can be a step of a generated loop. None is for unknown dtypes."""
        return False

    def default_input(self, name: str) -> "BaseOp | None":
        """Return the op that makes an omitted input. By default that is a new variable."""
        return None

    def variable_dtype(self, name: str) -> str | None:
        """Return the dtype of the variable made for an omitted input. None follows the data."""
        return None

    def initial_value(self, name: str, shape: tuple[int, ...]) -> "float | Uniform | None":
        """Return the initial value of a variable that feeds this input, if the op prefers one."""
        return 0.0 if name in self.states or name == "bias" else None

    def in_mode(self, is_train: bool) -> Self:
        """Return the op with its `training` parameter set, if it has one that is still None."""
        if getattr(self, "training", False) is None:
            return replace(self, training=is_train)  # type: ignore[type-var]
        return self

    def starts_gradient(self) -> bool:
        """Return whether the op sends back a gradient even if none reaches it."""
        return False

    def updates_states(self) -> bool:
        """Return whether the op, in the mode that it is set to, changes its `states`."""
        return bool(self.states)

    def plan(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> Sequence[Any] | None:
        """Return actions that compute into these buffers without allocating, or None.

        An action is a `ParallelFor`, or a function of no arguments. All buffers are contiguous.
        """
        return None

    def estimate_work(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> int:
        """Return the cost in simple operations on one element, by which stages are balanced."""
        read = inputs[: self.count_read(len(inputs))]
        return 0 if self.is_view or not inputs else sum(t.size for t in (*read, *outputs)) // 2

    def list_accumulators(self) -> list[str]:
        """Return the names of the accumulators that the kernel uses."""
        return []

    def params(self) -> dict[str, Any]:
        """Return the parameters that differ from their defaults."""
        pairs = ((field, getattr(self, field.name)) for field in fields(self))  # type: ignore[arg-type]
        return {f.name: value for f, value in pairs if f.default is MISSING or value != f.default}


@dataclass(frozen=True)
class Uniform:
    """An initial value drawn evenly from `-limit` to `limit`."""

    limit: float

    @classmethod
    def for_fans(cls, fan_in: int, fan_out: int) -> "Uniform":
        """Glorot's limit, which keeps the variance of values and of gradients about level."""
        return cls(math.sqrt(6 / max(fan_in + fan_out, 1)))


def register_op(name: str) -> Callable[[_OpClass], _OpClass]:
    """Return a class decorator that makes an `Op` known by `name`, to `create` and to files.

    A name belongs to one class, which may be defined again, as when a notebook's cell is rerun.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
        raise GraphError(f'register_op takes a name, as in @register_op("cube"), not {name!r}')

    def register(op_class: _OpClass) -> _OpClass:
        if not (isinstance(op_class, type) and issubclass(op_class, BaseOp)):
            raise GraphError(f"op {name!r} must be a subclass of Op")
        if _qualify(_REGISTRY.get(name, op_class)) != _qualify(op_class):
            raise GraphError(f"op {name!r} is already registered, by {_qualify(_REGISTRY[name])}")
        for rule in ("shape", "kernel"):
            if getattr(op_class, rule) is getattr(BaseOp, rule):
                raise GraphError(f"op {name!r} needs a `{rule}` method")
        if op_class.operands not in _OPERANDS:
            raise GraphError(f"the `operands` of op {name!r} must be one of {_OPERANDS}")
        for param, hint in list_params(op_class).items():
            if hasattr(BaseOp, param) or param in ("name", "gradient", "expand"):
                raise GraphError(f"op {name!r} cannot have a parameter named {param!r}")
            if not _is_savable(hint):
                raise GraphError(
                    f"parameter {param!r} of op {name!r} could not be saved; annotate it with "
                    "bool, int, float, str or None, or with tuples or unions of those"
                )
        op_class.name = name
        _REGISTRY[name] = op_class
        return op_class

    return register


def _qualify(op_class: type) -> str:
    return f"{op_class.__module__}.{op_class.__qualname__}"


def list_ops() -> list[str]:
    """Return the names of the registered ops."""
    return sorted(_REGISTRY)


def find_op(name: str) -> type[BaseOp]:
    if not isinstance(name, str) or name not in _REGISTRY:
        raise UnknownOpError(
            f"no op named {name!r} is registered; {list_choices(str(name), list_ops(), 6)} "
            "(a custom op must be registered before it is used or loaded)"
        )
    return _REGISTRY[name]


def make_op(name: str, params: Mapping[str, Any]) -> BaseOp:
    """Return an op by its name and its parameters, which are checked."""
    op_class = find_op(name)
    declared = list_params(op_class)
    for param in params:
        if param not in declared:
            raise GraphError(f"{name} has no parameter {param!r}; {list_choices(param, declared)}")
    for field in fields(op_class):  # type: ignore[arg-type]
        if field.default is MISSING and field.name not in params:
            raise GraphError(f"{name} needs the parameter {field.name!r}")
    return op_class(**params)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """Return what a rule gave for one or for several outputs, as a tuple of them."""
    return tuple(result) if isinstance(result, list | tuple) else (result,)


def numbered(stem: str, count: int) -> tuple[str, ...]:
    """Return names for any number of inputs or outputs, but at least one."""
    return tuple(f"{stem}{i}" for i in range(max(count, 1)))


def list_params(op_class: Any) -> Mapping[str, Any]:
    """Return the annotation of each parameter."""
    if op_class not in _HINTS:
        hints = typing.get_type_hints(op_class)
        _HINTS[op_class] = {field.name: hints[field.name] for field in fields(op_class)}
    return _HINTS[op_class]


def check_param(name: str, value: Any, hint: Any) -> Any:
    """Return the value in its hashable form: lists as tuples, NumPy's scalars as Python's."""
    try:
        return _coerce(value, hint)
    except TypeError:
        raise GraphError(f"{name} must be {describe_hint(hint)}, not {value!r:.80}") from None


def check_instance(name: str, value: object, expected: Any, description: str) -> None:
    """Raise `GraphError` unless an argument is an instance of `expected`."""
    if not isinstance(value, expected):
        raise GraphError(f"{name} must be {description}, not {value!r:.80}")


def check_at_least(minimum: int, **params: float | tuple[int, ...] | None) -> None:
    """Raise `GraphError` for a parameter that is below `minimum`, or has an item that is."""
    for name, value in params.items():
        if value is not None and (min(value) if isinstance(value, tuple) else value) < minimum:
            raise GraphError(f"{name} must be {minimum} or more, not {value}")


def as_sizes(value: Any) -> Any:
    """Return a sequence or an array of numbers as a tuple, and anything else as it is."""
    is_many = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return tuple(value) if is_many else value


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (types.UnionType, typing.Union)


def _coerce(value: Any, hint: Any) -> Any:
    """Raises `TypeError` if the value does not fit the annotation."""
    parts = get_args(hint)
    is_flag = isinstance(value, bool | np.bool_)
    if _is_union(hint):
        for part in parts:
            try:
                return _coerce(value, part)
            except TypeError:
                continue
    elif get_origin(hint) is Literal:
        if isinstance(value, str) and value in parts:
            return value
    elif get_origin(hint) is tuple:
        if isinstance(value, list | tuple):
            parts = parts[:1] * len(value) if parts[-1] is ... else parts
            if len(parts) == len(value):
                return tuple(map(_coerce, value, parts))
    elif hint is bool:
        if is_flag:
            return bool(value)
    elif hint is int:
        if isinstance(value, Integral) and not is_flag and abs(int(value)) < 2**63:
            return int(value)
    elif hint is float:
        if isinstance(value, Real) and not is_flag:
            with contextlib.suppress(OverflowError):
                if math.isfinite(value):
                    return float(value)
    elif isinstance(value, get_origin(hint) or hint):
        return value
    raise TypeError


def describe_hint(hint: Any) -> str:
    """Return an annotation in plain words, for a message."""
    parts = get_args(hint)
    if _is_union(hint):
        return " or ".join(map(describe_hint, parts))
    if get_origin(hint) is Literal:
        return " or ".join(map(repr, parts))
    if get_origin(hint) is tuple:
        count = "" if parts[-1] is ... else f" of {len(parts)} items"
        return f"a tuple{count} (each {describe_hint(parts[0])})"
    return _DESCRIPTIONS.get(hint) or f"a {getattr(hint, '__name__', hint)}"


def _is_savable(hint: Any) -> bool:
    """Whether every value of this annotation can be written to a graph's file."""
    if _is_union(hint) or get_origin(hint) is tuple:
        return all(part is ... or _is_savable(part) for part in get_args(hint))
    if get_origin(hint) is Literal:
        return all(isinstance(part, str) for part in get_args(hint))
    is_op = isinstance(hint, type) and issubclass(hint, BaseOp)
    return is_op or hint in _DESCRIPTIONS or (get_origin(hint) or hint) is np.ndarray
