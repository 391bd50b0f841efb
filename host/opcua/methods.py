"""The methods that clients can call: refresh, acknowledge, shelve and unshelve."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from asyncua import ua

from edge.errors import InputError, StorageError
from edge.formats.releases import MAX_NOTE_LENGTH
from host.opcua.condition_table import ConditionTable, get_event_id_prefix
from host.opcua.conditions import Condition
from host.opcua.sessions import ClientSession
from host.store import shelves
from host.store.acknowledgements import record_acknowledgement
from host.store.database import Store, get_time_ms

logger = logging.getLogger(__name__)

_DEFAULT_SHELVING_NOTE = "Shelved through OPC UA."
"""A shelf requires a reason, for which `TimedShelve` has no argument."""
_CODES, _IDS, _Type = ua.StatusCodes, ua.NodeIds, ua.VariantType
_SHELVING_METHODS = {
    "TimedShelve": [_Type.Double],
    "TimedShelve2": [_Type.Double, _Type.LocalizedText],
    "Unshelve": [],
}
_METHODS: dict[ua.NodeId, tuple[str, list[ua.VariantType]]] = {
    _IDS.ConditionType_ConditionRefresh: ("Refresh", [_Type.UInt32]),
    _IDS.ConditionType_ConditionRefresh2: ("Refresh", [_Type.UInt32, _Type.UInt32]),
    _IDS.AcknowledgeableConditionType_Acknowledge: (
        "Acknowledge",
        [_Type.ByteString, _Type.LocalizedText],
    ),
    # Clients use either declaration of a shelving method.
    **{
        getattr(_IDS, f"{owner}_{name}"): (name.removesuffix("2"), argument_types)
        for owner in ("ShelvedStateMachineType", "AlarmConditionType_ShelvingState")
        for name, argument_types in _SHELVING_METHODS.items()
    },
}
"""The name and the argument types of each method."""


class MethodDispatcher:
    """Writes to the store like the web UI, and calls `on_change` after each write."""

    def __init__(
        self, table: ConditionTable, store_url: str, on_change: Callable[[], None]
    ) -> None:
        self._table, self._store_url, self._on_change = table, store_url, on_change

    async def call_method(self, session: ClientSession, request: ua.CallMethodRequest) -> None:
        """Execute `request`, or raise `ua.UaStatusCodeError`."""
        if request.MethodId not in _METHODS:
            raise ua.UaStatusCodeError(_CODES.BadNotSupported)
        name, argument_types = _METHODS[request.MethodId]
        arguments = _parse_arguments(request.InputArguments or [], argument_types)
        if name == "Refresh":
            await self._refresh_conditions(session, *arguments)
            return
        person = session.require_operator()
        if not (condition := self._table.find_condition(request.ObjectId)):
            raise ua.UaStatusCodeError(_CODES.BadNodeIdUnknown)
        if name == "Acknowledge":
            await self._acknowledge_condition(request.ObjectId, condition, person, *arguments)
        elif name == "TimedShelve":
            await self._shelve_condition(condition, person, *arguments)
        elif shelf := condition.shelf:
            await self._write_store(shelves.remove_shelf, shelf.key, person)
        else:
            raise ua.UaStatusCodeError(_CODES.BadConditionNotShelved)

    async def _refresh_conditions(
        self, session: ClientSession, subscription_id: int, item_id: int | None = None
    ) -> None:
        items = session.get_monitored_items(subscription_id)
        if item_id is not None and not items.has_event_item(item_id):
            raise ua.UaStatusCodeError(_CODES.BadMonitoredItemIdInvalid)
        await self._table.refresh(items, item_id)

    async def _acknowledge_condition(
        self,
        condition_id: ua.NodeId,
        condition: Condition,
        person: str,
        event_id: bytes | None,
        comment: ua.LocalizedText | None,
    ) -> None:
        if not (event_id or b"").startswith(get_event_id_prefix(condition_id, condition)):
            raise ua.UaStatusCodeError(_CODES.BadEventIdUnknown)
        if condition.is_acknowledged:
            raise ua.UaStatusCodeError(_CODES.BadConditionBranchAlreadyAcked)
        await self._write_store(
            record_acknowledgement, condition.alarm, person, _parse_note(comment)
        )

    async def _shelve_condition(
        self,
        condition: Condition,
        person: str,
        duration_ms: float,
        reason: ua.LocalizedText | None = None,
    ) -> None:
        if not 1 <= duration_ms <= shelves.MAX_SHELF_DURATION_MS:
            raise ua.UaStatusCodeError(_CODES.BadShelvingTimeOutOfRange)
        if condition.shelf:
            raise ua.UaStatusCodeError(_CODES.BadConditionAlreadyShelved)
        details = int(duration_ms), person, _parse_note(reason) or _DEFAULT_SHELVING_NOTE
        if condition.alarm:
            await self._write_store(shelves.shelve_alarm, condition.alarm, *details)
        elif condition.monitor:
            await self._write_store(shelves.shelve_monitor, *condition.monitor, *details)
        else:
            raise ua.UaStatusCodeError(_CODES.BadNotSupported)

    async def _write_store(self, write: Callable[..., object], *arguments: object) -> None:
        """Call `write(store, *arguments, now_ms)` without blocking the event loop."""

        def open_and_write() -> None:
            with Store(self._store_url) as store:
                write(store, *arguments, get_time_ms())

        try:
            await asyncio.to_thread(open_and_write)
        except (InputError, StorageError) as error:
            logger.warning("An OPC UA method failed: %s", error)
            raise ua.UaStatusCodeError(_CODES.BadResourceUnavailable) from error
        self._on_change()


def _parse_arguments(variants: list[ua.Variant], types: list[ua.VariantType]) -> list[Any]:
    if len(variants) != len(types):
        is_short = len(variants) < len(types)
        code = _CODES.BadArgumentsMissing if is_short else _CODES.BadTooManyArguments
        raise ua.UaStatusCodeError(code)
    for variant, expected_type in zip(variants, types, strict=True):
        is_omitted_text = variant.VariantType is _Type.Null and expected_type is _Type.LocalizedText
        if variant.is_array or not (variant.VariantType is expected_type or is_omitted_text):
            raise ua.UaStatusCodeError(_CODES.BadInvalidArgument)
    return [variant.Value for variant in variants]


def _parse_note(text: ua.LocalizedText | None) -> str | None:
    """Return the text of a comment, or None if it is blank."""
    note = ((text.Text if text else None) or "").replace("\0", "").strip()
    if len(note) > MAX_NOTE_LENGTH:
        raise ua.UaStatusCodeError(_CODES.BadInvalidArgument)
    # asyncua decodes invalid UTF-8 to surrogates, which the store cannot encode.
    return note.encode(errors="replace").decode() or None
