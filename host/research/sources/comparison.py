"""Reproduce the comparison of Venkatesh et al. on 660 simulated patterns of its five classes.

No specimen is split between training and test, so leave-one-out omits a specimen where the paper
omits a pattern.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from edge.common.progress import track_progress
from edge.common.templates import render_template
from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.pnn_features import FEATURE_SETS
from host.simulation.defects import DEFECTS, PulseSeries, concatenate_series
from host.simulation.instrument import apply_instrument_response
from host.sources.pnn import INITS, HeteroscedasticPNN, HomoscedasticPNN, OriginalPNN

CLASSES = (
    ("cavity",),
    ("air_corona",),
    ("oil_corona",),
    ("cavity", "air_corona"),
    ("multi_cavity",),
)
"""The defects in each of the paper's classes."""

_STRESSES = (1.25, 1.6, 2.1, 2.8)
_SPECIMENS_PER_CLASS = 11
_REPETITIONS = 3
_CYCLE_COUNT = 250
_FOLD_COUNT = 5
_K_FOLD = f"{_FOLD_COUNT}-fold"
_SIGMAS = (0.0001, 0.01, 0.1, 0.3, 1.0, 3.0)

type Splits = dict[str, list[tuple[NDArray[np.bool_], NDArray[np.bool_]]]]
"""For each validation protocol, its pairs of training mask and test mask."""


@dataclass(frozen=True)
class LaboratoryDataset:
    """Simulated patterns, sorted by class and then by voltage."""

    patterns: list[PrpdPoints]
    class_index: NDArray[np.intp]
    specimen_index: NDArray[np.intp]
    """The index of each pattern's specimen within its class."""
    voltage_index: NDArray[np.intp]

    def build_splits(self) -> Splits:
        """Return the splits of the k-fold, leave-one-out and unseen-voltage protocols."""
        fold, voltage = self.specimen_index % _FOLD_COUNT, self.voltage_index
        specimen = self.class_index * _SPECIMENS_PER_CLASS + self.specimen_index
        return {
            _K_FOLD: [(fold != k, fold == k) for k in np.unique(fold)],
            "Leave one out": [(specimen != k, specimen == k) for k in np.unique(specimen)],
            "Unseen voltage": [
                ((fold != k) & (voltage != v), (fold == k) & (voltage == v))
                for k, v in product(np.unique(fold), np.unique(voltage))
            ],
        }


class CrossValidationResult(NamedTuple):
    """The error rate of each protocol and, for a PNN, the mean kernel count of the fits."""

    error_rates: dict[str, float]
    kernel_count: float | None


def simulate_laboratory(seed: int, specimen_count: int = _SPECIMENS_PER_CLASS) -> LaboratoryDataset:
    """Simulate measurements with calibrated gain and phase. Only the specimens' scales vary."""
    rng, patterns, indices = np.random.default_rng(seed), [], []
    runs = list(product(range(len(_STRESSES)), range(specimen_count), range(_REPETITIONS)))
    for class_index, labels in enumerate(CLASSES):
        specimens = [
            [(DEFECTS[label](rng), rng.lognormal(0, 0.5)) for label in labels]
            for _ in range(specimen_count)
        ]
        for voltage_index, specimen_index, _ in runs:
            parts = []
            for defect, scale in specimens[specimen_index]:
                series = defect(_STRESSES[voltage_index], _CYCLE_COUNT, rng)
                time_cycles, amplitude = apply_instrument_response(series, rng)
                parts.append(PulseSeries(time_cycles, amplitude * scale))
            series = concatenate_series(*parts)
            patterns.append(PrpdPoints(series.phase_deg, np.abs(series.amplitude)))
            indices.append((class_index, specimen_index, voltage_index))
    return LaboratoryDataset(patterns, *np.transpose(indices))


def build_variants() -> Iterator[tuple[str, str, Any]]:
    """Yield the name, initialization method and estimator of each classifier."""
    yield "Original PNN", "", OriginalPNN()
    for init in INITS:
        yield "Homoscedastic PNN", init, HomoscedasticPNN(init=init)
    for init in INITS:
        yield "Heteroscedastic PNN", init, HeteroscedasticPNN(init=init)
    yield "Random forest", "", RandomForestClassifier(random_state=0)
    yield "SVM", "", SVC(C=10)


def cross_validate(
    estimator: Any, features: NDArray[np.float64], targets: NDArray[np.intp], splits: Splits
) -> CrossValidationResult:
    """Evaluate `estimator` on `features`, which are standardized on each training set."""
    error_rates, kernel_counts = {}, []
    for protocol, masks in splits.items():
        errors = []
        for train, test in masks:
            scaled = StandardScaler().fit(features[train]).transform(features)
            fitted = clone(estimator).fit(scaled[train], targets[train])
            errors.append(fitted.predict(scaled[test]) != targets[test])
            kernel_counts.append(getattr(fitted, "n_kernels_", np.nan))
        error_rates[protocol] = float(np.concatenate(errors).mean())
    kernel_count = float(np.mean(kernel_counts))
    return CrossValidationResult(error_rates, None if np.isnan(kernel_count) else kernel_count)


def compare_networks(seed: int, specimen_count: int = _SPECIMENS_PER_CLASS) -> str:
    """Evaluate every classifier on every feature set, and return the tables as Markdown."""
    dataset = simulate_laboratory(seed, specimen_count)
    splits, variants = dataset.build_splits(), list(build_variants())
    features = {
        name: np.array([extract_features(points) for points in dataset.patterns])
        for name, extract_features in FEATURE_SETS.items()
    }
    sigma_variants = {"Original PNN": OriginalPNN, "Homoscedastic PNN": HomoscedasticPNN}
    jobs: dict[tuple[str, str, str | float], tuple[Any, Splits]] = {}
    for name in features:
        for variant, init, estimator in variants:
            jobs[name, variant, init] = estimator, splits
        for (variant, estimator_class), sigma in product(sigma_variants.items(), _SIGMAS):
            jobs[name, variant, sigma] = estimator_class(sigma=sigma), {_K_FOLD: splits[_K_FOLD]}
    results = Parallel(-1, return_as="generator")(
        delayed(cross_validate)(estimator, features[name], dataset.class_index, job_splits)
        for (name, _, _), (estimator, job_splits) in jobs.items()
    )
    return render_template(
        "host",
        "source_paper.md.j2",
        pattern_count=len(dataset.patterns),
        specimen_count=specimen_count * len(CLASSES),
        protocols=list(splits),
        feature_sets=list(features),
        variants=variants,
        sigma_variants=list(sigma_variants),
        sigmas=_SIGMAS,
        results=dict(zip(jobs, track_progress(results, "Comparing", len(jobs)), strict=True)),
    )
