"""Conversion of a network to a TensorFlow Lite model that is int8 from input to output."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host.tensorflow_loader import suppress_native_stderr, tf


def quantize_network(network: Callable[[Any], Any], samples: NDArray[np.floating]) -> bytes:
    """Apply post-training int8 quantization, and return the flatbuffer.

    Parameters
    ----------
    network : callable
        Maps a batch of inputs to a batch of outputs with TensorFlow operations.
    samples : ndarray of shape (n, *input_shape)
        Inputs that calibrate the range of each tensor. They should cover the range of real inputs.
    """
    spec = tf.TensorSpec((1, *samples.shape[1:]), tf.float32, name="pattern")
    graph = tf.function(lambda values: network(values), autograph=False).get_concrete_function(spec)
    with suppress_native_stderr(), warnings.catch_warnings():
        # The converter requests input statistics, which `samples` supplies.
        warnings.filterwarnings("ignore", "Statistics for quantized inputs")
        # Without a trackable object, the converter skips a slow export to a SavedModel.
        converter = tf.lite.TFLiteConverter.from_concrete_functions([graph])
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([s[None].astype(np.float32)] for s in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        # tflite-runtime 2.14 does not support per-channel scales in dense layers.
        converter._experimental_disable_per_channel_quantization_for_dense_layers = True
        return bytes(converter.convert())
