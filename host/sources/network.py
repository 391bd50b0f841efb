"""The Keras network that decomposes a PRPD pattern into its sources, and its training.

It convolves along log magnitude, so that it detects a source at any magnitude, and has one input
channel per phase bin. Activations and outputs are bounded, so that int8 resolves them.
"""

from collections.abc import Iterator
from typing import Any

from edge.common.progress import track_progress
from edge.diagnosis.sources import tensors
from edge.diagnosis.sources.input_grid import ROW_COUNT
from edge.diagnosis.sources.tensors import GRID_SHAPE, GRID_SIZE, INPUT_SIZE, NetworkOutputs
from host.sources.batches import INPUT_STEP, TrainingBatch
from host.tensorflow_loader import tf

keras = tf.keras
layers, ops = keras.layers, keras.ops

LABEL_OUTPUT_LAYER = "label_output"
NOVELTY_OUTPUT_LAYER = "novelty_output"
OUTPUT_LAYERS = (LABEL_OUTPUT_LAYER, "cell_output", NOVELTY_OUTPUT_LAYER)
"""The layers whose shapes depend on the number of labels."""
HEAD_PREFIXES = ("summary", "novelty", "upsample", *OUTPUT_LAYERS)
"""The name prefixes of the layers that follow the convolutions."""

_FINE_WIDTH = 64
_COARSE_WIDTH = 88
_DENSE_WIDTH = 96
_SUMMARY_WIDTH = 128
_FINE_BLOCKS = 2
_COARSE_BLOCKS = 3

_WEIGHT_DECAY = 0.02
_EMBEDDING_RADIUS = 4.0
"""The loss pulls a label's embeddings inside this radius, and pushes unknown sources outside."""
_CELL_LOSS_WEIGHT = 1.5
_UNKNOWN_PRESENCE_WEIGHT = 0.25
"""A synthetic unknown source may be a valid variant of a label, so it is a weak negative sample."""
_MAX_OUTPUT = 9.0
"""Larger outputs are penalized, because all outputs share one int8 scale."""


class _RowConvolution(keras.Layer):  # type: ignore[misc, name-defined]
    """A convolution along the rows. Its kernel is a matrix, because Muon optimizes only those.

    A `kernel_size` of 2 halves the number of rows.
    """

    def __init__(self, width: int, kernel_size: int, has_relu: bool, name: str) -> None:
        super().__init__(name=name)
        self.width, self.kernel_size, self.has_relu = width, kernel_size, has_relu

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.kernel = self.add_weight((self.kernel_size * input_shape[-1], self.width))
        self.bias = self.add_weight((self.width,), "zeros")

    def call(self, inputs: Any) -> Any:
        kernel = ops.reshape(self.kernel, (self.kernel_size, 1, -1, self.width))
        strides = (2 if self.kernel_size == 2 else 1, 1)
        outputs = ops.conv(inputs, kernel, strides, "same") + self.bias
        return ops.relu6(outputs) if self.has_relu else outputs


def build_network(label_count: int, seed: int) -> Any:
    """Return an untrained `keras.Model` with the input and output tensors of a source bundle."""

    def dense(name: str, width: int, values: Any, activation: str | None = "relu6") -> Any:
        return layers.Dense(width, activation, name=name)(values)

    def convolve(name: str, width: int, values: Any, size: int, relu: bool = True) -> Any:
        return _RowConvolution(width, size, relu, name)(values)

    def pool_rows(values: Any) -> Any:
        size = values.shape[1:3]
        pooled = [layers.MaxPooling2D(size)(values), layers.AveragePooling2D(size)(values)]
        return layers.Flatten()(ops.concatenate(pooled, axis=-1))

    def add_to_rows(rows: Any, context: Any) -> Any:
        return ops.relu6(rows + layers.Reshape((1, 1, -1))(context))

    keras.utils.set_random_seed(seed)
    inputs = keras.Input((INPUT_SIZE,))
    grid = layers.Reshape((GRID_SHAPE[0], 1, GRID_SHAPE[1]))(inputs[:, :GRID_SIZE])
    statistics = inputs[:, GRID_SIZE:]
    context = dense("statistics_input", _DENSE_WIDTH, statistics)
    context = dense("statistics_hidden", _DENSE_WIDTH, context)
    fine = convolve("grid_input", _FINE_WIDTH, grid, 2, relu=False)
    fine = add_to_rows(fine, dense("statistics_output", _FINE_WIDTH, context, None))
    for block in range(_FINE_BLOCKS):
        fine = fine + convolve(f"fine_conv_{block}", _FINE_WIDTH, fine, 3)
    coarse = convolve("downsample", _COARSE_WIDTH, fine, 2)
    for block in range(_COARSE_BLOCKS):
        hidden = add_to_rows(
            convolve(f"coarse_conv_{block}", _COARSE_WIDTH, coarse, 3, relu=False),
            dense(f"coarse_context_{block}", _COARSE_WIDTH, pool_rows(coarse), None),
        )
        coarse = coarse + convolve(f"coarse_output_{block}", _COARSE_WIDTH, hidden, 1, relu=False)
    pooled = ops.concatenate([pool_rows(coarse), context], axis=-1)
    summary = dense("summary_input", _SUMMARY_WIDTH, pooled)
    summary = summary + dense("summary_hidden", _SUMMARY_WIDTH, summary)
    novelty = dense("novelty_input", _DENSE_WIDTH, ops.concatenate([statistics, summary], axis=-1))
    novelty = novelty + dense("novelty_hidden", _DENSE_WIDTH, novelty)
    upsampled = convolve("upsample", 2 * _FINE_WIDTH, coarse, 1, relu=False)
    fine = ops.relu6(fine + layers.Reshape(fine.shape[1:])(upsampled))
    label_size, novelty_size, cell_size = tensors.get_output_sizes(label_count)
    cells = convolve("cell_output", cell_size // (ROW_COUNT // 2), fine, 1, relu=False)
    outputs = [
        dense(LABEL_OUTPUT_LAYER, label_size, summary, None),
        dense(NOVELTY_OUTPUT_LAYER, novelty_size, novelty, None),
        layers.Flatten()(cells),
    ]
    return keras.Model(inputs, ops.concatenate(outputs, axis=-1))


def train_network(
    network: Any, batches: Iterator[TrainingBatch], step_count: int, learning_rate: float
) -> None:
    """Update the trainable layers of `network`, with one step for each of `step_count` batches."""
    warmup_steps = step_count // 25
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, step_count - warmup_steps, warmup_target=learning_rate, warmup_steps=warmup_steps
    )
    trainer = _Trainer(network)
    # Muon reaches Adam's result with about half as many batches.
    trainer.compile(keras.optimizers.Muon(schedule, weight_decay=_WEIGHT_DECAY, ns_steps=4))
    steps = ((batch.inputs, batch[1:]) for batch in track_progress(batches, "Fitting", step_count))
    trainer.fit(steps, steps_per_epoch=step_count, shuffle=False, verbose=0)


class _Trainer(keras.Model):  # type: ignore[misc, name-defined]
    """Wraps a network with the decoding and the loss of a `TrainingBatch`."""

    def __init__(self, network: Any) -> None:
        super().__init__(name="trainer")
        self.network = network

    def call(self, inputs: Any) -> Any:
        return self.network(ops.cast(inputs, "float32") * INPUT_STEP)

    def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> Any:
        """Return the sum of the presence, embedding, novelty, cell and range losses."""
        batch = TrainingBatch(x, *y)
        outputs = NetworkOutputs.from_tensor(y_pred, batch.present.shape[1], ops)
        present, absent = (ops.cast(mask, "float32") for mask in (batch.present, batch.absent))
        unknown = ops.cast(batch.has_unknown, "float32")[:, None]
        logits, softplus = outputs.presence_logits, ops.softplus
        absent_weight = absent * (1 - unknown * (1 - _UNKNOWN_PRESENCE_WEIGHT))
        presence_loss = present * softplus(-logits) + absent_weight * softplus(logits)
        excess = ops.sqrt(ops.sum(outputs.embeddings**2, axis=2) + 1e-6) - _EMBEDDING_RADIUS
        false_positive = absent * unknown * (ops.stop_gradient(ops.sigmoid(logits)) + 0.05)
        embedding_loss = present * softplus(excess) + false_positive * softplus(-excess)
        cross_entropy = ops.sparse_categorical_crossentropy
        novelty_loss = cross_entropy(batch.novelty_class, outputs.novelty_logits, True)
        pulse_logits = ops.take_along_axis(outputs.cell_logits, batch.cell_indices[..., None], 1)
        cell_loss = cross_entropy(batch.pulse_labels, pulse_logits, True)
        cell_loss *= 1 - unknown * (1 - ops.max(present, axis=1, keepdims=True))
        range_loss = ops.relu(ops.max(ops.abs(y_pred), axis=1) - _MAX_OUTPUT) ** 2
        scene_loss = ops.sum(presence_loss + embedding_loss, axis=1) + novelty_loss
        return ops.mean(scene_loss + 0.02 * range_loss) + _CELL_LOSS_WEIGHT * ops.mean(cell_loss)
