"""End-to-end tests of `host simulate`, `host train` and `host evaluate`."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle
from harness.aging_campaigns import generate_independent_dataset
from harness.programs import run_program

STARTER_PATH = get_starter_bundle_path()
NON_TRAINING_MODULES = ("cheroot", "dask", "distributed", "flask", "psycopg", "skimage")
"""The modules that only the `fleet` and `research` extras install."""


def run_host_without(modules, *arguments):
    """Run `host` in a subprocess in which `modules` cannot be imported."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({modules!r})); "
        "from host.cli import main; main()"
    )
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def write_measured_dataset(dataset, directory, unlabelled_specimen=None):
    """Write every second row of `dataset`, without the metadata that marks it as simulated."""
    lines = ["file,specimen,time_s,breakdown_s,live_s,full_scale_mv,supply_hz"]
    for index, row in enumerate(dataset.rows[::2]):
        pattern = dataset.load_pattern(row)
        np.save(directory / f"{index}.npy", pattern.counts.astype(np.uint8))
        breakdown_s = "" if row.specimen == unlabelled_specimen else row.breakdown_s
        settings = f"{pattern.live_s},{pattern.full_scale},{pattern.supply_hz}"
        lines.append(f"{index}.npy,<b>{row.specimen},{row.time_s},{breakdown_s},{settings}")
    (directory / "index.csv").write_text("\n".join(lines))
    return directory


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    return tmp_path_factory.mktemp("output") / "m.pdw"


@pytest.fixture(scope="module")
def predictions_path(bundle_path):
    return bundle_path.with_name("scores.csv")


@pytest.fixture(scope="module")
def training(bundle_path, tmp_path_factory):
    """Train with the `training` extra alone, on a campaign independent of the simulator."""
    dataset = generate_independent_dataset("growing", specimen_count=10, seed=0)
    directory = tmp_path_factory.mktemp("training")
    write_measured_dataset(dataset, directory, unlabelled_specimen="009")
    options = "--data", directory, "--out", bundle_path, "--sensor-type", "hfct"
    return run_host_without(NON_TRAINING_MODULES, "train", *options)


@pytest.fixture(scope="module")
def holdout_directory(tmp_path_factory):
    dataset = generate_independent_dataset("growing", specimen_count=20, seed=1)
    return write_measured_dataset(dataset, tmp_path_factory.mktemp("holdout"))


@pytest.fixture(scope="module")
def evaluation(training, bundle_path, holdout_directory, predictions_path):
    options = "--data", holdout_directory, "--json", "--predictions", predictions_path
    return json.loads(run_program("host", "evaluate", bundle_path, *options).stdout)


def test_train_writes_small_bundle_with_card_and_report(training, bundle_path):
    assert training.returncode == 0, training.stderr
    bundle = load_bundle(bundle_path)
    manifest = bundle.manifest
    assert (manifest.origin, manifest.sensor_type) == ("measured", "hfct")
    assert (manifest.metrics["specimens"], manifest.metrics["censored_specimens"]) == (9, 1)
    assert len(baselines := manifest.metrics["baselines"]) == 3
    assert manifest.metrics["mae"] < min(baselines.values())
    assert bundle_path.stat().st_size < 100_000
    assert len(bundle.network) < 100_000
    card = bundle_path.with_suffix(".card.md").read_text()
    report = bundle_path.with_suffix(".report.html").read_text()
    for text in (training.stdout, card, report):
        assert manifest.name in text
        assert f"{manifest.metrics['mae']:.3f}" in text
        assert "simulated" not in text
        assert "1 specimen without breakdown" in text
        assert all(name in text and f"{mae:.3f}" in text for name, mae in baselines.items())
    assert report.count("data:image/png") == 2


def test_model_withholds_few_scores_on_independent_generator(evaluation):
    assert evaluation["withheld"] <= 0.05 * evaluation["patterns"]


def test_interval_reaches_target_coverage_on_independent_generator(evaluation):
    assert evaluation["coverage"] > 0.8


def test_model_scores_new_specimens_of_independent_generator(
    evaluation, holdout_directory, predictions_path
):
    # This is the MAE of the paper's best baseline model on this generator.
    assert evaluation["mae"] < 0.075
    assert evaluation["tracked_mae"] < 0.9 * evaluation["mae"]

    rows = read_csv_rows(holdout_directory / "index.csv")
    predictions = read_csv_rows(predictions_path)
    assert list(predictions[0]) == ["file", "specimen", "score", "low", "high", "tracked"]
    assert [row["file"] for row in predictions] == [row["file"] for row in rows]
    errors = [
        abs(float(prediction["score"]) - float(row["time_s"]) / float(row["breakdown_s"]))
        for row, prediction in zip(rows, predictions, strict=True)
        if prediction["score"]
    ]
    assert np.mean(errors) == pytest.approx(evaluation["mae"])


def test_starter_model_withholds_scores_for_measured_dataset(holdout_directory, tmp_path):
    output_path = tmp_path / "scores.csv"
    options = "--data", holdout_directory, "--predictions", output_path
    result = run_program("host", "evaluate", STARTER_PATH, *options)
    assert "Scored 0 of" in result.stdout
    assert "only simulated specimens" in result.stdout
    assert all(line.endswith(",,,,") for line in output_path.read_text().splitlines()[1:])


def test_two_simulated_specimens_suffice_for_evaluate_but_not_for_train(tmp_path):
    run_program("host", "simulate", tmp_path, "--specimens", 2, "--patterns", 5, "--seed", 7)
    result = run_program("host", "evaluate", STARTER_PATH, "--data", tmp_path)
    assert "2 simulated specimens\nScored 10 of 10" in result.stdout
    result = run_program("host", "train", "--data", tmp_path)
    assert result.returncode == 2
    assert "too few specimens" in result.stderr


def test_evaluate_does_not_overwrite_input_with_predictions(holdout_directory):
    index_path = holdout_directory / "index.csv"
    original = index_path.read_text()
    options = "--data", holdout_directory, "--predictions", index_path
    result = run_program("host", "evaluate", STARTER_PATH, *options)
    assert (result.returncode, index_path.read_text()) == (2, original)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "--data", "missing"), "index.csv does not exist"),
        (("train", "--task", "source", "--epochs", 3), "apply only to --task aging"),
        (("train", "--task", "source", "--search", "paper"), "requires a labelled dataset"),
        (("train", "--out", "."), "is a directory"),
        (("train", "--name", "a b"), "--name"),
        (("train", "--epochs", 3), "--search paper"),
        (("evaluate", "missing.pdw", "--data", "."), "missing.pdw"),
        (("simulate", "x", "--specimens", 0), "--specimens"),
    ],
)
def test_cli_rejects_invalid_arguments(arguments, message):
    result = run_program("host", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("module", "options", "extra"),
    [("tensorflow", (), "training"), ("distributed", ("--search", "paper"), "research")],
)
def test_train_names_missing_extra(module, options, extra):
    result = run_host_without([module], "train", *options)
    assert result.returncode == 2
    assert f"pip install '.[{extra}]'" in result.stderr
    assert "pip install '.[host]'" in result.stderr
