"""The implementation of `host shelve`."""

from typing import NamedTuple

from edge.errors import InputError
from edge.formats.messages import validate_device_name
from host.fleet.loader import load_motor, load_ranked_motors
from host.notifications.messages import format_time, sanitize_line
from host.store import shelves
from host.store.database import Store, get_time_ms
from host.store.shelves import MONITOR_KIND, Shelf


class Selection(NamedTuple):
    """Selects alarms of one appliance. None matches every channel or kind."""

    device: str
    channel: str | None
    kind: str | None

    def matches(self, channel: str, kind: str) -> bool:
        return self.channel in (None, channel) and self.kind in (None, kind)


def shelve_selection(
    store: Store, selection: Selection, duration_ms: int, person: str, note: str
) -> list[Shelf]:
    """Shelve the selected active alarms, or with `MONITOR_KIND` the appliance's silence."""
    now_ms, device = get_time_ms(), selection.device
    try:
        motor = load_motor(store, now_ms, validate_device_name(device))
    except ValueError:
        motor = None
    if motor is None:
        raise InputError(f"{store.name} has no appliance {device!r}. The web UI lists the names.")
    if selection.kind == MONITOR_KIND:
        if selection.channel:
            raise InputError(f"--kind {MONITOR_KIND} cannot be combined with --channel.")
        return [
            shelves.shelve_monitor(store, device, motor.asset, duration_ms, person, note, now_ms)
        ]
    active = [alarm for row in load_ranked_motors(store, now_ms, device) for alarm in row.alarms]
    # Of two alarms with one shelf, the first is the more severe, and must be saved last.
    selected = {
        (alarm.device, alarm.channel, alarm.kind): alarm
        for alarm in reversed(active)
        if selection.matches(alarm.channel, alarm.kind)
    }
    if not selected:
        names = sanitize_line(", ".join(f"{a.kind} on channel {a.channel}" for a in active))
        raise InputError(
            f"no active alarm of {device} matches. It has: {names or 'none'}. "
            f"For a planned outage of the appliance, pass --kind {MONITOR_KIND}."
        )
    return [
        shelves.shelve_alarm(store, alarm, duration_ms, person, note, now_ms)
        for alarm in selected.values()
    ]


def unshelve_selection(store: Store, selection: Selection, person: str) -> list[Shelf]:
    """End the selected shelves, and return them."""
    now_ms = get_time_ms()
    selected = [
        shelf
        for shelf in shelves.load_shelves(store, now_ms).values()
        if shelf.device == selection.device and selection.matches(shelf.channel, shelf.kind)
    ]
    if not selected:
        raise InputError(f"no shelf of {selection.device!r} matches. `host shelve` lists them.")
    return [shelf for shelf in selected if shelves.remove_shelf(store, shelf.key, person, now_ms)]


def format_shelf(shelf: Shelf) -> str:
    """Return a line that describes `shelf`."""
    author = f" by {shelf.person}" if shelf.person else ""
    expiry = format_time(shelf.expiry_ms)
    state = f"{shelf.subject} is shelved until {expiry}{author}"
    return sanitize_line(f"{shelf.device}, {shelf.kind}: {state}: {shelf.note}")
