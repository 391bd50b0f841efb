"""Quantized networks are fully int8, and give equal outputs in LiteRT and in tflite-runtime."""

import subprocess

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from uv import find_uv_bin

from edge.diagnosis.aging.litert import Int8Network
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle
from host.aging.compact import CompactNetwork
from host.quantize import quantize_network
from host.research.aging.network import Architecture, build_network

TFLITE_RUNTIME_SCRIPT = """
import sys, numpy
from tflite_runtime.interpreter import Interpreter, OpResolverType
directory = sys.argv[1]
resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
interpreter = Interpreter(directory + "/network.tflite", experimental_op_resolver_type=resolver)
interpreter.allocate_tensors()
for quantized in numpy.load(directory + "/quantized.npy"):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], quantized[None])
    interpreter.invoke()
    print(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).item())
"""


@pytest.fixture(scope="module", params=["starter", "compact", "paper"])
def quantized_model(request):
    """Return a flatbuffer and a batch of float inputs for it."""
    rng = np.random.default_rng(0)
    if request.param == "paper":
        images = rng.random((8, 256, 256, 1)) * rng.random((8, 1, 1, 1))
        return quantize_network(build_network(Architecture(4, 4, 16)), images), images
    maps = rng.normal(0, 1, (500, 2, 8, 10))
    if request.param == "starter":
        return load_bundle(get_starter_bundle_path()).network, maps
    shapes = (1, 8, 10, 8), (2, 1, 8, 8), (1, 1, 8, 8), (8, 1)
    kernels = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]
    biases = [rng.normal(0, 0.3, shape[-1]).astype(np.float32) for shape in shapes]
    return quantize_network(CompactNetwork(kernels, biases), maps), maps


@pytest.fixture(scope="module")
def tflite_runtime_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tflite-runtime")
    # tflite-runtime has no wheels for Python versions after 3.11.
    create_command = [find_uv_bin(), "venv", "-q", "--no-project", "--python", "3.11", directory]
    packages = "tflite-runtime==2.14.0", "numpy==1.26.4"
    install_command = [
        find_uv_bin(),
        "pip",
        "install",
        "-q",
        "--python",
        directory / "bin/python",
        *packages,
    ]
    for command in create_command, install_command:
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            pytest.skip(f"tflite-runtime 2.14 cannot be installed: {result.stderr}")
    return directory / "bin/python"


def test_quantized_model_is_cnn_without_float_tensors(quantized_model):
    flatbuffer, _ = quantized_model
    interpreter = Interpreter(model_content=flatbuffer)
    assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} == {np.int8, np.int32}
    assert [op["op_name"] for op in interpreter._get_ops_details()].count("CONV_2D") >= 3


def test_tflite_runtime_2_14_matches_litert(quantized_model, tflite_runtime_python, tmp_path):
    flatbuffer, inputs = quantized_model
    network = Int8Network(flatbuffer)
    quantized = network.quantize_input(inputs)
    (tmp_path / "network.tflite").write_bytes(flatbuffer)
    np.save(tmp_path / "quantized.npy", quantized)
    output = subprocess.check_output(
        [tflite_runtime_python, "-I", "-c", TFLITE_RUNTIME_SCRIPT, tmp_path]
    )
    expected = [network.run_inference(values).item() for values in quantized]
    assert len(set(expected)) > 3
    assert list(map(int, output.split())) == expected
