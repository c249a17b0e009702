"""Compare the MXNet importer with MXNet itself, op by op and on networks of its model zoo.

    python scripts/check-mxnet.py /path/to/python-with-mxnet [--backend numpy] [--only REGEX]

That interpreter runs this file too. It exports each case's symbol, random parameters, outputs,
gradients and updated states to a temporary folder, from which Stampflow loads and runs them.
"""

import argparse
import itertools
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

#: The largest error allowed, as a share of the largest value of the array that MXNet gives.
TOLERANCE = {"float32": 2e-5, "float64": 1e-6}
#: Networks and their image sizes. They run in float64: in float32, rounding flips enough ReLUs
#: that two correct runs disagree on the gradients.
ZOO = {
    "resnet18_v1": 64,
    "resnet18_v2": 64,
    "resnet50_v1": 64,
    "mobilenet0.25": 64,
    "mobilenetv2_0.25": 64,
    "vgg11_bn": 32,
    "alexnet": 96,
    "squeezenet1.0": 224,
    "squeezenet1.1": 224,
    "densenet121": 224,
    "inceptionv3": 299,
}
#: The inputs whose gradient MXNet refuses or, for SELU below 0, gets wrong.
NO_GRADIENT = {"Embedding": "c", "softmax_cross_entropy": "a", "LeakyReLU.*selu": "c"}

rng = np.random.RandomState(0)


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


def positive(*shape):
    return rng.uniform(0.5, 2, shape).astype("float32")


def whole(low, high, *shape, dtype="float32"):
    """Values with ties and zeros among them."""
    return rng.randint(low, high, shape).astype(dtype)


def list_arithmetic(sym):
    """Yield (op, inputs, attributes). An input is an array, or None for MXNet to infer."""
    stems = ["plus", "minus", "mul", "div", "mod", "power", "maximum", "minimum", "equal"]
    for stem in [*stems, "not_equal", "greater", "greater_equal", "lesser", "lesser_equal"]:
        low = 1 if stem == "power" else -3
        for dtype in ("float32", "int32"):
            a, b = whole(low, 4, 3, 4, dtype=dtype), whole(1, 4, 3, 4, dtype=dtype)
            yield f"_{stem}", [a, b], {}
            yield f"broadcast_{stem}", [a, b[:1]], {}
            yield f"_{stem}_scalar", [a], {"scalar": 2}
            yield f"_{stem}_scalar", [a], {"scalar": 2.5}
            if hasattr(sym._internal, f"_r{stem}_scalar"):
                yield f"_r{stem}_scalar", [b], {"scalar": 7}
    yield "_mul_scalar", [whole(-3, 4, 5, dtype="int32")], {"scalar": 2.5, "is_int": False}
    yield "elemwise_add", [normal(2, 3), None], {}
    yield "_greater", [normal(2, 3), None], {}
    yield "add_n", [normal(2, 3), None, None], {}
    yield "add_n", [normal(2, 3)], {}
    for op in ("exp", "log", "log1p", "sqrt", "rsqrt", "reciprocal"):
        yield op, [positive(3, 4)], {}
    unary = ["abs", "negative", "square", "relu", "sigmoid", "tanh", "softsign", "identity"]
    for op in [*unary, "BlockGrad", "zeros_like", "ones_like"]:
        yield op, [whole(-3, 4, 3, 4)], {}
    for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
        yield "Activation", [whole(-3, 4, 3, 4)], {"act_type": kind}
    for kind in ("leaky", "elu", "selu", "gelu"):
        yield "LeakyReLU", [whole(-3, 4, 3, 4)], {"act_type": kind, "slope": 0.3}
    for size in (1, 3):
        yield "LeakyReLU", [normal(2, 3, 4), normal(size)], {"act_type": "prelu"}
    for dtype in ("float32", "int32"):
        yield "clip", [whole(-3, 4, 4, 5, dtype=dtype)], {"a_min": -1, "a_max": 2}
    for dtype in ("float64", "float16", "int32"):
        yield "ColumnRoles", [normal(3, 4) * 5], {"dtype": dtype}
    yield "where", [whole(0, 2, 3, 3), normal(3, 3), None], {}
    yield "where", [np.float32([1, 0, 2]), normal(3, 3), normal(3, 3)], {}
    yield "_zeros", [], {"shape": (2, 3)}
    yield "_ones", [], {"shape": (2,), "dtype": "int32"}
    yield "_full", [], {"shape": (2, 3), "value": 1.5}


def list_tensors():
    flags = (False, True)
    axes = (None, (), 0, 1, -1, (0, 2), (-1, -3), (0, 1, 2))
    for op, axis, keepdims, exclude in itertools.product(
        ("sum", "mean", "max"), axes, flags, flags
    ):
        yield op, [whole(0, 3, 2, 3, 4)], {"axis": axis, "keepdims": keepdims, "exclude": exclude}
    for op in ("sum", "mean", "max"):
        yield op, [whole(0, 9, 2, 3, dtype="int32")], {"axis": 1}
    for flip_a, flip_b in itertools.product(flags, flags):
        attrs = {"transpose_a": flip_a, "transpose_b": flip_b}
        yield "dot", [normal(3, 3), normal(3, 3)], attrs
        yield "dot", [normal(3, 2, 3), normal(3, 4, 3)], attrs
        yield "batch_dot", [normal(2, 3, 3), normal(2, 3, 3)], attrs
    for a, b in (((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2))):
        yield "dot", [normal(*a), normal(*b)], {}
    yield "batch_dot", [normal(2, 2, 3, 4), normal(2, 2, 4, 5)], {}
    for shape in ((4, 0, 2), (-1, 0), (0, -1), (-2,), (2, -2, 1), (-3, 4), (0, -3), (-3, -2)):
        yield "Reshape", [normal(2, 3, 4)], {"shape": shape}
    for shape in ((-4, 1, 2, -2), (2, -4, -1, 3, -2), (-1, 0, -4, 2, -1), (-3, -1, 2)):
        yield "Reshape", [normal(2, 3, 4)], {"shape": shape}
    for shape in ((-1, 0), (0, -3), (-2, 2, 2, -4)):
        yield "Reshape", [normal(2, 3, 4)], {"shape": shape, "reverse": True}
    yield "Reshape", [normal(2, 3, 4)], {"target_shape": (0, 4)}
    yield "Reshape", [normal(2, 3, 4)], {"target_shape": (7, 0, 2), "keep_highest": True}
    yield "reshape_like", [normal(2, 6), normal(3, 4)], {}
    yield "broadcast_to", [normal(2, 1, 1)], {"shape": (0, 3, 1)}
    yield "broadcast_like", [normal(2, 1), normal(2, 3)], {}
    yield "Flatten", [normal(2, 3, 4)], {}
    yield "Flatten", [normal(3)], {}
    for axis in (0, -1):
        yield "expand_dims", [normal(2, 3)], {"axis": axis}
    for shape, axis in (((1, 3, 1), None), ((1, 1), None), ((1, 3, 1), -1), ((1, 1), (0, 1))):
        yield "squeeze", [normal(*shape)], {"axis": axis}
    for order in ((), (1, 2, 0)):
        yield "transpose", [normal(2, 3, 4)], {"axes": order}
    yield "slice", [normal(4, 5, 2)], {"begin": (1, None), "end": (9, -1)}
    yield "slice", [normal(4, 5)], {"begin": (None, 4), "end": (None, 0), "step": (-1, -2)}
    yield "slice", [normal(4, 5)], {"begin": (0, 1), "end": (4, 5), "step": (None, 2)}
    yield "slice_axis", [normal(4, 5)], {"axis": -1, "begin": -3, "end": None}
    yield "slice_axis", [normal(4, 5)], {"axis": 0, "begin": 1, "end": -1}
    for count, axis, squeezes in ((2, -1, False), (1, 1, False), (3, 1, True), (4, 2, True)):
        attrs = {"num_outputs": count, "axis": axis, "squeeze_axis": squeezes}
        yield "SliceChannel", [normal(2, 3, 4)], attrs
    yield "Concat", [normal(2, 3), normal(2, 1)], {}
    yield "Concat", [normal(2, 3), normal(1, 3)], {"dim": -2}
    yield "stack", [normal(2, 3), normal(2, 3)], {"axis": -1}
    indices = np.float32([[-5, -1, 0, 0], [1.7, 2, 4, 9]])
    for mode, axis in itertools.product(("clip", "wrap"), (0, -1)):
        yield "take", [normal(3, 4), indices], {"mode": mode, "axis": axis}
    yield "take", [normal(3, 4), whole(0, 3, 5, dtype="int32")], {"mode": "raise"}
    yield "one_hot", [indices], {"depth": 4}
    yield "one_hot", [indices], {"depth": 4, "on_value": 5, "off_value": -1, "dtype": "int32"}
    yield "Embedding", [indices, None], {"input_dim": 4, "output_dim": 3}


def list_layers():
    flags = (False, True)
    for flatten, no_bias in itertools.product(flags, flags):
        attrs = {"num_hidden": 5, "flatten": flatten, "no_bias": no_bias}
        yield "FullyConnected", [normal(2, 3, 4)], attrs
    yield "Dropout", [normal(3, 4)], {"p": 0}
    for fixed, frozen, axis in itertools.product(flags, flags, (1, -1)):
        attrs = {"fix_gamma": fixed, "use_global_stats": frozen, "axis": axis, "momentum": 0.7}
        yield "BatchNorm", [normal(4, 3, 2, 5)], attrs
    yield "BatchNorm", [normal(6, 3)], {}
    yield "BatchNorm_v1", [normal(4, 3, 2, 5)], {"fix_gamma": False}
    yield "LayerNorm", [normal(2, 3, 4)], {}
    yield "LayerNorm", [normal(2, 3, 4)], {"axis": 1, "eps": 0.1}
    for op in ("Convolution", "Convolution_v1"):
        for more in ({}, {"stride": (2, 1), "pad": (1, 2)}, {"dilate": (2, 1), "num_group": 2}):
            yield op, [normal(2, 4, 7, 6)], {"kernel": (3, 2), "num_filter": 6, **more}
    windows = [(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1)]
    kinds = [{"pool_type": "avg", "count_include_pad": flag} for flag in flags] + [{}]
    for window, kind, rule in itertools.product(windows, kinds, ("valid", "full")):
        attrs = {key: (n, n) for key, n in zip(("kernel", "stride", "pad"), window, strict=True)}
        yield "Pooling", [whole(-3, 2, 2, 2, 7, 8)], {**attrs, **kind, "pooling_convention": rule}
    yield "Pooling", [normal(1, 2, 5, 4)], {"kernel": (2, 3)}
    for kind in ("max", "avg"):
        yield "Pooling", [whole(0, 3, 2, 3, 4, 5)], {"global_pool": True, "pool_type": kind}
    for op in ("softmax", "log_softmax"):
        for attrs in ({}, {"axis": 1, "temperature": 2.5}, {"dtype": "float64"}):
            yield op, [normal(2, 3, 4)], attrs
    yield "SoftmaxActivation", [normal(2, 3)], {}
    yield "SoftmaxActivation", [normal(2, 3, 4)], {"mode": "channel"}


def list_losses():
    layouts = [
        ({}, (6, 4), (6,)),
        ({"smooth_alpha": 0.1}, (6, 4), (6,)),
        ({"preserve_shape": True}, (2, 3, 4), (2, 3)),
        ({"multi_output": True}, (2, 4, 3, 2), (2, 3, 2)),
    ]
    normalizations = ("null", "batch", "valid")
    for layout, rule, ignores in itertools.product(layouts, normalizations, (False, True)):
        attrs = {"normalization": rule, "use_ignore": ignores, "ignore_label": 1, "grad_scale": 3}
        yield "SoftmaxOutput", [normal(*layout[1]), whole(0, 4, *layout[2])], attrs | layout[0]
    yield "SoftmaxOutput", [normal(3, 4), np.float32([-1, 2, 0])], {"use_ignore": True}
    yield "SoftmaxOutput", [normal(3, 4), positive(3, 4)], {"normalization": "batch"}
    yield "SoftmaxOutput", [normal(3, 4), None], {}
    yield "SoftmaxOutput", [normal(3, 4, 2, 2), None], {"multi_output": True}
    for kind in ("Linear", "Logistic", "MAE"):
        for shape in ((4, 1), (4, 3), (4, 3, 2)):
            yield f"{kind}RegressionOutput", [normal(*shape), None], {"grad_scale": 2}
    for rule in normalizations:
        yield "MakeLoss", [normal(4, 3)], {"normalization": rule, "grad_scale": 2}
    yield "make_loss", [normal(4, 3)], {}
    for scale in (1, 30):
        yield "softmax_cross_entropy", [normal(6, 4) * scale, whole(0, 4, 6)], {}


def export_ops(mx, folder, only):
    cases = [*list_arithmetic(mx.sym), *list_tensors(), *list_layers(), *list_losses()]
    for number, (op, inputs, attrs) in enumerate(cases):
        title = f"{op} {attrs} on {[x if x is None else f'{x.dtype}{x.shape}' for x in inputs]}"
        if not re.search(only, title):
            continue
        names = "cab"[: len(inputs)]  # Not alphabetical, so that the listed order is tested.
        build = getattr(mx.sym, op, None) or getattr(mx.sym._internal, op)
        symbol = build(*map(mx.sym.var, names), name="node", **attrs)
        bound = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
        arrays = fill_arrays(symbol, bound, "Output" in op and "Regression" not in op)
        stem = folder / f"{number:04}"
        symbol.save(f"{stem}-symbol.json")
        params = {f"arg:{n}": mx.nd.array(x, dtype=x.dtype) for n, x in arrays.items()}
        mx.nd.save(f"{stem}-0000.params", params)
        record(mx, stem, title, "op", {name: x.shape for name, x in bound.items()}, {})


def fill_arrays(symbol, bound, as_labels):
    args, _, states = symbol.infer_shape(**{name: x.shape for name, x in bound.items()})
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    draw = (lambda *shape: whole(0, 3, *shape)) if as_labels else positive
    return {
        n: draw(*s) for n, s in zip(names, [*(args or ()), *(states or ())], strict=True)
    } | bound


def export_legacy(mx, folder, only):
    """Rewrite a classifier in the forms of MXNet 0.8, which MXNet 1.9 still reads."""
    if not re.search(only, "legacy"):
        return
    net = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=4, no_bias=True)
    net = mx.sym.Activation(mx.sym.BatchNorm(net, name="bn"), act_type="tanh")
    net = mx.sym.Pooling(net * 2 + net, kernel=(2, 2), stride=(2, 2), pool_type="avg")
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=3), name="softmax")
    bound = {"data": normal(5, 2, 6, 6), "softmax_label": whole(0, 3, 5)}
    nodes, numbers = [], {}
    old_names = {"elemwise_add": "_Plus", "_mul_scalar": "_MulScalar", "SoftmaxOutput": "Softmax"}
    for number, node in enumerate(json.loads(net.tojson())["nodes"]):
        if node["name"] not in net.list_auxiliary_states():
            numbers[number] = len(nodes)
            node["op"] = old_names.get(node["op"], node["op"])
            node["inputs"] = [[numbers[n], i] for n, i, _ in node["inputs"] if n in numbers]
            node["param"], node["attr"] = node.pop("attrs", {}), {"ctx_group": "one"}
            nodes.append(node | {"backward_source_id": -1})
    variables = [number for number, node in enumerate(nodes) if node["op"] == "null"]
    document = {"nodes": nodes, "arg_nodes": variables, "heads": [[len(nodes) - 1, 0]]}
    (folder / "legacy-symbol.json").write_text(json.dumps(document))
    arrays = fill_arrays(net, bound, as_labels=False)
    parts = [struct.pack("<3Q", 0x112, 0, len(arrays))]
    for i, x in enumerate(arrays.values()):
        layout = f"<2I{x.ndim}q3i" if i % 2 else f"<I{x.ndim}I3i"  # The two oldest, in turn.
        parts += [struct.pack(layout, *[0xF993FAC8] * (i % 2), x.ndim, *x.shape, 1, 0, 0)]
        parts += [(x if x.ndim < 2 else x - 1).tobytes()]
    parts += [struct.pack("<Q", len(arrays))]
    parts += [struct.pack("<Q", len(name) + 4) + f"arg:{name}".encode() for name in arrays]
    (folder / "legacy-0000.params").write_bytes(b"".join(parts))
    record(mx, folder / "legacy", "legacy", "op", {"data": bound["data"].shape}, {})


def export_zoo(mx, folder, only):
    for name, size in ZOO.items():
        if not re.search(only, name):
            continue
        mx.random.seed(0)
        net = mx.gluon.model_zoo.vision.get_model(name, classes=10)
        net.apply(lambda block: setattr(block, "_rate", 0))  # Dropout's masks cannot be compared.
        net.cast("float64")
        net.initialize(mx.init.Xavier(magnitude=2), force_reinit=True)
        net.hybridize()
        data = rng.normal(size=(2, 3, size, size))
        net(mx.nd.array(data, dtype="float64")).wait_to_read()
        net.export(str(folder / name))
        record(mx, folder / name, name, "network", {"data": data.shape}, {"data": data})


def record(mx, stem, title, kind, shapes, data):
    """Run the files that were exported, and save what Stampflow must reproduce."""
    symbol = mx.sym.load(f"{stem}-symbol.json")
    arrays = {name[4:]: x for name, x in dict(mx.nd.load(f"{stem}-0000.params")).items()}
    arrays |= {name: mx.nd.array(x, dtype=x.dtype) for name, x in data.items()}
    args = {name: arrays[name] for name in symbol.list_arguments()}
    states = {name: arrays[name] for name in symbol.list_auxiliary_states()}
    grads = {n: mx.nd.zeros_like(x) for n, x in args.items() if np.dtype(x.dtype).kind == "f"}
    for pattern, name in NO_GRADIENT.items():
        if re.match(pattern, title):
            del grads[name]
    executor = symbol.bind(mx.cpu(), args, grads, dict.fromkeys(grads, "write"), states)
    saved = {f"data {name}": x for name, x in data.items()}
    saved |= {f"inference {i}": y.asnumpy() for i, y in enumerate(executor.forward(False))}
    outputs = [y.asnumpy() for y in executor.forward(True)]
    saved |= {f"training {i}": y for i, y in enumerate(outputs)}
    if grads and all(y.dtype.kind == "f" for y in outputs):
        seeds = [normal(*y.shape).astype(y.dtype) for y in outputs]
        executor.backward([mx.nd.array(seed, dtype=seed.dtype) for seed in seeds])
        saved |= {f"seed {i}": seed for i, seed in enumerate(seeds)}
        saved |= {f"gradient {name}": g.asnumpy() for name, g in grads.items()}
    saved |= {f"state {name}": x.asnumpy() for name, x in states.items()}
    np.savez(f"{stem}.npz", **saved)
    case = {"title": title, "kind": kind, "names": list_names(symbol), "shapes": shapes}
    case["inferred"] = [list(part or ()) for part in symbol.infer_shape(**shapes)]
    Path(f"{stem}.case").write_text(json.dumps(case))


def list_names(symbol):
    return [symbol.list_arguments(), symbol.list_outputs(), symbol.list_auxiliary_states()]


def compare(stem, case, backend):
    """Return the largest relative error of each kind of result. Raises if a case fails."""
    from stampflow import graph

    symbol = graph.load(f"{stem}-symbol.json")
    assert list_names(symbol) == case["names"], f"the names are {list_names(symbol)}"
    inferred = json.loads(json.dumps(symbol.infer_shape(**case["shapes"])))
    assert inferred == case["inferred"], f"the shapes are {inferred}, not {case['inferred']}"
    saved = {}
    with np.load(f"{stem}.npz") as archive:
        for key, array in archive.items():
            saved.setdefault(key.split()[0], {})[key.split()[1]] = array
    data, seeds = saved.pop("data", {}), saved.pop("seed", {})
    params = graph.load_params(f"{stem}-0000.params")
    executor = symbol.simple_bind("write" if seeds else "null", backend=backend, **data, **params)
    results = {}
    for mode in ("inference", "training"):
        results[mode] = {
            str(i): y.copy() for i, y in enumerate(executor.forward(mode == "training"))
        }
    if seeds:
        executor.backward(list(seeds.values()))
    results |= {"gradient": executor.grad_dict, "state": executor.aux_dict}
    errors = {}
    for part, arrays in saved.items():
        # A gradient that is 0 in theory is all rounding, so it is measured against the others.
        floor = 1e-3 * max(np.abs(x).max() for x in arrays.values()) or 1
        for name, expected in arrays.items():
            actual = results[part][name]
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
                f"{part} is {actual!r}"
            )
            error = np.abs(actual.astype(float) - expected).max() / max(
                np.abs(expected).max(), floor
            )
            limit = TOLERANCE["float64" if case["kind"] == "network" else "float32"]
            assert error <= limit, f"{part} {name} is off by {error:.1e}"
            errors[part] = max(errors.get(part, 0), error)
    return errors


def describe(errors):
    return ", ".join(f"{part} {error:.1e}" for part, error in errors.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="an interpreter that can import mxnet")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--only", default="", help="a pattern for the titles of the cases to run")
    parser.add_argument("--export", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.export:
        import mxnet

        export_ops(mxnet, options.export, options.only)
        export_legacy(mxnet, options.export, options.only)
        export_zoo(mxnet, options.export, options.only)
        return 0
    n_passed, n_failed, worst = 0, 0, {}
    with tempfile.TemporaryDirectory() as folder:
        # MXNet's own kernels are the reference, not oneDNN's.
        env = os.environ | {"MXNET_MKLDNN_ENABLED": "0", "MXNET_SUBGRAPH_BACKEND": "NONE"}
        command = [options.python, __file__, "", "--only", options.only, "--export", folder]
        export = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True)
        if export.returncode:
            sys.exit(f"MXNet could not export the cases:\n{export.stderr[-2000:]}")
        for path in sorted(Path(folder).glob("*.case")):
            case = json.loads(path.read_text())
            try:
                errors = compare(path.with_suffix(""), case, options.backend)
            except Exception as error:
                n_failed += 1
                print(f"FAILED {case['title']}: {type(error).__name__}: {error}")
                continue
            n_passed += 1
            if case["kind"] == "network":
                print(f"{case['title']}: {describe(errors)}", flush=True)
            else:
                worst |= {part: max(error, worst.get(part, 0)) for part, error in errors.items()}
    print(f"single ops, at worst: {describe(worst)}")
    print(f"{n_passed} passed, {n_failed} failed")
    return int(n_failed > 0 or not n_passed)


if __name__ == "__main__":
    sys.exit(main())
