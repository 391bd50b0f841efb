"""Events, and the corrections to asyncua's monitored items that alarm clients depend on."""

import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from asyncua import ua
from asyncua.server.monitored_item_service import (
    MonitoredItemData,
    MonitoredItemService,
    MonitoredItemValues,
    ReadDenial,
    WhereClauseEvaluator,
)

EVENT_QUEUE_SIZE = 20_000
"""Fits a refresh of 1,000 three-phase motors with several alarms per channel."""
_MAX_VALUE_QUEUE_SIZE = 10
_MAX_ITEM_COUNT = 100_000
"""Per subscription. It fits every variable of 1,000 three-phase motors."""
_UNSUPPORTED_OPERATORS = {
    ua.FilterOperator[name]
    for name in ("Like", "Cast", "InView", "RelatedTo", "BitwiseAnd", "BitwiseOr")
}
"""asyncua accepts a filter with these, and then fails to evaluate it for each event."""
_NULL = ua.Variant()


class Event(NamedTuple):
    """An event notification."""

    types: tuple[ua.NodeId, ...]
    """The event type, followed by its supertypes."""
    notifiers: tuple[ua.NodeId, ...] | None
    """The nodes that report the event. None bypasses every filter, as a refresh marker must."""
    fields: Mapping[str, ua.Variant]
    """By browse path, such as `ActiveState/Id`. The empty path is the ConditionId."""

    def get_field(self, operand: ua.SimpleAttributeOperand) -> ua.Variant:
        """Return the field that `operand` selects, or a null value."""
        return self.fields.get("/".join(str(name.Name) for name in operand.BrowsePath or ()), _NULL)


def create_event(
    types: tuple[ua.NodeId, ...],
    notifiers: tuple[ua.NodeId, ...] | None,
    fields: Mapping[str, ua.Variant],
) -> Event:
    """Return an event with `fields`, and with defaults for the mandatory ones that it omits."""
    now = ua.Variant(datetime.now(UTC), ua.VariantType.DateTime)
    defaults = {
        "EventId": ua.Variant(secrets.token_bytes(16), ua.VariantType.ByteString),
        "EventType": ua.Variant(types[0], ua.VariantType.NodeId),
        "SourceNode": ua.Variant(ua.NodeIds.Server, ua.VariantType.NodeId),
        "SourceName": ua.Variant("Server", ua.VariantType.String),
        "Time": now,
        "ReceiveTime": now,
        "Message": ua.Variant(ua.LocalizedText(""), ua.VariantType.LocalizedText),
        "Severity": ua.Variant(1, ua.VariantType.UInt16),
    }
    return Event((*types, ua.NodeIds.BaseEventType), notifiers, {**defaults, **fields})


class _EventFilterEvaluator(WhereClauseEvaluator):
    """Unlike the base class, matches subtypes in `OfType` and resolves nested browse paths."""

    def _eval_el(self, index: int, event: Any) -> Any:
        element = self.elements[index]
        if element.FilterOperator == ua.FilterOperator.OfType:
            return self._eval_op(element.FilterOperands[0], event) in event.types
        return super()._eval_el(index, event)

    def _eval_op(self, op: Any, event: Any) -> Any:
        if isinstance(op, ua.SimpleAttributeOperand):
            return event.get_field(op).Value
        return super()._eval_op(op, event)


class MonitoredItems(MonitoredItemService):
    """The monitored items of one subscription."""

    def has_event_item(self, item_id: int) -> bool:
        """Return whether `item_id` is a monitored item for events."""
        return any(item_id in item_ids for item_ids in self._monitored_events.values())

    async def send_event(self, event: Event, only_item_id: int | None = None) -> None:
        """Queue `event` for each item that it matches."""
        for notifier in event.notifiers or list(self._monitored_events):
            for item_id in self._monitored_events.get(notifier, ()):
                item = self._monitored_items[item_id]
                if only_item_id in (None, item_id) and self._is_reported(item, event):
                    fields = list(map(event.get_field, item.filter.SelectClauses))
                    notification = ua.EventFieldList(item.client_handle, fields)
                    await self.isub.enqueue_event(item_id, notification, EVENT_QUEUE_SIZE)

    def _is_reported(self, item: MonitoredItemData, event: Any) -> bool:
        if item.mode != ua.MonitoringMode.Reporting:
            return False
        evaluator = _EventFilterEvaluator(self.logger, self.aspace, item.filter.WhereClause)
        return event.notifiers is None or evaluator.eval(event)

    async def create_monitored_items(
        self, params: ua.CreateMonitoredItemsParameters, read_denial: ReadDenial | None = None
    ) -> list[ua.MonitoredItemCreateResult]:
        if len(self._monitored_items) + len(params.ItemsToCreate) > _MAX_ITEM_COUNT:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadTooManyMonitoredItems)
        return await super().create_monitored_items(params, read_denial)

    def _create_events_monitored_item(
        self, params: ua.MonitoredItemCreateRequest
    ) -> ua.MonitoredItemCreateResult:
        if not _is_supported_event_filter(params.RequestedParameters.Filter):
            status = ua.StatusCode(ua.StatusCodes.BadMonitoredItemFilterUnsupported)
            return ua.MonitoredItemCreateResult(StatusCode=status)
        result = super()._create_events_monitored_item(params)
        # With a shorter queue, a refresh would drop alarms without notice.
        result.RevisedQueueSize = EVENT_QUEUE_SIZE
        return result

    def _modify_monitored_item(
        self, params: ua.MonitoredItemModifyRequest
    ) -> ua.MonitoredItemModifyResult:
        if not self.has_event_item(params.MonitoredItemId):
            return super()._modify_monitored_item(params)
        if not _is_supported_event_filter(params.RequestedParameters.Filter):
            status = ua.StatusCode(ua.StatusCodes.BadMonitoredItemFilterUnsupported)
            return ua.MonitoredItemModifyResult(StatusCode=status)
        result = super()._modify_monitored_item(params)
        result.RevisedQueueSize = EVENT_QUEUE_SIZE
        return result

    def _revise_queue_size(self, requested: int) -> int:
        return min(max(requested, 1), _MAX_VALUE_QUEUE_SIZE)

    def _is_deadband_exceeded(self, values: MonitoredItemValues, flt: ua.DataChangeFilter) -> bool:
        """Report every change of status, which the base class suppresses inside a deadband."""
        old, current = values.get_old_datavalue(), values.get_current_datavalue()
        is_status_changed = not (old and current) or old.StatusCode != current.StatusCode
        return is_status_changed or super()._is_deadband_exceeded(values, flt)


def _is_supported_event_filter(event_filter: object) -> bool:
    return (
        isinstance(event_filter, ua.EventFilter)
        and bool(event_filter.SelectClauses)
        and not any(
            element.FilterOperator in _UNSUPPORTED_OPERATORS
            for element in event_filter.WhereClause.Elements or ()
        )
    )
