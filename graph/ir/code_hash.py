"""Hashes of the code of custom ops, by which a checkpoint notices that one has changed.

A graph names its ops and holds none of their code. So each class is described as it is loaded: its
bytecode, and the user's functions, classes and values that this refers to. Comments, docstrings,
line numbers and file names are left out. An installed library's objects count only by name.
"""

import contextlib
import dis
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .node import Output, walk_from
from .op import BaseOp, find_op, list_ops

_PACKAGE = __name__.partition(".")[0]
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range, np.generic, np.dtype)


def hash_custom_ops(heads: Iterable[Output]) -> dict[str, Any]:
    """Return an entry of a job's identity for each custom op that these values depend on."""
    identity = {}
    for op_class in {*(c for node in walk_from(heads) for c in _list_classes(node.op))}:
        if _find_package(op_class) != _PACKAGE:
            identity[f"the code of op {op_class.name!r}"] = {"hash": hash_code(op_class)}
    return dict(sorted(identity.items()))


def hash_code(value: Any) -> str:
    """Return a hash of a user's class or function, and of all that it refers to."""
    text = "\0".join(_Describer(_find_package(getattr(value, "func", value))).describe(value))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _list_classes(value: Any) -> Iterator[type[BaseOp]]:
    """Yield an op's class, and those of the ops among its parameters, as a fused op has."""
    if isinstance(value, BaseOp):
        yield type(value)
        value = tuple(value.params().values())
    for item in value if isinstance(value, tuple) else ():
        yield from _list_classes(item)


def _find_module(value: Any) -> str:
    return str(value.__name__ if isinstance(value, types.ModuleType) else value.__module__)


def _find_package(value: Any) -> str:
    return _find_module(value).partition(".")[0]


class _Describer:
    """Turns an object, and all that it refers to, into text that is the same in any process."""

    def __init__(self, package: str) -> None:
        #: The op's own package is followed, even if it is installed.
        self._package = package
        self._seen: dict[int, Any] = {}

    def describe(self, value: Any, names: Iterable[str] = ()) -> Iterator[str]:
        """`names` are the attributes that count, if the value is a module."""
        if isinstance(value, _PLAIN):
            yield repr(value)
            if isinstance(value, str) and value in list_ops():  # As in `create("name", x)`.
                yield from self.describe(find_op(value))
        elif isinstance(value, np.ndarray):
            data = repr(value.tolist()).encode() if value.dtype.kind in "OT" else value.tobytes()
            yield f"{value.dtype} {value.shape} {hashlib.sha256(data).hexdigest()}"
        elif isinstance(value, set | frozenset):
            yield from sorted(" ".join(_Describer(self._package).describe(x)) for x in value)
        elif isinstance(value, types.ModuleType | type | types.FunctionType) and self._is_library(
            value
        ):
            yield f"{_find_package(value)}.{value.__name__}"
        elif isinstance(value, types.ModuleType):
            used = {name: vars(value)[name] for name in names if name in vars(value)}
            for name, member in used.items():
                yield from self.describe(member, [other for other in names if other != name])
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            for part, attributes in self._list_parts(value):
                yield from self.describe(part, attributes)

    def _list_parts(self, value: Any) -> Iterator[tuple[Any, Iterable[str]]]:
        parts: Iterable[Any]
        if isinstance(value, types.FunctionType):
            yield from _list_function_parts(value)
            return
        if isinstance(value, type):
            members = {name: x for name, x in sorted(vars(value).items()) if _is_written(name, x)}
            parts = value.__bases__, members
        elif isinstance(value, tuple | list):
            parts = len(value), *value
        elif isinstance(value, Mapping):
            parts = value.items()
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
        elif isinstance(value, property | functools.cached_property):
            parts = [value.fget if isinstance(value, property) else value.func]
        elif hasattr(value, "__wrapped__"):  # A static method, or one that is cached or compiled.
            parts = [value.__wrapped__]
        elif self._is_library(type(value)) and not isinstance(value, types.SimpleNamespace):
            parts = type(value), getattr(value, "__name__", None)
        else:
            parts = type(value), getattr(value, "__dict__", None)
        yield from ((part, ()) for part in parts)

    def _is_library(self, value: Any) -> bool:
        package = _find_package(value)
        path = getattr(sys.modules.get(_find_module(value)), "__file__", None) or ""
        is_installed = package in sys.stdlib_module_names or path.startswith(_LIBRARY_FOLDERS)
        return package != self._package and (is_installed or package == _PACKAGE)


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is the user's, and not one that Python or `dataclass` adds."""
    if not name.startswith("__"):
        return name != "_abc_impl"
    return name in ("__call__", "__post_init__") and isinstance(member, types.FunctionType)


def _list_function_parts(function: types.FunctionType) -> Iterator[tuple[Any, Iterable[str]]]:
    """Yield a function's instructions, and the variables that it reads and does not assign."""
    steps = list(_list_instructions(function.__code__))
    names = list(dict.fromkeys(x for op, x in steps if op != "LOAD_CONST" and isinstance(x, str)))
    read = {name: function.__globals__.get(name) for op, name in steps if op == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            read[name] = cell.cell_contents
    assigned = {name for op, name in steps if op in ("STORE_GLOBAL", "STORE_DEREF")}
    yield (
        (
            [x if op == "LOAD_CONST" else f"{op} {x!r}" for op, x in steps],
            function.__defaults__,
            function.__kwdefaults__,
        ),
        (),
    )
    yield from ((value, names) for name, value in read.items() if name not in assigned)


def _list_instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from _list_instructions(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            yield step.opname, step.argval
