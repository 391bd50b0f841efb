"""Format outbox rows as a message in plain text."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from edge.reporting.formatting import format_count, format_duration
from host.notifications.notification import Notification
from host.store.destinations import Destination, NotificationSeverity

SIMULATED_MARK = "[SIMULATED] "
_SIMULATED_LINE = "SIMULATED DATA: this does not describe a real motor."
_MAX_LISTED_COUNT = 20
_MAX_NAME_LENGTH = 80
"""Keeps the severity and the alarm's title within the subject limits of the services."""
_MAX_LINE_LENGTH = 1000
_REPLACED_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
"""Control characters and line separators, with which a name could forge a line or a header."""
_BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
_ENDED_TEXTS = {
    "alarm": "The alarm has since been acknowledged or superseded.",
    "silence": "The appliance has since reported again, or been retired.",
    "broker": "The connection has since been restored.",
}


class Message(NamedTuple):
    """A subject and a body. `severity` is None for a message that requires no action."""

    subject: str
    body: str
    severity: NotificationSeverity | None = None
    image_png: bytes | None = None


class Outcome(NamedTuple):
    """The result of sending a message."""

    is_delivered: bool
    """It is also set if only some recipients accept it, so that one cannot block the others."""
    error: str | None = None
    """It contains no part of the URL."""


def format_message(
    item: Notification, destination: Destination, web_url: str | None, *, has_ended: bool = False
) -> Message:
    """Return the message for one notification."""
    lines = [_SIMULATED_LINE, ""] if item.is_simulated else []
    if item.kind == "digest":
        subject, severity = item.title, None
        lines += [item.reason, *item.details, ""]
    else:
        subject, severity = _format_headline(item), item.severity
        if destination.escalation_ms:
            subject = f"Escalated: {subject}"
            lines += [_describe_escalation(destination), ""]
        fields = {"Asset": item.asset, "Device": item.device, "Channel": item.channel}
        if item.kind == "broker" and item.time_ms:
            fields["Time"] = format_time(item.time_ms)
        fields |= {"Reason": item.reason, "Recommended action": item.action}
        lines += [f"{label}: {value}" for label, value in fields.items() if value]
        lines += [_ENDED_TEXTS[item.kind]] if has_ended else []
    subject = f"{SIMULATED_MARK if item.is_simulated else ''}{subject}"
    return Message(sanitize_line(subject), _join_body(lines, web_url, item.path), severity)


def format_summary(
    items: Sequence[Notification], destination: Destination, web_url: str | None
) -> Message:
    """Return one message for several notifications, of which the most severe come first."""
    counts = Counter(item.severity for item in items)
    severities = ", ".join(f"{count:,} {name.capitalize()}" for name, count in counts.items())
    subject = f"{format_count(len(items), 'alarm')}: {severities}"
    lines = [f"{len(items):,} notifications are combined in this summary.", ""]
    if destination.escalation_ms:
        subject = f"Escalated: {subject}"
        lines.insert(1, _describe_escalation(destination))
    if (simulated_count := sum(item.is_simulated for item in items)) == len(items):
        subject, lines = f"{SIMULATED_MARK}{subject}", [_SIMULATED_LINE, "", *lines]
    elif simulated_count:
        subject += f" ({simulated_count:,} SIMULATED)"
    lines += limit_lines([_format_summary_line(item) for item in items])
    lines += ["", f"Recommended action for the first item: {items[0].action}"]
    return Message(subject, _join_body(lines, web_url, ""), items[0].severity)


def limit_lines(lines: Sequence[str]) -> list[str]:
    """Return the first of `lines` as list items, and the number of omitted ones."""
    items = [f"- {line}" for line in lines[:_MAX_LISTED_COUNT]]
    omitted_count = len(lines) - len(items)
    return items + ([f"The web UI lists {omitted_count:,} more."] if omitted_count else [])


def format_time(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M} UTC"


def sanitize_line(text: str) -> str:
    """Return `text` as one line of bounded length, without control characters."""
    return "".join(
        " "
        if unicodedata.category(character) in _REPLACED_CATEGORIES
        or unicodedata.bidirectional(character) in _BIDI_CONTROLS
        else character
        for character in _truncate_text(text, _MAX_LINE_LENGTH)
    )


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _format_headline(item: Notification) -> str:
    name = item.asset or item.device
    suffix = f" on {_truncate_text(name, _MAX_NAME_LENGTH)}" if name else ""
    return f"{item.severity.capitalize()}: {item.title}{suffix}"


def _format_summary_line(item: Notification) -> str:
    source = ", ".join(filter(None, [item.device, item.channel and f"channel {item.channel}"]))
    mark = SIMULATED_MARK if item.is_simulated else ""
    return f"{mark}{_format_headline(item)}{f' ({source})' if source else ''}. {item.reason}"


def _describe_escalation(destination: Destination) -> str:
    duration = format_duration(destination.escalation_ms / 1000)
    return f"Nobody has acknowledged, shelved or resolved this within {duration}."


def _join_body(lines: list[str], web_url: str | None, path: str) -> str:
    link = [f"Link: {web_url.rstrip('/')}/{path}"] if web_url else []
    return "\n".join([*map(sanitize_line, lines), *link]).rstrip()
