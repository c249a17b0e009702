"""The registry of functions that translate MXNet's ops, and `Call`, which each is given."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ....core.errors import GraphError
from ...build import variable
from ...ir.scopes import update_attrs
from ...symbol import Symbol
from .attributes import Attributes
from .document import BARE_ANNOTATIONS, NodeRecord


class Call(Attributes):
    """One call of an MXNet op: its attributes, and its inputs, which are already translated."""

    def __init__(self, record: NodeRecord, inputs: Sequence[Symbol], omits_states: bool) -> None:
        super().__init__(record.attrs)
        self.name, self._inputs, self._omits_states = record.name, inputs, omits_states

    def input(self) -> Symbol:
        """Return the only input."""
        return self.inputs("data")[0]

    def inputs(self, *names: str, states: Sequence[str] = ()) -> list[Symbol]:
        """Return the inputs that MXNet calls `names`, and then the auxiliary `states`."""
        inputs = list(self._inputs)
        if self._omits_states and len(inputs) == len(names):
            inputs += [variable(f"{self.name}_{state}", dtype=None) for state in states]
        names = (*names, *states)
        if len(inputs) != len(names):
            raise GraphError(
                f"it takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}"
            )
        if self.unread:
            for name, source in zip(names, inputs, strict=True):
                self._pass_annotations(name, source)
        return inputs

    def all_inputs(self) -> list[Symbol]:
        """Return the inputs of an op that takes any number of them."""
        count = self.integer("num_args", len(self._inputs))
        if count != len(self._inputs):
            raise GraphError(f"num_args is {count}, but there are {len(self._inputs)} inputs")
        return list(self._inputs)

    def _pass_annotations(self, name: str, source: Symbol) -> None:
        """An attribute such as `weight_lr_mult` belongs to the variable that is that input."""
        node = source.operation
        for key in BARE_ANNOTATIONS if node.is_variable else ():
            if (text := self.unread.pop(f"{name}_{key}", None)) is not None:
                node.attrs = update_attrs(node.attrs, {f"__{key}__": text})


#: Returns all the outputs of one node. A walk from it must meet the inputs in MXNet's order, since
#: that is the order of `list_arguments`.
Translation: TypeAlias = Callable[[Call], Symbol]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*op_names: str) -> Callable[[Translation], Translation]:
    """Return a decorator that registers a translation for these MXNet ops."""

    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(op_names, translation))
        return translation

    return register
