"""Small PyTorch modules, and a comparison of an imported one with PyTorch itself."""

import copy
import warnings

import numpy as np
import pytest

import stampflow.graph as sg
from stampflow.graph.ir.types import TensorType

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Lambda(nn.Module):
    """A module of these parts, whose `forward` is `function(self, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if torch.is_tensor(part) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Tagger(nn.Module):
    """A small transformer with tied weights, dropout and batch norm, and logits for each token."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 8, padding_idx=0), nn.Linear(8, 12)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.norm, self.head.weight = nn.BatchNorm1d(8), self.embed.weight

    def forward(self, tokens):
        x = self.layer(self.embed(tokens), src_key_padding_mask=tokens == 0)
        return self.head(self.norm(x.mT).mT)


def translate(module, arrays, keywords=None):
    from stampflow.graph.interop.torch.exporting import OUTPUT, Call, try_module
    from stampflow.graph.interop.torch.importer import import_module

    call = Call(module, keywords, [TensorType(a.shape[1:], a.dtype.name) for a in arrays])
    inputs = [sg.variable(f"x{i}", (None, *a.shape[1:]), a.dtype) for i, a in enumerate(arrays)]
    try_module(call)
    return import_module(call, inputs)[OUTPUT], lambda tensors: call.run(tensors)[OUTPUT]


def compare_with_torch(module, *inputs, keywords=None, backend="numpy", tolerance=1e-4):
    """Check the output in both modes, every gradient, and the buffers after a training pass."""
    from stampflow.graph.interop.torch.importer import read_weights

    module, arrays = copy.deepcopy(module), [x.numpy() for x in inputs]
    symbol, run = translate(module, arrays, keywords)
    values = read_weights(module)[0] | {f"x{i}": array for i, array in enumerate(arrays)}
    values = {
        n: values[n] if n[1:].isdigit() else values[n].astype("f4") for n in symbol.list_inputs()
    }
    executor = sg.from_json(symbol.to_json()).simple_bind(backend=backend, threads=1, **values)

    def check(actual, expected, name):
        expected = expected.detach().numpy()
        limit = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, 0, limit, err_msg=name)

    for is_train in False, True:
        with warnings.catch_warnings(action="ignore"):
            module.train(is_train)
            expected = run([x.clone() for x in inputs])
        check(executor.forward(is_train)[0], expected, f"the output, with is_train={is_train}")
    weights = torch.randn(expected.shape) / expected.numel() ** 0.5
    expected.backward(weights)
    executor.backward(weights.numpy())
    for name, parameter in module.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if parameter.requires_grad:
            check(executor.grad_dict.get(name, 0), gradient.to_dense(), name)
    for name, buffer in module.named_buffers():
        check(executor.aux_dict.get(name, executor.arg_dict.get(name, buffer)), buffer, name)
