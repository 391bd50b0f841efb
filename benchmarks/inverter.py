"""Accuracy, false alarms and CPU time on simulated inverter-fed motors.

python -m benchmarks.inverter [edges] [recognition] [drives] [discharges] [false] [week] [speed]
"""

import math
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
from joblib import Parallel, delayed

from benchmarks.chain import print_row, print_table_header
from cext.phase import interpolate_phase_deg
from edge.analysis import measure_chunks
from edge.config.meter import MeterSettings
from edge.measurement.inverter.phase import track_switching_phase
from edge.measurement.inverter.recognition import recognize_switching
from edge.simulation.inverter.circuit import Circuit, compute_responses
from edge.simulation.inverter.modulator import Drive
from edge.simulation.inverter.recording import Discharges, Recording, Scenario
from harness import switching_patterns
from harness.inverter_trials import commission_sensors, compute_duration_s, run_trial, run_week

SEED = 91_000
"""The detector was developed on seeds below 1,000."""
TARGET_RELATIVE_PEAK = 0.15
FRONT_ENDS = ("hfct", "high_pass", "envelope")
DRIVES = {
    "Two-level, 4 kHz": Drive(),
    "Two-level, 16 kHz": Drive(16_000),
    "Two-level, 1 kHz, synchronous": Drive(1000, "synchronous", rise_s=200e-9),
    "Two-level, 4 kHz, randomized": Drive(carrier_mode="randomized", modulation="space_vector"),
    "Two-level, 8 kHz, discontinuous": Drive(8000, modulation="discontinuous"),
    "Two-level, 2 kHz, 20 Hz rising 5 Hz/s": Drive(2000, supply_hz=20, supply_ramp_hz_per_s=5),
    "Three-level, 250 Hz, synchronous": Drive(250, "synchronous", level_count=3, supply_hz=28),
    "Seven-level, 2 kHz": Drive(2000, level_count=7, rise_s=300e-9),
}
INSTALLATIONS = {
    "4 kHz, 100 ns, 20 m": Scenario(),
    "16 kHz, 50 ns, 5 m": Scenario(Drive(16_000, rise_s=50e-9), Circuit(cable_m=5)),
    "Three-level, 2 kHz, 300 ns, 100 m": Scenario(
        Drive(2000, level_count=3, rise_s=300e-9), Circuit(cable_m=100)
    ),
}
_TRIAL_EDGE_COUNT = 12_000
_FALSE_TRIAL_COUNT = 6
_FALSE_TRIAL_EDGE_COUNT = 18_000
"""Six trials have over 10^5 edges for each installation and front end."""
_RECOGNITION_TRIAL_COUNT = 100
_RECOGNITION_S = 0.4


def _format(value: float | None, specification: str) -> str:
    return "none" if value is None or math.isnan(value) else format(value, specification)


def report_edge_charges(_: Parallel) -> None:
    rise_times_ns = (20, 100, 300, 1000)
    title = "The discharge whose peak equals that of a 560 V edge, in nC:"
    print_table_header(title, "Front end", *(f"{rise_ns} ns" for rise_ns in rise_times_ns))
    for front_end in ("hfct", "high_pass"):
        responses = (compute_responses(Circuit(front_end), ns * 1e-9) for ns in rise_times_ns)
        print_row(front_end, *(f"{item.equivalent_charge_pc / 1000:.3g}" for item in responses))


def _recognize_random_drive(is_multilevel: bool, is_unipolar: bool, rng: np.random.Generator):
    """Return the outcomes of one random drive, by the name of their column."""
    carrier_hz = float(np.exp(rng.uniform(np.log(250), np.log(4000 if is_multilevel else 16_000))))
    supply_hz, mode = rng.uniform(10, min(60, carrier_hz / 9)), rng.integers(4)
    if mode == 0:
        carrier_hz = Drive(carrier_hz, "synchronous", supply_hz=supply_hz).actual_carrier_hz
    modulator = switching_patterns.Modulator(
        carrier_hz,
        supply_hz,
        ramp_hz_per_s=rng.uniform(-5, 5) if mode else 0,
        modulation_index=min(supply_hz / 50, 0.95),
        level_count=int(rng.choice([3, 5, 7])) if is_multilevel else 2,
        third_harmonic=rng.choice([0, 1 / 6]),
        period_spread=0.2 if mode == 1 else 0,
    )
    time_s, signs, _ = modulator.simulate_edges(_RECOGNITION_S, rng)
    is_detected = (np.diff(time_s, prepend=-1) > 1e-6) & (rng.random(len(time_s)) > 0.03)
    time_s, signs = time_s[is_detected], signs[is_detected]
    if (switching := recognize_switching(time_s, np.abs(signs) if is_unipolar else signs)) is None:
        return []
    if not switching.is_carrier_certain:
        return ["Recognized"]
    is_right = abs(switching.carrier_hz / carrier_hz - 1) < 0.05
    outcomes = ["Recognized", "Right carrier" if is_right else "Wrong carrier"]
    phase_deg = interpolate_phase_deg(
        time_s, track_switching_phase(time_s, switching.carrier_hz), 0
    )
    if np.isfinite(phase_deg).any():
        errors = np.exp(2j * np.pi * (phase_deg / 360 - modulator.compute_cycles(time_s)))
        is_right = abs(np.nanmean(errors)) > math.cos(math.radians(5))
        outcomes.append("Right phase" if is_right else "Wrong phase")
    return outcomes


def _count_false_drives(rng: np.random.Generator) -> int:
    """Return how many of a bridge, regular discharge and their mixture are taken for a drive."""
    bridge = switching_patterns.simulate_thyristor_bridge(
        rng, _RECOGNITION_S, rng.choice([6, 12, 24]), pulses_per_notch=rng.integers(1, 3)
    )
    discharge = switching_patterns.simulate_dense_discharge(
        rng, _RECOGNITION_S, 10 ** rng.uniform(1, 3), rng.choice([1, 3]), rng.uniform(0.05, 0.5)
    )
    mixture = np.hstack([bridge, discharge])
    trains = bridge, discharge, mixture[:, np.argsort(mixture[0])]
    return sum(recognize_switching(*train) is not None for train in trains)


def report_recognition(_: Parallel) -> None:
    columns = "Recognized", "Right carrier", "Wrong carrier", "Right phase", "Wrong phase"
    trials, rng = range(_RECOGNITION_TRIAL_COUNT), np.random.default_rng(SEED)
    print_table_header(f"Of {len(trials)} random drives:", "Levels", "Polarity", *columns)
    for is_multilevel, is_unipolar in product((False, True), repeat=2):
        counts = Counter(
            name
            for _ in trials
            for name in _recognize_random_drive(is_multilevel, is_unipolar, rng)
        )
        labels = "3 to 7" if is_multilevel else "2", "lost" if is_unipolar else "kept"
        print_row(*labels, *(str(counts[name]) for name in columns))
    false_count = sum(_count_false_drives(rng) for _ in trials)
    print(f"\nFalse drives on a sinusoidal supply: {false_count} of {3 * len(trials)}")


def _measure_drive(name: str, front_end: str) -> list[str]:
    discharges = Discharges(0.1, relative_peak=0.5)
    scenario = Scenario(DRIVES[name], Circuit(front_end), discharges, reference=None)
    trial = run_trial(scenario, min(compute_duration_s(scenario, _TRIAL_EDGE_COUNT), 2), SEED)
    if (inverter := trial.inverter) is None:
        return [name, front_end, "no", "", "", ""]
    drive, duration_s = scenario.drive, trial.recording.duration_s
    return [
        name,
        front_end,
        "yes",
        _format((inverter.carrier_hz or math.nan) / drive.actual_carrier_hz - 1, "+.2%"),
        _format(inverter.edge_rate_hz * duration_s / len(trial.recording.edges) - 1, "+.1%"),
        _format(trial.phase_error_deg, ".1f"),
    ]


def report_drives(parallel: Parallel) -> None:
    columns = "Drive", "Front end", "Recognized", "Carrier error", "Edge rate error", "Phase, ° RMS"
    print_table_header("Without a reference or commissioning:", *columns)
    for row in parallel(delayed(_measure_drive)(n, f) for n in DRIVES for f in FRONT_ENDS):
        print_row(*row)


def _measure_discharges(name: str, front_end: str) -> list[str]:
    scenario = INSTALLATIONS[name].select_front_end(front_end)
    sensors = commission_sensors(scenario, SEED)
    duration_s = compute_duration_s(scenario, _TRIAL_EDGE_COUNT)

    def run(discharges: Discharges):
        return run_trial(replace(scenario, discharges=discharges), duration_s, SEED, sensors)

    target = run(Discharges(0.3, relative_peak=TARGET_RELATIVE_PEAK))
    scattered = [run(Discharges(p, relative_peak=0.3, scatter=0.2)) for p in (0.05, 0.5, 1)]
    # Discharges on coincident edges would merge into one larger pulse, which no meter can split.
    one_leg = run(Discharges(0.3, legs=(0,), relative_peak=0.3, scatter=0.2))
    healthy = run(Discharges()).inverter
    sensitivity, detected = math.nan, math.nan
    if healthy and healthy.sensitivity:
        sensitivity = healthy.sensitivity / scenario.edge_peak_mv
        detected = run(Discharges(0.3, relative_peak=sensitivity)).is_detected.mean()
    return [
        name,
        front_end,
        f"{target.is_detected.mean():.1%}",
        _format(np.max([abs(trial.probability_error) for trial in scattered]), ".3f"),
        _format(one_leg.qm_error, "+.0%"),
        _format(sensitivity, ".0%"),
        _format(detected, ".1%"),
    ]


def report_discharges(parallel: Parallel) -> None:
    columns = "Found at 15 %", "Probability error", "Qm error", "Sensitivity", "Found at that size"
    print_table_header("After commissioning:", "Installation", "Front end", *columns)
    jobs = (delayed(_measure_discharges)(n, f) for n in INSTALLATIONS for f in FRONT_ENDS)
    for row in parallel(jobs):
        print_row(*row)


def _count_false_discharges(name: str, front_end: str) -> list[str]:
    scenario = INSTALLATIONS[name].select_front_end(front_end)
    sensors, rng = commission_sensors(scenario, SEED), np.random.default_rng(SEED)
    duration_s = compute_duration_s(scenario, _FALSE_TRIAL_EDGE_COUNT)
    edge_count, false_counts = 0, [0, 0]
    for seed in range(SEED, SEED + _FALSE_TRIAL_COUNT):
        drive = replace(scenario.drive, supply_hz=rng.uniform(15, 60), load=rng.uniform(0.1, 1.1))
        for index, settings in enumerate((sensors, None)):
            trial = run_trial(replace(scenario, drive=drive), duration_s, seed, settings)
            false_counts[index] += trial.false_count
        edge_count += len(trial.recording.edges)
    return [name, front_end, f"{edge_count:,}", *(f"{count:,}" for count in false_counts)]


def report_false_discharges(parallel: Parallel) -> None:
    columns = "Installation", "Front end", "Edges", "Commissioned", "Not commissioned"
    print_table_header("False discharges at random speeds and loads:", *columns)
    jobs = (delayed(_count_false_discharges)(n, f) for n in INSTALLATIONS for f in FRONT_ENDS)
    for row in parallel(jobs):
        print_row(*row)


def _evaluate_week(front_end: str, onset_day: float, is_commissioned: bool) -> list[str]:
    scenario = Scenario(discharges=Discharges(0.05, scatter=0.2)).select_front_end(front_end)
    week = run_week(scenario, SEED, 28, 0.2, onset_day, is_commissioned=is_commissioned)
    states = ", ".join(f"{count} {state}" for state, count in Counter(week.states).most_common())
    truth = f"Discharge from day {onset_day}" if math.isfinite(onset_day) else "Healthy"
    return [
        truth,
        "yes" if is_commissioned else "no",
        front_end,
        states,
        ", ".join(sorted(week.alarms)) or "none",
    ]


def report_weeks(parallel: Parallel) -> None:
    title = "A week of speed and load changes, with a window of 0.2 s every six hours:"
    print_table_header(title, "Motor", "Commissioned", "Front end", "Windows", "Alarms")
    cases = (math.inf, True), (math.inf, False), (5, True)
    for row in parallel(delayed(_evaluate_week)(f, *case) for case in cases for f in FRONT_ENDS):
        print_row(*row)


def report_speed(_: Parallel) -> None:
    title = "CPU time per second of signal, at 96,000 edges/s and 62.5 MS/s with a reference:"
    print_table_header(title, "Front end", "Healthy", "Discharge on 30 % of the edges")
    for front_end in FRONT_ENDS:
        scenarios = [Scenario(Drive(16_000), Circuit(front_end), Discharges(p)) for p in (0, 0.3)]
        print_row(front_end, *(f"{_measure_cpu_share(scenario):.1%}" for scenario in scenarios))


def _measure_cpu_share(scenario: Scenario, duration_s: float = 4.0) -> float:
    """Return the median CPU time of the meter over five runs, as a fraction of `duration_s`."""
    settings = MeterSettings(sensors=commission_sensors(scenario, SEED))
    chunks = list(Recording(scenario, duration_s, SEED).generate_chunks())
    durations_s = []
    for _ in range(5):
        start_s = time.process_time()
        list(measure_chunks(chunks, settings))
        durations_s.append(time.process_time() - start_s)
    return float(np.median(durations_s)) / duration_s


PARTS = {
    "edges": report_edge_charges,
    "recognition": report_recognition,
    "drives": report_drives,
    "discharges": report_discharges,
    "false": report_false_discharges,
    "week": report_weeks,
    "speed": report_speed,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name](Parallel(n_jobs=-1))
