"""`/metrics` and the shipped alert rules, checked by Prometheus's promtool."""

import gzip
import json
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.fleet import make_alarm_message
from harness.sample_fleet import ASSETS, populate_sample_fleet
from host.collector.ingestion import ingest_messages
from host.store.database import open_store
from host.store.retirements import retire_device
from host.web.app import create_app

RULES_PATH = Path(__file__).parents[3] / "provisioning/prometheus/alerts.yml"


@pytest.fixture
def sample_store(tmp_path):
    with open_store(str(tmp_path / "fleet.db")) as store:
        populate_sample_fleet(store)
        yield store


def request_metrics(store, **headers):
    return create_app(store.name, lambda: None).test_client().get("/metrics", headers=headers)


def select_values(text, name, key="device", **labels):
    """Return the value of each sample of `name` that has `labels`, by its label `key`."""
    return {
        sample.labels.get(key): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"pdwatch_{name}" and labels.items() <= sample.labels.items()
    }


def run_promtool(*arguments, text=None):
    result = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_firing_alerts(text, directory, expected):
    """Have promtool evaluate the rules on an hour of `text`. `expected` has (alert, device)."""
    samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    series = [{"series": name, "values": f"{float(value):f}+0x60"} for name, _, value in samples]
    expected_samples = [
        {
            "labels": f'{{alertname="{alert}", device="{device}"}}'.replace(', device=""', ""),
            "value": 1,
        }
        for alert, device in expected
    ]
    query = 'count by (alertname, device) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": "1h", "exp_samples": expected_samples}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    path = directory / "rules-test.yml"
    path.write_text(json.dumps({"rule_files": [str(RULES_PATH)], "tests": [test]}))
    run_promtool("test", "rules", path)


def test_values_are_in_base_units_and_bad_ones_are_omitted(sample_store):
    text = request_metrics(sample_store).text
    run_promtool("check", "metrics", text=text)
    assert select_values(text, "motor_condition") == {"healthy": 1, "alarming": 3}
    assert select_values(text, "channel_qm_neg_volts", "asset") == {ASSETS["healthy"]: 0.05}
    assert select_values(text, "channel_qm_neg_coulombs", "origin") == {"simulated": 12.5e-9}
    assert select_values(text, "channel_pulse_rate_hertz") == {"healthy": 10, "alarming": 10}
    for device, signal, reason in [
        ("dead-sensor", "pulse_rate", "sensor_failure"),
        ("offline", "motor_condition", "offline"),
    ]:
        labels = {"device": device, "signal": signal, "quality": "bad"}
        assert select_values(text, "signal_degraded", "reason", **labels) == {reason: 1}
    assert select_values(text, "appliance_up") == {name: name != "offline" for name in ASSETS}


def test_rules_fire_for_each_appliance_that_is_not_healthy(sample_store, tmp_path):
    expected = [
        ("MotorAct", "alarming"),
        ("ApplianceDown", "offline"),
        ("ApplianceFault", "dead-sensor"),
        ("MotorConditionUnknown", "dead-sensor"),
    ]
    assert_firing_alerts(request_metrics(sample_store).text, tmp_path, expected)


def test_dead_collector_withholds_all_values_and_fires_one_rule(sample_store, tmp_path):
    sample_store.execute("UPDATE collector_sessions SET heard_ms = 0")
    text = request_metrics(sample_store).text
    assert "pdwatch_channel_" not in text
    assert select_values(text, "motor_condition") == {}
    assert set(select_values(text, "appliance_up").values()) == {0}
    assert_firing_alerts(text, tmp_path, [("MotorAct", "alarming"), ("FleetNotCollected", "")])


def test_retired_appliance_exports_only_its_alarms(sample_store):
    alarms = [make_alarm_message("offline", id=number, asset="Pump 4") for number in (1, 2)]
    ingest_messages(sample_store, alarms)
    retire_device(sample_store, "offline", "ann")
    text = request_metrics(sample_store).text
    assert text.count('device="offline"') == 1
    assert select_values(text, "alarms", severity="watch", shelved="false") == {"offline": 2}


def test_response_is_compressed_on_request(sample_store):
    response = request_metrics(sample_store, **{"Accept-Encoding": "gzip"})
    assert response.content_encoding == "gzip"
    assert gzip.decompress(response.data) == request_metrics(sample_store).data


def test_missing_extra_is_named(sample_store, monkeypatch):
    monkeypatch.setattr("host.web.metrics_route.find_spec", lambda name: None)
    response = request_metrics(sample_store)
    assert (response.status_code, "'.[prometheus]'" in response.json["error"]) == (501, True)
