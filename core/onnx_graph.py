"""Building an ONNX model node by node. Importing this needs the `onnx` extra."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .errors import SettingError

#: ONNX 1.16's. It is the first whose trees compute in float64 and split on sets.
_OPSETS = {"": 21, "ai.onnx.ml": 5}
_IR_VERSION = 10
_ML_OPS = "TreeEnsemble", "LabelEncoder"
#: The most that one protocol buffer holds.
_MAX_BYTES = 2**31 - 1


class OnnxGraph:
    """An ONNX model under construction.

    A value is known by its name. Inputs and outputs have the rows as their first axis.
    """

    def __init__(self) -> None:
        opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
        self._model = helper.make_model(
            helper.make_graph([], "stampflow", [], []),
            ir_version=_IR_VERSION,
            opset_imports=opsets,
            producer_name="stampflow",
        )
        self._graph = self._model.graph
        self._numbers, self._public, self._n_bytes = itertools.count(), set[str](), 0

    def add_input(self, name: str, dtype: Any, shape: Sequence[int] = ()) -> str:
        """Declare an input whose rows have this shape, and return its name."""
        self._graph.input.append(self._declare(name, dtype, shape))
        return name

    def add_output(self, name: str, value: str, dtype: Any, shape: Sequence[int] = ()) -> None:
        """Declare `value` an output called `name`, whose rows have this shape."""
        self._graph.output.append(self._declare(name, dtype, shape))
        self._graph.node.append(helper.make_node("Identity", [value], [name]))

    def add(self, op: str, *inputs: Any, n_outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return its first output. An input that is not a name is a constant."""
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        outputs = [self._make_name() for _ in range(n_outputs)]
        converted = {
            key: self._to_tensor(value) if isinstance(value, np.ndarray) else value
            for key, value in attributes.items()
        }
        domain = "ai.onnx.ml" if op in _ML_OPS else None
        self._graph.node.append(helper.make_node(op, names, outputs, domain=domain, **converted))
        return outputs[0]

    def add_constant(self, value: Any) -> str:
        """Add a constant, and return its name. Python's numbers become int64 and float64."""
        tensor = self._to_tensor(np.asarray(value))
        tensor.name = self._make_name()
        self._graph.initializer.append(tensor)
        return tensor.name

    def cast(self, value: str, dtype: Any) -> str:
        return self.add("Cast", value, to=_to_element_type(dtype))

    def encode(self, metadata: Mapping[str, str]) -> bytes:
        """Return the model as the bytes of a file, once ONNX's checker has passed it."""
        helper.set_model_props(self._model, dict(metadata))
        self._check_size(self._model.ByteSize())
        encoded: bytes = self._model.SerializeToString(deterministic=True)
        try:
            onnx.checker.check_model(encoded, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise SettingError(f"ONNX cannot hold this model: {str(error).strip()}") from error
        return encoded

    def _declare(self, name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
        if not name or name in self._public or name.startswith("stampflow:"):
            raise SettingError(f"ONNX cannot hold the column {name!r}: that name is reserved")
        self._public.add(name)
        return helper.make_tensor_value_info(name, _to_element_type(dtype), ["rows", *shape])

    def _make_name(self) -> str:
        return f"stampflow:{next(self._numbers)}"

    def _to_tensor(self, array: Any) -> onnx.TensorProto:
        self._n_bytes += array.nbytes
        self._check_size(self._n_bytes)
        return numpy_helper.from_array(array)

    def _check_size(self, n_bytes: int) -> None:
        if n_bytes > _MAX_BYTES:
            raise SettingError("ONNX cannot hold this model: it needs more than a file's 2 GiB")


def _to_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "str" else dtype))
