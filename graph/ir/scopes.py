"""What a new node inherits from the `with` blocks around it: name, attributes, control inputs."""

import collections
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any, NamedTuple

from ...core.errors import GraphError

_PACKAGE = __name__.partition(".")[0] + "."
_counters: dict[str, "itertools.count[int]"] = collections.defaultdict(itertools.count)


class Scope(NamedTuple):
    """The defaults for new nodes. `SCOPE` holds the current ones."""

    attrs: Mapping[str, str] = {}
    control_inputs: tuple[Any, ...] = ()
    #: Nodes that are derived from another, such as its gradient, take its name and source line.
    name: str | None = None
    location: str | None = None
    #: Is called with each new node, and returns the outputs to use for it.
    recorder: Callable[[Any], Any] | None = None
    #: Numbers the nodes that have no name, by op.
    counters: Mapping[str, "itertools.count[int]"] = _counters


SCOPE: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039 - it is immutable.


class ScopeOverride:
    """A `with` block in which these fields of the current `Scope` have other values."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._tokens: list[Token[Scope]] = []

    def __enter__(self) -> None:
        self._tokens.append(SCOPE.set(self._apply(SCOPE.get())))

    def __exit__(self, *_: object) -> None:
        SCOPE.reset(self._tokens.pop())

    def _apply(self, outer: Scope) -> Scope:
        return outer._replace(**self._changes)


def isolated(**changes: Any) -> ScopeOverride:
    """Return a block that takes nothing from the blocks around it."""
    return ScopeOverride(**Scope(**changes)._asdict())


def fresh_name_scope() -> ScopeOverride:
    """Return an isolated block in which names do not depend on what was built before."""
    return isolated(counters=collections.defaultdict(itertools.count))


class ScopeExtension(ScopeOverride):
    """A block in which attributes and control inputs are added to those of the outer blocks."""

    def _apply(self, outer: Scope) -> Scope:
        return outer._replace(
            attrs=update_attrs(outer.attrs, self._changes.get("attrs", {})),
            control_inputs=outer.control_inputs + self._changes.get("control_inputs", ()),
        )


#: MXNet spells these both bare and in double underscores, and either spelling finds them here.
_OTHER_SPELLING = {key: f"__{key}__" for key in ("ctx_group", "lr_mult", "wd_mult")}
_OTHER_SPELLING |= {spelled: key for key, spelled in _OTHER_SPELLING.items()}


def read_attr(attrs: Mapping[str, str], key: str) -> str | None:
    """Return an attribute in either of its spellings, or None."""
    return attrs.get(key, attrs.get(_OTHER_SPELLING.get(key, key)))


def update_attrs(attrs: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `attrs` with these changes, which must be strings."""
    updated = dict(attrs)
    for key, value in changes.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise GraphError(f"attributes and their names are strings, unlike {key!r}: {value!r}")
        updated.pop(_OTHER_SPELLING.get(key, key), None)
        updated[key] = value
    return updated


def check_name(name: object) -> str:
    """Accept a printable string that is not empty."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise GraphError(f"a name must be a printable string that is not empty, not {name!r}")
    return name


def locate_caller() -> str:
    """Return the file and line of the innermost caller outside Stampflow."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
