"""Query the stored alarms page by page."""

from edge.formats.alarm import Alarm, Severity
from host.store.database import Store


def list_alarm_history(
    store: Store,
    max_count: int,
    *,
    after: tuple[str, str, int] | None = None,
    device: str | None = None,
    severity: Severity | None = None,
    start_ms: int | None = None,
    end_ms: int | None = None,
) -> list[Alarm]:
    """Return the first `max_count` matching alarms whose `(device, stream, id)` exceeds `after`.

    An alarm without a time is in no interval.
    """
    filters = {
        "device = ?": device,
        "severity = ?": severity,
        "time_ms >= ?": start_ms,
        "time_ms < ?": end_ms,
    }
    filters = {condition: value for condition, value in filters.items() if value is not None}
    conditions = " AND ".join(["(device, stream, id) > (?, ?, ?)", *filters])
    query = f"SELECT json FROM alarms WHERE {conditions} ORDER BY device, stream, id LIMIT ?"
    rows = store.execute(query, *(after or ("", "", 0)), *filters.values(), max_count)
    return [Alarm.model_validate_json(row.json) for row in rows]
