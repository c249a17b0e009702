"""The names and flags that the manual shows, which later releases must keep.

`python tests/test_public.py` prints them.
"""

import importlib
import inspect
import re
from pathlib import Path

import typer.main

from stampflow.cli.app import app

MODULES = "", ".accumulators", ".graph", ".nets", ".sklearn"
ROOT = Path(__file__).parents[1]
PAGES = {ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")}
PAGES -= {ROOT / "docs" / "architecture.md", ROOT / "docs" / "development.md"}
#: A member of a class is public only if the code of some page has its name.
CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
SHOWN = {
    word
    for page in PAGES
    for code in ([page.read_text()] if page.suffix == ".py" else CODE.findall(page.read_text()))
    for word in re.findall(r"\b[a-z]\w*", code)
}


def describe_call(name, function):
    """A line for each parameter, with the position and the plain default that it has."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = (
            ""
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            else f" at {position}"
        )
        is_plain = isinstance(parameter.default, str | int | float | tuple | None)
        yield f"{name}({parameter.name}{f'={parameter.default!r}' * is_plain}){place}"


def describe_class(name, kind):
    is_made_by_users = not issubclass(kind, Exception) and kind.__name__ not in (
        "Model",
        "Executor",
    )
    yield from describe_call(name, kind) if is_made_by_users else [name]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("stampflow")]
    for member in sorted({member for base in ours for member in vars(base)} & SHOWN):
        value = getattr(kind, member)
        if inspect.isroutine(value) and callable(value) and not member.endswith("_request"):
            yield from describe_call(f"{name}.{member}", value)
        elif hasattr(value, "__get__") and not member.endswith("_request"):
            yield f"{name}.{member}"


def describe_command(name, command):
    yield name
    for parameter in command.params:
        yield from (
            f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts if flag[0] == "-"
        )
    for word, inner in getattr(command, "commands", {}).items():
        yield from describe_command(f"{name} {word}", inner)


def list_surface():
    for suffix in MODULES:
        module = importlib.import_module(f"stampflow{suffix}")
        for word in module.__all__:
            name, value = f"sf{suffix}.{word}", getattr(module, word)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield from describe_call(name, value) if callable(value) else [name]
    yield from describe_command("stampflow", typer.main.get_command(app))


def test_nothing_public_is_lost_or_added_by_accident():
    listed = set(Path(__file__).with_name("public.txt").read_text().splitlines())
    value = set(list_surface())
    assert not listed - value, "programs may rely on these"
    assert not value - listed, "if these are meant to be public, add them to public.txt"


if __name__ == "__main__":
    print(*list_surface(), sep="\n")
