"""Submitting, following and cancelling detached jobs, through Ray Jobs."""

import contextlib
import importlib.util
import os
import secrets
import shlex
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...core.errors import ClusterError, SettingError, hide_credentials
from ..launch import restarts
from ..launch.node_state import NodeState, read_token, token_environment
from ..launch.nodes import find_node
from ..launch.tls import derive_from_token, probe_tls
from .connection import using_environment

_INSTALL = "pip install 'stampflow[jobs]'"
_REQUEST_DEADLINE_S = 60.0
#: How long a cancelled job has, between SIGTERM and SIGKILL, to write its checkpoint.
_GRACE_S = 60
#: The commands that use all the CPUs that they are granted.
_PARALLEL_COMMANDS = "train", "plan", "predict", "evaluate"
#: Only the head has this resource. Ray places a job that asks for CPUs on any node.
_ON_HEAD = {"node:__internal_head__": 0.001}


def has_jobs_extra() -> bool:
    return all(map(importlib.util.find_spec, ("aiohttp", "aiohttp_cors", "grpc", "opencensus")))


class Jobs:
    """A client of one Ray Jobs server. `open_jobs` makes it."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit(self, arguments: Sequence[str], folder: str | None) -> str:
        """Run `stampflow` with these arguments on the head, and return the job's id."""
        if secret := next((word for word in arguments if hide_credentials(word) != word), None):
            raise SettingError(
                f"Ray logs a job's command, so it cannot hold the credentials in {secret}; put "
                "them in the nodes' environment, or the URI in a --config file on the head"
            )
        flags, resources = _read_flags(arguments, folder), dict[str, Any]()
        if "workers" in flags and "address" not in flags:  # Or it would start a private Ray.
            arguments = [*arguments, "--address", "auto"]
        if "workers" not in flags and arguments[0] in _PARALLEL_COMMANDS:
            n_cpus = self._choose_cpus(str(flags.get("threads", "")))
            resources = {"entrypoint_num_cpus": n_cpus, "entrypoint_resources": _ON_HEAD}
        resumes = flags.keys() & {"checkpoint-dir", "checkpoint_dir"}
        module = restarts.__name__ if resumes else "stampflow"
        command = shlex.join(["exec", "python", "-m", module, *arguments])
        return str(
            self._client.submit_job(
                entrypoint=f"cd {shlex.quote(folder)} && {command}" if folder else command,
                submission_id=f"stampflow-{secrets.token_hex(4)}",
                runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_GRACE_S)}},
                **resources,
            )
        )

    def _choose_cpus(self, threads: str) -> int:
        """Return the CPUs to ask for, for a job in one process. Ray grants it as many threads."""
        query = {"filter_keys": "is_head_node", "filter_predicates": "=", "filter_values": "True"}
        reply = self._client._do_request("GET", "/api/v0/nodes", params=query)
        reply.raise_for_status()
        heads = reply.json()["data"]["result"]["result"]
        n_cpus = int(max(head["resources_total"].get("CPU", 0) for head in heads))
        if not n_cpus and not threads:
            raise SettingError(
                "the head offers no CPUs; give --workers to use the other nodes, or --threads to "
                "run on the head all the same"
            )
        return min(n_cpus, int(threads)) if threads.isdecimal() else n_cpus

    def describe(self, job: str | None = None) -> list[dict[str, Any]]:
        """Return the state of one job, or of every submitted one, oldest first."""
        jobs = [details for details in self._client.list_jobs() if details.submission_id]
        if job is not None:
            jobs = [details for details in jobs if details.submission_id == job]
            if not jobs:
                raise SettingError(f"there is no job {job!r}; `stampflow job status` lists them")
        return [
            {
                "id": details.submission_id,
                "status": details.status.value.lower(),
                "exit_code": details.driver_exit_code,
                "command": hide_credentials(details.entrypoint),
            }
            for details in sorted(jobs, key=lambda details: details.start_time or 0)
        ]

    def read_logs(self, job: str) -> str:
        self.describe(job)
        return str(self._client.get_job_logs(job))

    def cancel(self, job: str) -> str:
        """Stop a job, wait for its end, and return its last status."""
        self.describe(job)
        self._client.stop_job(job)
        deadline = time.monotonic() + _GRACE_S + _REQUEST_DEADLINE_S
        while not (status := self._client.get_job_status(job)).is_terminal():
            if time.monotonic() > deadline:
                raise ClusterError(f"{job} was told to stop and still runs; see its logs")
            time.sleep(0.2)
        return str(status.value.lower())


def _read_flags(arguments: Sequence[str], folder: str | None) -> dict[str, Any]:
    """Return a command's flags, with the keys of its --config file if this machine has it too."""
    flags = {}
    for word, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if word.startswith("--"):
            name, sign, value = word[2:].partition("=")
            flags[name] = value if sign else following
    with contextlib.suppress(KeyError, OSError, ValueError):
        return tomllib.loads(Path(folder or "", flags["config"]).read_text("utf-8-sig")) | flags
    return flags


@contextlib.contextmanager
def open_jobs(url: str | None, token_file: Path | None) -> Iterator[Jobs]:
    """Reach the server at `url`, or else that of the cluster to which this machine belongs."""
    if not has_jobs_extra():
        raise SettingError(f"jobs need an extra, here and on the head: {_INSTALL}")
    if url is None:
        url, token_file = find_node().jobs_url, token_file or NodeState().token_file
        if url is None:
            raise ClusterError(f"the head takes no jobs; there, {_INSTALL} and start it again")
    elif not url.startswith(("http://", "https://")):
        raise SettingError(
            f"--url is that of Ray's dashboard, such as https://HEAD:8265, not {url}"
        )
    variables: dict[str, str | None] = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}
    if token_file is None and (path := os.environ.get("RAY_AUTH_TOKEN_PATH")):
        token_file = Path(path)
    token = None
    if token_file is not None:
        token = read_token(token_file)
        variables |= token_environment(token_file)
    from ray.exceptions import AuthenticationError

    try:
        with using_environment(variables), _securing(url, token) as (secure_url, verify):
            yield Jobs(_connect(secure_url, verify))
    except AuthenticationError:
        raise _wrong_token(url) from None
    except (OSError, RuntimeError) as error:
        reason = str(error).partition(os.linesep)[0]
        raise ClusterError(f"cannot use the Ray Jobs server at {url}: {reason}") from None


def _wrong_token(url: str) -> ClusterError:
    return ClusterError(
        f"the token for {url} is missing or wrong; give a copy of the head's as --token-file"
    )


@contextlib.contextmanager
def _securing(url: str, token: str | None) -> Iterator[tuple[str, str | bool]]:
    """Yield the URL to use, and the authority to verify its server by, or True for the system's.

    A head of ours is reached by HTTPS, whichever scheme was given.
    """
    parts, found = urlsplit(url), "none"
    with contextlib.suppress(OSError, ValueError):  # The request itself reports what is wrong.
        port = parts.port or (443 if parts.scheme == "https" else 80)
        found = probe_tls((parts.hostname or "", port), token)
    if found == "ours" and token:
        with tempfile.NamedTemporaryFile(buffering=0) as authority:
            authority.write(derive_from_token(token).ca_certificate)
            yield parts._replace(scheme="https").geturl(), authority.name
    elif found == "other" and parts.scheme == "http":
        raise _wrong_token(url)
    else:
        yield url, True


def _connect(url: str, verify: str | bool) -> Any:
    """Return Ray's client, with a timeout on each request, which it otherwise lacks."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, **{"timeout": _REQUEST_DEADLINE_S, **options})

    return Client(url, verify=verify)
