"""Cluster a count matrix like a pulse list, so that a pattern gets the same labels as either."""

import math
from dataclasses import replace

import numpy as np

from edge.formats.pulses import Pulses
from edge.formats.window import Window
from edge.measurement.interference.rejection import Cluster
from edge.measurement.summary import summarize_window

MAX_CLUSTERED_PULSES = 200_000
"""More pulses are subsampled, which bounds the cost."""
_MIN_COVERED_DEG = 300
"""Pulses that cover this much of the cycle include noise, whose measured signs would be mixed."""


def cluster_matrix_pulses(pulses: Pulses, floor: float | None = None) -> list[Cluster]:
    """Return the clusters of a matrix's `pulses` that reach `floor`, without interference."""
    stride = max(math.ceil(len(pulses) / MAX_CLUSTERED_PULSES), 1)
    window = Window(
        channel="A",
        start_s=0.0,
        window_s=None,
        live_s=None,
        supply_hz=None,
        unit=None,
        origin="measured",
        quality=(),
        floor=floor,
    )
    sample = pulses[np.arange(stride - 1, len(pulses), stride)]
    if _is_sign_redundant(sample):
        sample = replace(sample, amplitude=np.abs(sample.amplitude))
    clusters = summarize_window(window, sample).clusters
    return [Cluster(cluster.count * stride, cluster.sample) for cluster in clusters]


def _is_sign_redundant(pulses: Pulses) -> bool:
    """Return whether the signs were derived from the phases, as they are for a unipolar matrix."""
    degrees = pulses.phase_deg.astype(np.intp) % 360
    negative, positive = (
        np.bincount(degrees[mask], minlength=360) > 0
        for mask in (pulses.amplitude < 0, pulses.amplitude > 0)
    )
    # The two boundaries between the signs may each lie inside a degree.
    return bool((negative & positive).sum() <= 2 and (negative | positive).sum() > _MIN_COVERED_DEG)
