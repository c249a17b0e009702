"""The inputs and outputs of an exported ONNX model: raw columns in, and predictions out."""

import itertools
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from ..core.cpu.jit import Array, Ints
from ..core.onnx_graph import OnnxGraph
from .schema.column_format import PLAIN
from .schema.identity import spell_float
from .schema.kinds import Kind
from .schema.schema import Feature, Schema

#: The one input of a model that was trained on an array of numbers.
MATRIX = "features"


class OnnxTable:
    """Adds a schema's columns to an ONNX graph. Each is text, or float64 with NaN for missing."""

    def __init__(self, graph: OnnxGraph, schema: Schema) -> None:
        self._graph, self._schema = graph, schema
        self._keys = [_list_keys(feature) for feature in schema.features]
        are_text = [keys is not None and keys[0].dtype == object for keys in self._keys]
        self._matrix_positions = [] if any(are_text) else schema.matrix_positions
        if schema.matrix_width and self._matrix_positions:
            graph.add_input(MATRIX, "float64", [schema.matrix_width])
        else:
            for feature, is_text in zip(schema.features, are_text, strict=True):
                graph.add_input(feature.name, "str" if is_text else "float64", feature.shape)
        for name in schema.offsets:
            graph.add_input(name, "float64")

    def read_columns(self, positions: Sequence[int]) -> str:
        """Return these features side by side, as (rows, features)."""
        graph, features = self._graph, [self._schema.features[i] for i in positions]
        if columns := self._matrix_positions:
            values = graph.add("Gather", MATRIX, [columns[i] for i in positions], axis=1)
        else:
            values = self._join([feature.name for feature in features])
        formats = self._schema.column_formats
        hidden = [
            formats.get(f.name, PLAIN).missing_numbers if f.kind is Kind.NUMBER else []
            for f in features
        ]
        for numbers in itertools.zip_longest(*hidden, fillvalue=np.nan):  # Such as -999.
            values = graph.add("Where", graph.add("Equal", values, list(numbers)), np.nan, values)
        return values

    def read_ids(self, position: int, ids: Ints, missing: int) -> str:
        """Return int64 (rows, 1): the one of `ids` for each category's code, or else `missing`."""
        keys_and_codes = self._keys[position]
        assert keys_and_codes is not None
        keys, codes = keys_and_codes
        return self._graph.add(
            "LabelEncoder",
            self.read_columns([position]),
            keys_tensor=keys,
            values_tensor=np.append(ids, missing).astype(np.int64)[codes],
            default_tensor=np.array([missing], np.int64),
        )

    def repeat(self, row: Array) -> str:
        """Return a constant vector once for each row of the table."""
        first = MATRIX if self._matrix_positions else self._schema.features[0].name
        shape = self._graph.add("Concat", self._graph.add("Shape", first, end=1), [1], axis=0)
        return self._graph.add("Expand", row, shape)

    def add_outputs(self, scores: str, inverse_link: Callable[[OnnxGraph, str, int], str]) -> None:
        """Given float64 (rows, outputs), add an output for each of the `predict` methods."""
        graph, target = self._graph, self._schema.target
        if self._schema.offsets:
            scores = graph.add("Add", scores, self._join(self._schema.offsets))
        predictions = inverse_link(graph, scores, target.n_outputs)
        if target.classes:
            classes = np.array(target.classes, object if target.label.kind is Kind.TEXT else None)
            likeliest = graph.add("ArgMax", predictions, axis=1, keepdims=0)
            graph.add_output("predict", graph.add("Gather", classes, likeliest), classes.dtype)
            graph.add_output("predict_proba", predictions, "float64", [len(classes)])
        else:
            self._add_by_rows("predict", predictions)
        self._add_by_rows("predict_raw", scores)

    def _add_by_rows(self, name: str, values: str) -> None:
        if (n_outputs := self._schema.target.n_outputs) > 1:
            self._graph.add_output(name, values, "float64", [n_outputs])
        else:
            self._graph.add_output(name, self._graph.add("Squeeze", values, [1]), "float64")

    def _join(self, names: Sequence[str]) -> str:
        columns = [self._graph.add("Unsqueeze", name, [1]) for name in names]
        return self._graph.add("Concat", *columns, axis=1) if len(columns) > 1 else columns[0]


def _list_keys(feature: Feature) -> tuple[Array, Ints] | None:
    """Return the values that a categorical input may have, and their codes. -1 is missing."""
    if feature.vocabulary is None:
        return None
    words = feature.vocabulary.to_pylist()
    if feature.kind is Kind.CODE and words and all(map(_is_float64, words)):
        numbers = {float(word): code for word, code in feature.matcher.codes.items()}
        return np.array(list(numbers)), np.array(list(numbers.values()))
    codes = {**feature.matcher.trimmed_codes, **feature.matcher.codes, "": -1}
    codes = {unicodedata.normalize("NFD", word): code for word, code in codes.items()} | codes
    return np.array(list(codes), object), np.array(list(codes.values()))


def _is_float64(word: str) -> bool:
    try:
        return word == spell_float(float(word))
    except ValueError:
        return False
