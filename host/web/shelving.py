"""Shelve and unshelve the notifications of a motor's alarms and of its appliance's faults."""

from flask import abort, g, request
from flask.typing import ResponseReturnValue

from host.fleet.motor import Motor
from host.store import shelves
from host.store.trends import DAY_MS, HOUR_MS
from host.web.actions import find_displayed_alarm, read_note, redirect_to_view
from host.web.context import get_store, load_requested_motor

DURATIONS_MS = {
    "1 hour": HOUR_MS,
    "8 hours": 8 * HOUR_MS,
    "1 day": DAY_MS,
    "1 week": 7 * DAY_MS,
    "30 days": shelves.MAX_SHELF_DURATION_MS,
}
"""The selectable durations, by the value of the form's `duration`."""


def list_motor_shelves(all_shelves: shelves.Shelves, motor: Motor) -> list[shelves.Shelf]:
    """Return the shelves of the motor's alarms, and any others of its appliance."""
    covering = {shelves.find_shelf(all_shelves, alarm) for alarm in motor.alarms}
    return [
        shelf
        for shelf in all_shelves.values()
        if shelf in covering or (shelf.device == motor.device and not motor.is_former_asset)
    ]


def shelve_alarm(device: str, alarm_id: int) -> ResponseReturnValue:
    """Shelve an alarm, provided that it is still active at the severity that was shown."""
    motor = load_requested_motor(device)
    alarm = find_displayed_alarm(motor, alarm_id)
    shelves.shelve_alarm(get_store(), alarm, *_read_form(), motor.now_ms)
    return redirect_to_view(motor, "alarms")


def shelve_faults(device: str) -> ResponseReturnValue:
    """Shelve the present and future faults of the appliance, as for a planned outage."""
    motor = load_requested_motor(device)
    shelves.shelve_monitor(get_store(), motor.device, motor.asset, *_read_form(), motor.now_ms)
    return redirect_to_view(motor)


def unshelve_alarm(device: str) -> ResponseReturnValue:
    """End the shelf that the form names. One that has ended already is no error."""
    motor, store = load_requested_motor(device), get_store()
    key = shelves.ShelfKey(*(request.form[name] for name in shelves.ShelfKey._fields))
    for shelf in list_motor_shelves(shelves.load_shelves(store, motor.now_ms), motor):
        if shelf.key == key:
            shelves.remove_shelf(store, key, g.get("user"), motor.now_ms)
    return redirect_to_view(motor)


def _read_form() -> tuple[int, str | None, str]:
    """Return the duration in ms, the user and the reason."""
    if (duration := request.form["duration"]) not in DURATIONS_MS:
        abort(400, f"The duration {duration!r} is not one of {', '.join(DURATIONS_MS)}.")
    return DURATIONS_MS[duration], g.get("user"), read_note() or abort(400, "Enter a reason.")
