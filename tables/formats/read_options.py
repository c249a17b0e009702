"""What a user can say about how files are to be read."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ...core.checks import check_flag, integer, one_of, to_python
from ...core.errors import SettingError, hide_credentials
from ...core.public import public
from ...core.settings import SettingsBase, setting

FORMATS = "csv", "parquet", "arrow", "jsonl", "libsvm"


def name_option(name: str, value: object) -> str:
    """Return how an option is given in Python and on the command line, for a message."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"Files({name}={value}) (--{'' if value else 'no-'}{flag})"
    shown = value if str(value).isalnum() else repr(value)
    return f"Files({name}={value!r}) (--{flag} {shown})"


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
    value = to_python(value)
    words = list(map(to_python, value)) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str | int | float) for word in words):
        raise SettingError(f"{name} must be a list of words, not {value!r:.80}")
    return tuple(str(word).strip() for word in words)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(SettingsBase):
    """The options of `Files`. None leaves a matter to the file's contents."""

    format: str | None = setting(None, one_of(*FORMATS), "csv, parquet, arrow, jsonl or libsvm.")
    encoding: str | None = setting(None, _check_encoding, "A Python codec, such as cp1251.")
    delimiter: str | None = setting(None, _check_delimiter, "One character, or tab.")
    skip_rows: int | None = setting(None, integer(0), "The number of lines above the header.")
    skip_footer: int | None = setting(
        None, integer(0, 10_000), "The number of lines under the rows, such as totals or notes."
    )
    header: bool | None = setting(
        None, check_flag, "Whether a line names the columns. If none does, they are f0, f1..."
    )
    names: Sequence[str] | None = setting(
        None,
        _check_words,
        "Names for the columns. The file then has no header, unless header says so.",
        commas=True,
    )
    decimal: str | None = setting(None, one_of(".", ","), "The decimal mark: a point or a comma.")
    thousands: str | None = setting(
        None, one_of(",", ".", " ", "'"), "Between thousands: a comma, point, space or apostrophe."
    )
    date_order: str | None = setting(None, one_of("dmy", "mdy", "ymd"), "dmy, mdy or ymd.")
    missing: Sequence[str] | None = setting(
        None,
        _check_words,
        "The words for a missing value, in place of NA, null and their kin. With no words, NA is a "
        "category like any other. Among numbers it is always missing.",
    )
    keep_blank_rows: bool | None = setting(None, check_flag, "A line of bare delimiters is a row.")
    fill_absent: bool | None = setting(False, check_flag, "A column that a file lacks is missing.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decimal is not None and self.decimal == self.thousands:
            raise SettingError(f"decimal and thousands cannot both be {self.decimal!r}")


@public
@dataclass(frozen=True, repr=False)
class Files(ReadOptions):
    """Files with options that say how to read them. Pass it wherever a path can go.

    An option that is not given is found from the files, or from how the model's training read them.

    Args:
        path: A path, folder, glob or URI, or a list of those.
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
        return ReadOptions(**{f.name: getattr(self, f.name) for f in fields(ReadOptions)})

    def __repr__(self) -> str:
        changed = [f.name for f in fields(ReadOptions) if getattr(self, f.name) != f.default]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"Files({hide_credentials(repr(self.path))}{options})"
