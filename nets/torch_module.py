"""A PyTorch module as the `fn` of a `Network`. PyTorch is imported when one is made."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ..core.errors import GraphError, SettingError
from .parameter_groups import check_names

if TYPE_CHECKING:
    from ..graph import Symbol
    from ..graph.interop.torch.exporting import Call
    from ..graph.ir.types import TensorType
    from ..tables.schema.schema import Feature
    from .inputs import Inputs


def require_torch(what: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise SettingError(f"{what} needs PyTorch: pip install 'stampflow[torch]'")


class TorchModule:
    """A module, copies of its weights as they are now, and the columns that `forward` is given."""

    def __init__(self, module: Any, inputs: Any, loss: Callable[..., Any] | None) -> None:
        require_torch("from_torch")
        from ..graph.interop.torch.importer import read_weights, widen

        self._keywords = check_names("inputs", inputs) if isinstance(inputs, Mapping) else None
        listed = list(inputs.values()) if self._keywords else inputs
        if isinstance(listed, str) or not isinstance(listed, Sequence):
            listed = [listed]
        #: For each argument, the name of a column, or those of several that stand side by side.
        self._inputs = [x if isinstance(x, str) else check_names("inputs", x) for x in listed]
        if not self._inputs or not all(self._inputs):
            raise SettingError("inputs must name the columns that forward is given")
        module = widen(module)
        self.weights, self.frozen = read_weights(module)
        self._module, self.loss, self.__name__ = module, loss, type(module).__name__

    def __call__(self, inputs: "Inputs") -> NoReturn:
        raise SettingError("a network from PyTorch cannot be a part of another network")

    def __repr__(self) -> str:
        return f"<the module {self.__name__}>"

    @property
    def columns(self) -> tuple[str, ...]:
        names = (
            name for x in self._inputs for name in ([_split(x)[0]] if isinstance(x, str) else x)
        )
        return tuple(dict.fromkeys(names))

    def list_eval_submodules(self) -> list[str]:
        """Return the outermost submodules that stay in evaluation mode while it trains."""
        from ..graph.interop.torch.exporting import find_eval_submodules

        names = find_eval_submodules(self._module)
        return [name for name in names if name.rpartition(".")[0] not in names]

    def try_on(self, features: Sequence["Feature"]) -> tuple[int, ...]:
        """Return the shape of one row's output, given these columns."""
        from ..graph.interop.torch.exporting import try_module

        return try_module(self._describe_call(features, None))

    def build(
        self,
        inputs: "Inputs",
        features: Sequence["Feature"],
        labels: Sequence["Symbol"],
        is_sparse: bool,
    ) -> tuple[dict[str, "Symbol"], "Symbol | None"]:
        """Return the outputs, of which the main one has the name "", and any loss."""
        from .. import graph
        from ..graph.interop.torch.exporting import LOSS, OUTPUT, try_module
        from ..graph.interop.torch.importer import import_module

        def read(entry: str | Sequence[str]) -> "Symbol":
            if not isinstance(entry, str):
                return graph.stack([graph.cast(inputs[name], "float32") for name in entry], 1)
            name, part = _split(entry)
            readers = {"mask": inputs.mask, "length": inputs.lengths, "offsets": inputs.lengths}
            return readers.get(part, inputs.__getitem__)(name)

        labels = labels if self.loss else []
        call = self._describe_call(features, [_describe_row(label.type) for label in labels])
        try_module(call)
        outputs = import_module(call, [*map(read, self._inputs), *labels], is_sparse=is_sparse)
        if OUTPUT not in outputs:
            raise GraphError("the module's output does not depend on its inputs")
        main, loss = outputs.pop(OUTPUT), outputs.pop(LOSS, None)
        return {"": main} | outputs, loss

    def _describe_call(
        self, features: Sequence["Feature"], labels: Sequence["TensorType"] | None
    ) -> "Call":
        """Without `labels`, the call leaves out the loss."""
        from ..graph.interop.torch.exporting import Call
        from ..graph.ir.types import TensorType

        by_name = {feature.name: feature for feature in features}

        def describe(entry: str | Sequence[str]) -> TensorType:
            if not isinstance(entry, str):
                return TensorType((len(entry), *by_name[entry[0]].shape), "float32")
            name, part = _split(entry)
            shape, dtype = by_name[name].shape, str(by_name[name].dtype).replace("uint8", "int64")
            if part in ("length", "offsets"):
                return TensorType((), "int64")
            return TensorType(shape, "bool" if part == "mask" else dtype)

        types, loss = list(map(describe, self._inputs)), None if labels is None else self.loss
        parts = {i: _split(x) for i, x in enumerate(self._inputs) if isinstance(x, str)}
        flat = [i for i, (_, part) in parts.items() if part == "flat"]
        offsets = {i: by_name[name].size for i, (name, part) in parts.items() if part == "offsets"}
        return Call(self._module, self._keywords, types, labels or (), loss, flat, offsets)


def find_torch_module(settings: object) -> TorchModule | None:
    """Return the module that a network's settings were made from by `from_torch`, if any."""
    fn = getattr(settings, "fn", None)
    return fn if isinstance(fn, TorchModule) else None


def _split(entry: str) -> tuple[str, str]:
    """Return an input's column, and the form in which it asks for its lists, if any."""
    name, _, part = entry.rpartition(":")
    return (name, part) if name and part in ("mask", "length", "flat", "offsets") else (entry, "")


def _describe_row(kind: "TensorType") -> "TensorType":
    return kind._replace(shape=(kind.shape or ())[1:])
