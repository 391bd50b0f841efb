"""Describe the checks of a reading in words, alike for the terminal, the report and the web UI."""

from collections.abc import Mapping
from typing import NamedTuple

from edge.formats.checks import Check, CheckStatus
from edge.formats.faults import FAULT_MESSAGES

CHECK_LABELS = {
    "signal": "signal",
    "sensitivity": "sensitivity on edges",
    "limits": "Qm limits",
    "discharge": "discharge",
    "defect": "defect type",
    "aging": "aging score",
    "domain": "aging model's domain",
    "level": "Qm level",
    "growth": "Qm growth",
    "rate": "pulse rate",
    "source": "new source",
    "drift": "pattern drift",
    "rejected": "interference",
    "baseline": "new baseline",
}
REASON_MESSAGES: dict[str, str] = {
    "within_limits": "the value is within its limit",
    "over_limit": "the limit is exceeded",
    "changed": "it differs from the stored baseline",
    "discharge_found": "detected in low-voltage insulation",
    "defect_found": "a source indicates a defect",
    "no_baseline": "the baseline is incomplete",
    "awaiting_fleet": "the fleet may hold an earlier baseline",
    "unacknowledged_alarm": "an earlier alarm is not acknowledged",
    "unclassified_source": "the source is unclassified, and no Qm limit is set",
    "no_pattern": "the pulses have no PRPD pattern",
    "too_few_pulses": "there are too few pulses",
    "interference": "interference obscures the pattern",
    "rated_voltage_unset": "there is discharge, and the rated voltage is not set",
    "new_model": "only a newly installed model reports it",
    "poor_sensitivity": "switching edges mask discharge, so another front end is needed",
    "sensitivity_lost": "switching edges mask more than they did in the baseline",
    "edge_model_lost": "the stored edge model is missing or no longer fits",
    "no_drive_baseline": "the baseline was learned without a drive",
} | {str(fault): message for fault, message in FAULT_MESSAGES.items()}
_STATUS_LABELS: dict[CheckStatus, str] = {"failed": "Failed", "not_evaluable": "Not evaluable"}


class CheckGroup(NamedTuple):
    """The checks that did not pass for one reason."""

    status: CheckStatus
    status_label: str
    names: str
    reason: str

    def __str__(self) -> str:
        return f"{self.status_label}: {self.names} ({self.reason})"


def group_checks(checks: Mapping[str, Check]) -> list[CheckGroup]:
    """Return the failed checks and then those that could not be evaluated, grouped by reason."""
    groups = []
    for status, status_label in _STATUS_LABELS.items():
        labels_by_reason: dict[str, list[str]] = {}
        for name, check in checks.items():
            if check.status == status:
                labels_by_reason.setdefault(check.reason, []).append(CHECK_LABELS.get(name, name))
        groups += [
            CheckGroup(status, status_label, ", ".join(labels), REASON_MESSAGES.get(code, code))
            for code, labels in labels_by_reason.items()
        ]
    return groups
