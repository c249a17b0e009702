"""Giving public names their public paths, so that no pickle names an inner module."""

from collections.abc import Mapping
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def public(cls: _Class) -> _Class:
    """Declare a class of `stampflow` itself, which imports it only when it is first used."""
    cls.__module__ = "stampflow"
    return cls


def publish_names(package: Mapping[str, Any]) -> None:
    """Give what a package's `__all__` lists that package's path. It takes its `globals()`."""
    for name in package["__all__"]:
        if callable(value := package.get(name)):
            value.__module__ = package["__name__"]
