"""Build a float32 TensorFlow Lite model with LiteRT's flatbuffer schema, without TensorFlow."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

_SCHEMA_VERSION = 3
_TENSOR_TYPES = {"float32": schema.TensorType.FLOAT32, "int32": schema.TensorType.INT32}

type Tensor = int
"""The index of a tensor in the graph."""


class GraphBuilder:
    """A graph with one input of shape (1, `input_size`). LiteRT infers the other shapes."""

    def __init__(self, input_size: int) -> None:
        self._tensors = [schema.TensorT(shape=[1, input_size])]
        self._buffers = [schema.BufferT()]
        self._operators: list[Any] = []
        self._codes: list[Any] = []
        self.input: Tensor = 0

    def add_constant(self, values: NDArray[np.float32 | np.int32]) -> Tensor:
        self._buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        tensor_type, buffer = _TENSOR_TYPES[values.dtype.name], len(self._buffers) - 1
        self._tensors.append(schema.TensorT(shape=values.shape, type=tensor_type, buffer=buffer))
        return len(self._tensors) - 1

    def add_indices(self, *indices: int) -> Tensor:
        return self.add_constant(np.array(indices, np.int32))

    def add_operator(self, name: str, inputs: Sequence[Tensor], options: Any = None) -> Tensor:
        """Append the built-in operator `name` with a schema's `options`, and return its output."""
        code = getattr(schema.BuiltinOperator, name)
        self._codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        self._tensors.append(schema.TensorT(shape=[]))
        output = len(self._tensors) - 1
        operator = schema.OperatorT(len(self._codes) - 1, list(inputs), [output])
        if options is not None:
            options_name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            operator.builtinOptions = options
        self._operators.append(operator)
        return output

    def serialize_model(self, output: Tensor) -> bytes:
        """Return the flatbuffer of the graph, with `output` as its only output."""
        graph = schema.SubGraphT(self._tensors, [self.input], [output], self._operators)
        model = schema.ModelT(_SCHEMA_VERSION, self._codes, [graph], buffers=self._buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())
