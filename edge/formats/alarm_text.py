"""What an alarm tells a person, alike on the pages, in the report and on every other interface."""

from collections.abc import Iterable, Sequence
from datetime import UTC
from typing import NamedTuple

from edge.formats.alarm import Alarm, AlarmKind, Severity
from edge.formats.checks import Check, CheckReason
from edge.formats.source_names import replace_source_labels


class AlarmText(NamedTuple):
    """The plain text of an alarm. No part depends on the time at which it is read."""

    title: str
    """The name of the alarm's kind, without figures or a full stop."""
    finding: str
    """The alarm's message, after the time to which its figures apply."""
    action: str
    """The recommended next step."""

    @property
    def summary(self) -> str:
        return f"{self.title}. {self.finding}"


_TEXTS: dict[AlarmKind, tuple[str, str]] = {
    "discharge": (
        "Discharge in low-voltage insulation",
        "Check that the rated voltage is set correctly. Inspect the terminals and the cable, and "
        "on a drive its output filter and the overshoot at the motor.",
    ),
    "level": (
        "High Qm",
        "Compare the trend with load, temperature and humidity, and the PRPD pattern with the "
        "baseline and the other phases.",
    ),
    "growth": (
        "Rapid growth of Qm",
        "Check in the trend that the growth does not follow load, temperature or humidity.",
    ),
    "rate": (
        "High pulse rate",
        "Check in the PRPD pattern that the additional pulses follow the phase. Aging enamel gives "
        "more and smaller pulses, so a falling Qm under a rising rate is not a recovery.",
    ),
    "source": (
        "New discharge source",
        "Compare the PRPD pattern with the baseline and the other phases, to tell a source in the "
        "winding from one in the terminal box, the cable or nearby equipment.",
    ),
    "drift": (
        "Changed PRPD pattern",
        "Check whether the phase reference or the wiring has changed, and re-baseline if it has.",
    ),
    "rejected": (
        "Persistent interference",
        "Find the equipment that causes it, and check the sensor's cable, shield and earthing. "
        "Interference can mask discharge.",
    ),
    "aging": (
        "High aging score",
        "Check that the trends of pulse rate and Qm support the score, which is a model's "
        "estimate. A falling Qm under a rising rate is typical of aging, and is not a recovery.",
    ),
    "domain": (
        "Pattern outside the aging model's domain",
        "Compare the PRPD pattern with the baseline, and rely on the trends of Qm and pulse rate "
        "while there is no aging score.",
    ),
    "baseline": (
        "New baseline worse than the previous one",
        "Check whether a change of sensor or wiring explains it. Acknowledging this alarm accepts "
        "the present activity as normal.",
    ),
    "unknown": (
        "Condition unknown for too long",
        "Restore the measurement, starting with the cause in the message. The insulation is not "
        "monitored until then.",
    ),
}
"""The title and the first step of each kind."""
_MEASUREMENT_KINDS: set[AlarmKind] = {"rejected", "unknown"}
"""These alarms concern the measurement, so they call for no work on the motor."""
_MAINTENANCE_STEPS: dict[Severity, str] = {
    "watch": "Review the trend weekly, and inspect the winding at the next planned stop.",
    "act": "Have a specialist assess the motor now. Plan an offline test and an inspection of the "
    "winding at the earliest stop, and have a spare or a repair ready.",
}
_CHECK_ACTIONS: dict[CheckReason, str] = {
    "defect_found": "Compare the PRPD pattern with the other phases to confirm the source. "
    + _MAINTENANCE_STEPS["watch"],
    "rated_voltage_unset": "Set the motor's rated voltage on the appliance.",
    "new_model": "Check in the trends whether the motor has changed, or only the model.",
}
"""The next step after a check has failed without raising an alarm."""
_UNCONFIRMED_ACTION = "Review the trends and the PRPD pattern. An alarm follows if this persists."
_CLEARED_ACTION = "The cause has ended. Review the evidence, and acknowledge the alarm."


def get_alarm_title(kind: str) -> str:
    """Return the title of an alarm kind. An unknown `kind` is returned as it is."""
    return next((title for name, (title, _) in _TEXTS.items() if name == kind), kind)


def describe_alarm(alarm: Alarm) -> AlarmText:
    """Return the title, the dated finding and the recommended action of `alarm`."""
    title, action = _TEXTS[alarm.kind]
    if alarm.cleared:
        action = _CLEARED_ACTION
    elif alarm.kind not in _MEASUREMENT_KINDS:
        action = f"{action} {_MAINTENANCE_STEPS[alarm.severity]}"
    time = f"{alarm.time.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if alarm.time else "the alarm's start"
    return AlarmText(title, f"As of {time}: {replace_source_labels(alarm.message)}", action)


def describe_condition(reason: str, alarms: Iterable[Alarm]) -> str:
    """Return a condition's `reason` as a sentence. If it quotes one of `alarms`, it is dated."""
    for alarm in alarms:
        if reason.startswith(alarm.message):
            return describe_alarm(alarm).summary + reason.removeprefix(alarm.message)
    return replace_source_labels(f"{reason[:1].upper()}{reason[1:].rstrip('.')}.")


def recommend_action(alarms: Sequence[Alarm], checks: Iterable[Check]) -> str:
    """Return the next step for a motor at Watch or Act. Its active `alarms` are worst first."""
    if alarms:
        return describe_alarm(min(alarms, key=lambda alarm: alarm.cleared)).action
    actions = (_CHECK_ACTIONS.get(check.reason) for check in checks if check.status == "failed")
    return next(filter(None, actions), _UNCONFIRMED_ACTION)
