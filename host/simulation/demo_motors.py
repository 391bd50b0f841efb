"""The five simulated motors of the demo."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from edge.analysis import measure_chunks
from edge.config.meter import MeterSettings, SensorSettings
from edge.measurement.measurement import Measurement
from edge.simulation.inverter.modulator import Drive
from edge.simulation.inverter.recording import Discharges, Recording, Scenario
from edge.simulation.specimen import FLOOR_MV, FULL_SCALE_MV, SUPPLY_HZ, Specimen
from host.simulation.defects import PulseSeries
from host.simulation.windows import DEFAULT_WINDOW, SimulatedSource, measure_series, simulate_noise

HISTORY_DAYS = 60
"""The length of the history that precedes the live simulation."""
_CORONA_ONSET_DAY = -12
_EDGE_DISCHARGE_ONSET_DAY = -20
_INVERTER_WINDOW_S = 0.25
_MOTOR_WINDOW = replace(DEFAULT_WINDOW, full_scale=200)

WindowGenerator = Callable[[float, float], Measurement]
"""Simulates a window, given the day (0 is today) and the window's start time in s."""


class DemoMotor(NamedTuple):
    """A motor and the name of the appliance that monitors it."""

    device: str
    asset: str
    generate_window: WindowGenerator
    rated_voltage_v: float = 6600


def make_demo_motors() -> list[DemoMotor]:
    """Return motors that are healthy, aging, with corona, with a dead sensor, and on a drive."""
    rng = np.random.default_rng(0)
    return [
        DemoMotor("box-01", "Cooling water pump", _make_void_generator(rng, 24, 220)),
        DemoMotor("box-02", "Compressor drive", make_aging_generator(rng, -HISTORY_DAYS, 3)),
        DemoMotor("box-03", "Boiler fan", _make_corona_generator(rng)),
        DemoMotor("box-04", "Conveyor drive", _make_void_generator(rng, 30, 300, failure_day=-5)),
        DemoMotor("box-05", "Extruder", _make_inverter_generator(rng), rated_voltage_v=400),
    ]


def make_aging_generator(rng: Generator, first_day: float, breakdown_day: float) -> WindowGenerator:
    """Simulate enamel that ages at 500 Hz, the only input that the starter model can score."""
    specimen = Specimen.draw_random(rng)
    window = replace(DEFAULT_WINDOW, supply_hz=SUPPLY_HZ, floor=FLOOR_MV, full_scale=FULL_SCALE_MV)
    cycle_count = round(SUPPLY_HZ * (window.live_s or 0))

    def generate_window(day: float, start_s: float) -> Measurement:
        life_fraction = (day - first_day) / (breakdown_day - first_day)
        time_s, amplitude = specimen.simulate_discharges(life_fraction, cycle_count, rng)
        pulses = PulseSeries(time_s * SUPPLY_HZ, amplitude)
        return measure_series([pulses], replace(window, start_s=start_s))

    return generate_window


def _simulate_stable_void(rng: Generator, cavity: SimulatedSource, day: float) -> list[PulseSeries]:
    """Return background noise and the pulses of `cavity` under a weekly load cycle."""
    load = 1 + 0.06 * math.sin(2 * math.pi * day / 7) + rng.normal(0, 0.02)
    return [simulate_noise(8, 7, rng), cavity.generate_pulses(rng, load, load)]


def _make_void_generator(
    rng: Generator, median_mv: float, rate_hz: float, failure_day: float = math.inf
) -> WindowGenerator:
    """Simulate a stable internal void, whose sensor gives no signal from `failure_day`."""
    cavity = SimulatedSource.draw_specimen("cavity", median_mv, rate_hz, rng)

    def generate_window(day: float, start_s: float) -> Measurement:
        window = replace(_MOTOR_WINDOW, start_s=start_s)
        if day < failure_day:
            return measure_series(_simulate_stable_void(rng, cavity, day), window)
        return measure_series([simulate_noise(0, 1, rng)], replace(window, quality=("flat",)))

    return generate_window


def _make_corona_generator(rng: Generator) -> WindowGenerator:
    cavity = SimulatedSource.draw_specimen("cavity", 18, 160, rng)
    corona = SimulatedSource.draw_specimen("air_corona", 45, 240, rng)

    def generate_window(day: float, start_s: float) -> Measurement:
        _, cavity_pulses = _simulate_stable_void(rng, cavity, day)
        series = [simulate_noise(700, 14, rng), cavity_pulses]
        if day > _CORONA_ONSET_DAY:
            series.append(corona.generate_pulses(rng))
        window = replace(_MOTOR_WINDOW, start_s=start_s)
        return measure_series(series, window, shape_indices=(2, 0, 1))

    return generate_window


def _make_inverter_generator(rng: Generator) -> WindowGenerator:
    """Simulate a motor on a drive, whose edges trigger discharges with a rising probability."""
    sensor = SensorSettings(floor=7, full_scale=100)

    # Only samples show an edge's discharge. They are costly, so each window is used many times.
    @cache
    def measure_window(probability: float) -> Measurement:
        discharges = Discharges(probability, min_voltage=0.3, relative_peak=0.4, scatter=0.2)
        scenario = Scenario(Drive(2000), discharges=discharges)
        recording = Recording(scenario, _INVERTER_WINDOW_S, int(rng.integers(2**32)))
        edge_model = measure_window(0.0).edge_model if probability else None
        sensors = {"A": sensor.model_copy(update={"edge_model": edge_model})}
        return next(measure_chunks(recording.generate_chunks(), MeterSettings(sensors=sensors)))

    def generate_window(day: float, start_s: float) -> Measurement:
        progress = min(max(1 - day / _EDGE_DISCHARGE_ONSET_DAY, 0), 1)
        return replace(measure_window(round(progress, 1) / 2), start_s=start_s)

    return generate_window
