"""Two processes of one thread that are joined by Gloo on loopback, and run what they are sent."""

import contextlib
import multiprocessing
import os
import tempfile

_DEADLINE_S = 600


def _serve(rank, store, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    import torch.distributed

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    kept = {}
    while job := pipe.recv():
        pipe.send(job[0](rank, kept, *job[1:]))


@contextlib.contextmanager
def start_pair():
    """Yield `call(function, *arguments)`, which runs `function(rank, kept, *arguments)` on both."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []

    def call(*job):
        for pipe in pipes:
            pipe.send(job)
        assert all(pipe.poll(_DEADLINE_S) for pipe in pipes)
        return [pipe.recv() for pipe in pipes]

    with tempfile.TemporaryDirectory() as folder:
        for rank in range(2):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(rank, f"{folder}/store", theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            yield call
        finally:
            for process in processes:
                process.kill()
