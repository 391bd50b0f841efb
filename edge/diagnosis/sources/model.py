"""Load a source bundle, and check it against its input contract and its known answers."""

from functools import cache

import numpy as np

from edge.diagnosis.aging.litert import Int8Network, LiteRtNetwork
from edge.diagnosis.sources.classifier import (
    NetworkClassifier,
    SourceClassifier,
    SymmetrizedNetwork,
)
from edge.diagnosis.sources.gaussian_mixture import GaussianMixtures
from edge.diagnosis.sources.pnn_classifier import PnnClassifier, matches_contract
from edge.diagnosis.sources.tensors import EMBEDDING_SIZE, INPUT_SIZE, get_output_sizes
from edge.errors import InputError
from edge.formats.bundle_loader import get_starter_bundle_path
from edge.formats.pnn_bundle import PnnBundle
from edge.formats.source_bundle import (
    BaseSourceManifest,
    Format1Bundle,
    NetworkBundle,
    SourceBundle,
    parse_source_bundle,
)

MIN_PROBABILITY = 0.5
"""A source that is less likely than not is reported as `unknown`."""

_KNOWN_ANSWER_TOLERANCE = 0.02
"""The largest accepted difference from a probability that training recorded in the bundle."""


class SourceModel:
    """A validated source bundle, ready for inference.

    Raises
    ------
    InputError
        If the bundle violates its input contract or does not reproduce its known answers.
    """

    def __init__(self, bundle: SourceBundle) -> None:
        self.manifest = manifest = bundle.manifest
        self.name, self.labels = manifest.name, manifest.labels
        self.classifier = _load_classifier(bundle)
        for answer in manifest.known_answers:
            check_contract(
                manifest,
                len(answer.phase_deg) == len(answer.magnitude)
                and len(answer.probabilities) == len(self.labels),
            )
            with np.errstate(all="ignore"):
                probabilities = self.classifier.predict_pulses(answer.phase_deg, answer.magnitude)
            error = np.abs(probabilities - answer.probabilities).max()
            if not error <= _KNOWN_ANSWER_TOLERANCE:
                raise InputError(
                    f"model {self.name} differs from a known answer by {error:.3f} "
                    f"(tolerance {_KNOWN_ANSWER_TOLERANCE}). Retrain it with this release."
                )


def check_contract(manifest: BaseSourceManifest, is_satisfied: bool) -> None:
    """Raise `InputError` for the model of `manifest` unless `is_satisfied`."""
    if not is_satisfied:
        raise InputError(
            f"model {manifest.name} does not match its input contract ({manifest.input}). "
            "Retrain it with this release."
        )


def _load_classifier(bundle: SourceBundle) -> SourceClassifier:
    if isinstance(bundle, Format1Bundle):
        return _load_format_1(bundle)
    if isinstance(bundle, PnnBundle):
        check_contract(bundle.manifest, matches_contract(bundle))
        return PnnClassifier.from_bundle(bundle)
    assert isinstance(bundle, NetworkBundle)
    return _load_network(bundle)


def _load_network(bundle: NetworkBundle) -> NetworkClassifier:
    manifest, network = bundle.manifest, Int8Network(bundle.network)
    label_count = len(manifest.labels)
    kernels = [kernel for mixture in manifest.kernels for kernel in mixture]
    check_contract(
        manifest,
        network.input_shape == (INPUT_SIZE,)
        and network.output_size == sum(get_output_sizes(label_count))
        and len(manifest.kernels) == len(manifest.min_log_densities) == label_count
        and all(len(kernel.centre) == EMBEDDING_SIZE for kernel in kernels),
    )
    mixtures = GaussianMixtures(
        centres=np.array([kernel.centre for kernel in kernels]),
        variances=np.array([kernel.variance for kernel in kernels]),
        log_weights=np.array([kernel.log_weight for kernel in kernels]),
        class_offsets=np.cumsum([0, *map(len, manifest.kernels[:-1])]),
    )
    return NetworkClassifier(
        SymmetrizedNetwork(network, label_count, manifest.oriented),
        manifest.labels,
        mixtures,
        np.array(manifest.min_log_densities),
        manifest.temperature,
    )


def _load_format_1(bundle: Format1Bundle) -> NetworkClassifier:
    # The flatbuffer schema is slow to import, and only these bundles need it.
    from edge.diagnosis.sources import format_1

    manifest, label_count = bundle.manifest, len(bundle.manifest.labels)
    check_contract(
        manifest,
        manifest.layers == list(format_1.get_layer_shapes(label_count).values())
        and manifest.embedding_size == EMBEDDING_SIZE
        and len(manifest.kernel_counts) == len(manifest.min_log_densities) == label_count,
    )
    *weights, centres, deviations, log_weights = bundle.arrays
    network = LiteRtNetwork(format_1.convert_weights(weights, label_count))
    class_offsets = np.cumsum([0, *manifest.kernel_counts[:-1]])
    return NetworkClassifier(
        SymmetrizedNetwork(network, label_count, manifest.oriented),
        manifest.labels,
        GaussianMixtures(centres, deviations**2, log_weights, class_offsets),
        np.array(manifest.min_log_densities),
    )


@cache
def load_starter_source_model() -> SourceModel:
    """Return the source model that ships with pdwatch. It is loaded once per process."""
    return SourceModel(parse_source_bundle(get_starter_bundle_path("source").read_bytes()))
