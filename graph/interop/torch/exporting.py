"""Calling a module: eagerly, to check it, and under `torch.export`, in either mode."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ....core.errors import GraphError
from ...ir.types import TensorType

#: The rows of the example that is traced. 0 and 1 would be taken for fixed sizes.
EXAMPLE_ROWS = 3
#: The names of the module's main output and of the loss, which no submodule can have.
OUTPUT, LOSS = ".output", ".loss"


# The rule of a bag knows its offsets by this op, and leaves the padding out by their lengths.
_bag_offsets = torch.library.custom_op(
    "stampflow::bag_offsets",
    lambda lengths, size: torch.arange(len(lengths)) * size,
    mutates_args=(),
    schema="(Tensor lengths, int size) -> Tensor",
)
_bag_offsets.register_fake(lambda lengths, size: torch.empty_like(lengths))


@dataclass(frozen=True)
class Call:
    """A module, and how it and its loss are called."""

    module: Any
    #: The keyword of each input, or None if they go by position.
    keywords: Sequence[str] | None
    #: The type of one row of each input, and of each label.
    inputs: Sequence[TensorType]
    labels: Sequence[TensorType] = ()
    loss: Callable[..., Any] | None = None
    #: The inputs that are lists to be given end to end, and the padded length of each input that
    #: has the lengths of such lists and stands for their offsets. Both are by position.
    flat: Collection[int] = ()
    offsets: Mapping[int, int] = field(default_factory=dict)

    def run(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the outputs by name, with the main one first, and then the loss."""
        given, labels = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        given = [x.flatten() if i in self.flat else x for i, x in enumerate(given)]
        for i, size in self.offsets.items():
            given[i] = _bag_offsets(given[i], size)
        if self.keywords is None:
            result = self.module(*given)
        else:
            result = self.module(**dict(zip(self.keywords, given, strict=True)))
        named = _name_tensors(result)
        has_logits = torch.is_tensor(getattr(result, "logits", None))
        if not named and not has_logits:
            raise GraphError(f"forward must return a tensor, not a {type(result).__name__}")
        output = result.logits if has_logits else named.get("logits", next(iter(named.values())))
        named = {OUTPUT: output} | ({} if torch.is_tensor(result) else named)
        if self.loss is not None:
            named[LOSS] = _call_loss(self.loss, output if has_logits else result, labels)
        return named

    def make_example(self, high: int = 1) -> list[Any]:
        """Return made-up rows, whose integers are below `high`."""
        generator = torch.Generator().manual_seed(0)
        return [
            torch.rand(shape, generator=generator)
            if kind.dtype == "float32"
            else torch.randint(high, shape, generator=generator).to(getattr(torch, kind.dtype))
            for kind in (*self.inputs, *self.labels)
            for shape in [(EXAMPLE_ROWS, *kind.sizes)]
        ]


def _name_tensors(result: Any) -> dict[str, Any]:
    if torch.is_tensor(result) or not isinstance(result, Mapping | list | tuple):
        result = vars(result) if hasattr(result, "__dataclass_fields__") else [result]
    keys = result.keys() if isinstance(result, Mapping) else getattr(result, "_fields", None)
    values = result.values() if isinstance(result, Mapping) else result
    pairs = zip(keys or range(len(result)), values, strict=True)
    return {str(key): value for key, value in pairs if torch.is_tensor(value)}


def _call_loss(loss: Callable[..., Any], output: Any, labels: Sequence[Any]) -> Any:
    """A loss of two arguments gets several labels side by side, and None for no label."""
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(output, *labels)
    except TypeError:
        labels = [torch.stack(list(labels), 1) if labels else None]
    losses = loss(output, *labels)
    if not torch.is_tensor(losses) or not losses.ndim:
        raise GraphError("loss must return a tensor with a loss for each row: use reduction='none'")
    return losses


def find_eval_submodules(module: Any) -> dict[str, Any]:
    """Return the parts that the user set to evaluate, in a module that is in training mode.

    `from_pretrained` sets a whole model to evaluate. If that has weights to learn, it trains.
    """
    loaded = {
        inner
        for part in module.modules()
        if hasattr(part, "from_pretrained") and not part.training
        if any(parameter.requires_grad for parameter in part.parameters())
        for inner in part.modules()
    }
    parts = module.named_modules() if module.training else ()
    return {name: part for name, part in parts if not part.training and part not in loaded}


@contextlib.contextmanager
def _in_mode(module: Any, is_training: bool) -> Iterator[None]:
    flags = [(part, part.training) for part in module.modules()]
    evaluating = find_eval_submodules(module).values()
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        module.train(is_training)
        for part in evaluating:
            part.training = False
        with torch.enable_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for part, flag in flags:
            part.training = flag


def try_module(call: Call) -> tuple[int, ...]:
    """Refuse what an export would get wrong in silence. Return the shape of one row's output."""
    errors = []
    for high in 2, 1:  # An embedding may have one row.
        try:
            with _in_mode(call.module, is_training=False):
                example = call.make_example(high)
                named = call.run(example)
                reversed_part = call.run([tensor.flip(0)[:2] for tensor in example])
            break
        except GraphError:
            raise
        except Exception as error:
            errors.append(error)
    else:
        kinds = ", ".join(
            str(t._replace(shape=(None, *t.sizes))) for t in (*call.inputs, *call.labels)
        )
        raise GraphError(f"the module or its loss fails on {kinds}: {errors[-1]!r}") from errors[-1]
    output = named[OUTPUT]
    _refuse_own_gradients(named.get(LOSS, output).grad_fn)
    if output.shape[:1] != (EXAMPLE_ROWS,):
        raise GraphError(f"for {EXAMPLE_ROWS} rows, forward gives the shape {tuple(output.shape)}")
    whole, part = output.detach().float().flip(0)[:2], reversed_part[OUTPUT].detach().float()
    limit = 1e-3 * float(whole.nan_to_num(0, 0, 0).abs().max()) + 1e-6
    if whole.shape != part.shape or not torch.allclose(whole, part, 0, limit, equal_nan=True):
        raise GraphError(
            "in evaluation mode, a row's output is random or depends on the other rows; check "
            "batch_first, and the dim of each softmax, mean or sum"
        )
    return tuple(output.shape[1:])


def _refuse_own_gradients(root: Any) -> None:
    """An export has only the forward pass of an autograd function, and no backward hook."""
    pending, seen = [root], {None, root}
    while pending and root is not None:
        node = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise GraphError(
                f"{type(node).__name__} is a gradient of the module's own, which cannot be traced; "
                "write it with detach(), as in `x + (f(x) - x).detach()`"
            )
        earlier = {source for source, _ in node.next_functions} - seen
        pending += earlier
        seen |= earlier


class _Wrapper(nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, run: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._run = module, run

    def forward(self, *tensors: Any) -> Any:
        return self._run(tensors)


def export(call: Call, *, is_training: bool) -> tuple[Any, list[str]]:
    """Return the undecomposed program and its outputs' names. Submodules' outputs come last."""
    names: list[str] = []
    inner: dict[str, Any] = {}

    def run(tensors: Sequence[Any]) -> tuple[Any, ...]:
        named = call.run(tensors)
        named |= {name: tensor for name, tensor in inner.items() if name not in named}
        names[:] = named
        inner.clear()
        return tuple(named.values())

    def keep(name: str, _module: Any, _inputs: Any, result: Any) -> None:
        for tensor in list(_name_tensors(result).values())[:1]:
            inner[name] = tensor.clone()  # It may be overwritten later.

    example = tuple(call.make_example())
    rows = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_in_mode(call.module, is_training))
        for name, part in call.module.named_modules():
            if name:
                stack.enter_context(part.register_forward_hook(functools.partial(keep, name)))
            if isinstance(part, nn.TransformerEncoder | nn.TransformerDecoder):
                stack.enter_context(part.register_forward_pre_hook(_trust_mask, with_kwargs=True))
        try:
            program = torch.export.export(
                _Wrapper(call.module, run), example, dynamic_shapes=(rows,), strict=False
            )
        except GraphError:
            raise
        except Exception as error:
            raise GraphError(
                "torch.export cannot trace the module; its code must not branch on a tensor's "
                f"values, nor fix the number of rows. {type(error).__name__}: {error}"
            ) from error
    return program, names


def _trust_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Unless it is told, a transformer looks at the values of its mask to see if it is causal."""
    hint = "is_causal" if isinstance(module, nn.TransformerEncoder) else "tgt_is_causal"
    bound = inspect.signature(module.forward).bind(*args, **kwargs)
    if hint in bound.signature.parameters:
        bound.arguments[hint] = bool(bound.arguments.get(hint))
    return bound.args, bound.kwargs
