"""The migration of pickles that version 0.1.0 wrote, which name inner modules.

Later pickles name only public paths (see `core.public`), so this table does not grow with them.
"""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

#: For each module that such pickles name and that is gone, where its names are now.
#: `tests/saved/pickles-v1.pickle` names those that must be kept or listed here.
_MOVED = {
    "stampflow.graph.ops.functions": "stampflow.graph",
    "stampflow.nets.rates": "stampflow.nets",
    "stampflow.tables.reading": "stampflow",
    "stampflow.trees.objectives": "stampflow.objectives",
    "stampflow.trees.objectives.custom": "stampflow.objectives.custom",
}


class MovedModuleFinder:
    """Comes last in `sys.meta_path`, and answers an import of a module that has moved."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python, which makes an empty one."""

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_MOVED[module.__name__])
        vars(module)["__getattr__"] = lambda name: getattr(home, name)
