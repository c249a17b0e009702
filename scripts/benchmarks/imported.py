"""A training step of imported modules beside PyTorch's own: its wall time, and the peak memory.

Needs `torch` and `transformers`. Arguments name the models, and the comparisons: `threads` (one
process of 2 threads) and `workers` (2 processes of 1, beside DDP). By default it runs them all.
`compile` adds `torch.compile` to `threads`. Each contender has fresh processes.
"""

import contextlib
import importlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import stampflow as sf

TURNS, WARM_UPS = 5, 2
# Transformers imports a package called kernels, which the script of that name would hide.
sys.path[:] = [entry for entry in sys.path if entry != str(Path(__file__).resolve().parent)]


def make_gpt():
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    gpt = importlib.import_module("char_gpt").GPT
    return gpt(128, n_layers=4, context=128), *torch.randint(128, (2, 16, 128))


def make_minilm():
    sizes = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    module = transformers.BertForSequenceClassification(
        transformers.BertConfig(hidden_size=384, **sizes)
    )
    return module, torch.randint(30_000, (16, 64)), torch.randint(2, (16,))


def make_resnet():
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    module = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=10, **sizes)
    )
    return module, torch.randn(8, 3, 224, 224), torch.randint(10, (8,))


MAKERS = {"gpt": make_gpt, "minilm": make_minilm, "resnet": make_resnet}


def make(name, threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return MAKERS[name]()


def measure(step):
    """Return the first loss, a step's median seconds, and this process's peak MiB."""
    losses, seconds = [step() for _ in range(WARM_UPS)], []
    for _ in range(TURNS):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return losses[0], statistics.median(seconds), int(peak) / 1024


def with_stampflow(name, workers):
    module, x, y = make(name, 1)
    net = sf.Network.from_torch(module, ["x"], optimizer=sf.nets.AdamW(1e-4), micro_batches=workers)
    with contextlib.ExitStack() as stack:
        where = {"threads": 2}
        if workers > 1:
            where = {"cluster": stack.enter_context(sf.Cluster(workers=workers, threads=1))}
        trainer = stack.enter_context(sf.Trainer(net, "y", quiet=True, **where))
        return measure(lambda: trainer.step({"x": x, "y": y}))


def with_torch(name, is_compiled=False, rank=None, folder=None):
    module, x, y = make(name, 2 if rank is None else 1)
    if rank is not None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", rank=rank, world_size=2
        )
        module = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        x, y = x.chunk(2)[rank], y.chunk(2)[rank]
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)

    def compute_loss():
        output = module(x)
        logits = getattr(output, "logits", output)
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())

    compute = torch.compile(compute_loss) if is_compiled else compute_loss

    def step():
        optimizer.zero_grad()
        (loss := compute()).backward()
        optimizer.step()
        return loss.item()

    return measure(step)


def run_apart(function, *calls):
    """Make the calls at once, each in a new process, and return the mean of their figures."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        results = [future.result() for future in [pool.submit(function, *x) for x in calls]]
    return list(map(statistics.mean, zip(*results, strict=True)))


def report(title, results, shows_memory):
    losses, ours = [loss for loss, _, _ in results.values()], results["Stampflow"][1]
    assert max(losses) < 1.1 * min(losses), losses  # Their dropout differs.
    shown = (
        f"{key} {1000 * seconds:.0f} ms ({seconds / ours:.2f}x)"
        + f", {peak:.0f} MiB" * shows_memory
        for key, (_, seconds, peak) in results.items()
    )
    print(f"{title}: {'; '.join(shown)}", flush=True)


def compare_threads(name):
    results = {"Stampflow": run_apart(with_stampflow, (name, 1))}
    results["eager"] = run_apart(with_torch, (name,))
    if "compile" in sys.argv:
        results["compiled"] = run_apart(with_torch, (name, True))
    report(f"{name}, 2 threads", results, shows_memory=True)


def compare_workers(name):
    results = {"Stampflow": run_apart(with_stampflow, (name, 2))}
    with tempfile.TemporaryDirectory() as folder:
        results["DDP"] = run_apart(with_torch, *((name, False, rank, folder) for rank in range(2)))
    report(f"{name}, 2 workers", results, shows_memory=False)


def choose(options):
    return [name for name in options if name in sys.argv] or options


if __name__ == "__main__":
    comparisons = {"threads": compare_threads, "workers": compare_workers}
    for comparison in choose(comparisons):
        for name in choose(MAKERS):
            comparisons[comparison](name)
