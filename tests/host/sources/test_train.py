"""`host train --task source` and `host evaluate`, with user-defined labels and patterns."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from cext.pattern import count_pattern
from edge.diagnosis.sources.model import SourceModel
from edge.errors import InputError
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle
from harness.programs import run_program
from harness.source_trials import predict_labels
from host.cli.models import commands
from host.datasets.index import open_dataset
from host.simulation.scenes import measure_as_pulse_list, simulate_discharge
from host.sources.recorded_data import load_recorded_data
from host.sources.train import assign_folds, fine_tune_bundle

RATIOS = {"=copper side": 0.35, "iron side": 2.8}
"""For each label, the ratio of negative to positive magnitudes. Nothing else differs."""


def write_labelled_dataset(directory, specimen_count, seed, labels=RATIOS):
    directory.mkdir()
    rng, lines = np.random.default_rng(seed), ["file,specimen,source"]
    for index in range(specimen_count * len(labels)):
        label = list(labels)[index % len(labels)]
        is_negative = rng.random(800) < 0.5
        phase_deg = rng.normal(rng.normal(50, 6), rng.uniform(12, 18), 800) + np.where(
            is_negative, 180, 0
        )
        amplitude = (
            rng.weibull(2, 800) * np.where(is_negative, -labels[label], 1) * rng.uniform(5, 20)
        )
        name = f"{index}.npy" if index % 3 else f"{index}.csv"
        if index % 3:
            np.save(directory / name, count_pattern(phase_deg % 360, amplitude, 150))
        else:
            table = np.column_stack([phase_deg % 360, amplitude])
            np.savetxt(
                directory / name, table, delimiter=",", header="phase_deg,amplitude", comments=""
            )
        lines.append(f"{name},S{index},{label}")
    (directory / "index.csv").write_text("\n".join(lines))
    return directory


def train_in_subprocess(arguments, monkeypatch):
    result = run_program("host", *arguments)
    assert result.returncode == 0, result.stderr


def train_with_stubbed_folds(arguments, monkeypatch):
    """Train only the final model, in this process. The starter model stands in for each fold's."""

    def fine_tune_final_model(data, mask, **options):
        if mask.all():
            return fine_tune_bundle(data, mask, **options)
        assert list(map(len, data.create_batch_generator(mask).specimens)) == [1, 1]
        return load_bundle(get_starter_bundle_path("source"))

    monkeypatch.setattr("host.sources.train.fine_tune_bundle", fine_tune_final_model)
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "run_training",
    [train_with_stubbed_folds, pytest.param(train_in_subprocess, marks=pytest.mark.soak)],
)
def test_trained_model_predicts_user_labels(tmp_path, monkeypatch, run_training):
    data, model = write_labelled_dataset(tmp_path / "train", 2, 0), tmp_path / "own.pdw"
    run_training(["train", "--task", "source", "--data", data, "--out", model], monkeypatch)
    manifest = load_bundle(model).manifest
    assert (manifest.origin, manifest.labels) == ("measured", list(RATIOS))
    assert manifest.metrics["tested"]["acquisitions"] == 4
    assert manifest.name in model.with_suffix(".card.md").read_text()

    test_data = write_labelled_dataset(tmp_path / "test", 15, 1)
    table = tmp_path / "predictions.csv"
    result = run_program(
        "host", "evaluate", model, "--data", test_data, "--json", "--predictions", table
    )
    assert json.loads(result.stdout)["right"] >= 0.9
    assert table.read_text().splitlines()[1].startswith("0.csv,S0,'=copper side,")
    reading = json.loads(
        run_program("edge", "analyze", test_data / "3.csv", "--model", model, "--json").stdout
    )
    assert (reading["sources"][0]["label"], reading["source_model"]) == ("iron side", manifest.name)

    source_model, rng = SourceModel(load_bundle(model)), np.random.default_rng(0)
    for label in ("air_corona", "floating"):
        windows = [
            measure_as_pulse_list([simulate_discharge(label, 2, rng)], rng).measurement
            for _ in range(30)
        ]
        assert np.mean([not predict_labels(window, source_model) for window in windows]) >= 0.8


def test_assign_folds_keeps_specimens_whole_and_covers_every_label(tmp_path):
    index = write_labelled_dataset(tmp_path / "data", 6, 0) / "index.csv"
    text = index.read_text().replace("S2,", "S0,").replace("S3,iron side", "S1,Iron Side")
    index.write_text(text)
    recorded = load_recorded_data(open_dataset(index))
    folds = assign_folds(recorded.label_index, recorded.specimen_index)
    assert recorded.labels == list(RATIOS)
    assert len(set(zip(recorded.specimen_index, folds, strict=True))) == 10
    assert len(set(zip(recorded.label_index, folds, strict=True))) == 6


@pytest.mark.parametrize(
    ("specimen_count", "labels", "message"),
    [(1, RATIOS, "too few specimens"), (3, {"a": 1}, "1 labels"), (2, {"a" * 61: 1, "b": 2}, "60")],
)
def test_load_recorded_data_rejects_unusable_labels(tmp_path, specimen_count, labels, message):
    with pytest.raises(InputError, match=message):
        load_recorded_data(
            open_dataset(write_labelled_dataset(tmp_path / "data", specimen_count, 0, labels))
        )
