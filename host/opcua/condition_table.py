"""The retained conditions, and the events that report their changes."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from asyncua import ua

from host.opcua.conditions import Condition, encode_condition
from host.opcua.nodes import build_node_id
from host.opcua.subscriptions import Event, MonitoredItems, create_event
from host.opcua.variables import ASSETS_FOLDER_ID
from host.store.database import get_time_ms

_IDS = ua.NodeIds
_CONDITION_TYPES = (_IDS.AlarmConditionType, _IDS.AcknowledgeableConditionType, _IDS.ConditionType)


class _Report(NamedTuple):
    """A condition as it was last reported. A refresh repeats the identifier and the time."""

    condition: Condition
    event_id: bytes
    time: datetime
    last_severity: int


def get_event_id_prefix(condition_id: ua.NodeId, condition: Condition) -> bytes:
    """Return the start of each EventId of a condition at its present severity.

    An acknowledgement is thus valid after a change of quality, but not after an escalation.
    """
    return hashlib.sha256(f"{condition_id.to_string()}\n{condition.severity}".encode()).digest()[:8]


class ConditionTable:
    """Conditions exist only as events. OPC 10000-9 permits omitting their nodes."""

    def __init__(self, publish_event: Callable[[Event], Awaitable[None]]) -> None:
        self._publish_event = publish_event
        self._reports: dict[ua.NodeId, _Report] = {}

    def find_condition(self, condition_id: ua.NodeId) -> Condition | None:
        """Return a retained condition, or None."""
        report = self._reports.get(condition_id)
        return report.condition if report else None

    async def update(self, conditions: Mapping[ua.NodeId, Condition]) -> None:
        """Report each difference from `conditions`, which become the retained ones."""
        for condition_id in self._reports.keys() - conditions.keys():
            await self._end_condition(condition_id)
        for condition_id, condition in conditions.items():
            report = self._reports.get(condition_id)
            if report and report.condition == condition:
                # The alarm may have passed to another appliance.
                self._reports[condition_id] = report._replace(condition=condition)
            elif report or condition.can_raise:
                if report and report.condition.source_path != condition.source_path:
                    # The subscribers of the former source get no later event.
                    await self._end_condition(condition_id)
                await self._report_condition(condition_id, condition)

    async def refresh(self, items: MonitoredItems, item_id: int | None) -> None:
        """Repeat every retained condition to `items`, or only to the item `item_id`."""
        start, end = (
            create_event((marker, _IDS.SystemEventType), None, {})
            for marker in (_IDS.RefreshStartEventType, _IDS.RefreshEndEventType)
        )
        await items.send_event(start, item_id)
        for condition_id in list(self._reports):
            if report := self._reports.get(condition_id):
                await items.send_event(_build_event(condition_id, report), item_id)
                await asyncio.sleep(0)
        await items.send_event(end, item_id)

    async def _end_condition(self, condition_id: ua.NodeId) -> None:
        previous = self._reports[condition_id].condition
        ended = replace(previous, is_active=False, is_acknowledged=True, is_retained=False)
        await self._report_condition(condition_id, ended)

    async def _report_condition(self, condition_id: ua.NodeId, condition: Condition) -> None:
        time, last_severity = condition.start_time or datetime.now(UTC), 0
        if previous := self._reports.pop(condition_id, None):
            time, last_severity = datetime.now(UTC), previous.last_severity
            if previous.condition.severity != condition.severity:
                last_severity = previous.condition.severity
        event_id = get_event_id_prefix(condition_id, condition) + secrets.token_bytes(8)
        report = _Report(condition, event_id, time, last_severity)
        if condition.is_retained:
            self._reports[condition_id] = report
        await self._publish_event(_build_event(condition_id, report))
        await asyncio.sleep(0)


def _build_event(condition_id: ua.NodeId, report: _Report) -> Event:
    fields = encode_condition(report.condition, get_time_ms()) | {
        "": ua.Variant(condition_id, ua.VariantType.NodeId),
        "EventId": ua.Variant(report.event_id, ua.VariantType.ByteString),
        "Time": ua.Variant(report.time, ua.VariantType.DateTime),
        "LastSeverity": ua.Variant(report.last_severity, ua.VariantType.UInt16),
    }
    notifiers = {_IDS.Server, ASSETS_FOLDER_ID, build_node_id(*report.condition.source_path)}
    return create_event(_CONDITION_TYPES, tuple(notifiers), fields)
