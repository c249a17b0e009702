"""Submitting, following and cancelling detached jobs, through Ray Jobs."""

import contextlib
import importlib.util
import os
import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import ClusterError, SettingError
from ..launch.node_state import NodeState, read_token, token_environment
from ..launch.nodes import find_node
from .private_home import override_environment

_INSTALL = "pip install 'stampflow[jobs]'"
_REQUEST_DEADLINE_S = 60.0
#: How long a cancelled job has, between SIGTERM and SIGKILL, to write its checkpoint.
_GRACE_S = 60


def has_jobs_extra() -> bool:
    return all(map(importlib.util.find_spec, ("aiohttp", "aiohttp_cors", "grpc", "opencensus")))


class Jobs:
    """A client of one Ray Jobs server. `open_jobs` makes it."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit(self, arguments: Sequence[str], folder: str | None) -> str:
        """Run `stampflow` with these arguments on the head, and return the job's id."""
        flags = {argument.partition("=")[0] for argument in arguments}
        if "--workers" in flags and "--address" not in flags:  # Or it would start a private Ray.
            arguments = [*arguments, "--address", "auto"]
        command = shlex.join(["exec", "python", "-m", "stampflow", *arguments])
        return str(
            self._client.submit_job(
                entrypoint=f"cd {shlex.quote(folder)} && {command}" if folder else command,
                submission_id=f"stampflow-{secrets.token_hex(4)}",
                runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_GRACE_S)}},
            )
        )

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
                "command": details.entrypoint,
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
        raise SettingError(f"--url is that of Ray's dashboard, such as http://HEAD:8265, not {url}")
    variables: dict[str, str | None] = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}
    if token_file is not None:
        read_token(token_file)
        variables |= token_environment(token_file)
    from ray.exceptions import AuthenticationError

    try:
        with override_environment(variables):
            yield Jobs(_connect(url))
    except AuthenticationError:
        raise ClusterError(
            f"the token for {url} is missing or wrong; give a copy of the head's as --token-file"
        ) from None
    except (OSError, RuntimeError) as error:
        reason = str(error).partition(os.linesep)[0]
        raise ClusterError(f"cannot use the Ray Jobs server at {url}: {reason}") from error


def _connect(url: str) -> Any:
    """Return Ray's client, with a timeout on each request, which it otherwise lacks."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, *arguments: Any, **options: Any) -> Any:
            return super()._do_request(*arguments, **{"timeout": _REQUEST_DEADLINE_S, **options})

    return Client(url)
