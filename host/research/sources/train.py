"""`host train --task source --search paper`: build a bundle from one of the paper's networks."""

import hashlib
from datetime import UTC, datetime

import numpy as np

from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.label_groups import find_cavity_indices
from edge.diagnosis.sources.pnn_classifier import PnnClassifier
from edge.errors import InputError
from edge.formats.pnn_bundle import STORAGE_DTYPE, PnnBundle, PnnManifest
from edge.formats.reading import Origin
from edge.formats.source_bundle import SourceKnownAnswer
from host.research.sources.selection import FeatureTable, Mask, select_network
from host.sources.recorded_data import RecordedData
from host.sources.train import Trainer

MAX_ACQUISITIONS = 3000
"""The original network compares every pair of acquisitions, so its cost grows quadratically."""

_KNOWN_ANSWER_COUNT = 8
_KNOWN_ANSWER_PULSES = 300


def create_pnn_trainer(data: RecordedData, name: str, origin: Origin, seed: int) -> Trainer:
    """Return a function that selects and fits a network on the acquisitions that a mask selects."""
    if len(data.acquisitions) > MAX_ACQUISITIONS:
        raise InputError(
            f"--search paper takes up to {MAX_ACQUISITIONS:,} acquisitions, and the dataset has "
            f"{len(data.acquisitions):,}. Omit --search."
        )
    patterns = [acquisition.points for acquisition in data.acquisitions]
    table = FeatureTable.from_patterns(patterns, data.label_index, data.specimen_index, seed)
    first_indices = np.unique(data.label_index, return_index=True)[1][:_KNOWN_ANSWER_COUNT]

    def train_bundle(mask: Mask) -> PnnBundle:
        candidate, network = select_network(table[mask])
        classifier = PnnClassifier(network, find_cavity_indices(data.labels))
        mixtures = network.mixtures
        kernels = np.column_stack([mixtures.log_weights, mixtures.variances, mixtures.centres])
        arrays = [array.astype(STORAGE_DTYPE) for array in (kernels, network.exemplars)]
        settings = (data.labels, network.temperature, network.novelty_radius)
        digest = hashlib.sha256(b"".join([repr(settings).encode(), *(a.tobytes() for a in arrays)]))
        manifest = PnnManifest(
            name=f"{name}-{digest.hexdigest()[:8]}",
            task="source",
            origin=origin,
            created=datetime.now(UTC),
            insulation=None,
            sensor_type=None,
            metrics={"method": f"The search selected the {candidate}."},
            input="pnn_features",
            labels=data.labels,
            oriented=True,
            known_answers=[_compute_known_answer(classifier, patterns[i]) for i in first_indices],
            feature_set=network.feature_set,
            kernel_counts=np.diff(mixtures.class_offsets, append=len(kernels)).tolist(),
            exemplar_counts=np.diff(network.exemplar_offsets, append=len(arrays[1])).tolist(),
            temperature=network.temperature,
            max_probability=network.max_probability,
            novelty_radius=network.novelty_radius,
        )
        return PnnBundle(manifest, *arrays)

    return train_bundle


def _compute_known_answer(classifier: PnnClassifier, points: PrpdPoints) -> SourceKnownAnswer:
    phase_deg, magnitude = (values[:_KNOWN_ANSWER_PULSES].tolist() for values in points)
    probabilities = classifier.predict_pulses(phase_deg, magnitude).tolist()
    return SourceKnownAnswer(phase_deg=phase_deg, magnitude=magnitude, probabilities=probabilities)
