"""The variables of each asset and of its channels."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from asyncua import ua
from asyncua.server.address_space import AddressSpace

from edge.formats.signals import SIGNALS, MonitorHealth, Signal
from host.fleet.signals import ChannelSignals, MotorSignals
from host.opcua.nodes import NodeBuilder, NodeKind, build_node_id, create_property_kind
from host.opcua.snapshot import Asset, NodePath
from host.opcua.status_codes import get_status_code

ASSETS_FOLDER_ID = build_node_id("Assets")

_IDS, _Type = ua.NodeIds, ua.VariantType
_GOOD = ua.StatusCode()
_OUT_OF_SERVICE = ua.StatusCode(ua.StatusCodes.BadOutOfService)
_AMBIGUOUS = ua.StatusCode(ua.StatusCodes.BadConfigurationError)
_WAITING = ua.StatusCode(ua.StatusCodes.BadWaitingForInitialData)
_UNIT_NAMESPACE = "http://www.opcfoundation.org/UA/units/un/cefact"
_UNECE_UNITS = {
    "mV": (b"2Z", "millivolt"),
    "V": (b"VLT", "volt"),
    "pC": (b"C71", "picocoulomb"),
    "Hz": (b"HTZ", "hertz"),
    "s": (b"SEC", "second"),
}
"""The common code of UNECE Recommendation 20, whose bytes form the `UnitId`, and the name."""
_RANGE = create_property_kind("EURange", _IDS.Range)
_UNIT = create_property_kind("EngineeringUnits", _IDS.EUInformation)
_STATE_NAMES = create_property_kind("EnumStrings", _IDS.LocalizedText, is_array=True)
_CHANNELS_FOLDER = NodeKind("channels", _IDS.FolderType)


class _Variable(NamedTuple):
    """The definition of a variable and of its properties."""

    kind: NodeKind
    variant_type: ua.VariantType
    properties: Mapping[NodeKind, ua.DataValue | None]
    """The value of each property, or None if it depends on the reading."""


class _Value(NamedTuple):
    value: Any
    status: ua.StatusCode = _GOOD


@lru_cache(maxsize=1000)
def _encode_range(limits: tuple[float, float]) -> ua.DataValue:
    return ua.DataValue(ua.Variant(ua.Range(*map(float, limits)), _Type.ExtensionObject))


@lru_cache(maxsize=100)
def _encode_unit(unit: str | None) -> ua.DataValue:
    if unit is None:
        return ua.DataValue(StatusCode=ua.StatusCode(ua.StatusCodes.BadNoData))
    code, name = _UNECE_UNITS.get(unit, (b"", unit))
    unit_id, texts = int.from_bytes(code) or -1, (ua.LocalizedText(unit), ua.LocalizedText(name))
    information = ua.EUInformation(_UNIT_NAMESPACE, unit_id, *texts)
    return ua.DataValue(ua.Variant(information, _Type.ExtensionObject))


def _define_variable(
    name: str,
    description: str,
    variant_type: ua.VariantType,
    type_definition: ua.NodeId = _IDS.BaseDataVariableType,
    properties: Mapping[NodeKind, ua.DataValue | None] | None = None,
) -> _Variable:
    # The identifier of a built-in data type is the number of its variant type.
    kind = NodeKind(name, type_definition, description, data_type=ua.NodeId(variant_type.value))
    return _Variable(kind, variant_type, properties or {})


def _define_state(name: str, description: str, state_names: list[str]) -> _Variable:
    texts = ua.Variant(list(map(ua.LocalizedText, state_names)), _Type.LocalizedText)
    properties = {_STATE_NAMES: ua.DataValue(texts)}
    return _define_variable(
        name, description, _Type.UInt32, _IDS.MultiStateDiscreteType, properties
    )


def _define_signal(signal: Signal) -> _Variable:
    if signal.name == "condition":
        return _define_state(signal.name, signal.description, ["Unknown", "OK", "Watch", "Act"])
    properties: dict[NodeKind, ua.DataValue | None] = {_RANGE: None, _UNIT: None}
    if signal.kind != "magnitude":
        properties = {_RANGE: _encode_range(signal.get_range(None))}
        properties |= {_UNIT: _encode_unit(signal.unit)} if signal.unit else {}
    value_type = _Type.UInt32 if signal.kind == "state" else _Type.Double
    return _define_variable(
        signal.name, signal.description, value_type, _IDS.AnalogItemType, properties
    )


_CHANNEL_VARIABLES = {signal.name: _define_signal(signal) for signal in SIGNALS}
_MAGNITUDES = [signal for signal in SIGNALS if signal.kind == "magnitude"]
_ASSET_VARIABLES = {
    variable.kind.name: variable
    for variable in (
        _CHANNEL_VARIABLES["condition"],
        _define_variable("reason", "The explanation of the condition.", _Type.String),
        _define_state(
            "device_health",
            "The state of the monitor, not of the motor, according to NAMUR NE 107.",
            [state.name for state in sorted(MonitorHealth)],
        ),
        _define_variable("problems", "The monitor's problems, one per line.", _Type.String),
        _define_variable(
            "reading_age",
            "The age of the latest reading.",
            _Type.Double,
            _IDS.AnalogItemType,
            {_RANGE: _encode_range((0, 3600)), _UNIT: _encode_unit("s")},
        ),
        _define_variable("appliance", "The device that monitors the motor.", _Type.String),
        _define_variable("is_simulated", "Whether the data is simulated.", _Type.Boolean),
    )
}


@dataclass
class _Object:
    """An asset or a channel, and what was last written to its variables."""

    path: NodePath
    parent_id: ua.NodeId
    variables: Mapping[str, _Variable]
    node_ids: dict[str, ua.NodeId] = field(default_factory=dict)
    values: dict[str, _Value] = field(default_factory=dict)
    measured_ms: int | None = None
    display_name: str | None = None
    scale: object = None
    """The unit and range of the magnitudes."""
    is_linked: bool = False
    channels: dict[str, _Object] = field(default_factory=dict)


class VariableTree:
    """Keeps the nodes below the folder `Assets` equal to the fleet.

    The nodes of a removed asset or channel are unlinked but not deleted, so that a subscription
    to them gets bad quality, and resumes if they return.
    """

    def __init__(self, address_space: AddressSpace) -> None:
        self._address_space, self._builder = address_space, NodeBuilder(address_space)
        self._assets: dict[NodePath, _Object] = {}
        folder = NodeKind("Assets", _IDS.FolderType, "", _IDS.Organizes, is_notifier=True)
        self._builder.add_node(_IDS.ObjectsFolder, ASSETS_FOLDER_ID, folder)
        self._builder.add_reference(_IDS.Server, _IDS.HasNotifier, ASSETS_FOLDER_ID)

    async def update(self, assets: Mapping[NodePath, Asset]) -> None:
        """Add, update and unlink nodes. Requests are served between two assets."""
        for path, asset in assets.items():
            if not (node := self._assets.get(path)):
                kind = NodeKind(asset.name, _IDS.BaseObjectType, is_notifier=True)
                node = self._assets[path] = _Object(path, ASSETS_FOLDER_ID, _ASSET_VARIABLES)
                self._add_object(node, kind)
                channels_id = build_node_id(*path, _CHANNELS_FOLDER.name)
                self._builder.add_node(build_node_id(*path), channels_id, _CHANNELS_FOLDER)
            await self._set_display_name(node, asset.name)
            self._set_linked(node, True)
            if asset.source:
                await self._update_asset(node, asset.source)
            else:
                await self._update_ambiguous_asset(node)
            await asyncio.sleep(0)
        for path in self._assets.keys() - assets.keys():
            await self._remove_object(self._assets[path])

    async def _set_display_name(self, node: _Object, name: str) -> None:
        """Rename a node whose path has remained, such as that of an appliance that has moved."""
        if node.display_name not in (None, name):
            await self._builder.rename_node(build_node_id(*node.path), name)
        node.display_name = name

    async def _update_asset(self, node: _Object, row: MotorSignals) -> None:
        motor, error = row.motor, row.collector.error
        for channel in row.channels:
            await self._update_channel(node, channel, motor.measured_times_ms.get(channel.name))
        for name in node.channels.keys() - {channel.name for channel in row.channels}:
            await self._remove_object(node.channels[name])
        status = get_status_code(row.condition.reason)
        # Without a collector, the store's latest reading need not be the latest.
        age_status = status if error else _WAITING if row.age_s is None else _GOOD
        values = {
            "condition": _Value(row.condition.value, status),
            "reason": _Value(f"The condition is unknown: {error}" if error else motor.reason),
            "device_health": _Value(row.health),
            "problems": _Value(error or "\n".join(motor.problems)),
            "reading_age": _Value(round(row.age_s or 0), age_status),
            "appliance": _Value(motor.device),
            "is_simulated": _Value(motor.is_simulated, _GOOD if row.channels else _WAITING),
        }
        await self._write_values(node, values)

    async def _update_ambiguous_asset(self, node: _Object) -> None:
        message = "Several appliances have this asset name. Rename or retire all but one."
        values = dict.fromkeys(node.variables, _Value(None, _AMBIGUOUS))
        values |= dict.fromkeys(("reason", "problems"), _Value(message))
        await self._write_values(node, values | {"device_health": _Value(MonitorHealth.FAILURE)})
        for channel in node.channels.values():
            await self._invalidate_values(channel, _AMBIGUOUS)

    async def _update_channel(
        self, asset: _Object, channel: ChannelSignals, measured_ms: int | None
    ) -> None:
        if not (node := asset.channels.get(channel.name)):
            folder = *asset.path, _CHANNELS_FOLDER.name
            node = _Object((*folder, channel.name), build_node_id(*folder), _CHANNEL_VARIABLES)
            asset.channels[channel.name] = node
            self._add_object(node, NodeKind(channel.name, _IDS.BaseObjectType))
        self._set_linked(node, True)
        reading = channel.reading
        scale = [(signal.get_unit(reading), signal.get_range(reading)) for signal in _MAGNITUDES]
        if scale != node.scale:
            node.scale = scale
            for signal, (unit, limits) in zip(_MAGNITUDES, scale, strict=True):
                await self._write_property(node, signal.name, _UNIT, _encode_unit(unit))
                await self._write_property(node, signal.name, _RANGE, _encode_range(limits))
        values = {
            name: _Value(state.value, get_status_code(state.reason))
            for name, state in channel.values.items()
        }
        await self._write_values(node, values, measured_ms)

    def _add_object(self, node: _Object, kind: NodeKind) -> None:
        object_id = build_node_id(*node.path)
        self._builder.add_node(None, object_id, kind)
        for name, variable in node.variables.items():
            node.node_ids[name] = variable_id = build_node_id(*node.path, name)
            self._builder.add_node(object_id, variable_id, variable.kind)
            for property_kind, value in variable.properties.items():
                property_id = build_node_id(*node.path, name, property_kind.name)
                self._builder.add_node(variable_id, property_id, property_kind, value)

    async def _remove_object(self, node: _Object) -> None:
        if node.is_linked:
            self._set_linked(node, False)
            for item in (node, *node.channels.values()):
                await self._invalidate_values(item, _OUT_OF_SERVICE)

    def _set_linked(self, node: _Object, is_linked: bool) -> None:
        if node.is_linked == is_linked:
            return
        node.is_linked, object_id = is_linked, build_node_id(*node.path)
        if not is_linked:
            self._builder.remove_references(node.parent_id, object_id)
        elif node.parent_id == ASSETS_FOLDER_ID:
            self._builder.add_reference(node.parent_id, _IDS.Organizes, object_id)
            self._builder.add_reference(node.parent_id, _IDS.HasNotifier, object_id)
        else:
            self._builder.add_reference(node.parent_id, _IDS.Organizes, object_id)

    async def _invalidate_values(self, node: _Object, status: ua.StatusCode) -> None:
        await self._write_values(node, dict.fromkeys(node.variables, _Value(None, status)))

    async def _write_values(
        self, node: _Object, values: dict[str, _Value], measured_ms: int | None = None
    ) -> None:
        """Write the values that have changed, or that a new reading at `measured_ms` confirms."""
        is_new_reading = measured_ms != node.measured_ms
        if not is_new_reading and values == node.values:
            return
        now = datetime.now(UTC)
        measured_time = datetime.fromtimestamp(measured_ms / 1000, UTC) if measured_ms else now
        for name, state in values.items():
            is_bad = state.status.is_bad()
            if state == node.values.get(name) and (is_bad or not is_new_reading):
                continue
            variant_type = node.variables[name].variant_type
            variant = (
                None if is_bad else ua.Variant(_convert(state.value, variant_type), variant_type)
            )
            value = ua.DataValue(variant, state.status, now if is_bad else measured_time, now)
            await self._write_value(node.node_ids[name], value)
        node.values, node.measured_ms = values, measured_ms

    async def _write_property(
        self, node: _Object, variable_name: str, kind: NodeKind, value: ua.DataValue
    ) -> None:
        await self._write_value(build_node_id(*node.path, variable_name, kind.name), value)

    async def _write_value(self, node_id: ua.NodeId, value: ua.DataValue) -> None:
        status = await self._address_space.write_attribute_value(
            node_id, ua.AttributeIds.Value, value
        )
        status.check()


def _convert(value: Any, variant_type: ua.VariantType) -> Any:
    """Return `value` as the plain Python type that asyncua encodes as `variant_type`."""
    if variant_type is _Type.Double:
        return float(value)
    return int(value) if variant_type is _Type.UInt32 else value
