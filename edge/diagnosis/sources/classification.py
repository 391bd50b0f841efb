"""Convert a window's clusters to labelled sources.

A cluster may contain several sources, and a source may have pulses in several clusters. The
thresholds here were chosen with the simulated defects and the recordings of docs/sources.md in
view. They are not calibrated on independent data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.label_groups import CAVITY_LABELS
from edge.diagnosis.sources.model import MIN_PROBABILITY, SourceModel
from edge.diagnosis.sources.prediction import ClusterPrediction, predict_clusters
from edge.diagnosis.sources.tensors import compute_sigmoid
from edge.formats.pulses import Pulses
from edge.measurement.interference import histograms
from edge.measurement.interference.clustering import MIN_CLUSTER_PULSES
from edge.measurement.interference.rejection import Cluster
from edge.measurement.measurement import Measurement

UNKNOWN = "unknown"
INTERFERENCE = "interference"

_MIN_UNLOCKED_PULSES = 60
"""Fewer pulses can form a pattern by chance, so they must also pass the phase-lock test."""
_MAX_CLIPPED_FRACTION = 0.75
"""Clipped pulses have a constant magnitude, like those of a floating potential."""
_MIN_PHASE_WRAPS = 4
"""A source must span five cycles, because a single noise burst is as narrow in phase as corona."""
_MIN_RESPONSIBILITY = 0.05
"""A pulse stays unassigned if the present sources together have a lower responsibility for it."""
_MIN_RELATIVE_RESPONSIBILITY = 0.25
"""A source below this fraction of the best one gets no pulses: they would clutter its plot."""
_MIN_UNASSIGNED_FRACTION = 0.02
"""A smaller unassigned remainder of a cluster is distributed among its sources."""
_MAX_TAIL_HEIGHT = 0.15
"""The median of a truncated tail exceeds the floor by less than this fraction of the floor."""
_MIN_TAIL_SPREAD = 0.05
"""Its 90th percentile exceeds the floor by more than this fraction, unlike a constant magnitude."""
_MAX_TAIL_RATIO = 0.45
"""The ratio of those two heights is below this value.

It is 0.3 for an exponential tail, 0.41 for a half-normal distribution and 0.64 for a normal one.
"""
_MIN_BANDWIDTH_HZ = 2500
"""Slower pulses last for degrees of the supply cycle, as arcs and load currents do.

The model cannot test this, because a PRPD pattern has no pulse shapes.
"""
_MIN_ALTERNATIVE = 0.25
"""The probability, and the mean responsibility for a source's pulses, of an alternative label."""
_SINGLE_LOBE_RESULTANT = 0.9
"""From this mean resultant length of the phases on, the pulses form a single lobe."""
_HALF_CYCLE_RESULTANT = 0.7
"""From this mean resultant length of the phases on, the pulses lie in one half-cycle."""
_MAX_SINGLE_LOBE_PROBABILITY = 0.7
"""Corona in oil shows at both crests. At one crest it cannot be told from corona in air.

The latter is far more common near a motor, so it is reported, with at most this probability.
"""
_DETECTOR_ODDS = 99
"""The prior odds that rejected pulses are interference: under 1 % of the discharges are lost."""
_MAX_PATTERN_PROBABILITY = 0.97
"""The model sees neither the timing nor the polarity for which pulses were rejected.

Its probability for them is therefore capped, so that it cannot outweigh `_DETECTOR_ODDS`.
"""


@dataclass(frozen=True)
class SourceEstimate:
    """One source in a window."""

    label: str
    probability: float
    """For `unknown` and `interference`, the probability that no label of the model applies."""
    count: float
    """The estimated number of the window's pulses that belong to this source."""
    samples: list[Pulses]
    alternatives: tuple[str, ...] = ()
    """The other labels that the pattern does not rule out, the most probable first."""


def classify_sources(measurement: Measurement, model: SourceModel) -> list[SourceEstimate]:
    """Return one estimate per label, by descending pulse count, or none without a pattern.

    The estimates account for all pulses of the window, including rejected interference.
    """
    if measurement.pattern is None:
        return []
    estimates, summary = classify_clusters(measurement.clusters, model), measurement.summary
    if (remaining_count := summary.count - sum(estimate.count for estimate in estimates)) > 0.5:
        estimates.append(SourceEstimate(UNKNOWN, 1.0, remaining_count, []))
    if summary.rejected:
        sample = measurement.rejected_sample
        probability = _compute_interference_probability(sample, model)
        estimates.append(SourceEstimate(INTERFERENCE, probability, summary.rejected, [sample]))
    return _merge_by_label(estimates)


def _compute_interference_probability(sample: Pulses, model: SourceModel) -> float:
    """Update the detectors' prior odds with the model's opinion of the rejected `sample`."""
    if len(sample) < MIN_CLUSTER_PULSES:
        return 1.0
    probabilities = model.classifier.predict_pulses(*PrpdPoints.from_pulses(sample))
    discharge = min(float(probabilities.max()), _MAX_PATTERN_PROBABILITY)
    return 1 - discharge / (discharge + _DETECTOR_ODDS * (1 - discharge))


def explain_skipped_inference(measurement: Measurement) -> str | None:
    """Return why `classify_sources` does not run the model on `measurement`, or None if it does."""
    if measurement.inverter:
        return "the motor is on a drive"
    if measurement.pattern is None:
        return measurement.withheld["pattern"].message
    samples = [cluster.sample for cluster in measurement.clusters] + [measurement.rejected_sample]
    has_input = any(len(sample) >= MIN_CLUSTER_PULSES for sample in samples)
    return None if has_input else "there are too few pulses to classify"


def classify_clusters(clusters: Sequence[Cluster], model: SourceModel) -> list[SourceEstimate]:
    """Return one estimate per label, by descending pulse count.

    Clusters with fewer than `MIN_CLUSTER_PULSES` sampled pulses are skipped.
    """
    clusters = [cluster for cluster in clusters if len(cluster.sample) >= MIN_CLUSTER_PULSES]
    if not clusters:
        return []
    predictions = predict_clusters(clusters, model)
    floor = min(_compute_percentiles(each.points.magnitude, 1)[0] for each in predictions)
    return _merge_by_label(
        [estimate for each in predictions for estimate in _split_cluster(each, model, floor)]
    )


def _split_cluster(
    prediction: ClusterPrediction, model: SourceModel, floor: float
) -> Iterator[SourceEstimate]:
    """Yield each probable source that passes the plausibility checks, then the remainder."""
    cluster, points, pulse_logits, _, presence_logits, probabilities = prediction
    assignments = _assign_pulses(pulse_logits, presence_logits)
    weight, is_unclassified = cluster.count / len(assignments), np.ones(len(assignments), np.bool_)
    labels, is_probable = model.labels, probabilities >= MIN_PROBABILITY
    for index in np.flatnonzero(is_probable).tolist():
        is_assigned = assignments == index
        part = cluster.sample[is_assigned]
        phase_deg, magnitude = (values[is_assigned].astype(np.float32) for values in points)
        if magnitude.max(initial=0) < 2 * floor:
            # The network may have assigned only the base of a tail, so the rest is tested with it.
            magnitude = points.magnitude[points.magnitude < 2 * floor].astype(np.float32)
        if _is_classifiable(part, phase_deg) and not _is_truncated(phase_deg, magnitude, floor):
            is_unclassified &= ~is_assigned
            label, count = labels[index], weight * len(part)
            alternatives = _find_alternatives(prediction, is_assigned, labels, label)
            estimate = SourceEstimate(label, probabilities[index], count, [part], alternatives)
            # The labels of an oriented model are a user's, and have the user's meaning.
            if label == "oil_corona" and not model.manifest.oriented:
                estimate = _resolve_corona(estimate, phase_deg)
            yield estimate
    if len(remainder := cluster.sample[is_unclassified]):
        probability = 1 - probabilities.max(where=~is_probable, initial=0)
        alternatives = _find_alternatives(prediction, is_unclassified, labels, UNKNOWN)
        # A single improbable label is no tie, and neither is one that the checks have ruled out.
        if len(alternatives) < 2 or not _is_classifiable(remainder, remainder.phase_deg):
            alternatives = ()
        count = weight * len(remainder)
        yield SourceEstimate(UNKNOWN, probability, count, [remainder], alternatives)


def _resolve_corona(estimate: SourceEstimate, phase_deg: NDArray[np.float32]) -> SourceEstimate:
    """Return the `estimate` of corona in oil, or corona in air if one half-cycle predominates."""
    if abs(histograms.compute_phase_moments(phase_deg)[0]) < _HALF_CYCLE_RESULTANT:
        return estimate
    probability = min(estimate.probability, _MAX_SINGLE_LOBE_PROBABILITY)
    return replace(
        estimate, label="air_corona", probability=probability, alternatives=(estimate.label,)
    )


def _find_alternatives(
    prediction: ClusterPrediction, mask: NDArray[np.bool_], labels: list[str], label: str
) -> tuple[str, ...]:
    """Return the unreported labels that could also be the source of the pulses in `mask`."""
    probabilities = prediction.probabilities
    is_candidate = (probabilities >= _MIN_ALTERNATIVE) & (probabilities < MIN_PROBABILITY)
    is_candidate |= [other != label and {other, label} <= {*CAVITY_LABELS} for other in labels]
    if not is_candidate.any():
        return ()
    logits = prediction.unpooled_pulse_logits[mask]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    responsibilities = (weights[:, :-1] / weights.sum(axis=1, keepdims=True)).mean(axis=0)
    is_candidate &= responsibilities >= _MIN_ALTERNATIVE
    return tuple(labels[index] for index in np.argsort(-responsibilities) if is_candidate[index])


def _assign_pulses(
    logits: NDArray[np.float32], presence_logits: NDArray[np.float32]
) -> NDArray[np.intp]:
    """Return each pulse's label index, or −1, from `logits` indexed [pulse, label].

    Overlapping sources divide the pulses in proportion to their responsibilities.
    """
    responsibilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    present = np.flatnonzero(presence_logits >= 0)
    # Condition each responsibility on its source being present. Column 0 is for label −1.
    weights = responsibilities[:, present] / compute_sigmoid(presence_logits[present])
    # The background loses what the sources gain, as it holds their pulses if they are absent.
    background = responsibilities[:, -1] - (weights - responsibilities[:, present]).sum(axis=1)
    weights = np.column_stack([np.zeros(len(logits)), weights])
    is_strong = weights >= _MIN_RELATIVE_RESPONSIBILITY * weights.max(axis=1, keepdims=True)
    cumulative = np.cumsum(np.where(is_strong, weights, 0), axis=1)
    totals = cumulative[:, -1]
    is_assigned = totals >= np.maximum(background, _MIN_RESPONSIBILITY)
    is_assigned |= is_assigned.mean() > 1 - _MIN_UNASSIGNED_FRACTION
    # Quasi-random draws go by rank, so that the shares do not depend on the order of the pulses.
    draws, ranks = np.empty(len(logits)), np.arange(1, len(logits) + 1)
    draws[np.argsort(logits[:, -1])] = ranks * histograms.GOLDEN_RATIO_CONJUGATE % 1
    columns = np.count_nonzero(cumulative < (draws * totals)[:, None], axis=1)
    return np.where(is_assigned, np.append(-1, present)[columns], -1)


def _is_classifiable(sample: Pulses, unfolded_deg: NDArray[np.float32]) -> bool:
    """Return whether the pulses are numerous, fast, spread over time and mostly unclipped."""
    if len(sample) < MIN_CLUSTER_PULSES or sample.clipped.mean() > _MAX_CLIPPED_FRACTION:
        return False
    if 2 * np.count_nonzero(sample.bandwidth_hz < _MIN_BANDWIDTH_HZ) > len(sample):
        return False
    if len(sample) < _MIN_UNLOCKED_PULSES and not histograms.is_phase_locked(unfolded_deg):
        return False
    wrap_count = np.count_nonzero(np.diff(sample.phase_deg) < 0)
    return bool(np.isnan(sample.time_s[0]) or wrap_count >= _MIN_PHASE_WRAPS)


def _is_truncated(
    phase_deg: NDArray[np.float32], magnitude: NDArray[np.float32], floor: float
) -> bool:
    """Return whether the pulses are only the tail of a distribution that the trigger cuts off.

    Any such tail has a nearly constant magnitude, like a floating potential, and the network's rows
    of 9 % are too coarse to tell them apart. A single lobe is exempt, because
    its phases identify it. `floor` estimates the trigger threshold.
    """
    median, upper = (value - floor for value in _compute_percentiles(magnitude, 50, 90))
    return bool(
        median < min(_MAX_TAIL_HEIGHT * floor, _MAX_TAIL_RATIO * upper)
        and upper > _MIN_TAIL_SPREAD * floor
        and abs(histograms.compute_phase_moments(phase_deg)[0]) < _SINGLE_LOBE_RESULTANT
    )


def _compute_percentiles(values: NDArray[np.floating], *percents: int) -> list[float]:
    ordered = np.sort(values)
    return [float(ordered[len(ordered) * percent // 100]) for percent in percents]


def _merge_by_label(estimates: list[SourceEstimate]) -> list[SourceEstimate]:
    merged = []
    for label in dict.fromkeys(estimate.label for estimate in estimates):
        parts = [estimate for estimate in estimates if estimate.label == label]
        count = sum(part.count for part in parts)
        probability = sum(part.probability * part.count for part in parts) / count
        samples = [sample for part in parts for sample in part.samples]
        alternatives = max(parts, key=lambda part: part.count).alternatives
        merged.append(SourceEstimate(label, float(probability), count, samples, alternatives))
    return sorted(merged, key=lambda estimate: -estimate.count)
