"""An all-reduce of float32, in place, between two processes: our two links beside Gloo."""

import functools
import itertools
import statistics
import time

import numpy as np
from gloo import start_pair
from harness import describe_machine

from stampflow.actors.mesh import Mesh, Topology, WorkerAddress

LINKS = "shared_memory", "flight"
SIZES_KIB = 1, 16, 128, 1024, 4096, 16384, 65536


def open_ports(rank, kept):
    places = [WorkerAddress("127.0.0.1", "local", 0)] * 2
    kept |= {link: Mesh(rank, Topology(places, link, b"s" * 32, 30)) for link in LINKS}
    kept["stamps"] = itertools.count()
    return {link: kept[link].addresses for link in LINKS}


def connect(rank, kept, addresses):
    for link in LINKS:
        kept[link].connect([own[link] for own in addresses])


def time_calls(rank, kept, link, kib):
    """Return the median milliseconds of a call."""
    import torch.distributed

    allocate = np.empty if link == "gloo" else kept[link].group.allocate
    if (link, kib) not in kept:
        kept[link, kib] = allocate(kib * 256, "float32")
    array, times = kept[link, kib], []
    array[:] = rank + 1
    if link == "gloo":
        reduce = functools.partial(torch.distributed.all_reduce, torch.from_numpy(array))
    else:

        def reduce():
            kept[link].group.all_reduce(next(kept["stamps"]), array, array)

    for _ in range(100 if kib <= 1024 else 8):
        began = time.perf_counter()
        reduce()
        times.append(time.perf_counter() - began)
    assert (array == 3 * 2.0 ** (len(times) - 1)).all()
    return 1e3 * statistics.median(times)


def main():
    describe_machine("pyarrow", "torch")
    with start_pair() as call:
        call(connect, call(open_ports))
        for kib in SIZES_KIB:
            turns = [
                [max(call(time_calls, link, kib)) for link in ("gloo", *LINKS)] for _ in range(7)
            ]
            gloo, *ours = np.median(turns, axis=0)
            pairs = zip(LINKS, ours, strict=True)
            figures = "".join(f"  {link} {ms:7.3f} ms ({gloo / ms:5.2f}x)" for link, ms in pairs)
            print(f"{kib:>6} KiB: gloo {gloo:7.3f} ms{figures}")


if __name__ == "__main__":
    main()
