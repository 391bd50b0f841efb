"""Read the weights of an int8 source network, so that fine-tuning needs only its bundle."""

from collections.abc import Container
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

type LayerWeights = dict[str, list[NDArray[np.float32]]]
"""Each layer's matrix, indexed [input, output], and its bias."""

_LAYER_OPERATORS = (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.FULLY_CONNECTED)
_DTYPES = {schema.TensorType.INT8: np.int8, schema.TensorType.INT32: np.int32}


def dequantize_layers(flatbuffer: bytes, layer_names: Container[str]) -> LayerWeights:
    """Return the weights of those layers in `flatbuffer` that are among `layer_names`."""
    model = schema.ModelT.InitFromPackedBuf(flatbuffer)
    (graph,) = model.subgraphs

    def read_tensor(tensor: Any) -> NDArray[np.float32]:
        """Return a tensor with one row per output channel. Its zero point is 0."""
        codes = np.frombuffer(model.buffers[tensor.buffer].data, _DTYPES[tensor.type])
        scales = tensor.quantization.scale[:, None]
        return np.asarray(codes.reshape(tensor.shape[0], -1) * scales, np.float32)

    layers = {}
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode not in _LAYER_OPERATORS:
            continue
        # The converter names an output after its scopes, as in `functional/downsample/Relu6`.
        scopes = graph.tensors[operator.outputs[0]].name.decode().split("/")
        if name := next((scope for scope in scopes if scope in layer_names), None):
            kernel, bias = (read_tensor(graph.tensors[index]) for index in operator.inputs[1:])
            layers[name] = [kernel.T, bias.ravel()]
    return layers
