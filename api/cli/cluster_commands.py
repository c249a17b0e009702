"""The commands that start nodes and submit jobs. Each imports what it needs when it runs."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import SettingError
from .options import AsJson, option

_PORT, _JOBS_PORT = 6379, 8265

TokenFile = Annotated[Path | None, option("A file that holds the cluster's token.", metavar="FILE")]
Url = Annotated[
    str | None, option("A Ray Jobs server. By default, that of this machine's cluster.")
]
Job = Annotated[str, typer.Argument(help="The id that submit printed.")]

_cluster = typer.Typer(help="Make this machine a node of a cluster.", no_args_is_help=True)
_job = typer.Typer(help="Follow and cancel submitted jobs.", no_args_is_help=True)


def add_commands(app: typer.Typer) -> None:
    app.add_typer(_cluster, name="cluster")
    app.command(context_settings={"allow_interspersed_args": False})(submit)
    app.add_typer(_job, name="job")


def _port_option(text: str, default: int) -> Any:
    return option(f"{text} With 0, any that is free.", min=0, max=65535, show_default=str(default))


@_cluster.command()
def start(
    head: Annotated[bool, typer.Option("--head", help="Begin a new cluster.")] = False,
    address: Annotated[str | None, option("Join the head at host:port.")] = None,
    token_file: TokenFile = None,
    node_ip: Annotated[
        str | None, option("The IP address at which other nodes reach this one.")
    ] = None,
    cpus: Annotated[int | None, option("CPUs to offer. By default, those granted.", min=0)] = None,
    port: Annotated[int | None, _port_option("The head's port.", _PORT)] = None,
    jobs_port: Annotated[int | None, _port_option("The head's port for jobs.", _JOBS_PORT)] = None,
    tls: Annotated[bool, option("Encrypt Ray's traffic. All nodes must agree.")] = True,
    block: Annotated[
        bool, typer.Option("--block", help="Stay until the node ends; a signal stops it.")
    ] = False,
) -> None:
    """Start a head, or a node that joins one. Token authentication and TLS are on."""
    if head == (address is not None):
        raise SettingError("give either --head, to begin a cluster, or --address, to join one")
    if not head and (port, jobs_port) != (None, None):
        raise SettingError("--port and --jobs-port are for --head; --address has the head's port")
    from ..cluster.launch.node_state import NodeState
    from ..cluster.launch.nodes import NodeSettings, start_node, wait_for_node
    from ..core.cpu.threads import available_cpus

    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    cpus = available_cpus() if cpus is None else cpus
    port, jobs_port = (
        _PORT if port is None else port,
        _JOBS_PORT if jobs_port is None else jobs_port,
    )
    settings = NodeSettings(address, node_ip, cpus, port, jobs_port, tls)
    node = start_node(settings, token_file)
    if head:
        print(f"Started a head at {node.address} with {cpus} CPU(s).")
        print(f"To add a machine, copy {NodeState().token_file} to it and run there:")
        flags = f"--address {node.address} --token-file FILE" + " --no-tls" * (not tls)
        print(f"  stampflow cluster start {flags}", flush=True)
    else:
        print(f"Joined {node.address} as {node.node_ip} with {cpus} CPU(s).", flush=True)
    if block:
        wait_for_node(node)


@_cluster.command("status")
def show_cluster(as_json: AsJson = False) -> None:
    """List the nodes of the cluster to which this machine belongs."""
    from ..cluster.launch.nodes import describe_cluster

    about = describe_cluster()
    if as_json:
        print(json.dumps(about))
        return
    nodes = about.pop("nodes")
    for name, value in about.items():
        print(f"{name:<12}{value or 'none'}")
    width = max(len(node["ip"]) for node in nodes) + 2
    print(f"\n{'node':<{width}}cpus  state")
    for node in nodes:
        state = ("alive" if node["alive"] else "gone") + (", head" if node["head"] else "")
        print(f"{node['ip']:<{width}}{node['cpus']:<6}{state}")


@_cluster.command()
def stop() -> None:
    """End what start began on this machine, and no other Ray."""
    from ..cluster.launch.nodes import stop_node

    print("Stopped this machine's node." if stop_node() else "No node runs on this machine.")


def submit(
    command: Annotated[list[str], typer.Argument(help="Such as: train DATA --label COL ...")],
    folder: Annotated[
        str | None, option("The head's folder to run in. Without --url, the current one.")
    ] = None,
    url: Url = None,
    token_file: TokenFile = None,
) -> None:
    """Run a stampflow command on the head, detached from this terminal, and print its id."""
    from ..cluster.ray.jobs import open_jobs

    with open_jobs(url, token_file) as jobs:
        print(jobs.submit(command, folder or (None if url else os.getcwd())))


@_job.command("status")
def show_jobs(
    job: Annotated[str | None, typer.Argument(help="By default, every job.")] = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """Show whether jobs are pending, running, succeeded, failed or stopped."""
    from ..cluster.ray.jobs import open_jobs

    with open_jobs(url, token_file) as jobs:
        summaries = jobs.describe(job)
    if as_json:
        print(json.dumps({"jobs": summaries} if job is None else summaries[0]))
        return
    lines = [f"{about['id']}  {about['status']:<9}  {about['command']}" for about in summaries]
    print("\n".join(lines) or "No job has been submitted.")


@_job.command()
def logs(job: Job, url: Url = None, token_file: TokenFile = None) -> None:
    """Print what a job has written so far."""
    from ..cluster.ray.jobs import open_jobs

    with open_jobs(url, token_file) as jobs:
        print(jobs.read_logs(job), end="")


@_job.command()
def cancel(job: Job, url: Url = None, token_file: TokenFile = None) -> None:
    """Send a job SIGTERM, and wait for its end."""
    from ..cluster.ray.jobs import open_jobs

    with open_jobs(url, token_file) as jobs:
        print(f"{job}  {jobs.cancel(job)}")
