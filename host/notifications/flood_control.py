"""Decide which pending notifications form the next message, so that a flood gives one summary."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from host.fleet.motor import STATE_RANKS
from host.store.database import Row

FLOOD_WINDOW_MS = 600_000
_MAX_MESSAGE_COUNT = 10
"""ISA-18.2 calls more than ten alarms in ten minutes a flood."""
_MAX_BACKLOG_MESSAGE_COUNT = 3
"""The same limit for history that arrives late, as from a series of imports."""
SETTLE_TIME_MS = 5000
"""A summary is sent once no notification has been queued for this time."""
_MAX_SETTLE_TIME_MS = 60_000
"""Bounds that wait in a continuous flood."""
_SUMMARY_INTERVAL_MS = 300_000
"""The minimum interval between summaries while the limit is exceeded."""
_SUMMARY_PREFIX = "summary/"


class Batch(NamedTuple):
    """The outbox rows of one message."""

    entries: list[Row]
    message_id: str


def select_batch(pending: Sequence[Row], sent: Sequence[Row], now_ms: int) -> Batch | None:
    """Return the next message, or None if it is too early for one.

    `pending` are a destination's undelivered rows, oldest first, and `sent` its messages within
    `FLOOD_WINDOW_MS`.
    """
    message_id = secrets.token_hex(8)
    # Neither may disappear in a summary. Outages that have ended are summarized like alarms.
    for entry in pending:
        if entry.kind == "digest" or (entry.kind == "broker" and entry.end_ms is None):
            return Batch([entry], message_id)
    if not (entries := sorted(pending, key=lambda entry: STATE_RANKS[entry.severity])):
        return None
    # Less severe messages do not count, so a flood of Watch alarms never holds back an Act alarm.
    rank = STATE_RANKS[entries[0].severity]
    sent_times_ms = {r.message_id: r.sent_ms for r in sent if STATE_RANKS[r.severity] <= rank}
    backlog_count = sum(entry.is_backlog for entry in entries)
    limit = _MAX_BACKLOG_MESSAGE_COUNT if backlog_count == len(entries) else _MAX_MESSAGE_COUNT
    if len(sent_times_ms) + len(entries) <= limit and backlog_count <= 1:
        return Batch(entries[:1], message_id)
    quiet_ms, waited_ms = abs(now_ms - pending[-1].due_ms), abs(now_ms - pending[0].due_ms)
    if quiet_ms < SETTLE_TIME_MS and waited_ms < _MAX_SETTLE_TIME_MS:
        return None
    has_recent_summary = any(
        name.startswith(_SUMMARY_PREFIX) and abs(now_ms - sent_ms) < _SUMMARY_INTERVAL_MS
        for name, sent_ms in sent_times_ms.items()
    )
    if has_recent_summary and len(sent_times_ms) >= limit:
        return None
    return Batch(entries, f"{_SUMMARY_PREFIX}{message_id}")
