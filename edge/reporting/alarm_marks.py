"""The times at which alarms were raised or escalated, for the trends of the report and web UI."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby, pairwise
from typing import NamedTuple

from edge.formats.alarm import Alarm, Severity
from edge.formats.reading import Reading
from edge.formats.source_names import replace_source_labels

MAX_CHANNELS = 4
"""Consecutive readings of a channel differ in `seq` by at most this."""


class AlarmMark(NamedTuple):
    """The alarms that one reading raised or escalated to one severity."""

    time: datetime
    severity: Severity
    message: str


def list_alarm_marks(alarms: Sequence[tuple[Alarm, Sequence[Reading]]]) -> list[AlarmMark]:
    """Return the marks, oldest first, of one channel's alarms with their evidence readings."""
    marks = {AlarmMark(a.time, a.severity, a.message) for a, _ in alarms if a.time}
    messages = {alarm.message for alarm, _ in alarms}
    # An escalation replaces an alarm's time and message, but keeps the evidence of its Watch.
    marks |= {
        AlarmMark(reading.time, "watch", message)
        for alarm, evidence in alarms
        if alarm.severity == "act"
        for previous, reading in pairwise(evidence)
        if reading.time and reading.seq - previous.seq <= MAX_CHANNELS
        for message in set(reading.alarms) - set(previous.alarms) - messages
    }
    return [
        AlarmMark(*key, " ".join(replace_source_labels(mark.message) for mark in group))
        for key, group in groupby(sorted(marks), lambda mark: (mark.time, mark.severity))
    ]
