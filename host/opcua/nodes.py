"""Read-only nodes in pdwatch's namespace, built fast enough for 1,000 appliances.

asyncua's node management allocates about 15 attribute objects per node. Here, nodes of the same
kind share the attributes that are equal, which no client can write.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from asyncua import ua
from asyncua.server.address_space import AddressSpace, AttributeValue, NodeData

NAMESPACE_URI = "urn:pdwatch:fleet"
NAMESPACE_INDEX = 2
"""The first index after those of the standard and of the application."""

_Attribute, _Type = ua.AttributeIds, ua.VariantType
_READ_ONLY = 1 << ua.AccessLevel.CurrentRead
_WAITING = ua.DataValue(StatusCode=ua.StatusCode(ua.StatusCodes.BadWaitingForInitialData))


def build_node_id(*path: str) -> ua.NodeId:
    """Return the identifier `path[0]/path[1]/...`. A `/` or `%` in an item is percent-encoded."""
    items = (item.replace("%", "%25").replace("/", "%2F") for item in path)
    return ua.NodeId("/".join(items), NAMESPACE_INDEX)


def _create_attribute(value: Any, variant_type: ua.VariantType) -> AttributeValue:
    return AttributeValue(ua.DataValue(ua.Variant(value, variant_type)))


@dataclass(frozen=True)
class NodeKind:
    """The name, type and description that the instances of a node have in common."""

    name: str
    type_definition: ua.NodeId
    description: str = ""
    reference_type: ua.NodeId = ua.NodeIds.HasComponent
    data_type: ua.NodeId | None = None
    """None for an object."""
    is_array: bool = False
    is_notifier: bool = False
    name_index: int = NAMESPACE_INDEX
    """The namespace of the browse name, which is 0 for a standard property."""

    @property
    def node_class(self) -> ua.NodeClass:
        return ua.NodeClass.Variable if self.data_type else ua.NodeClass.Object

    @cached_property
    def names(self) -> tuple[ua.QualifiedName, ua.LocalizedText]:
        """The browse name and the display name."""
        return ua.QualifiedName(self.name, self.name_index), ua.LocalizedText(self.name)

    @cached_property
    def attributes(self) -> Mapping[int, AttributeValue]:
        """Every attribute except the identifier and the value."""
        values: dict[int, tuple[Any, ua.VariantType]] = {
            _Attribute.NodeClass: (self.node_class, _Type.Int32),
            _Attribute.BrowseName: (self.names[0], _Type.QualifiedName),
            _Attribute.DisplayName: (self.names[1], _Type.LocalizedText),
            _Attribute.Description: (ua.LocalizedText(self.description), _Type.LocalizedText),
            _Attribute.WriteMask: (0, _Type.UInt32),
            _Attribute.UserWriteMask: (0, _Type.UInt32),
        }
        if self.data_type:
            rank = ua.ValueRank.OneDimension if self.is_array else ua.ValueRank.Scalar
            values |= {
                _Attribute.DataType: (self.data_type, _Type.NodeId),
                _Attribute.ValueRank: (rank, _Type.Int32),
                _Attribute.AccessLevel: (_READ_ONLY, _Type.Byte),
                _Attribute.UserAccessLevel: (_READ_ONLY, _Type.Byte),
                _Attribute.Historizing: (False, _Type.Boolean),
            }
        else:
            values[_Attribute.EventNotifier] = (int(self.is_notifier), _Type.Byte)
        return {key: _create_attribute(*value) for key, value in values.items()}


def create_property_kind(name: str, data_type: ua.NodeId, *, is_array: bool = False) -> NodeKind:
    """Return the kind of a property that the standard defines."""
    ids = ua.NodeIds
    return NodeKind(name, ids.PropertyType, "", ids.HasProperty, data_type, is_array, name_index=0)


class NodeBuilder:
    """Adds nodes and references to an address space."""

    def __init__(self, address_space: AddressSpace) -> None:
        self._address_space = address_space
        self._shared_references: dict[tuple[ua.NodeId, ua.NodeId], ua.ReferenceDescription] = {}

    def add_node(
        self,
        parent_id: ua.NodeId | None,
        node_id: ua.NodeId,
        kind: NodeKind,
        value: ua.DataValue | None = None,
    ) -> None:
        """Add a node below `parent_id`, if any. A variable without `value` has bad quality."""
        node = self._address_space[node_id] = NodeData(node_id)
        node.attributes = {
            **kind.attributes,
            _Attribute.NodeId: _create_attribute(node_id, _Type.NodeId),
        }
        if kind.data_type:
            node.attributes[_Attribute.Value] = AttributeValue(value or _WAITING)
        key = ua.NodeIds.HasTypeDefinition, kind.type_definition
        if key not in self._shared_references:
            self._shared_references[key] = self._describe_reference(*key, is_forward=True)
        node.references.append(self._shared_references[key])
        if parent_id:
            self.add_reference(parent_id, kind.reference_type, node_id)

    async def rename_node(self, node_id: ua.NodeId, name: str) -> None:
        """Change the browse name and the display name of a node that has a kind of its own."""
        for attribute, variant in (
            (
                _Attribute.BrowseName,
                ua.Variant(ua.QualifiedName(name, NAMESPACE_INDEX), _Type.QualifiedName),
            ),
            (_Attribute.DisplayName, ua.Variant(ua.LocalizedText(name), _Type.LocalizedText)),
        ):
            await self._address_space.write_attribute_value(
                node_id, attribute, ua.DataValue(variant)
            )

    def add_reference(self, source_id: ua.NodeId, type_id: ua.NodeId, target_id: ua.NodeId) -> None:
        """Add a reference and its inverse."""
        forward = self._describe_reference(type_id, target_id, is_forward=True)
        self._address_space[source_id].references.append(forward)
        inverse = self._describe_reference(type_id, source_id, is_forward=False)
        self._address_space[target_id].references.append(inverse)

    def remove_references(self, first_id: ua.NodeId, second_id: ua.NodeId) -> None:
        """Remove every reference between two nodes."""
        for node_id, other_id in ((first_id, second_id), (second_id, first_id)):
            node = self._address_space[node_id]
            node.references = [item for item in node.references if item.NodeId != other_id]

    def _describe_reference(
        self, type_id: ua.NodeId, target_id: ua.NodeId, *, is_forward: bool
    ) -> ua.ReferenceDescription:
        target = self._address_space[target_id]
        browse_name, display_name, node_class = (
            self._address_space.read_attribute_value(target_id, attribute).to_python()
            for attribute in (_Attribute.BrowseName, _Attribute.DisplayName, _Attribute.NodeClass)
        )
        definitions = (
            item.NodeId
            for item in target.references
            if item.IsForward and item.ReferenceTypeId == ua.NodeIds.HasTypeDefinition
        )
        definition = next(definitions, ua.NodeId())
        return ua.ReferenceDescription(
            type_id, is_forward, target_id, browse_name, display_name, node_class, definition
        )
