"""`host train --task source`: train a model on a user's labels, or on the simulated defects."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from edge.acquisition.files.index_metadata import read_metadata
from edge.common.files import write_atomically
from edge.common.progress import log_message
from edge.common.templates import render_template
from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.model import SourceModel
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle
from edge.formats.pulses import Pulses
from edge.formats.reading import Origin
from edge.formats.source_bundle import NetworkBundle, SourceBundle
from edge.measurement.interference.rejection import Cluster
from host.bundles import save_bundle
from host.datasets.dataset import Dataset
from host.datasets.index import open_dataset
from host.simulation import instrument
from host.simulation.defects import DEFECTS
from host.sources.absent_classes import simulate_absent_classes
from host.sources.batches import BatchGenerator
from host.sources.evaluate import ClassificationScores, predict_dominant_source, score_predictions
from host.sources.recorded_data import RecordedData, load_recorded_data
from host.sources.simulated_data import TEST_STRESSES, create_simulated_generator
from host.sources.training_config import FULL_TRAINING, TrainingConfig, get_fine_tuning_config

_TRAINING_SPECIMENS_PER_LABEL = 4000
_TEST_SPECIMENS_PER_LABEL = 200
_FOLD_COUNT = 3

type Trainer = Callable[[NDArray[np.bool_]], SourceBundle]
"""Trains a model on the acquisitions that a mask selects."""
type TrainerFactory = Callable[[RecordedData, str, Origin, int], Trainer]
"""Takes the data, the model's name, the data's origin and the seed."""


class SourceMetrics(BaseModel):
    """The `metrics` of a source bundle's manifest."""

    seed: int
    specimens: int | None
    """The number of recorded specimens, or None for the simulator."""
    tested: ClassificationScores
    """The scores on held-out specimens."""
    method: str | None = None
    """How the model was made, if not by the default training."""


def train_source(
    directory: Path | None, name: str, seed: int, create_trainer: TrainerFactory | None = None
) -> SourceBundle:
    """Train on the dataset in `directory`, or on the simulated defects if it is None.

    For a dataset, `create_trainer` replaces the fine-tuning of the starter model.
    """
    if directory is None:
        bundle, metrics = _train_simulated(name, seed)
    else:
        dataset = open_dataset(directory, ("source",))
        bundle, metrics = _train_recorded(dataset, name, seed, create_trainer or _create_fine_tuner)
    return add_metrics(bundle, metrics)


def add_metrics(bundle: SourceBundle, metrics: SourceMetrics) -> SourceBundle:
    """Return `bundle` with `metrics` in its manifest."""
    manifest = bundle.manifest.model_copy(update={"metrics": metrics.model_dump(mode="json")})
    return replace(bundle, manifest=manifest)


def _train_simulated(name: str, seed: int) -> tuple[SourceBundle, SourceMetrics]:
    log_message("No --data was given, so training uses simulated defects. It takes hours.")
    labels = list(DEFECTS)
    generator = create_simulated_generator(labels, _TRAINING_SPECIMENS_PER_LABEL, seed)
    bundle = train_bundle(generator, labels, FULL_TRAINING, name, "simulated", seed)
    return bundle, measure_simulated_scores(bundle, seed)


def measure_simulated_scores(bundle: SourceBundle, seed: int) -> SourceMetrics:
    """Test `bundle` on new simulated specimens, at voltages that training excludes."""
    model, rng, pairs = SourceModel(bundle), np.random.default_rng([seed, 0, 1]), []
    for label in model.labels * _TEST_SPECIMENS_PER_LABEL:
        defect, stress = DEFECTS[label](rng), rng.uniform(*TEST_STRESSES[0])
        series = instrument.simulate_pulses(defect, stress, 1000, rng)
        time_cycles, amplitude = instrument.apply_instrument_response(series, rng)
        phase_deg = (time_cycles + instrument.draw_phase_error_cycles(rng)) % 1 * 360
        pairs.append((label, _predict_label(PrpdPoints(phase_deg, amplitude), model)))
    return SourceMetrics(seed=seed, specimens=None, tested=score_predictions(pairs))


def _create_fine_tuner(data: RecordedData, name: str, origin: Origin, seed: int) -> Trainer:
    return partial(fine_tune_bundle, data, name=name, origin=origin, seed=seed)


def _train_recorded(
    dataset: Dataset, name: str, seed: int, create_trainer: TrainerFactory
) -> tuple[SourceBundle, SourceMetrics]:
    data, origin = load_recorded_data(dataset), read_metadata(Path(dataset.name)).origin
    folds, pairs = assign_folds(data.label_index, data.specimen_index), []
    train_model = create_trainer(data, name, origin, seed)
    for fold in np.unique(folds):
        # If specimens have several labels, one fold may contain all acquisitions of a label.
        if len(np.unique(data.label_index[folds != fold])) == len(data.labels):
            log_message(f"Testing on held-out specimens, fold {fold + 1} of {folds.max() + 1}")
            model = SourceModel(train_model(folds != fold))
            for index in np.flatnonzero(folds == fold).tolist():
                predicted = _predict_label(data.acquisitions[index].points, model)
                pairs.append((data.labels[data.label_index[index]], predicted))
    log_message("Training on all specimens")
    bundle = train_model(np.ones(len(folds), np.bool_))
    method = bundle.manifest.metrics.get("method")
    return bundle, SourceMetrics(
        seed=seed,
        specimens=int(data.specimen_index.max()) + 1,
        tested=score_predictions(pairs),
        method=None if method is None else str(method),
    )


def fine_tune_bundle(
    data: RecordedData, mask: NDArray[np.bool_], name: str, origin: Origin, seed: int
) -> SourceBundle:
    """Fine-tune the starter model on the acquisitions that `mask` selects.

    A few specimens are not enough to train the convolutions, so those stay frozen.
    """
    starter, config = (
        load_bundle(get_starter_bundle_path("source")),
        get_fine_tuning_config(len(data.labels)),
    )
    assert isinstance(starter, NetworkBundle)
    generator = data.create_batch_generator(mask)
    generator = replace(generator, absent_sources=simulate_absent_classes(generator, seed))
    return train_bundle(generator, data.labels, config, name, origin, seed, starter.network)


def train_bundle(
    generator: BatchGenerator,
    labels: list[str],
    config: TrainingConfig,
    name: str,
    origin: Origin,
    seed: int,
    pretrained: bytes | None = None,
) -> SourceBundle:
    """Run `fit_network` and `build_bundle`."""
    # TensorFlow is slow to import, so an invalid dataset is reported first.
    from host.sources.fit import build_bundle, fit_network

    network = fit_network(generator, config, seed, pretrained)
    return build_bundle(network, generator, labels, config, name, origin, seed)


def assign_folds(
    label_index: NDArray[np.intp], specimen_index: NDArray[np.intp], fold_count: int = _FOLD_COUNT
) -> NDArray[np.intp]:
    """Return each acquisition's fold. A specimen joins the fold in which its labels are rarest."""
    specimen_counts = np.zeros((fold_count, label_index.max() + 1), np.intp)
    folds = np.zeros(len(label_index), np.intp)
    for specimen in np.unique(specimen_index):
        mask = specimen_index == specimen
        labels = np.unique(label_index[mask])
        folds[mask] = fold = specimen_counts[:, labels].sum(axis=1).argmin()
        specimen_counts[fold, labels] += 1
    return folds


def _predict_label(points: PrpdPoints, model: SourceModel) -> str:
    pulses = Pulses.from_phase_and_amplitude(*points)
    label, _ = predict_dominant_source([Cluster(len(pulses), pulses)], model)
    return label


def publish_source(bundle: SourceBundle, output_path: Path | None) -> str:
    """Write the bundle and its model card, and return a summary for the user."""
    manifest = bundle.manifest
    path = save_bundle(manifest.name, bundle.to_bytes(), output_path)
    metrics = SourceMetrics.model_validate(manifest.metrics)
    card = render_template("host", "source_card.md.j2", manifest=manifest, metrics=metrics)
    write_atomically(card_path := path.with_suffix(".card.md"), card.encode())
    return (
        f"Trained {manifest.name} on {manifest.origin} data: {', '.join(manifest.labels)}\n"
        f"On held-out specimens: {metrics.tested}\nBundle: {path}\nCard: {card_path}"
    )
