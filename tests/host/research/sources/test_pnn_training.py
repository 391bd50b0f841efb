"""`host train --task source --search paper`, and its bundle on the appliance."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.pnn import stack_features
from edge.errors import InputError
from edge.formats.bundle_loader import load_bundle
from edge.models.validation import load_model
from host.cli.models import commands
from host.research.sources import selection
from host.research.sources.selection import FeatureTable, select_network
from tests.host.sources.test_train import RATIOS, write_labelled_dataset


def run_host(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pnn")
    data, path = write_labelled_dataset(directory / "train", 2, 0), directory / "own.pdw"
    run_host("train", "--task", "source", "--search", "paper", "--data", data, "--out", path)
    return path


def draw_pattern(rng, centre_deg, count=300):
    return PrpdPoints(rng.normal(centre_deg, 15, count) % 360, rng.weibull(2, count))


def test_bundle_predicts_user_labels_without_scipy(bundle_path, tmp_path):
    manifest = load_bundle(bundle_path).manifest
    assert (manifest.input, manifest.labels) == ("pnn_features", list(RATIOS))
    assert "PNN" in bundle_path.with_suffix(".card.md").read_text()
    data = write_labelled_dataset(tmp_path / "test", 10, 1)
    scores = json.loads(run_host("evaluate", bundle_path, "--data", data, "--json"))
    # Two specimens do not span a label's variation, so atypical patterns are unknown.
    assert scores["right"] >= 0.7
    assert scores["wrong"] == 0

    script = "import runpy, sys; sys.modules.update(scipy=None, sklearn=None); "
    script += "runpy.run_module('edge', run_name='__main__')"
    arguments = ["analyze", data / "3.csv", "--model", bundle_path, "--json"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments])
    source = json.loads(output)["sources"][0]
    assert source["label"] == "iron side"
    # Four specimens support no more than 5 / 6.
    assert 0.5 < source["probability"] < 0.84


@pytest.mark.parametrize("count", [1, 300, 5000])
def test_pattern_far_from_all_labels_has_no_probable_label(bundle_path, count):
    classifier, rng = load_model(bundle_path.read_bytes()).classifier, np.random.default_rng(0)
    assert classifier.predict_pulses(*draw_pattern(rng, 310, count)).max() < 0.2


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("novelty_radius", 1e-6, "known answer"),
        ("feature_set", "median, 5°", "input contract"),
        ("exemplar_counts", [7, 6], "do not match"),
    ],
)
def test_altered_manifest_is_rejected(bundle_path, field, value, message):
    bundle = load_bundle(bundle_path)
    altered = replace(bundle, manifest=bundle.manifest.model_copy(update={field: value}))
    with pytest.raises(InputError, match=message):
        load_model(altered.to_bytes())


def test_features_do_not_depend_on_gain():
    points = draw_pattern(np.random.default_rng(0), 50)
    features = stack_features([points, points._replace(magnitude=points.magnitude * 1e-3)])
    for original, scaled in features.values():
        assert scaled == pytest.approx(original)


def test_labels_that_only_identify_specimens_get_no_confidence(monkeypatch):
    # The acquisitions of a specimen are alike, so a split within specimens would look perfect.
    monkeypatch.setattr(selection, "CANDIDATES", selection.CANDIDATES[:6])
    rng, specimen_index = np.random.default_rng(0), np.repeat(np.arange(12), 3)
    patterns = [draw_pattern(rng, 30 * index) for index in specimen_index]
    _, network = select_network(
        FeatureTable.from_patterns(patterns, specimen_index % 2, specimen_index, 0)
    )
    assert network.predict_features(stack_features(patterns)).max() < 0.7
