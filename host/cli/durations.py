"""Parse the durations in command-line options."""

import re

from edge.common.time_units import DAY_S, HOUR_S
from edge.errors import InputError

_UNITS_S = {"s": 1, "m": 60, "min": 60, "h": HOUR_S, "d": DAY_S}
_MAX_DURATION_S = 365 * DAY_S


def parse_duration_ms(text: str, option: str) -> int:
    """Convert a value of `option` such as `30m`, `1.5h` or `7d` to milliseconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(s|m|min|h|d)", text.strip())
    if (
        not match
        or not 1 <= (duration_s := float(match[1]) * _UNITS_S[match[2]]) <= _MAX_DURATION_S
    ):
        raise InputError(f"{option} must be a duration from 1s to 365d, such as 30m, 8h or 7d.")
    return round(1000 * duration_s)
