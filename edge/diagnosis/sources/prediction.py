"""Run a source model on a window's clusters, after unfolding them if they hold several phases.

A view is one candidate for the coordinates of all pulses. A single-phase window has only the
measured view. Otherwise any unfolded phase may be that of the reference, so three unfolded views
precede the measured one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.input_grid import InputGrid, PrpdPoints, build_input_grid
from edge.diagnosis.sources.lobe_mixture import PHASE_SHIFTS_DEG
from edge.diagnosis.sources.model import MIN_PROBABILITY, SourceModel
from edge.diagnosis.sources.phase_unfolding import Unfolding, depends_on_phase, fit_unfolding
from edge.diagnosis.sources.temporal_split import split_by_time
from edge.formats.pulses import Pulses
from edge.measurement.interference.histograms import is_phase_locked
from edge.measurement.interference.rejection import Cluster

_TYPICAL_AXIS_DEG = 60
_AXIS_SIGMA_DEG = 60
"""A weak prior on the angle of a lobe: discharge occurs between the zero crossing and the crest."""
_FEW_PULSES = 100
"""Fewer random pulses can resemble three phases by chance, so their probability is squared."""
_UNFOLDED_COUNT_FACTOR = 1 / 3
"""Phases with a common pattern count as the pulses of one phase.

Given their full count, the model reports the small errors of unfolding as a second source.
"""


class ClusterPrediction(NamedTuple):
    """The model's outputs for one cluster, in the view that was selected for it."""

    cluster: Cluster
    points: PrpdPoints
    """The coordinates of the cluster's sampled pulses in that view."""
    pulse_logits: NDArray[np.float32]
    """Indexed [pulse, label], with an additional last label for no known source."""
    unpooled_pulse_logits: NDArray[np.float32]
    """The same, before the cavity labels were pooled."""
    presence_logits: NDArray[np.float32]
    probabilities: NDArray[np.float64]


def predict_clusters(clusters: Sequence[Cluster], model: SourceModel) -> list[ClusterPrediction]:
    """Return a prediction per cluster, or per time segment if the pulses have no shapes."""
    unfoldings = _fit_unfoldings(clusters)
    has_shapes = len(clusters) > 1 or not np.isnan(clusters[0].sample.width_s).any()
    if not has_shapes:
        clusters = split_by_time(clusters[0])
        unfoldings *= len(clusters)
    measured = [PrpdPoints.from_pulses(cluster.sample) for cluster in clusters]
    views = _build_unfolded_views(clusters, unfoldings, measured) if any(unfoldings) else []
    is_common = all(unfolding and unfolding.has_common_pattern for unfolding in unfoldings)
    count_factors = [_UNFOLDED_COUNT_FACTOR if is_common else 1] * len(views) + [1]
    views.append(measured)
    grids = [
        grid
        for view, count_factor in zip(views, count_factors, strict=True)
        for grid in _build_grids(clusters, view, has_shapes, count_factor)
    ]
    outputs, probabilities = model.classifier.predict_grids(grids)
    view_indices = [0] * len(clusters)
    if len(views) > 1:
        scores = _score_views(grids, probabilities, unfoldings, model.manifest.oriented)
        if all(unfolding is unfoldings[0] for unfolding in unfoldings):
            # Clusters that share an unfolding also share a view.
            scores[:] = (scores @ [cluster.count for cluster in clusters])[:, None]
        view_indices = scores.argmax(axis=0).tolist()
    predictions, unpooled = [], outputs.unpooled_cell_logits
    unpooled = outputs.cell_logits if unpooled is None else unpooled
    for index, (cluster, view_index) in enumerate(zip(clusters, view_indices, strict=True)):
        grid_index = view_index * len(clusters) + index
        # Overlapping lobes of three phases resemble noise, so the network alone cannot rule it out.
        magnitudes = Pulses.from_phase_and_amplitude(*measured[index])
        is_unfolded = unfoldings[index] and view_index < len(views) - 1
        if not model.manifest.oriented:
            if not (is_unfolded or depends_on_phase(magnitudes)):
                probabilities[grid_index] = 0
            elif len(magnitudes) < _FEW_PULSES and not is_phase_locked(magnitudes.phase_deg):
                probabilities[grid_index] **= 2
        predictions.append(
            ClusterPrediction(
                cluster=cluster,
                points=views[view_index][index],
                pulse_logits=outputs.cell_logits[grid_index, grids[grid_index].cell_indices],
                unpooled_pulse_logits=unpooled[grid_index, grids[grid_index].cell_indices],
                presence_logits=outputs.presence_logits[grid_index],
                probabilities=probabilities[grid_index],
            )
        )
    return predictions


def _fit_unfoldings(clusters: Sequence[Cluster]) -> list[Unfolding | None]:
    """Return each cluster's unfolding, or None if it has a single phase.

    Pulse shape can depend on the phase or on the magnitude, so that only the whole window shows
    the phases. Its unfolding is therefore preferred, unless the clusters have different patterns.
    """
    pooled = fit_unfolding(clusters)
    if len(clusters) == 1 or (pooled and pooled.has_common_pattern):
        return [pooled] * len(clusters)
    separate = [fit_unfolding([cluster]) for cluster in clusters]
    return separate if any(separate) else [pooled] * len(clusters)


def _build_unfolded_views(
    clusters: Sequence[Cluster],
    unfoldings: Sequence[Unfolding | None],
    measured: Sequence[PrpdPoints],
) -> list[list[PrpdPoints]]:
    """Return the unfolded coordinates at each shift of 120°, indexed [view][cluster]."""
    unfolded = [
        unfolding.unfold_pulses(cluster.sample) if unfolding else points
        for cluster, unfolding, points in zip(clusters, unfoldings, measured, strict=True)
    ]
    return [
        [PrpdPoints((phase_deg + shift_deg) % 360, magnitude) for phase_deg, magnitude in unfolded]
        for shift_deg in PHASE_SHIFTS_DEG
    ]


def _build_grids(
    clusters: Sequence[Cluster], view: Sequence[PrpdPoints], has_shapes: bool, count_factor: float
) -> Iterator[InputGrid]:
    """Yield each cluster's grid. With `has_shapes`, the other clusters' pulses are its context."""
    if not has_shapes:
        yield from (build_input_grid(points, count_factor=count_factor) for points in view)
        return
    sample_sizes = [len(cluster.sample) for cluster in clusters]
    weights = np.array([cluster.count for cluster in clusters]) / sample_sizes
    cluster_indices = np.repeat(np.arange(len(clusters)), sample_sizes)
    phase_deg, magnitude = map(np.concatenate, zip(*view, strict=True))
    for index, points in enumerate(view):
        is_other = cluster_indices != index
        others = PrpdPoints(phase_deg[is_other], magnitude[is_other])
        other_weights = weights[cluster_indices[is_other]] / weights[index]
        yield build_input_grid(points, others, other_weights, count_factor)


def _score_views(
    grids: Sequence[InputGrid],
    probabilities: NDArray[np.float64],
    unfoldings: Sequence[Unfolding | None],
    is_user_model: bool,
) -> NDArray[np.float64]:
    """Return a score from 0 to 1 for each grid, indexed [view, cluster]."""
    cosines, sines = np.array([grid.global_features[:2] for grid in grids]).T
    distances_deg = (np.degrees(np.arctan2(sines, cosines)) / 2 - _TYPICAL_AXIS_DEG + 90) % 180 - 90
    priors = np.exp(-0.5 * (distances_deg / _AXIS_SIGMA_DEG) ** 2).reshape(-1, len(unfoldings))
    max_probabilities = probabilities.max(axis=1).reshape(priors.shape)
    scores = priors * max_probabilities
    # A user's model may have been trained on three-phase patterns, so its measured view competes.
    scores[-1] = max_probabilities[-1] if is_user_model else 0
    # Without conclusive evidence of several phases, a label in the measured view takes precedence.
    is_inconclusive = [not (unfolding and unfolding.is_conclusive) for unfolding in unfoldings]
    scores[-1, (max_probabilities[-1] >= MIN_PROBABILITY) & is_inconclusive] = 1
    return np.asarray(scores)
