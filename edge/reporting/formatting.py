"""Format numbers and sources, alike for the terminal, the report and the web UI."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from markupsafe import Markup, escape

from edge.common.time_units import DAY_S, HOUR_S
from edge.formats.alarm import Alarm
from edge.formats.quality import QualityFlag
from edge.formats.reading import Aging, PulseSummary, Reading, Source
from edge.formats.source_names import describe_source, replace_source_labels
from edge.formats.units import derive_units

if TYPE_CHECKING:
    from edge.formats.pattern import Pattern

MISSING_VALUE = "-"
LOWER_BOUND_PREFIX = "≥ "
_SUM_LABELS = {
    "discharge_current": "Sum of magnitudes",
    "quadratic_rate": "Quadratic rate",
    "discharge_power": "Sum of amplitude × voltage",
}
_CALIBRATED_SUM_LABELS = {"pA": "Discharge current", "pW": "Discharge power"}
_MIN_LISTED_SHARE = 0.01
"""Shares are shown as whole percentages."""
_TIME_UNITS_S = {"day": DAY_S, "hour": HOUR_S, "minute": 60}
_QUALITY_LABELS: dict[str, str] = {
    QualityFlag.EDGES: "inverter edges",
    QualityFlag.FLAT: "flat signal",
    QualityFlag.NO_LOCK: "no phase lock",
    QualityFlag.NOISE_ABOVE_FLOOR: "noise above the threshold",
    QualityFlag.PILE_UP: "pulse pile-up",
    QualityFlag.SWITCHING_PHASE: "phase from the switching pattern",
    QualityFlag.USB2_LINK: "USB 2 link",
}
"""The flags whose own words would be unclear."""
_JUST_NOW_MS = 5000
"""A smaller age is displayed as "just now"."""


def format_number(value: float | None, digits: int = 4) -> str:
    """Return `value` to `digits` significant digits, or as a whole number if it has that many."""
    if value is None:
        return MISSING_VALUE
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def format_pulse_quantity(pulses: PulseSummary, name: str, digits: int = 4) -> str:
    """Format the field `name` of `pulses`, with `≥` if it is a lower bound."""
    return get_bound_prefix(pulses, name) + format_number(getattr(pulses, name), digits)


def format_larger_qm(reading: Reading) -> str:
    """Return the larger Qm with its unit. It is a lower bound if that of either polarity is."""
    pulses = reading.pulses
    if not (qm := max(pulses.qm_pos or 0, pulses.qm_neg or 0)):
        return "withheld"
    prefix = LOWER_BOUND_PREFIX if pulses.has_bounded_qm else ""
    return f"{prefix}{format_number(qm, 3)} {reading.unit or ''}".rstrip()


def format_rate(reading: Reading) -> str:
    """Return the pulse rate with its unit."""
    if reading.pulses.rate_hz is None:
        return "withheld"
    return f"{format_pulse_quantity(reading.pulses, 'rate_hz', 3)} per second"


def get_bound_prefix(pulses: PulseSummary, name: str) -> str:
    """Return the text that marks the field `name` of `pulses` as a lower bound, if it is one."""
    is_bound = name in pulses.lower_bounds and getattr(pulses, name) is not None
    return LOWER_BOUND_PREFIX if is_bound else ""


def format_sums(reading: Reading, digits: int = 4) -> list[tuple[str, str]]:
    """Return the label and the value with its unit of each sum that `reading` has.

    The units are derived, because older readings do not state them.
    """
    return [
        (
            _CALIBRATED_SUM_LABELS.get(unit, _SUM_LABELS[name]),
            f"{format_pulse_quantity(reading.pulses, name, digits)} {unit}",
        )
        for name, unit in derive_units(reading.unit).items()
        if getattr(reading.pulses, name) is not None
    ]


def format_channel(channel: str, conductor: str | None) -> str:
    """Return the name of a channel with its conductor, such as `B (L2)`."""
    return channel if conductor in (None, channel) else f"{channel} ({conductor})"


def format_alarm_subject(alarm: Alarm, readings: Iterable[Reading]) -> str:
    """Return the alarm's channel, and its asset and setup if the latest `readings` have others."""
    latest = next((reading for reading in readings if reading.channel == alarm.channel), None)
    if latest is None:
        return alarm.channel
    if (alarm.asset, alarm.setup) == (latest.asset, latest.setup):
        return format_channel(alarm.channel, latest.conductor)
    setup = f"setup {alarm.setup}" if alarm.setup else "another unit"
    return f"{alarm.channel}, raised for {alarm.asset or 'an unnamed asset'} in {setup}"


def format_ambiguous(reading: Reading) -> str:
    """Return the share of the pulses that may be another conductor's, or "" if it is negligible."""
    count = reading.coincidence.ambiguous if reading.coincidence else 0
    share = count / max(reading.pulses.count, 1)
    return f"{share:.0%} ambiguous" if share >= _MIN_LISTED_SHARE else ""


def format_sources(sources: list[Source]) -> str:
    """Return the sources with their shares, such as `cavity 71%, interference 29%`."""
    return ", ".join(
        f"{source.label} {source.share:.0%}"
        + (f" (possibly {' or '.join(source.alternatives)})" if source.alternatives else "")
        for source in sources
        if source.share >= _MIN_LISTED_SHARE
    )


def format_source_names(sources: list[Source]) -> str:
    """Like `format_sources`, with display names, such as `Internal void 71%`."""

    def rename(source: Source) -> Source:
        label, *others = (describe_source(each)[0] for each in (source.label, *source.alternatives))
        return source.model_copy(update={"label": label, "alternatives": others})

    return format_sources(list(map(rename, sources)))


def format_quality(flags: Iterable[str]) -> str:
    """Return the quality flags in words."""
    return ", ".join(_QUALITY_LABELS.get(flag, flag.replace("_", " ")) for flag in flags)


def format_message(message: str) -> Markup:
    """Return an appliance's `message` as HTML, with source names, and its backticks as code."""
    text = str(escape(replace_source_labels(message)))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", text))


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(duration_s: float) -> str:
    """Format a duration in the largest unit of which it contains at least two."""
    for unit, unit_s in _TIME_UNITS_S.items():
        if duration_s >= 2 * unit_s:
            return format_count(round(duration_s / unit_s), unit)
    return format_count(round(duration_s), "second")


def format_pulse_count(pattern: Pattern) -> str:
    """Return the pulse count of `pattern` with its live time, such as `1,200 pulses in 10 s`."""
    count = format_count(int(pattern.counts.sum()), "pulse")
    return f"{count} in {format_number(pattern.live_s, 3)} s" if pattern.live_s else count


def format_remaining_life(aging: Aging) -> str:
    """Return the interval of the time to breakdown, or "" if there is no estimate."""
    if aging.remaining_low_s is None or aging.remaining_high_s is None:
        return ""
    low = format_duration(aging.remaining_low_s) if aging.remaining_low_s else "up"
    return f"{low} to {format_duration(aging.remaining_high_s)}"


def format_age(age_ms: int) -> str:
    """Format the time since an event, such as `3 hours ago`."""
    return "just now" if age_ms < _JUST_NOW_MS else f"{format_duration(age_ms / 1000)} ago"
