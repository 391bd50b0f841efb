"""A condition that requires a notification, as the outbox stores it."""

from typing import Literal
from urllib.parse import quote, urlencode

from pydantic import BaseModel

from edge.formats.alarm import Alarm
from edge.formats.alarm_text import describe_alarm
from edge.reporting.formatting import format_alarm_subject
from host.fleet.motor import Motor
from host.store.destinations import NotificationSeverity

NotificationKind = Literal["alarm", "silence", "broker", "digest"]

_SILENCE_ACTION = (
    "Check the appliance's power and network, then run `edge doctor` on it. The motor is not "
    "monitored until then. If the appliance has been removed, retire it."
)
_BROKER_ACTION = (
    "Check that the broker is running, and that this host can reach it and log in. The appliances "
    "keep their readings and alarms, and deliver them after the outage."
)


class Notification(BaseModel):
    """The content of a notification, in plain text."""

    key: str
    """Identifies the condition. All collectors derive the same key."""
    kind: NotificationKind
    severity: NotificationSeverity
    title: str
    reason: str
    action: str = ""
    asset: str | None = None
    device: str | None = None
    """It is None if the notification concerns the whole fleet."""
    channel: str | None = None
    path: str = ""
    """The URL of the page, relative to the web UI."""
    is_simulated: bool = False
    time_ms: int | None = None
    """When the condition began, if that is known."""
    alarm: Alarm | None = None
    details: list[str] = []
    """Further lines."""


def build_alarm_notification(motor: Motor, alarm: Alarm) -> Notification:
    """Return the notification of `alarm`. An escalation to Act has another key."""
    text = describe_alarm(alarm)
    return Notification(
        key=f"alarm/{alarm.uid}/{alarm.severity}",
        kind="alarm",
        severity=alarm.severity,
        title=text.title,
        reason=text.finding,
        action=text.action,
        asset=motor.asset or alarm.asset,
        device=motor.device,
        channel=format_alarm_subject(alarm, motor.readings),
        path=_build_path(motor, channel=alarm.channel),
        is_simulated=alarm.origin == "simulated",
        time_ms=round(1000 * alarm.time.timestamp()) if alarm.time else None,
        alarm=alarm,
    )


def build_silence_notification(motor: Motor) -> Notification:
    """Return the notification of a silent appliance. Only a new reading changes its key."""
    last_seq = max((reading.seq for reading in motor.readings), default=0)
    return Notification(
        key=f"silence/{motor.device}/{motor.stream}/{last_seq}",
        kind="silence",
        severity="silent",
        title="Appliance sends no readings" if motor.online else "Appliance offline",
        reason=motor.reason,
        action=_SILENCE_ACTION,
        asset=motor.asset,
        device=motor.device,
        path=_build_path(motor),
        is_simulated=motor.is_simulated,
        time_ms=motor.measured_ms or motor.waiting_since_ms,
    )


def build_broker_notification(error: str, last_connection_ms: int, start_ms: int) -> Notification:
    """Return the notification of the outage that follows the connection at `last_connection_ms`."""
    return Notification(
        key=f"broker/{last_connection_ms}",
        kind="broker",
        severity="act",
        title="Broker connection lost",
        reason=f"No alarm of any motor can arrive: {error}",
        action=_BROKER_ACTION,
        time_ms=start_ms,
    )


def _build_path(motor: Motor, **parameters: str) -> str:
    if motor.former_asset is not None:
        parameters["asset"] = motor.former_asset
    return f"motors/{quote(motor.device, safe='')}?{urlencode(parameters)}".removesuffix("?")
