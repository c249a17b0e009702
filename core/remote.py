"""`ActorGroup`: typed calls to several objects, which may live in other processes."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

_Actor_co = TypeVar("_Actor_co", covariant=True)
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class ActorGroup(abc.ABC, Generic[_Actor_co]):
    """A proxy for numbered objects of one class. It can be pickled if they are remote.

    A call names a method of that class, as in `workers.call_all(Worker.end_job, 3)`, so mypy checks
    its arguments and knows its result.
    """

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def call(
        self,
        method: Callable[[_Actor_co, *_Arguments], _Result],
        arguments: Mapping[int, tuple[*_Arguments]],
    ) -> list[_Result]:
        """Call a method on each listed object at once, and return the results in that order."""
        return self._call(method.__name__, arguments)

    def call_all(
        self, method: Callable[[_Actor_co, *_Arguments], _Result], *arguments: *_Arguments
    ) -> list[_Result]:
        return self._call(method.__name__, dict.fromkeys(range(len(self)), arguments))

    def post(
        self,
        method: Callable[[_Actor_co, *_Arguments], None],
        arguments: Mapping[int, tuple[*_Arguments]],
    ) -> None:
        """Start a `call`. A remote one is not waited for, and its outcome is ignored."""
        self._post(method.__name__, arguments)

    def announcing(self, announce: Callable[[str], None] | None) -> Self:
        """Return a proxy that passes the notices of other processes to `announce`."""
        return self

    @abc.abstractmethod
    def _call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]: ...

    def _post(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> None:
        self._call(method, arguments)
