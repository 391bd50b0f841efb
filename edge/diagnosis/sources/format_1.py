"""Convert the weights in a source bundle of format 1 to a TensorFlow Lite model.

The result is float32, so that a model that its owner has validated keeps its predictions.
"""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from edge.diagnosis.sources.flatbuffer_builder import GraphBuilder, Tensor
from edge.diagnosis.sources.input_grid import ROW_COUNT
from edge.diagnosis.sources.statistics import STATISTIC_COUNT
from edge.diagnosis.sources.tensors import GRID_SIZE, INPUT_SIZE, get_output_sizes

_FINE_ROWS, _COARSE_ROWS = ROW_COUNT // 2, ROW_COUNT // 4
_FINE_BLOCKS, _COARSE_BLOCKS, _NOVELTY_BLOCKS = 2, 3, 2
_MEAN_WEIGHT = np.array([3], np.float32)
"""The factor on the mean over the rows, which is concatenated with their maximum."""


def get_layer_shapes(label_count: int) -> dict[str, tuple[int, int]]:
    """Return the input and output size of each layer, in storage order."""
    label_size, novelty_size, cell_size = get_output_sizes(label_count)
    block_inputs = {"conv": 384, "context": 256, "output": 128}
    return {
        "grid_input": (GRID_SIZE // _FINE_ROWS, 80),
        "statistics_input": (STATISTIC_COUNT, 128),
        "statistics_hidden": (128, 128),
        "statistics_output": (128, 80),
        **{f"fine_conv_{block}": (240, 80) for block in range(_FINE_BLOCKS)},
        "downsample": (160, 128),
        **{
            f"coarse_{name}_{block}": (size, 128)
            for block in range(_COARSE_BLOCKS)
            for name, size in block_inputs.items()
        },
        "summary_input": (384, 192),
        "summary_hidden": (192, 192),
        "upsample": (128, 160),
        "label_output": (192, label_size),
        "cell_output": (80, cell_size // _FINE_ROWS),
        "novelty_input": (STATISTIC_COUNT, 128),
        **{f"novelty_hidden_{block}": (128, 128) for block in range(_NOVELTY_BLOCKS)},
        "novelty_output": (128, novelty_size),
    }


def convert_weights(weights: Sequence[NDArray[np.float32]], label_count: int) -> bytes:
    """Return the model for `weights`, which are each layer's matrix and bias in storage order."""
    layers = dict(zip(get_layer_shapes(label_count), batched(weights, 2, strict=True), strict=True))
    graph = GraphBuilder(INPUT_SIZE)

    # Every intermediate tensor has the shape (1, rows, 1, channels).
    def to_rows(values: Tensor, row_count: int) -> Tensor:
        return graph.add_operator("RESHAPE", [values, graph.add_indices(1, row_count, 1, -1)])

    def slice_input(start: int, size: int, row_count: int) -> Tensor:
        bounds = graph.add_indices(0, start), graph.add_indices(1, size)
        return to_rows(graph.add_operator("SLICE", [graph.input, *bounds]), row_count)

    def apply_layer(name: str, values: Tensor, kernel_size: int = 1) -> Tensor:
        matrix, bias = layers[name]
        constants = map(graph.add_constant, (matrix.T.reshape(len(bias), kernel_size, 1, -1), bias))
        options = schema.Conv2DOptionsT(schema.Padding.SAME, strideW=1, strideH=1)
        return graph.add_operator("CONV_2D", [values, *constants], options)

    def relu(values: Tensor) -> Tensor:
        return graph.add_operator("RELU", [values])

    def add(*terms: Tensor) -> Tensor:
        return graph.add_operator("ADD", terms, schema.AddOptionsT())

    def concatenate(*parts: Tensor) -> Tensor:
        return graph.add_operator("CONCATENATION", parts, schema.ConcatenationOptionsT(axis=3))

    def pool_rows(values: Tensor) -> Tensor:
        options = schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, 1, filterHeight=_COARSE_ROWS)
        maximum = graph.add_operator("MAX_POOL_2D", [values], options)
        mean = graph.add_operator("AVERAGE_POOL_2D", [values], options)
        factors = mean, graph.add_constant(_MEAN_WEIGHT)
        return concatenate(maximum, graph.add_operator("MUL", factors, schema.MulOptionsT()))

    statistics = slice_input(GRID_SIZE, STATISTIC_COUNT, 1)
    context = relu(apply_layer("statistics_input", statistics))
    context = relu(apply_layer("statistics_hidden", context))
    fine = apply_layer("grid_input", slice_input(0, GRID_SIZE, _FINE_ROWS))
    fine = relu(add(fine, apply_layer("statistics_output", context)))
    for block in range(_FINE_BLOCKS):
        fine = add(fine, relu(apply_layer(f"fine_conv_{block}", fine, 3)))
    coarse = relu(apply_layer("downsample", to_rows(fine, _COARSE_ROWS)))
    for block in range(_COARSE_BLOCKS):
        local = apply_layer(f"coarse_conv_{block}", coarse, 3)
        hidden = relu(add(local, apply_layer(f"coarse_context_{block}", pool_rows(coarse))))
        coarse = add(coarse, apply_layer(f"coarse_output_{block}", hidden))
    summary = relu(apply_layer("summary_input", concatenate(pool_rows(coarse), context)))
    summary = add(summary, relu(apply_layer("summary_hidden", summary)))
    fine = relu(add(fine, to_rows(apply_layer("upsample", coarse), _FINE_ROWS)))
    novelty = relu(apply_layer("novelty_input", statistics))
    for block in range(_NOVELTY_BLOCKS):
        novelty = add(novelty, relu(apply_layer(f"novelty_hidden_{block}", novelty)))
    output = concatenate(
        apply_layer("label_output", summary),
        apply_layer("novelty_output", novelty),
        to_rows(apply_layer("cell_output", fine), 1),
    )
    return graph.serialize_model(output)
