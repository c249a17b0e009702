"""Two single-threaded processes in one Gloo process group, which run what they are sent."""

import contextlib
import multiprocessing
import os
import tempfile

import hosts

_DEADLINE_S = 600


def _serve(rank, store, pipe, on_hosts):
    if on_hosts:
        hosts.enter(hosts.HOSTS[rank])
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if on_hosts else "lo"
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    import torch.distributed

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    state = {}
    while job := pipe.recv():
        function, arguments = job
        pipe.send(function(rank, state, *arguments))


@contextlib.contextmanager
def start_pair(on_hosts=False):
    """Yield `call(function, *args)`, which runs `function(rank, state, *args)` on both ranks."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []

    def call(function, *arguments):
        for pipe in pipes:
            pipe.send((function, arguments))
        assert all(pipe.poll(_DEADLINE_S) for pipe in pipes)
        return [pipe.recv() for pipe in pipes]

    with tempfile.TemporaryDirectory() as folder:
        for rank in range(2):
            parent_end, child_end = context.Pipe()
            processes.append(
                context.Process(target=_serve, args=(rank, f"{folder}/store", child_end, on_hosts))
            )
            processes[-1].start()
            child_end.close()
            pipes.append(parent_end)
        try:
            yield call
        finally:
            for process in processes:
                process.kill()
