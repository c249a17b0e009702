"""The errors and the warning that Stampflow raises. All can be pickled, and none shows a secret."""

import difflib
import re
import sys
import warnings
from collections.abc import Iterable

#: A URI's user and password, also after a mistyped scheme. A password may hold any character, so
#: it runs to the last "@".
_USER = re.compile(r"(?<=[/:\\])[\w%.+-]{0,200}:\S{0,2000}@")
_SECRET_PARAMETER = re.compile(
    r"(?i)([?&][\w-]{0,40}(?:sig|secret|token|pass|key|credential)[\w-]{0,40}=)[^&\s'\"]+"
)


def hide_credentials(text: str) -> str:
    """Return the text without the keys, passwords and signatures of any URI in it."""
    return _SECRET_PARAMETER.sub(r"\1***", _USER.sub("***@", text))


class StampflowError(Exception):
    """The base of every error that a user can cause or act on."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(hide_credentials(a) if isinstance(a, str) else a for a in args))


class SettingError(StampflowError, ValueError):
    """An argument or a flag has a value that cannot be used."""


class DataError(StampflowError, ValueError):
    """A table or an array cannot be used as it is."""


class ArchiveError(StampflowError):
    """A saved file is absent, damaged, of another kind, or cannot be written."""


class GraphError(StampflowError, ValueError):
    """A graph cannot be built, read, bound or run as it is."""


class ShapeError(GraphError):
    """Shapes do not fit together, or cannot be inferred."""


class UnknownOpError(GraphError):
    """No op of that name is registered."""


class GraphIndexError(GraphError, IndexError):
    """A node or a symbol has no such input or output."""


class StampError(StampflowError):
    """A flush named a stamp other than the accumulator's, or came before a contribution."""


class TrainingError(StampflowError):
    """Training cannot go on, for example because it diverged."""


class ClusterError(StampflowError):
    """The cluster cannot be started, reached or used."""


class WorkerLostError(ClusterError):
    """A worker's process died or stopped answering."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class DeviceError(WorkerLostError):
    """A GPU failed. CUDA can do no more in that process, so its worker counts as lost."""


class LinkError(ClusterError):
    """A link to a peer broke or timed out. The cause usually lies with that peer."""

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        #: The rank that noticed, and then the peers that it could not reach.
        self.ranks = ranks


class StampflowWarning(UserWarning):
    """Something was handled in a way that the user should know about."""


def warn(message: str) -> None:
    """Raise a `StampflowWarning` at the line of the user's program that led here."""
    level, frame, package = 1, sys._getframe(), __name__.partition(".")[0]
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == package:
        level, frame = level + 1, frame.f_back
    warnings.warn(hide_credentials(message), StampflowWarning, stacklevel=level)


def list_choices(name: str, choices: Iterable[str], limit: int = 12) -> str:
    """Return the end of a message about an unknown `name`: the closest choice, or all of them."""
    choices = list(choices)
    by_folded = {choice.casefold(): choice for choice in choices}
    if matches := difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.75):
        return f"did you mean {by_folded[matches[0]]!r}?"
    if not choices:
        return "there are none"
    more = f" and {len(choices) - limit} more" if len(choices) > limit else ""
    return f"the choices are {', '.join(map(repr, choices[:limit]))}{more}"
