"""The actions of an operator: acknowledge an alarm, re-baseline and retire."""

import json
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from threading import Lock

from flask import abort, current_app, g, redirect, render_template, request
from flask.typing import ResponseReturnValue

from edge.formats.alarm import Alarm
from edge.formats.releases import MAX_NOTE_LENGTH, Rebaseline
from host.fleet.motor import Motor
from host.rollout.changes import find_obstacle, queue_change
from host.store.acknowledgements import find_acknowledged_alarm, record_acknowledgement
from host.store.changes import list_queued_changes
from host.store.retirements import retire_device
from host.web.auth import require_operator
from host.web.context import build_motor_url, get_store, get_view_arguments, load_requested_motor
from host.web.motor import load_log_scope

_CONFIRMATION_LOCK = Lock()
"""Makes the second request of a double click wait for the outcome of the first."""
_used_tokens: deque[tuple[str, str]] = deque(maxlen=1000)
"""The path and token of the latest confirmation forms that have been carried out."""


def acknowledge_alarm(device: str, alarm_id: int) -> ResponseReturnValue:
    """Acknowledge an alarm, provided that it is still active at the severity that was shown."""
    motor, note, store = load_requested_motor(device), read_note(), get_store()
    # The first request of a double click can have ended the alarm.
    ended_alarms = (
        find_acknowledged_alarm(store, name, *_read_alarm_key(alarm_id))
        for name in load_log_scope(store, motor).devices
    )
    alarm = find_displayed_alarm(motor, alarm_id, ended_alarms)
    record_acknowledgement(store, alarm, g.get("user"), note, motor.now_ms)
    return redirect_to_view(motor, "alarms")


def find_displayed_alarm(
    motor: Motor, alarm_id: int, fallbacks: Iterable[Alarm | None] = ()
) -> Alarm:
    """Return the active alarm that the form shows, or else the first of `fallbacks`, or abort."""
    key = _read_alarm_key(alarm_id)
    matches = (alarm for alarm in motor.alarms if (alarm.stream, alarm.id, alarm.severity) == key)
    if (alarm := next(filter(None, chain(matches, fallbacks)), None)) is None:
        abort(409, f"Alarm {alarm_id} has changed since the page was loaded. Review it again.")
    return alarm


def redirect_to_view(motor: Motor, anchor: str | None = None) -> ResponseReturnValue:
    """Redirect to the motor's page, with the channel, range and reading of the request."""
    url = build_motor_url("show_motor", motor, _anchor=anchor, **get_view_arguments())
    return redirect(url, 303)


def confirm_rebaseline(device: str) -> ResponseReturnValue:
    """Ask for confirmation of a re-baseline, or queue it."""
    return _confirm_action(device, "rebaseline.html", _find_rebaseline_obstacle, _queue_rebaseline)


def confirm_retirement(device: str) -> ResponseReturnValue:
    """Ask for confirmation of the appliance's retirement, or carry it out."""

    def retire_appliance(motor: Motor, note: str) -> None:
        retire_device(get_store(), motor.device, g.get("user"), note)

    return _confirm_action(device, "retire.html", _find_retirement_obstacle, retire_appliance)


def _confirm_action(
    device: str,
    template: str,
    find_action_obstacle: Callable[[Motor], str | None],
    run_action: Callable[[Motor, str], None],
) -> ResponseReturnValue:
    """Render the confirmation form, or run the action at most once for each submitted form."""
    require_operator()
    if request.method != "POST":
        motor = load_requested_motor(device)
        form = {"token": secrets.token_hex(16), "subject": _describe_subject(motor)}
        obstacle = find_action_obstacle(motor)
        return render_template(template, motor=motor, obstacle=obstacle, hidden_fields=form)
    note, token = read_note() or abort(400, "Enter a reason."), request.form["token"]
    with _CONFIRMATION_LOCK:
        motor = load_requested_motor(device)
        if (request.path, token) not in _used_tokens:
            if obstacle := find_action_obstacle(motor):
                abort(409, obstacle)
            if request.form["subject"] != _describe_subject(motor):
                abort(409, "The asset, its baseline or its appliance has changed. Review it again.")
            run_action(motor, note)
            _used_tokens.append((request.path, token))
    return redirect(build_motor_url("show_motor", motor), 303)


def _describe_subject(motor: Motor) -> str:
    """Return what a confirmation applies to. It is void if any of this changes meanwhile."""
    return json.dumps([motor.stream, motor.asset, *_get_asset_and_setup(motor)])


def _get_asset_and_setup(motor: Motor) -> tuple[str | None, int | None]:
    """Return these two settings as the appliance reports them, or None where it does not."""
    values = motor.status.settings.effective if motor.status and motor.status.settings else {}
    asset, setup = values.get("asset"), values.get("setup")
    return asset if isinstance(asset, str) else None, setup if isinstance(setup, int) else None


def _find_rebaseline_obstacle(motor: Motor) -> str | None:
    if motor.is_former_asset or motor.retirement or motor.replaced_by:
        return motor.silence_reason
    if any(conflict.kind == "duplicate_name" for conflict in motor.conflicts):
        return f"Several appliances use the name {motor.device}. Resolve that first."
    if any(
        change.kind == "rebaseline" for change in list_queued_changes(get_store(), motor.device)
    ):
        return "A re-baseline is queued already. The appliance applies it once it is online."
    obstacle = find_obstacle(motor.status)
    if not obstacle and _get_asset_and_setup(motor)[0] != motor.asset:
        obstacle = "its `asset` has changed. Wait for its next reading."
    return obstacle and f"{motor.device} cannot be re-baselined from here: {obstacle}"


def _queue_rebaseline(motor: Motor, note: str) -> None:
    asset, setup = _get_asset_and_setup(motor)
    broker = current_app.config["BROKER"] or abort(503, "The web UI has no broker.")
    if not (motor.stream and setup):
        abort(409, f"{motor.device} has not reported its setup.")
    rebaseline = Rebaseline(stream=motor.stream, setup=setup)
    queue_change(
        broker, motor.device, asset=asset, person=g.get("user"), note=note, rebaseline=rebaseline
    )


def _find_retirement_obstacle(motor: Motor) -> str | None:
    if motor.is_former_asset:
        return f"{motor.device} has moved to another motor. Retire it from that motor's page."
    return f"{motor.device} is retired already." if motor.retirement else None


def _read_alarm_key(alarm_id: int) -> tuple[str, int, str]:
    stream, severity = (request.form[name].replace("\0", "") for name in ("stream", "severity"))
    return stream, alarm_id, severity


def read_note() -> str | None:
    """Return the form's note, or None if it is blank."""
    # A browser counts a line break as one character, but sends two.
    note = request.form.get("note", "").replace("\r\n", "\n").replace("\0", "").strip()
    if len(note) > MAX_NOTE_LENGTH:
        abort(400, f"The text has {len(note)} characters, and the limit is {MAX_NOTE_LENGTH}.")
    return note or None
