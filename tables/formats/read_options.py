"""What a user can say about how files are to be read."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ...core.checks import check_flag, check_integer
from ...core.errors import SettingError, list_choices
from ...core.public import public

FORMATS = ("csv", "parquet", "arrow", "jsonl", "libsvm")
DATE_ORDERS = ("dmy", "mdy", "ymd")
_CHOICES = {
    "format": FORMATS,
    "decimal": (".", ","),
    "thousands": (",", ".", " ", "'"),
    "date_order": DATE_ORDERS,
}


def name_option(name: str, value: object) -> str:
    """Return how an option is given in Python and on the command line, for a message."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"Files({name}={value}) (--{'' if value else 'no-'}{flag})"
    shown = value if str(value).isalnum() else repr(value)
    return f"Files({name}={value!r}) (--{flag} {shown})"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `Files`. None leaves a matter to the file's contents."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    header: bool | None = None
    names: Sequence[str] | None = None
    decimal: str | None = None
    thousands: str | None = None
    date_order: str | None = None
    missing: Sequence[str] | None = None
    keep_blank_rows: bool = False
    fill_absent: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise SettingError(
                    f"{name} cannot be {value!r}; {list_choices(str(value), choices)}"
                )
        if self.decimal is not None and self.decimal == self.thousands:
            raise SettingError(f"decimal and thousands cannot both be {self.decimal!r}")
        checks: dict[str, Any] = {
            "encoding": _check_encoding,
            "delimiter": _check_delimiter,
            "skip_rows": lambda name, value: check_integer(name, value, 0),
            **dict.fromkeys(("header", "keep_blank_rows", "fill_absent"), check_flag),
            **dict.fromkeys(("names", "missing"), _check_words),
        }
        for name, check in checks.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))


@public
@dataclass(frozen=True, repr=False)
class Files(ReadOptions):
    """Files, with what their contents leave open. It can stand wherever a path can.

    An option that is not given is found from the files, or from how the model's training read them.

    Args:
        path: A path, folder, glob or URI, or a list of those.
        format: "csv", "parquet", "arrow", "jsonl" or "libsvm".
        encoding: The name of a Python codec, such as "cp1251".
        delimiter: One character, or "tab".
        skip_rows: The number of lines above the header.
        header: Whether there is a line of names. Without one, columns are f0, f1 and so on.
        names: Names for the columns. The file then has no header, unless `header` is True.
        decimal: "." or ",".
        thousands: ",", ".", " " or "'".
        date_order: "dmy", "mdy" or "ymd".
        missing: The words that mean a missing value, in place of NA, null and their kin. With an
            empty list, NA is a category like any other. Among numbers it is always missing.
        keep_blank_rows: Read a line of bare delimiters as a row in which every value is missing.
        fill_absent: Read a column that a file lacks as missing values.
    """

    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.paths or not all(isinstance(p, str | os.PathLike) for p in self.paths):
            raise SettingError(
                f"Files takes a path, folder, glob or URI, or a list of them, not {self.path!r:.80}"
            )

    @property
    def paths(self) -> list[Any]:
        return list(self.path) if isinstance(self.path, list | tuple) else [self.path]

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(
            **{field.name: getattr(self, field.name) for field in fields(ReadOptions)}
        )

    def __repr__(self) -> str:
        changed = [f.name for f in fields(ReadOptions) if getattr(self, f.name) != f.default]
        return f"Files({self.path!r}{''.join(f', {n}={getattr(self, n)!r}' for n in changed)})"


def _check_encoding(name: str, value: Any) -> str:
    try:
        "a".encode(value)  # Codecs such as "hex" are not for text.
        return codecs.lookup(value).name.removesuffix("-sig")
    except (LookupError, TypeError, ValueError):
        raise SettingError(f"there is no {name} {value!r}; one would be 'cp1252'") from None


def _check_delimiter(name: str, value: Any) -> str:
    text = "\t" if value in ("tab", "\\t") else value
    if not isinstance(text, str) or len(text) != 1 or not text.isascii() or text in '"\r\n\0':
        raise SettingError(f"{name} must be one ASCII character or 'tab', not {value!r}")
    return text


def _check_words(name: str, value: Any) -> tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str | int | float) for word in words):
        raise SettingError(f"{name} must be a list of words, not {value!r:.80}")
    return tuple(str(word).strip() for word in words)
