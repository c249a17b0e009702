"""The public surface, which later releases must keep. `python tests/test_public.py` prints it."""

import importlib
import inspect
from pathlib import Path

import typer.main

from stampflow.cli.app import app

MODULES = "", ".accumulators", ".graph", ".nets", ".sklearn"


def describe_call(name, function):
    """A line for each parameter, with the position and the plain default that it has."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, own in enumerate(parameters):
        place = "" if own.kind in (own.KEYWORD_ONLY, own.VAR_KEYWORD) else f" at {position}"
        is_plain = isinstance(own.default, str | int | float | tuple | None)
        yield f"{name}({own.name}{f'={own.default!r}' * is_plain}){place}"


def describe_class(name, kind):
    is_made_by_users = not issubclass(kind, Exception) and kind.__name__ not in (
        "Model",
        "Executor",
    )
    yield from describe_call(name, kind) if is_made_by_users else [name]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("stampflow")]
    for member in sorted({member for base in ours for member in vars(base) if member[0] != "_"}):
        found = getattr(kind, member)
        if inspect.isroutine(found) and callable(found) and not member.endswith("_request"):
            yield from describe_call(f"{name}.{member}", found)
        elif hasattr(found, "__get__") and not member.endswith("_request"):
            yield f"{name}.{member}"


def describe_command(name, command):
    yield name
    for own in command.params:
        yield from (f"{name} {flag}" for flag in own.opts + own.secondary_opts if flag[0] == "-")
    for word, inner in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {word}", inner)


def list_surface():
    for suffix in MODULES:
        module = importlib.import_module(f"stampflow{suffix}")
        for word in module.__all__:
            name, found = f"sf{suffix}.{word}", getattr(module, word)
            if inspect.isclass(found):
                yield from describe_class(name, found)
            else:
                yield from describe_call(name, found) if callable(found) else [name]
    yield from describe_command("stampflow", typer.main.get_command(app))


def test_nothing_public_is_lost_or_added_by_accident():
    listed = set(Path(__file__).with_name("public.txt").read_text().splitlines())
    found = set(list_surface())
    assert not listed - found, "programs may rely on these"
    assert not found - listed, "if these are meant to be public, add them to public.txt"


if __name__ == "__main__":
    print(*list_surface(), sep="\n")
