"""Short forms of the trials in `benchmarks.alarms`."""

import numpy as np
import pytest

from harness.alarm_trials import find_first_alarm, find_first_alarm_days, make_evaluator
from harness.motor_trials import run_trial
from host.simulation.motors import (
    CHANGES,
    simulate_abrupt_change,
    simulate_healthy_motor,
    simulate_twisted_pair,
    simulate_window,
)
from host.simulation.windows import SimulatedSource, simulate_noise


@pytest.mark.parametrize(("seed", "has_load_signal"), [(0, False), (1, False), (2, True)])
def test_healthy_motor_raises_no_alarm(seed, has_load_signal):
    windows = simulate_healthy_motor(seed, 8, 3600, has_load_signal=has_load_signal)
    assert find_first_alarm_days(windows) == {}


def test_healthy_three_phase_motor_with_variable_speed_raises_no_alarm():
    options = {"couplings": (1, 0.8, 0.6), "has_variable_speed": True}
    windows = simulate_healthy_motor(1, 4, 3600, has_load_signal=False, **options)
    assert find_first_alarm_days(windows) == {}


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.soak)])
def test_random_motor_is_ok_only_while_healthy_and_never_better_when_made_worse(seeds):
    trials = {seed: run_trial(seed) for seed in seeds}
    assert [seed for seed, trial in trials.items() if trial.has_false_ok] == []
    assert [seed for seed, trial in trials.items() if not trial.is_monotonic] == []
    healthy_states = [state for trial in trials.values() for state in trial.healthy.states]
    assert healthy_states.count("ok") >= 0.95 * len(healthy_states)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(10_115, id="noise rises fortyfold"),
        pytest.param(10_625, id="more and smaller pulses without a reference"),
        pytest.param(10_817, id="broad lobes of three phases under a wrong reference"),
        pytest.param(21_650, id="intermittent rise that lifts two weak phases above the threshold"),
    ],
)
def test_marginal_fault_is_never_ok_and_never_better_when_made_worse(seed):
    trial = run_trial(seed)
    assert not trial.has_false_ok
    assert trial.is_monotonic


@pytest.mark.parametrize("seed", range(2))
def test_twisted_pair_alarms_after_lead_in_and_before_80_percent_of_life(seed):
    life_fraction = find_first_alarm(simulate_twisted_pair(seed))
    assert life_fraction is not None
    assert life_fraction < 0.8


def test_erratically_rejected_random_pulses_leave_a_quiet_motor_ok():
    rng, evaluator = np.random.default_rng(0), make_evaluator(400)
    counts = [600] * 12 + [100, 600] * 6
    windows = [
        simulate_window([simulate_noise(n, 30, rng)], 10.0 * i) for i, n in enumerate(counts)
    ]
    states = [evaluator.evaluate(*window).window_condition.state for window in windows]
    assert {reading.pulses.count > 50 for reading, _, _ in windows[12:]} == {True, False}
    assert set(states[12:]) == {"ok"}


@pytest.mark.parametrize("change", CHANGES)
def test_abrupt_change_alarms_within_five_windows(change):
    assert 1 <= find_first_alarm(simulate_abrupt_change(0, change)) <= 5


@pytest.mark.parametrize(
    ("rate_hz", "rated_voltage_v", "expected_severities"),
    [(200, 400, ["act"]), (2, 400, ["act"]), (0, 400, []), (200, 6600, []), (200, None, [])],
)
def test_discharge_alarms_only_in_low_voltage_insulation(
    rate_hz, rated_voltage_v, expected_severities
):
    rng, evaluator = np.random.default_rng(0), make_evaluator(rated_voltage_v)
    cavity = SimulatedSource.draw_specimen("cavity", 30, rate_hz, rng)
    for index in range(20):
        series = [simulate_noise(1, 7, rng)]
        if rate_hz:
            series.append(cavity.generate_pulses(rng))
        evaluation = evaluator.evaluate(*simulate_window(series, 10.0 * index))
    assert [cause.severity for cause in evaluation.confirmed.values()] == expected_severities
    assert (evaluation.window_condition.state == "ok") == (rated_voltage_v == 6600 or not rate_hz)
