"""When a reading was measured, on the host's clock.

The time of receipt is late for a message that was queued, and the reading's own time is only as
good as the appliance's clock. Each is therefore used to bound the other.
"""

from typing import cast

from edge.common.time_units import DAY_S
from edge.formats.messages import Status
from edge.formats.reading import Reading
from host.store.collectors import OutageLog
from host.store.database import Store, to_time_ms


class ReadingClock:
    """Converts the times of `device`, or of all devices if that is None."""

    def __init__(self, store: Store, device: str | None) -> None:
        self._store, self.outages = store, OutageLog(store)
        query = """SELECT device, stream, heard_ms FROM stream_statuses
            WHERE online = 1 AND device = coalesce(?, device)"""
        self._status_times_ms = {row[:2]: row.heard_ms for row in store.execute(query, device)}

    def estimate_end_ms(self, reading: Reading, received_ms: int, status: Status | None) -> int:
        """Return the end of the window of `reading`. `status` is its device's latest."""
        if reading.time is None:
            return self.outages.estimate_sent_ms(received_ms, None)
        stated_ms = to_time_ms(reading.time) + round(1000 * min(reading.window_s or 0, DAY_S))
        status_received_ms = self._status_times_ms.get((reading.device, reading.stream))
        if status_received_ms and status and status.time and status.stream == reading.stream:
            # A status is never part of the appliance's backlog, so it gives the clock's offset.
            status_ms = to_time_ms(status.time)
            offset_ms = self.outages.estimate_sent_ms(status_received_ms, status_ms) - status_ms
            return min(stated_ms + offset_ms, received_ms)
        return self.outages.estimate_sent_ms(received_ms, stated_ms)

    def find_waiting_since_ms(self, device: str) -> int | None:
        """Return the time of the first online status since the device's last reading, if any.

        A reconnection does not reset it, so an appliance that keeps restarting times out too.
        """
        query = """SELECT coalesce(
            (SELECT min(heard_ms) FROM health WHERE device = ? AND online = 1 AND heard_ms >=
                (SELECT coalesce(max(heard_ms), 0) FROM channels WHERE device = ?)),
            (SELECT max(heard_ms) FROM health WHERE device = ?))"""
        return cast(int | None, self._store.fetch_value(query, device, device, device))
