"""Commissioning and running a simulated inverter-fed motor, from its samples."""

from contextlib import closing
from dataclasses import replace

import pytest

from edge.alarms.baseline import BASELINE_WINDOWS
from edge.appliance.appliance import Appliance
from edge.backup.appliance import read_state_files
from edge.commissioning import auto_setup
from edge.commissioning.commission import commission_appliance
from edge.commissioning.wiring import Wiring
from edge.config.editor import ConfigEditor
from edge.models.edge_models import get_edge_model_path
from edge.simulation.digitizer import RAIL_CODE
from edge.simulation.inverter.circuit import Circuit
from edge.simulation.inverter.recording import Discharges, Recording, Scenario
from edge.storage.history import History

WINDOW_S = 0.1
EVERY_EDGE = Discharges(probability=1, delay_s=(200e-9, 220e-9))
"""Discharge that a newly learned model would take for a part of the edge."""


@pytest.fixture
def editor(tmp_path, monkeypatch):
    monkeypatch.setattr(auto_setup, "WINDOW_S", 2 * WINDOW_S)
    (path := tmp_path / "edge.toml").write_text(
        f'device = "box"\n[history]\nfolder = "{tmp_path}/data"\n'
        f"[alarms]\nrated_voltage_v = 400\n[meter]\nwindow_s = {WINDOW_S}\n"
    )
    return ConfigEditor(path)


def open_source(config, scenario, duration_s, seed=0):
    """Return chunks that are digitized on the configured input range, if it is fixed."""
    if config.scope.range_mv != "auto":
        scenario = replace(scenario, mv_per_code=config.scope.range_mv / RAIL_CODE)
    return Recording(scenario, duration_s, seed).generate_chunks()


def run_commissioning(editor, scenario, **options):
    output = []

    def create_source(config):
        return config, open_source(config, scenario, 20 * WINDOW_S)

    commission_appliance(editor, create_source, Wiring(None, None), output.append, **options)
    return "\n".join(output)


def run_appliance(config, scenario, window_count):
    """Start the appliance anew, and return its last reading."""
    chunks = open_source(config, scenario, window_count * WINDOW_S, seed=1)
    Appliance(config, lambda _: None).run(chunks)
    with closing(History(config.directory, config.device)) as history:
        return history.get_latest_readings()[0]


@pytest.mark.parametrize(
    ("front_end", "reference"),
    [("high_pass", "sine"), pytest.param("envelope", None, marks=pytest.mark.soak)],
)
def test_stored_model_reveals_discharge_on_every_edge(editor, front_end, reference):
    scenario = Scenario(circuit=Circuit(front_end=front_end), reference=reference)
    output = run_commissioning(editor, scenario)
    assert "Sensitivity: " in output
    assert "Baseline complete. Condition is ok" in output
    config = editor.config
    assert scenario.edge_peak_mv < config.scope.range_mv <= 200
    assert "models/edges/A.json" in read_state_files(config.directory)

    reading = run_appliance(config, replace(scenario, discharges=EVERY_EDGE), 6)
    assert (reading.condition.state, reading.inverter.edge_model) == ("act", "commissioned")
    assert reading.checks["discharge"].reason == "discharge_found"
    assert reading.aging.score is None

    get_edge_model_path(config, "A").write_text("{")
    reading = run_appliance(config, scenario, 3)
    assert reading.checks["sensitivity"].reason == "edge_model_lost"


def test_run_without_commissioning_stores_its_model_with_the_baseline(editor):
    reading = run_appliance(editor.config, Scenario(), BASELINE_WINDOWS + 3)
    assert reading.inverter.edge_model == "commissioned"
    assert get_edge_model_path(editor.config, "A").exists()


@pytest.mark.soak
def test_plain_hfct_is_unknown_and_names_front_end(editor):
    levels = {"edge_peak_mv": 6000, "noise_mv": 70, "mv_per_code": 100}
    output = run_commissioning(editor, Scenario(circuit=Circuit(front_end="hfct"), **levels))
    assert "Condition is unknown" in output
    assert "Warning: switching edges mask discharges" in output
    assert "analogue high-pass" in output
