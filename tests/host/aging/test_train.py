"""Training on campaigns that mix supply frequencies, and on specimens that do not age."""

import re
from dataclasses import replace

import pytest

from edge.diagnosis.aging.model import AgingModel
from edge.errors import InputError
from edge.formats.bundle_loader import get_starter_bundle_path, load_bundle, parse_bundle
from edge.formats.reasons import ReasonCode
from harness.aging_campaigns import generate_independent_dataset
from harness.programs import run_program
from host.aging.report import write_training_outputs
from host.aging.train import ModelMetadata, train_compact
from host.rollout.plan import check_model_quality

CAMPAIGN = generate_independent_dataset("sparse", specimen_count=3, seed=0)


def train_on_patterns(load_pattern):
    dataset = replace(CAMPAIGN, rows=CAMPAIGN.rows[::4], load_pattern=load_pattern)
    return train_compact(dataset, ModelMetadata("test"), seed=0)


def change_frequency(pattern, supply_hz):
    """Return the pattern of the same number of cycles at `supply_hz`."""
    live_s = pattern.live_s * pattern.supply_hz / supply_hz
    return replace(pattern, supply_hz=supply_hz, live_s=live_s)


@pytest.fixture(scope="module")
def mixed_bundle():
    training = train_on_patterns(
        lambda row: change_frequency(
            CAMPAIGN.load_pattern(row), 50 if row.specimen == "000" else 500
        )
    )
    return parse_bundle(training.bundle.to_bytes())


def test_model_of_mixed_frequencies_scores_per_cycle_within_their_range(mixed_bundle):
    model, pattern = AgingModel(mixed_bundle), CAMPAIGN.load_pattern(row := CAMPAIGN.rows[25])
    results = {
        hz: model.assess_pattern(change_frequency(pattern, hz))[0] for hz in (45, 50, 60, 500, 600)
    }
    assert results[50] == results[60] == results[500]
    assert results[50].score == pytest.approx(row.life_fraction, abs=0.15)
    assert results[45].reason.code is results[600].reason.code is ReasonCode.SETUP_MISMATCH
    aging, _ = model.assess_pattern(replace(pattern, live_s=0.001))
    assert "per cycle, is above" in aging.withheld
    check_model_quality(mixed_bundle.manifest, force=False)


def test_release_with_rates_per_second_rejects_model_of_mixed_frequencies(mixed_bundle):
    setup = mixed_bundle.manifest.measurement_setup.model_copy(update={"reference_hz": None})
    manifest = mixed_bundle.manifest.model_copy(update={"measurement_setup": setup})
    with pytest.raises(InputError, match="known answer"):
        AgingModel(replace(mixed_bundle, manifest=manifest))


def test_deploy_refuses_model_of_specimens_that_do_not_age(tmp_path):
    training = train_on_patterns(
        lambda row: CAMPAIGN.load_pattern(replace(row, time_s=row.breakdown_s / 2))
    )
    summary = write_training_outputs(training, path := tmp_path / "m.pdw")
    assert re.search("(worse|no better) than a constant.*refuses it", summary)
    result = run_program("host", "deploy", path)
    assert result.returncode == 2
    assert re.search("than a constant.*--force", result.stderr, re.DOTALL)
    check_model_quality(training.bundle.manifest, force=True)


@pytest.mark.parametrize(("mae", "relation"), [(0.301, "worse"), (0.255, "no better")])
def test_quality_check_compares_stored_metrics_with_constant(mae, relation):
    metrics = {"mae": mae, "mae_of_guessing": 0.261}
    manifest = load_bundle(get_starter_bundle_path()).manifest
    with pytest.raises(InputError, match=f"is {relation} than a constant"):
        check_model_quality(manifest.model_copy(update={"metrics": metrics}), force=False)
