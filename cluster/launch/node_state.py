"""The private folder that describes this machine's node: its token, keys, record and log."""

import contextlib
import fcntl
import json
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ...core.errors import ClusterError, SettingError
from ...core.files import write_atomically
from .processes import Process
from .tls import derive_from_token

FOLDER_VARIABLE = "STAMPFLOW_STATE_DIR"
_TOKEN_LENGTHS = range(16, 4097)


@dataclass(frozen=True)
class NodeRecord:
    """The address and the processes of a node that `stampflow cluster start` started."""

    #: The head's host:port.
    address: str
    node_ip: str
    is_head: bool
    #: Where Ray keeps this node's logs and sockets.
    ray_folder: str
    #: The head's Ray Jobs server, if it has one.
    jobs_url: str | None
    #: The supervisor, and then the processes that it had started when the node was ready.
    processes: list[Process]
    #: Whether Ray's TLS is on, with the certificates in the state folder.
    tls: bool = False
    #: The Slurm job that started it, if one did.
    slurm_job: str | None = None

    def is_running(self) -> bool:
        return self.processes[0].is_alive()


class NodeState:
    """Reads and writes the state folder of this machine's node."""

    def __init__(self) -> None:
        state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        # The host's name keeps machines apart that share a home.
        default = Path(state_home, "stampflow", socket.gethostname())
        self.folder = Path(os.environ.get(FOLDER_VARIABLE) or default).absolute()
        self.token_file = self.folder / "token"
        self.log_file = self.folder / "node.log"
        self.record_file = self.folder / "node.json"
        self.tls_files = [self.folder / name for name in ("ca.pem", "cert.pem", "key.pem")]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder if need be, and keep any other start or stop out of it."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise ClusterError(
                f"cannot use {self.folder}: {error.strerror}; name another in {FOLDER_VARIABLE}"
            ) from None
        try:
            if not self._is_private():
                raise ClusterError(
                    f"{self.folder} is to hold the cluster's token, so it must be yours alone; "
                    f"give it mode 700, or name another folder in {FOLDER_VARIABLE}"
                )
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ClusterError(
                    "another `stampflow cluster start` or `stop` is at work here; wait for its end"
                ) from None
            yield
        finally:
            os.close(descriptor)

    def _is_private(self) -> bool:
        status = self.folder.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077

    def read(self) -> NodeRecord | None:
        """Return the last node's record. One that others could have written does not count."""
        try:
            if not self._is_private():
                return None
            fields = json.loads(self.record_file.read_text())
            processes = [Process(*process) for process in fields.pop("processes")]
            return NodeRecord(**fields, processes=processes)
        except OSError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ClusterError(f"{self.record_file} is damaged; delete it") from None

    def read_running(self) -> NodeRecord | None:
        record = self.read()
        return record if record and record.is_running() else None

    def write(self, record: NodeRecord) -> None:
        with write_atomically(self.record_file) as file:
            file.write(json.dumps(asdict(record)).encode())

    def install_token(self, source: Path | None, *, may_create: bool) -> None:
        """Write the token: that of `source`, or else the last one, or else a new one."""
        if source is not None:
            token = read_token(source)
        elif self.token_file.exists():
            token = read_token(self.token_file)
        elif may_create:
            token = secrets.token_hex(32)
        else:
            raise SettingError(
                "joining a cluster needs its token; copy the file that `stampflow cluster status` "
                "names on the head, and give it as --token-file"
            )
        _write_private(self.token_file, token.encode())

    def install_certificates(self, names: Sequence[str]) -> None:
        """Write the TLS files of a node that has these host names and IP addresses."""
        made = derive_from_token(read_token(self.token_file), names)
        contents = made.ca_certificate, made.certificate, made.key
        for path, content in zip(self.tls_files, contents, strict=True):
            _write_private(path, content)

    def environment(self, tls: bool) -> dict[str, str | None]:
        """Return the variables to set, or to remove if None, for Ray to use this node's files."""
        variables = token_environment(self.token_file)
        if tls:
            names = "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"
            variables |= zip(names, map(str, self.tls_files), strict=True)
            variables["RAY_USE_TLS"] = "1"
        return variables


def _write_private(path: Path, content: bytes) -> None:
    with write_atomically(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(content)


def read_token(path: Path) -> str:
    """Return the token in a file, or raise `SettingError`."""
    try:
        with path.open("rb") as file:
            token = file.read(_TOKEN_LENGTHS.stop + 2).strip()
    except OSError as error:
        # The path is left out, since it may be a token that was given in a file's place.
        raise SettingError(f"cannot read the token file: {error.strerror}") from None
    if len(token) not in _TOKEN_LENGTHS or not all(32 < byte < 127 for byte in token):
        raise SettingError(f"{path} holds no token: one word of 16 or more ASCII characters")
    return token.decode()


def token_environment(token_file: Path) -> dict[str, str | None]:
    """Return the variables to set, or to remove if None, so that Ray uses this token."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": None,
        "RAY_AUTH_TOKEN_PATH": str(token_file),
    }
