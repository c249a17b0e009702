"""Reading a graph from JSON: Stampflow's own, or MXNet's."""

import json
import os

from ..core.errors import ArchiveError, GraphError
from . import saving
from .interop.mxnet.document import is_mxnet
from .interop.mxnet.symbols import read_symbol
from .symbol import Symbol


def load(path: str | os.PathLike[str]) -> Symbol:
    """Read a file from `Symbol.save`, or an MXNet `-symbol.json`. No code in it is run."""
    try:
        with open(path, "rb") as file:
            saving.check_size(os.fspath(path), n_bytes=os.fstat(file.fileno()).st_size)
            text = file.read(None if os.path.isfile(path) else saving.MAX_BYTES + 1)
    except OSError as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror}") from error
    return _parse(text, os.fspath(path))


def from_json(text: str | bytes) -> Symbol:
    """Undo `Symbol.to_json`, or read MXNet's JSON."""
    return _parse(text, "the JSON")


def _parse(text: str | bytes, source: str) -> Symbol:
    saving.check_size(source, n_bytes=len(text) if isinstance(text, str | bytes) else 0)
    try:
        document = json.loads(text)
    except (RecursionError, TypeError, ValueError) as error:
        raise GraphError(f"{source} is not a graph, or is truncated: {error}") from None
    if isinstance(document, dict) and isinstance(nodes := document.get("nodes"), list):
        saving.check_size(source, n_nodes=len(nodes))
    if isinstance(document, dict) and document.get("format") == saving.FORMAT:
        return Symbol(*saving.decode(document, source))
    if is_mxnet(document):
        return read_symbol(document, source)
    raise GraphError(f"{source} is not a graph of Stampflow's or MXNet's")
