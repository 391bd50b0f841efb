"""The weekly digest of the fleet's state."""

from collections.abc import Sequence

from edge.common.time_units import DAY_S, HOUR_S
from edge.reporting.formatting import format_count
from host.fleet.motor import STATE_RANKS, Motor
from host.notifications.messages import SIMULATED_MARK, format_time, limit_lines
from host.notifications.notification import Notification
from host.notifications.routing import Groups, selects_device
from host.store.collectors import load_collector_state
from host.store.database import Store
from host.store.destinations import Destination
from host.store.notification_sources import count_alarms_since
from host.store.shelves import load_shelves

_WEEK_MS = 7 * 1000 * DAY_S
_FIRST_DUE_MS = 1000 * (4 * DAY_S + 6 * HOUR_S)
"""06:00 UTC on the first Monday of the Unix epoch."""


def compute_next_digest_ms(now_ms: int) -> int:
    """Return the first Monday, 06:00 UTC, after `now_ms`."""
    return now_ms + _WEEK_MS - (now_ms - _FIRST_DUE_MS) % _WEEK_MS


def build_digest(
    store: Store, destination: Destination, motors: Sequence[Motor], groups: Groups, now_ms: int
) -> Notification:
    """Return the digest of those of the ranked `motors` that `destination` selects."""
    motors = [motor for motor in motors if selects_device(destination, motor.device, groups)]
    motors_by_device = {motor.device: motor for motor in reversed(motors)}
    counts = {state: sum(motor.state == state for motor in motors) for state in STATE_RANKS}
    states = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    raised_counts = count_alarms_since(store, now_ms - _WEEK_MS)
    raised_count = sum(raised_counts.get(device, 0) for device in motors_by_device)
    unacknowledged_count = sum(len(motor.unacknowledged_alarms) for motor in motors)
    details = [
        f"Alarms raised or escalated in the last 7 days: {raised_count:,}",
        f"Unacknowledged alarms: {unacknowledged_count:,}",
    ]
    if error := load_collector_state(store, now_ms).error:
        details.insert(0, f"These states may be outdated: {error}")
    motor_lines = [
        f"{motor.state.capitalize()}: {_format_motor(motor)}: {motor.reason}"
        for motor in motors
        if motor.state != "ok"
    ]
    shelf_lines = [
        f"{_format_motor(motors_by_device[shelf.device])}: {shelf.subject}, until "
        f"{format_time(shelf.expiry_ms)}: {shelf.note}"
        for shelf in load_shelves(store, now_ms).values()
        if shelf.device in motors_by_device
    ]
    for heading, lines in (("Motors that are not OK:", motor_lines), ("Shelved:", shelf_lines)):
        details += ["", heading, *limit_lines(lines)] if lines else []
    return Notification(
        key=f"digest/{destination.digest_due_ms}",
        kind="digest",
        severity="watch",
        title=f"Weekly digest: {states or 'no motors'}",
        reason=f"The state of {format_count(len(motors), 'motor')} at {format_time(now_ms)}.",
        is_simulated=bool(motors) and all(motor.is_simulated for motor in motors),
        details=details,
    )


def _format_motor(motor: Motor) -> str:
    return f"{SIMULATED_MARK if motor.is_simulated else ''}{motor.name} ({motor.device})"
