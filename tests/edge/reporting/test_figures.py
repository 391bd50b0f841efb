"""The scales, ticks and texts of the report's figures and alarms."""

from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import get_args

import numpy as np

from edge.formats.alarm import Alarm, AlarmKind
from edge.formats.alarm_text import describe_alarm, recommend_action
from edge.formats.checks import Check
from edge.formats.source_names import replace_source_labels
from edge.reporting.plot_geometry import compute_pulse_rates, find_gaps
from edge.reporting.time_ticks import compute_time_ticks
from edge.reporting.trend_figure import load_trend, plot_trend
from edge.storage.history import History
from harness.factories import append_readings, make_pattern


def test_time_ticks_are_distinct_on_any_axis():
    rng = np.random.default_rng(0)
    for length_s in np.geomspace(10, 6 * 365 * 86_400, 150):
        start = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=rng.uniform(0, 365))
        ticks = compute_time_ticks(start, start + timedelta(seconds=length_s))
        assert len({label for _, label in ticks}) == len(ticks) >= 2, (start, length_s)


def test_a_longer_reading_interval_is_no_gap():
    assert find_gaps([0, 100, 200, *range(300, 310), 400, 401]).tolist() == [13]


def test_equal_activity_has_equal_colours_in_windows_of_different_lengths():
    short = make_pattern()
    long = replace(short, counts=4 * short.counts, live_s=4 * short.live_s)
    (short_hz, long_hz), _ = compute_pulse_rates([short, long])
    np.testing.assert_allclose(short_hz, long_hz)


def test_trend_axis_includes_the_days_of_a_dead_sensor(tmp_path):
    with closing(History(tmp_path, "box", create=True)) as history:
        append_readings(history, 3, every_s=86_400)
        reading = append_readings(history, 5, every_s=86_400, faults=["sensor_dead"])
        trend = load_trend(history, history.hours.get_trend("A", 0))
    assert np.isnan(trend.values["pulses.rate_hz"][1]).sum() == 5
    start_day, end_day = plot_trend(trend, reading, 7 * 86_400, []).axes[0].get_xlim()
    assert 7 <= end_day - start_day < 8


def test_every_alarm_kind_and_a_watch_without_alarm_have_their_own_next_step():
    fields = {"severity": "watch", "message": "It rose.", "time": None, "cleared": False}
    alarms = [Alarm.model_construct(kind=kind, uid="", **fields) for kind in get_args(AlarmKind)]
    actions = {describe_alarm(alarm).action for alarm in alarms}
    actions.add(recommend_action([], [Check(status="failed", reason="defect_found")]))
    actions.add(recommend_action([], []))
    assert len(actions) == len(alarms) + 2


def test_source_labels_are_replaced_only_where_a_message_lists_them():
    assert [
        replace_source_labels(message)
        for message in (
            "A new source has appeared: air_corona, my_label.",
            "Discharge (multi_cavity) was detected",
            "the source is floating, slot, which is a defect even if it is stable",
            "the asset floating roof pump",
        )
    ] == [
        "A new source has appeared: corona, my_label.",
        "Discharge (multiple voids) was detected",
        "the source is floating potential, slot discharge, which is a defect even if it is stable",
        "the asset floating roof pump",
    ]
