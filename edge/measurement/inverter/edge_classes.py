"""Divide edges into classes of similar shape, without learning the discharges on them.

An edge's shape follows its leg and its rise time. One linear model for all shapes would have so
many components that it would explain discharges too, whereas each class needs only a few. Classes
are added one by one, each around an edge that the earlier ones do not explain.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cext import edges
from cext.edges import BLOCK_SIZE, ONSET_INDEX, SNIPPET_MARGIN, EdgeCanceller, EdgeShape

_MAX_FAILURES = 45
"""A pass ends after this many consecutive seeds that give no class."""
_FIRST_SEED_COUNT = 8
"""The first class starts from the one of these edges that has the closest neighbors."""
_MEMBER_RANGE = (10, 256)
_CLASS_RADIUS = 0.22
"""The RMS difference of a member from its class, relative to its own RMS."""
_MIN_LARGE_ENERGY = 0.5
"""Relative to the median. Smaller edges are slow ones, which are rare."""
_ALIKE_RADIUS = 0.05
"""Edges that differ by less, or by little more than noise, are near-identical."""
_MAX_DISTANCE = 0.3
"""An edge that differs from its neighbors by more of its energy forms no class."""
_COMPARED_LENGTH = 128
"""The samples of a model by which edges are compared."""
_COVERED_RATIO = 0.9
"""An edge needs no further class if its residual stays below this part of the limit."""
CLEAR_RATIO = 1.5
"""A residual that exceeds its limit by this factor is no longer a slight error of the model."""
_LARGE_RATIO = 3.0
_ADDED_RANGE = (0.8, 1.5)
"""The projection of the samples on a pulse that is added to them is 1, unless it meets a lobe."""
_MOVED_RANGE = (0.2, 0.8)
"""It is 0.5 for the residual of a lobe that has moved."""
_MAX_PULSE_EXTENT = 20
"""A residual of at most this many samples is short, and may be a discharge."""
_MIN_PROMINENCE = 0.7
"""A misfit that adds to an edge has less than this part of the edge's energy under it."""
_FOREIGN_ROUGHNESS_RATIO = 2.5
_MAX_HEALTHY_FRACTION = 0.04
"""If more edges have an added pulse, the motor discharges, and no short residual is learned."""
_MIN_DENSITY = 0.15
"""A shape has this part of the first class's near-identical edges. Jitter gives discharges less."""
_RARE_FRACTION = 0.04
"""While edges seem to have discharges, a smaller class of large edges is taken for some."""
_MIN_PULSE_ROUGHNESS = 0.8
"""On slow edges, a rougher short residual is a discharge at any ratio."""
_MAX_SURPLUS = 0.5
"""Pulses that have this many neighbors more than the edges have are not a part of the pattern."""
_HEAD_FRACTION = 0.7
"""The head lasts until the mean edge has stayed below this part of its peak."""
_MAX_HEAD_LENGTH = 176
_MAX_RANK = 8
_TRIMMED_FRACTION = 0.55
"""The components are first fitted without this fraction of the edges, which may have discharge."""
_NOISE_EIGENVALUE_FACTOR = 1.4
"""A component's variance must exceed the largest that noise gives by this factor."""
_INLIER_SIGMA = 4.2
_GROWTH_STEPS = 4
_PRIOR_FACTOR = 1.5
"""The priors are this much wider than the variations that were seen, for other loads."""
_MIN_DELAY_SAMPLES, _MIN_DELAY_FRACTION = 0.15, 0.02
"""The prior on the error of the alignment, in samples and as its effect relative to the peak."""
_DILATION = 0.008
"""The prior on a change of the time scale, as temperature changes the resonances."""
_MIN_VARIATION = 0.006
"""A component with a smaller peak is left to the limit on the residual."""
_ERROR_SIGMA = 5.5
_MAX_ERROR_RATIO = 2.0
"""A class that fits this much worse than the first one, and than noise, would hide discharges."""
_MIN_ERROR, _MIN_TAIL_ERROR = 0.035, 0.012
"""The least limit on the residual, relative to the envelope and to the peak, for drift."""

type _Floats = NDArray[np.float64]
type _Mask = NDArray[np.bool_]
type _Indices = NDArray[np.intp]


class Snippets(NamedTuple):
    """Edges that stand alone, in codes less the baseline."""

    rows: NDArray[np.float32]
    """Shape (edge count, model length + SNIPPET_MARGIN)."""
    neighbor_counts: _Floats
    """The result of `count_neighbors` for each."""
    sigma: float
    min_head_length: int


class _Neighborhood(NamedTuple):
    """The edges that resemble one edge, with the nearest first."""

    indices: _Indices
    distances: _Floats
    """The energy of the difference, less that of the noise."""
    starts: _Floats
    amplitudes: _Floats


def _is_within(values: NDArray[np.floating], limits: tuple[float, float]) -> _Mask:
    return np.asarray((limits[0] < values) & (values < limits[1]))


def is_added_pulse(ratio: NDArray[np.floating], added_fraction: NDArray[np.floating]) -> _Mask:
    """Return whether each residual is a pulse on top of its edge, and not a changed lobe of it."""
    is_added, is_moved = (_is_within(added_fraction, x) for x in (_ADDED_RANGE, _MOVED_RANGE))
    return np.asarray(is_added & (ratio >= CLEAR_RATIO) | ~is_moved & (ratio >= _LARGE_RATIO))


def fit_edge_classes(snippets: Snippets) -> list[EdgeShape]:
    """Return the classes, with the most frequent first."""
    learner = _Learner(snippets)
    learner.add_classes(learner.find_possible_discharges)
    # On a healthy motor, the remaining short residuals are shapes between the classes.
    has_pulse = learner.find_added_pulses()
    if learner.classes and has_pulse.mean() < _MAX_HEALTHY_FRACTION:
        learner.add_classes(lambda: has_pulse)
    return [shape for _, shape in sorted(learner.classes, key=lambda item: -item[0])]


class _Learner:
    """The classes so far, and the best fit that they give to each edge."""

    def __init__(self, snippets: Snippets) -> None:
        self._snippets, self.classes = snippets, list[tuple[int, EdgeShape]]()
        self._heads = snippets.rows[:, : _COMPARED_LENGTH + SNIPPET_MARGIN]
        self._compared_count = self._heads.shape[1] - SNIPPET_MARGIN - 2 * BLOCK_SIZE
        compared = self._heads[:, SNIPPET_MARGIN // 2 - 8 :][:, : self._compared_count]
        self._energies = np.sum(compared**2, axis=1, dtype=np.float64)
        self._is_large = self._energies > _MIN_LARGE_ENERGY * np.median(self._energies)
        self._fits = np.zeros((5, len(snippets.rows)))
        self.ratios, self._extents, self._roughness, self._added, self._prominence = self._fits
        self.ratios[:] = self._edge_roughness = np.inf
        self._count_range, self._min_density = (-np.inf, np.inf), 0.0

    @property
    def is_short(self) -> _Mask:
        return _is_within(self.ratios, (1, np.inf)) & (self._extents <= _MAX_PULSE_EXTENT)

    @property
    def _is_slow(self) -> bool:
        return self._edge_roughness <= edges.MAX_SLOW_ROUGHNESS

    def find_possible_discharges(self) -> _Mask:
        return self.is_short & ~_is_within(self._added, _MOVED_RANGE)

    def find_added_pulses(self) -> _Mask:
        """Return which residuals are additive, and too large or too rough for a misfit."""
        is_foreign = self._prominence > _MIN_PROMINENCE
        is_foreign |= self._roughness > _FOREIGN_ROUGHNESS_RATIO * self._edge_roughness
        is_foreign &= _is_within(self._added, _ADDED_RANGE)
        return self.is_short & (is_foreign | self._is_slow & (self.ratios > _LARGE_RATIO))

    def add_classes(self, find_protected: Callable[[], _Mask]) -> None:
        """Add classes for the edges that are not explained, except those of `find_protected`."""
        is_tried = np.zeros(len(self.ratios), np.bool_)
        order = np.random.default_rng(0).permutation(len(self.ratios))
        failure_count = 0
        while failure_count < _MAX_FAILURES and len(self.classes) < edges.MAX_CLASSES:
            failure_count += 1
            is_excluded = self.is_short & self._is_slow & (self._roughness > _MIN_PULSE_ROUGHNESS)
            is_protected = find_protected()
            seeds = order[((self.ratios > 1) & ~is_tried & ~is_excluded)[order]]
            # The groups take turns, since discharges on large edges would use up all attempts.
            groups = np.where(self._is_large[seeds], 2 * is_protected[seeds], 1)
            seeds = seeds[groups == (failure_count - 1) % 3]
            # The distances between small edges are mostly noise, so the first class is large.
            if not len(seeds) or not (self.classes or self._is_large[seeds[0]]):
                continue
            seeds = seeds[: 1 if self.classes else _FIRST_SEED_COUNT]
            if not self.classes:
                # Two edges that count as one lack a neighbor, and must not define the main class.
                counts, energies = self._snippets.neighbor_counts[seeds], self._energies[seeds]
                is_merged = counts < np.median(counts) - _MAX_SURPLUS
                seeds = seeds[~(is_merged & (energies > np.median(energies)))]
            neighbors = min(map(self._find_neighbors, seeds), key=self._get_relative_distance)
            is_tried[seeds[0]] = is_tried[neighbors.indices[: _MEMBER_RANGE[0]]] = True
            noise_distance = self._snippets.sigma**2 * self._compared_count / 2
            max_distance = max(noise_distance, _ALIKE_RADIUS**2 * self._energies[seeds[0]])
            alike = neighbors.indices[neighbors.distances < max_distance]
            density = int(np.count_nonzero(self.ratios[alike] > 1))
            if not self.classes:
                self._min_density = max(_MIN_DENSITY * density, _MEMBER_RANGE[0])
            is_dense = density >= self._min_density
            if self._try_class(neighbors, is_excluded | is_protected & (not is_dense), is_dense):
                failure_count = 0

    def _get_relative_distance(self, neighbors: _Neighborhood) -> float:
        distance = neighbors.distances[: _MEMBER_RANGE[0]][-1]
        return float(distance / self._energies[neighbors.indices[0]])

    def _find_neighbors(self, seed: int) -> _Neighborhood:
        """Align the edges that have a similar energy with the edge `seed`."""
        mean = self._heads[seed, SNIPPET_MARGIN // 2 - ONSET_INDEX :].astype(np.float64)
        mean = mean[: self._heads.shape[1] - SNIPPET_MARGIN]
        peak, noise = np.abs(mean).max(), self._compared_count * self._snippets.sigma**2
        shape = EdgeShape(mean[None] / peak, 0 * mean, len(mean) - BLOCK_SIZE, peak, peak)
        indices = np.flatnonzero(_is_within(self._energies / self._energies[seed], (0.5, 2)))
        starts, amplitudes, explained = EdgeCanceller([shape]).align_snippets(self._heads[indices])
        distances = self._energies[indices] - explained - 2 * noise
        order = np.argsort(distances, kind="stable")
        return _Neighborhood(indices[order], distances[order], starts[order], amplitudes[order])

    def _try_class(self, neighbors: _Neighborhood, is_excluded: _Mask, is_dense: bool) -> bool:
        """Add a class around the first of `neighbors`, if it explains enough further edges."""
        snippets, (min_count, max_count) = self._snippets, _MEMBER_RANGE
        is_open, nearest = self.ratios > _COVERED_RATIO, neighbors.indices[:min_count]
        new = nearest[(is_open & ~is_excluded)[nearest]]
        distance, energy = self._get_relative_distance(neighbors), self._energies[nearest[0]]
        if len(new) < min_count / 2 or distance > _MAX_DISTANCE:
            return False
        # Two edges that count as one lack a neighbor. So do small ones, if it is undetectable.
        low, high = self._count_range
        neighbor_count = np.median(snippets.neighbor_counts[new])
        is_large = self._is_large[nearest[0]]
        if neighbor_count > high or (neighbor_count < low and is_large and not is_dense):
            return False
        is_member = neighbors.distances <= max(_CLASS_RADIUS**2, 2 * distance) * energy
        members = np.flatnonzero(is_member & ~is_excluded[neighbors.indices])
        is_rare = not is_dense and len(members) < _RARE_FRACTION * len(self.ratios)
        if is_rare and is_large and self.find_added_pulses().mean() > _MAX_HEALTHY_FRACTION:
            return False
        sample = members[:: len(members) // max_count + 1]
        shape = _fit_class(snippets, _Neighborhood._make(item[sample] for item in neighbors))
        if self.classes and shape.error.max() > _MAX_ERROR_RATIO * max(
            float(self.classes[0][1].error.max()),
            _INLIER_SIGMA * snippets.sigma / shape.max_magnitude,
        ):
            return False
        indices = np.flatnonzero(is_open)
        fits = EdgeCanceller([shape]).fit_snippets(snippets.rows[indices], snippets.sigma)
        if np.count_nonzero(fits[0] <= np.minimum(self.ratios[indices] - 0.1, 1)) < min_count / 2:
            return False
        is_better = fits[0] < self.ratios[indices]
        self._fits[:, indices[is_better]] = fits[:, is_better]
        if not self.classes:
            self._edge_roughness = edges.compute_roughness(shape.components[0])
            counts = snippets.neighbor_counts[self.ratios <= 1]
            low, high = np.quantile(counts, [0.5, 0.9])
            self._count_range = low - _MAX_SURPLUS, high + _MAX_SURPLUS
        self.classes.append((len(members), shape))
        return True


def _normalize_mean(mean: _Floats) -> _Floats:
    """Scale `mean` to a peak of 1, with a positive first lobe."""
    peak = np.abs(mean).max()
    return np.asarray(mean / np.copysign(peak, mean[np.argmax(np.abs(mean) > 0.25 * peak)]))


def _fit_class(snippets: Snippets, members: _Neighborhood) -> EdgeShape:
    length, sigma = snippets.rows.shape[1] - SNIPPET_MARGIN, snippets.sigma
    # The class is aligned with the typical trigger of its members, rather than that of its seed.
    starts = members.starts - np.rint(np.median(members.starts)) + SNIPPET_MARGIN // 2 - ONSET_INDEX
    columns = starts.astype(np.intp).clip(0, SNIPPET_MARGIN)[:, None] + np.arange(length)
    rows = snippets.rows[members.indices[:, None], columns].astype(np.float64)
    rows = edges.delay_rows(rows * np.copysign(1, members.amplitudes)[:, None], -(starts % 1))
    basis, is_inlier = _fit_subspace(rows, _normalize_mean(np.median(rows, axis=0)), sigma)
    rows, mean = rows[is_inlier], _normalize_mean(basis[0])
    scores = rows @ basis.T
    magnitudes = np.abs(scores[:, 0]) * np.abs(basis[0]).max()
    rms_magnitude = np.sqrt(np.mean(magnitudes**2))

    deviations = _PRIOR_FACTOR * np.sqrt(np.mean(scores[:, 1:] ** 2, axis=0)) / rms_magnitude
    slope = np.gradient(mean)
    delay = max(_MIN_DELAY_SAMPLES, _MIN_DELAY_FRACTION / np.abs(slope).max())
    dilation = _DILATION * (np.arange(length) - ONSET_INDEX)
    variations = np.vstack([deviations[:, None] * basis[1:], delay * slope, dilation * slope])
    variations -= np.outer(variations @ basis[0], basis[0])
    _, scales, directions = np.linalg.svd(variations, full_matrices=False)
    variations = scales[:, None] * directions
    variations *= np.sign(variations @ np.arange(length))[:, None]
    variations = variations[np.abs(variations).max(axis=1) > _MIN_VARIATION]

    # Edges outside the sample fit worse than those that determined the components.
    variance = np.mean((rows - scores @ basis) ** 2, axis=0) * (1 + 2 * len(basis) / len(rows))
    variance = np.convolve(variance, np.ones(5) / 5, "same")
    excess = np.sqrt(np.maximum(variance - sigma**2 * (1 + 1 / np.sqrt(len(rows))), 0))
    envelope = edges.compute_running_max(np.abs(mean), BLOCK_SIZE // 2, 4)
    error = np.maximum(_ERROR_SIGMA * excess / rms_magnitude, _MIN_ERROR * envelope)
    error = error.clip(min=_MIN_TAIL_ERROR)
    # The start of a slow edge determines its tail, whereas a filtered one has two corners.
    level = 1 if edges.is_slow_edge(mean) else _HEAD_FRACTION
    head_length = int(np.flatnonzero(np.abs(mean) >= level)[-1]) + BLOCK_SIZE
    head_length = max(
        min(head_length, _MAX_HEAD_LENGTH, length - BLOCK_SIZE), snippets.min_head_length
    )
    low, high = np.quantile(magnitudes, [0.01, 0.99])
    return EdgeShape(np.vstack([mean, variations]), error, head_length, float(low), float(high))


def _compute_basis(rows: _Floats, sigma: float, max_rank: int) -> _Floats:
    """Return up to `max_rank` principal components of `rows` that noise cannot explain."""
    # Subspace iteration is ten times as fast as a full decomposition.
    basis = rows[: max_rank + 3].T
    for _ in range(2):
        basis = np.linalg.qr(rows.T @ np.linalg.qr(rows @ basis).Q).Q
    _, scales, directions = np.linalg.svd(rows @ basis, full_matrices=False)
    # The upper edge of the Marchenko-Pastur distribution.
    noise_limit = sigma**2 * np.sqrt(rows.shape).sum() ** 2
    rank = np.count_nonzero(scales**2 > _NOISE_EIGENVALUE_FACTOR * noise_limit)
    return np.asarray(directions[: np.clip(rank, 1, min(max_rank, len(rows) // 3 + 1))] @ basis.T)


def _fit_subspace(rows: _Floats, mean: _Floats, sigma: float) -> tuple[_Floats, NDArray[np.bool_]]:
    """Return the components of `rows`, and which rows they explain.

    Each further component is fitted to the rows that the earlier ones explain best. The inliers
    then grow along the continuous variations of the edges, which a discharge is not a part of.
    """

    def compute_peaks(basis: _Floats) -> _Floats:
        return np.asarray(np.abs(rows - rows @ basis.T @ basis).max(axis=1))

    basis = mean[None] / np.linalg.norm(mean)
    for rank in range(2, _MAX_RANK + 1):
        peaks = compute_peaks(basis)
        is_inlier = peaks <= max(np.quantile(peaks, 1 - _TRIMMED_FRACTION), _INLIER_SIGMA * sigma)
        basis = _compute_basis(rows[is_inlier], sigma, rank)
        if len(basis) < rank:
            break
    for _ in range(_GROWTH_STEPS):
        peaks = compute_peaks(basis)
        limit = max(_INLIER_SIGMA * sigma, 1.5 * np.median(peaks[is_inlier]))
        was_inlier, is_inlier = is_inlier, peaks <= limit
        if np.array_equal(was_inlier, is_inlier):
            break
        basis = _compute_basis(rows[is_inlier], sigma, _MAX_RANK)
    return basis, is_inlier
