"""A training step of imported modules beside PyTorch's own, in CPU time on one thread.

Needs `torch` and `transformers`. Arguments name the models, and `compile` adds `torch.compile`.
"""

import copy
import importlib
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

import stampflow as sf

TURNS = 5
# Transformers imports a package called kernels, which the script of that name would hide.
sys.path.remove(str(Path(__file__).resolve().parent))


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


def with_torch(module, x, y, is_compiled):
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

    return step


def measure(name, module, x, y):
    net = sf.Network.from_torch(module, ["x"], optimizer=sf.nets.AdamW(1e-4), micro_batches=1)
    with sf.Trainer(net, "y", threads=1, quiet=True) as trainer:
        steps = {"Stampflow": lambda: trainer.step({"x": x, "y": y})}
        steps["eager"] = with_torch(copy.deepcopy(module), x, y, is_compiled=False)
        if "compile" in sys.argv:
            steps["compiled"] = with_torch(copy.deepcopy(module), x, y, is_compiled=True)
        losses, seconds = [step() for step in steps.values()], {key: [] for key in steps}
        assert max(losses) < 1.1 * min(losses), losses  # Their dropout differs.
        for _ in range(TURNS):
            for key, step in steps.items():
                began = time.process_time()
                step()
                seconds[key].append(time.process_time() - began)
    times = {key: statistics.median(values) for key, values in seconds.items()}
    shown = (f"{key} {1000 * t:.0f} ms ({t / times['Stampflow']:.2f}x)" for key, t in times.items())
    print(f"{name}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    makers = {"gpt": make_gpt, "minilm": make_minilm, "resnet": make_resnet}
    for name in [name for name in makers if name in sys.argv] or makers:
        torch.manual_seed(0)
        measure(name, *makers[name]())
