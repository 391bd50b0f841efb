"""Discharges on the switching edges of a simulated drive."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.pulse_list_writer import write_pulse_list
from edge.analysis import measure_chunks, measure_file
from edge.config.meter import MeterSettings
from edge.formats.chunk import Chunk, Trace
from edge.formats.inverter import EdgeModel
from edge.simulation.inverter.circuit import Circuit
from edge.simulation.inverter.modulator import Drive
from edge.simulation.inverter.recording import Discharges, Recording, Scenario
from harness.inverter_trials import commission_sensors, run_trial

DURATION_S = 0.11
"""This is long enough for a Qm."""


def build_scenario(front_end, **changes):
    return replace(Scenario(circuit=Circuit(front_end), reference=None), **changes)


@cache
def get_sensors(front_end):
    return commission_sensors(build_scenario(front_end), seed=1)


def run_commissioned(front_end, duration_s=DURATION_S, seed=2, **changes):
    return run_trial(build_scenario(front_end, **changes), duration_s, seed, get_sensors(front_end))


@pytest.mark.parametrize("front_end", ["hfct", "high_pass", "envelope"])
@pytest.mark.parametrize(
    "drive", [Drive(supply_hz=20, load=0.15), Drive(16_000, supply_hz=58, load=1.1)]
)
def test_healthy_motor_has_no_pulses_at_another_operating_point(front_end, drive):
    trial = run_commissioned(front_end, drive=drive)
    assert trial.inverter.edge_model == "commissioned"
    assert trial.inverter.probability == trial.measurements[0].summary.count == 0
    assert trial.inverter.edge_count == pytest.approx(len(trial.recording.edges), rel=0.06)


@pytest.mark.soak
@pytest.mark.parametrize("front_end", ["hfct", "high_pass", "envelope"])
def test_false_discharges_are_below_one_in_100000_edges(front_end):
    rng, false_count, edge_count = np.random.default_rng(3), 0, 0
    for seed in range(10):
        drive = Drive(8000, supply_hz=rng.uniform(15, 60), load=rng.uniform(0.1, 1.1))
        trial = run_commissioned(front_end, 0.5, seed, drive=drive)
        false_count += trial.false_count
        edge_count += len(trial.recording.edges)
    assert false_count <= 1e-5 * edge_count


@pytest.mark.parametrize("front_end", ["hfct", "high_pass"])
def test_discharges_at_15_percent_of_the_edge_are_found(front_end):
    trial = run_commissioned(front_end, discharges=Discharges(0.3, relative_peak=0.15))
    assert trial.is_detected.mean() >= 0.95
    assert abs(trial.probability_error) < 0.05


@pytest.mark.parametrize("front_end", ["hfct", "high_pass"])
def test_stored_model_shows_discharge_on_every_edge(front_end):
    discharges = Discharges(1, scatter=0.2, delay_s=(200e-9, 220e-9))
    trial = run_commissioned(front_end, discharges=discharges)
    assert abs(trial.probability_error) < 0.05
    assert abs(trial.qm_error) < 0.15


@pytest.mark.parametrize("front_end", ["hfct", "high_pass", "envelope"])
def test_discharges_of_the_reported_sensitivity_are_found(front_end):
    relative_peak = run_commissioned(front_end).inverter.sensitivity / Scenario().edge_peak_mv
    trial = run_commissioned(front_end, discharges=Discharges(0.02, relative_peak=relative_peak))
    assert trial.is_detected.mean() >= 0.85


@pytest.mark.parametrize("front_end", ["hfct", "high_pass"])
def test_scattered_discharges_are_not_learned_without_commissioning(front_end):
    scenario = build_scenario(front_end, discharges=Discharges(0.4, scatter=0.3))
    trial = run_trial(scenario, 0.2, seed=2)
    assert trial.inverter.edge_model == "learned"
    assert abs(trial.probability_error) < 0.05


def test_discharge_that_lifts_an_edge_to_the_rail_keeps_its_size():
    discharges = Discharges(0.1, relative_peak=0.4, delay_s=(100e-9, 160e-9))
    scenario = build_scenario("hfct", discharges=discharges, edge_peak_mv=95.0)
    trial = run_trial(scenario, DURATION_S, seed=2)
    assert trial.recording.compute_samples().max() == 127
    assert abs(trial.qm_error) < 0.15


def test_clipped_edges_give_no_probability_and_no_pulses():
    trial = run_trial(build_scenario("high_pass", edge_peak_mv=400.0), DURATION_S, seed=2)
    assert trial.inverter.probability is trial.inverter.sensitivity is None
    assert trial.measurements[0].summary.count == 0


@pytest.mark.parametrize(("chunk_size", "scale"), [(4099, 1), (2**20, 256)])
def test_chunking_and_left_justified_codes_do_not_change_the_result(chunk_size, scale):
    scenario = build_scenario("high_pass", drive=Drive(16_000), discharges=Discharges(0.05))
    recording = Recording(scenario, 0.06, seed=2)
    codes, rate_hz = recording.compute_samples()[:, 0].copy(), recording.sample_rate_hz
    settings = MeterSettings(sensors=get_sensors("high_pass"))
    (expected,) = measure_chunks([Chunk(0, rate_hz, {"A": Trace(codes, 1.0, 127)}, None)], settings)
    codes = codes * np.int16(scale) if scale > 1 else codes
    chunks = (
        Chunk(i, rate_hz, {"A": Trace(codes[i : i + chunk_size], 1 / scale, 127 * scale)}, None)
        for i in range(0, len(codes), chunk_size)
    )
    (measurement,) = measure_chunks(chunks, settings)
    assert expected.inverter.discharge_count > 200
    assert measurement.inverter.edge_count == expected.inverter.edge_count
    np.testing.assert_array_equal(measurement.pulses.time_s, expected.pulses.time_s)
    np.testing.assert_allclose(measurement.pulses.amplitude, expected.pulses.amplitude, rtol=0.01)


def test_pulse_list_keeps_the_discharges_on_edges(tmp_path):
    trial = run_commissioned("hfct", discharges=Discharges(0.1), reference="sine")
    write_pulse_list(tmp_path / "pulses.csv", trial.measurements)
    (measurement,) = measure_file(tmp_path / "pulses.csv", FileOptions(), MeterSettings())
    assert trial.inverter.discharge_count > 100
    assert measurement.inverter == trial.inverter


@pytest.mark.parametrize(
    "change", [{"head_length": 4000}, {"rows": "AAAA"}, {"rows": "not base64"}, {"rows": ""}]
)
def test_damaged_edge_model_is_refused(change):
    fields = get_sensors("hfct")["A"].edge_model.model_dump()
    fields["classes"][0].update(change)
    with pytest.raises(ValueError, match="validation error"):
        EdgeModel.model_validate(fields)
