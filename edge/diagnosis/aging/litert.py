"""Inference of networks with LiteRT."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from edge.errors import InputError


class LiteRtNetwork:
    """A network with one input and one output. It is not thread-safe.

    Parameters
    ----------
    flatbuffer : bytes
        The model in TensorFlow Lite format.

    Raises
    ------
    InputError
        If LiteRT cannot load `flatbuffer`.
    """

    def __init__(self, flatbuffer: bytes) -> None:
        try:
            # The built-in kernels give the same integers on every release. The XNNPACK delegate
            # rounds differently, and logs to standard error.
            self._interpreter = Interpreter(
                model_content=flatbuffer,
                num_threads=1,
                experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            )
            self._interpreter.allocate_tensors()
            (self._input,) = self._interpreter.get_input_details()
            (self._output,) = self._interpreter.get_output_details()
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"LiteRT cannot run the bundle's network ({str(error).strip()}). "
                "Create a new bundle with `host train`."
            ) from error
        self.input_shape = tuple(int(size) for size in self._input["shape"][1:])
        self.output_size = int(np.prod(self._output["shape"]))

    def run_inference[Scalar: np.generic](self, values: NDArray[Scalar]) -> NDArray[Scalar]:
        """Return the flattened output for one input of shape `input_shape` and the same dtype."""
        self._interpreter.set_tensor(self._input["index"], values[None])
        self._interpreter.invoke()
        return np.ravel(self._interpreter.get_tensor(self._output["index"]))

    def predict_values(self, values: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return the flattened output for one input of shape `input_shape`, as real numbers."""
        return self.run_inference(values.astype(np.float32, copy=False))


class Int8Network(LiteRtNetwork):
    """A network whose input and output are quantized to int8. Any other raises `InputError`."""

    def __init__(self, flatbuffer: bytes) -> None:
        super().__init__(flatbuffer)
        for tensor in (self._input, self._output):
            scale, _ = tensor["quantization"]
            if tensor["dtype"] != np.int8 or scale <= 0:
                raise InputError(
                    f"the bundle's network is not int8 (dtype {tensor['dtype'].__name__}, "
                    f"scale {scale:g}). Create a new bundle with `host train`."
                )

    def quantize_input(self, values: NDArray[np.floating]) -> NDArray[np.int8]:
        """Convert `values`, of any shape, to the input tensor's int8 encoding, with saturation."""
        scale, zero_point = self._input["quantization"]
        quantized = np.rint(values.astype(np.float32, copy=False) / np.float32(scale)) + zero_point
        return np.asarray(np.clip(quantized, -128, 127), np.int8)

    def predict_values(self, values: NDArray[np.floating]) -> NDArray[np.float32]:
        scale, zero_point = self._output["quantization"]
        output = self.run_inference(self.quantize_input(values)).astype(np.float32)
        return np.asarray((output - zero_point) * np.float32(scale))

    def predict_score(self, values: NDArray[np.floating]) -> float:
        """Return the first output for `values`, dequantized and clipped to [0, 1]."""
        scale, zero_point = self._output["quantization"]
        output = int(self.run_inference(self.quantize_input(values))[0])
        return float(min(max((output - zero_point) * scale, 0.0), 1.0))
