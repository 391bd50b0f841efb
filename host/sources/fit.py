"""Fit a source classifier to generated batches, and build its bundle."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.sources.classifier import (
    NetworkClassifier,
    SourceClassifier,
    SymmetrizedNetwork,
    compute_label_log_densities,
)
from edge.diagnosis.sources.gaussian_mixture import GaussianMixtures
from edge.diagnosis.sources.tensors import EMBEDDING_SIZE, MIXTURE_CLASS
from edge.formats.reading import Origin
from edge.formats.source_bundle import Kernel, NetworkBundle, NetworkManifest, SourceKnownAnswer
from host.quantize import quantize_network
from host.sources import network as keras_network
from host.sources.batches import INPUT_STEP, BatchGenerator, TrainingBatch
from host.sources.dequantize import dequantize_layers
from host.sources.pnn import HeteroscedasticPNN
from host.sources.training_config import TrainingConfig

_KERNELS_PER_LABEL = 4
_QUANTIZATION_SCENES = 250
_KNOWN_ANSWER_COUNT = 2
_KNOWN_ANSWER_PULSES = 120


def fit_network(
    generator: BatchGenerator, config: TrainingConfig, seed: int, pretrained: bytes | None = None
) -> Any:
    """Train a network, and return it as a `keras.Model`.

    `pretrained` is the flatbuffer of a network for other labels. Its convolutions stay frozen, its
    output layers are discarded, and the others are fine-tuned.
    """
    network = keras_network.build_network(generator.label_count, seed)
    if pretrained:
        names = {layer.name for layer in network.layers if layer.weights}
        names -= set(keras_network.OUTPUT_LAYERS)
        weights = dequantize_layers(pretrained, names)
        for name in names:
            network.get_layer(name).set_weights(weights[name])
            network.get_layer(name).trainable = name.startswith(keras_network.HEAD_PREFIXES)
    rng = np.random.default_rng(seed)
    batches = generator.iter_batches(config.step_count, config.batch_size, rng)
    keras_network.train_network(network, batches, config.step_count, config.learning_rate)
    return network


def build_bundle(
    network: Any,
    generator: BatchGenerator,
    labels: Sequence[str],
    config: TrainingConfig,
    name: str,
    origin: Origin,
    seed: int,
) -> NetworkBundle:
    """Quantize the result of `fit_network`, fit its densities, and return a bundle without metrics.

    `name` is the prefix of the model's name. A digest of the labels and parameters is appended, so
    that two models have the same name only if they predict the same.
    """
    scene_count = config.density_scenes_per_label * len(labels)
    batch = generator.generate_batch(scene_count, np.random.default_rng([seed, 1]))
    flatbuffer = _quantize_with_priors(network, batch, config)
    int8_network = SymmetrizedNetwork(Int8Network(flatbuffer), len(labels), generator.oriented)
    mixtures, min_log_densities = _fit_densities(int8_network, batch, config.outlier_fraction)
    classifier = NetworkClassifier(
        int8_network, labels, mixtures, min_log_densities, config.temperature
    )
    settings = repr((labels, min_log_densities.tolist(), config.temperature)).encode()
    manifest = NetworkManifest(
        name=f"{name}-{hashlib.sha256(settings + flatbuffer).hexdigest()[:8]}",
        task="source",
        origin=origin,
        created=datetime.now(UTC),
        insulation=None,
        sensor_type=None,
        metrics={},
        input="log_pattern",
        labels=list(labels),
        oriented=generator.oriented,
        kernels=_list_kernels(mixtures),
        min_log_densities=min_log_densities.tolist(),
        temperature=config.temperature,
        known_answers=compute_known_answers(classifier, generator),
    )
    return NetworkBundle(manifest, flatbuffer)


def _quantize_with_priors(network: Any, batch: TrainingBatch, config: TrainingConfig) -> bytes:
    for name, indices, offsets in (
        (keras_network.LABEL_OUTPUT_LAYER, np.s_[:: 1 + EMBEDDING_SIZE], config.presence_log_prior),
        (keras_network.NOVELTY_OUTPUT_LAYER, np.s_[MIXTURE_CLASS:], config.novelty_log_priors),
    ):
        kernel, bias = network.get_layer(name).get_weights()
        bias[indices] += offsets
        network.get_layer(name).set_weights([kernel, bias])
    return quantize_network(network, batch.inputs[:_QUANTIZATION_SCENES] * INPUT_STEP)


def _fit_densities(
    network: SymmetrizedNetwork, batch: TrainingBatch, outlier_fraction: float
) -> tuple[GaussianMixtures, NDArray[np.float64]]:
    """Fit each label's mixture to the embeddings of `batch`, and set its minimum log density."""
    results = []
    # The cell logits of the whole batch would take gigabytes.
    for inputs in np.array_split(batch.inputs, len(batch.inputs) // 128):
        outputs = network.predict_inputs(inputs * np.float32(INPUT_STEP))
        results.append((outputs.embeddings.copy(), outputs.presence_logits.copy()))
    embeddings, logits = map(np.concatenate, zip(*results, strict=True))
    # A source that the network misses anyway must not widen its label's distribution.
    min_logits = np.minimum(logits.max(0, where=batch.present, initial=-np.inf), 0)
    detected = batch.present & (logits >= min_logits)
    pnn = HeteroscedasticPNN(_KERNELS_PER_LABEL, max_iter=30)
    mixtures = pnn.fit(embeddings[detected], detected.nonzero()[1]).mixtures_
    densities = np.where(detected, compute_label_log_densities(mixtures, embeddings), np.nan)
    return mixtures, np.nanquantile(densities, outlier_fraction, axis=0)


def _list_kernels(mixtures: GaussianMixtures) -> list[list[Kernel]]:
    return [
        [
            Kernel(
                centre=mixtures.centres[index].tolist(),
                variance=mixtures.variances[index],
                log_weight=mixtures.log_weights[index],
            )
            for index in indices
        ]
        for indices in np.split(np.arange(len(mixtures.centres)), mixtures.class_offsets[1:])
    ]


def compute_known_answers(
    classifier: SourceClassifier, generator: BatchGenerator
) -> list[SourceKnownAnswer]:
    """Return the known-answer tests of `classifier`, for sources from `generator`."""
    rng, answers = np.random.default_rng(0), []
    for label_index in range(min(generator.label_count, _KNOWN_ANSWER_COUNT)):
        points = generator.draw_source(label_index, _KNOWN_ANSWER_PULSES, rng).points
        phase_deg, magnitude = np.array(points, float).round(4)
        magnitude += 1e-4  # The manifest requires positive magnitudes.
        answer = SourceKnownAnswer(
            phase_deg=phase_deg.tolist(),
            magnitude=magnitude.tolist(),
            probabilities=classifier.predict_pulses(phase_deg, magnitude).tolist(),
        )
        answers.append(answer)
    return answers
