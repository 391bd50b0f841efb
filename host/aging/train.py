"""Training of an aging model, from a dataset to a bundle with its metrics."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from edge.common.progress import log_message
from edge.diagnosis.aging import model
from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.aging.tracking import Track, update_track
from edge.errors import InputError
from edge.formats.aging_bundle import AgingBundle, AgingManifest, Calibration, KnownAnswer
from edge.formats.pattern import Pattern
from host.aging.baselines import Baseline, fit_baselines
from host.aging.calibrate import fit_calibration, fit_domain
from host.aging.examples import (
    MAX_FREQUENCY_RATIO,
    MIN_SPECIMENS,
    Examples,
    add_censored_examples,
    build_map_input,
    collect_examples,
)
from host.aging.results import ErrorStatistics, SearchResult, compute_segment_errors
from host.datasets.dataset import Dataset

_KNOWN_ANSWER_LIFE_FRACTIONS = (0.1, 0.5, 0.9)
"""The patterns nearest to these labels are stored in the bundle, as a self-test."""
_WEAK_MODEL_ERROR_RATIO = 0.8
"""Above this fraction of the MAE of a constant prediction, the reports warn against the model."""
_SCORE_TYPES = ("int8", "float", "tracked")


class Metrics(BaseModel):
    """The serialized `metrics` of a manifest. All errors are those of held-out specimens."""

    network: str
    network_bytes: int
    protocol: str
    seed: int
    specimens: int
    censored_specimens: int
    """The number of specimens without a breakdown that training used in addition."""
    tested_specimens: int
    patterns: int
    left_out: dict[str, int]
    """The number of excluded patterns, by reason."""
    mae: float
    mae_standard_error: float
    """The standard error of `mae`, from the variation between specimens."""
    mae_of_guessing: float
    """The MAE of a constant prediction of the median label."""
    errors: dict[str, dict[int, ErrorStatistics]]
    """The errors by score type (`int8`, `float`, `tracked`) and by final percentage of life."""
    interval_width: float
    candidates: dict[str, float]
    baselines: dict[str, float]
    """The MAE of each baseline model on the same folds, for its best hyperparameters."""

    @property
    def is_weak(self) -> bool:
        return self.mae > _WEAK_MODEL_ERROR_RATIO * self.mae_of_guessing


@dataclass(frozen=True)
class TrainingResult:
    """A trained bundle, with the data for its card and report."""

    bundle: AgingBundle
    metrics: Metrics
    examples: Examples
    scores: dict[str, NDArray[np.float64]]
    """`int8`, `float`, `tracked`, `low` and `high` for each example, or NaN if never held out."""
    baselines: dict[str, Baseline]


@dataclass(frozen=True)
class ModelMetadata:
    """The manifest fields that the user specifies."""

    name: str
    insulation: str | None = None
    sensor_type: str | None = None


def resolve_metadata(
    dataset: Dataset, name: str, insulation: str | None, sensor_type: str | None
) -> ModelMetadata:
    """Return the metadata, and take an unspecified `insulation` or `sensor_type` from the index."""
    insulation = insulation or _get_unique_value(dataset, "insulation")
    return ModelMetadata(name, insulation, sensor_type or _get_unique_value(dataset, "sensor_type"))


def _get_unique_value(dataset: Dataset, column: str) -> str | None:
    values = {value.casefold(): value for row in dataset.rows if (value := getattr(row, column))}
    if len(values) > 1:
        raise InputError(
            f"{dataset.name} mixes values of `{column}` ({', '.join(sorted(values)[:3])}), "
            "which are not comparable. Train one model for each."
        )
    return next(iter(values.values()), None)


def train_compact(dataset: Dataset, metadata: ModelMetadata, seed: int) -> TrainingResult:
    """Train the default model, a compact CNN. The same `seed` gives the same model."""
    examples = collect_examples(dataset, build_map_input, MIN_SPECIMENS)
    examples = add_censored_examples(examples, build_map_input, fit_domain(examples))
    # TensorFlow is slow to import, so the dataset is validated first.
    from host.aging.search import search_compact

    result = search_compact(examples, seed)
    if examples.censored and not result.uses_censored:
        log_message(
            "Excluded the specimens without breakdown, because they raise the error on the others. "
            "Check that their `time_s` counts from their first discharge."
        )
    log_message("Fitting the baseline models")
    baselines = fit_baselines(examples.statistics, examples.life_fractions, examples.assign_folds())
    return build_training_result(examples, result, metadata, seed, baselines)


def build_training_result(
    examples: Examples,
    result: SearchResult,
    metadata: ModelMetadata,
    seed: int,
    baselines: dict[str, Baseline],
) -> TrainingResult:
    """Calibrate the network of `result`, compute its metrics, and package it as a bundle."""
    calibration = fit_calibration(examples, result, seed)
    scores = _collect_held_out_scores(examples, result, calibration)
    metrics = _compute_metrics(examples, result, scores, seed, baselines)
    censored = examples.censored if result.uses_censored else None

    network = Int8Network(result.flatbuffer)
    known_counts, known_answers = [], []
    for pattern in _select_known_patterns(examples, censored):
        score, _ = model.score_pattern(network, result.contract, examples.setup, pattern)
        answer = KnownAnswer(
            live_s=pattern.live_s or 0,
            full_scale=pattern.full_scale,
            threshold=pattern.threshold,
            supply_hz=pattern.supply_hz,
            score=score,
        )
        known_counts.append(pattern.counts)
        known_answers.append(answer)

    manifest = AgingManifest(
        name=metadata.name,
        task="aging",
        origin=examples.origin,
        created=datetime.now(UTC),
        insulation=metadata.insulation,
        sensor_type=metadata.sensor_type,
        measurement_setup=examples.setup,
        input=result.contract,
        domain=fit_domain(examples, censored),
        calibration=calibration,
        metrics=metrics.model_dump(mode="json"),
        known_answers=known_answers,
    )
    # The digest covers all that affects predictions, so equal names imply equal predictions.
    parameters = manifest.model_dump_json(exclude={"name", "created", "metrics"}).encode()
    digest = hashlib.sha256(result.flatbuffer + parameters).hexdigest()[:8]
    manifest = manifest.model_copy(update={"name": f"{metadata.name}-{digest}"})
    bundle = AgingBundle(manifest, result.flatbuffer, np.stack(known_counts))
    model.AgingModel(bundle)  # Raises if an appliance would reject the bundle.
    return TrainingResult(bundle, metrics, examples, scores, baselines)


def _select_known_patterns(examples: Examples, censored: Examples | None) -> list[Pattern]:
    """Return the patterns of the bundle's known-answer tests.

    They include the one whose frequency is farthest from the reference, so that a release that
    computes rates per second rejects a model of mixed frequencies.
    """
    distances = np.abs(examples.life_fractions[:, None] - _KNOWN_ANSWER_LIFE_FRACTIONS)
    patterns = [examples.load_pattern(index) for index in distances.argmin(axis=0)]
    if reference_hz := examples.setup.reference_hz:
        for subset in filter(None, (examples, censored)):
            log_ratios = np.nan_to_num(np.abs(np.log(subset.frequencies_hz / reference_hz)))
            if log_ratios.max() > np.log(MAX_FREQUENCY_RATIO):
                # In mid-life, the score depends on the rate and does not saturate.
                ranks = log_ratios - np.abs(subset.life_fractions - 0.5) / 10
                patterns.append(subset.load_pattern(int(ranks.argmax())))
    return patterns


def _collect_held_out_scores(
    examples: Examples, result: SearchResult, calibration: Calibration
) -> dict[str, NDArray[np.float64]]:
    scores = {score_type: np.full(len(examples.rows), np.nan) for score_type in _SCORE_TYPES}
    tracks: dict[int, Track] = defaultdict(lambda: Track(model=""))
    for fold in result.held_out:
        scores["int8"][fold.indices] = fold.scores
        scores["float"][fold.indices] = fold.float_scores
        fold_calibration = calibration.model_copy(update={"initial_state": fold.initial_state})
        for index, score, network_input in zip(fold.indices, fold.scores, fold.inputs, strict=True):
            specimen_id = examples.specimen_ids[index]
            state_index = model.compute_initial_state_index(fold_calibration, network_input)
            tracked, track = update_track(tracks[specimen_id], score, fold_calibration, state_index)
            scores["tracked"][index], tracks[specimen_id] = tracked, track
    half_widths = [model.compute_half_width(calibration, n, {}) for n in examples.pulse_counts]
    scores["low"] = np.maximum(scores["int8"] - half_widths, 0)
    scores["high"] = np.minimum(scores["int8"] + half_widths, 1)
    return scores


def _compute_metrics(
    examples: Examples,
    result: SearchResult,
    scores: dict[str, NDArray[np.float64]],
    seed: int,
    baselines: dict[str, Baseline],
) -> Metrics:
    censored = examples.censored
    is_tested = ~np.isnan(scores["int8"])
    labels, specimen_ids = examples.life_fractions[is_tested], examples.specimen_ids[is_tested]
    errors = np.abs(scores["int8"][is_tested] - labels)
    specimen_maes = [errors[specimen_ids == i].mean() for i in np.unique(specimen_ids)]
    return Metrics(
        network=result.description,
        network_bytes=len(result.flatbuffer),
        protocol=result.protocol,
        seed=seed,
        specimens=examples.specimen_count,
        censored_specimens=censored.specimen_count if censored and result.uses_censored else 0,
        tested_specimens=len(specimen_maes),
        patterns=len(examples.rows),
        left_out=examples.excluded_counts,
        mae=errors.mean(),
        mae_standard_error=np.std(specimen_maes, ddof=1) / np.sqrt(len(specimen_maes)),
        mae_of_guessing=np.abs(labels - np.median(labels)).mean(),
        errors={
            key: compute_segment_errors(scores[key][is_tested], labels) for key in _SCORE_TYPES
        },
        interval_width=float(np.nanmean(scores["high"] - scores["low"])),
        candidates=result.candidate_errors,
        baselines={name: baseline.validation_mae for name, baseline in baselines.items()},
    )
