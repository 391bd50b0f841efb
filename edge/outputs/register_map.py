"""The Modbus register map, which docs/modbus.md describes.

PLC programs depend on it. Use reserved registers for additions, and otherwise increment
`MAP_VERSION`.
"""

import struct
from collections.abc import Collection, Sequence
from typing import get_args

from edge.config.outputs import WordOrder
from edge.config.scope import Channel
from edge.formats.conductors import Conductor
from edge.formats.faults import Fault
from edge.formats.reading import Reading
from edge.formats.signals import SIGNALS, ConditionCode, QualityReason, Signal, SignalValue
from edge.outputs.state import ChannelSnapshot, Snapshot

MAP_VERSION = 1
TEST_FLOAT = 123.456
"""Its four bytes differ, so any other byte order gives another value."""
BLOCK_SIZE = 200
"""The registers of the appliance's block, and of each channel's after it."""
SIGNALS_OFFSET = 20
"""The offset of the first signal in a channel's block."""
REGISTER_COUNT = BLOCK_SIZE * (1 + len(get_args(Channel)))

_INVALID_FLOAT = 0x7FC00000
"""This NaN, and the next two values, are SunSpec's markers of an invalid value."""
_INVALID_SIGNED = 0x8000
_INVALID_UNSIGNED = 0xFFFF
_MAX_SIGNED = 32_767
_MAX_FLOAT = 3.4e38
_UNIT_CODES: dict[str | None, int] = {"mV": 1, "pC": 2}
_CONDUCTOR_CODES = {name: code for code, name in enumerate(get_args(Conductor), 1)}
_DEFAULT_SCALE = 10
_SCALES = {"pulse_rate": 1, "voltage": 1, "aging_score": 10_000, "edge_probability": 10_000}
_UNUSED_CHANNEL = ChannelSnapshot(
    None, {signal.name: SignalValue(None, QualityReason.NOT_APPLICABLE) for signal in SIGNALS}
)


def get_integer_scale(signal: Signal, reading: Reading | None) -> int:
    """Return the factor from a value of `signal` to its 16-bit register."""
    if signal.kind == "state" or signal.get_unit(reading) == "pC":
        return 1
    return _SCALES.get(signal.name, _DEFAULT_SCALE)


def encode_registers(
    snapshot: Snapshot, word_order: WordOrder, address: int = 0, count: int = REGISTER_COUNT
) -> list[int]:
    """Return `count` registers from `address`. Reserved registers are 0."""
    first_index, offset = divmod(address, BLOCK_SIZE)
    registers = []
    for index in range(first_index, (address + count - 1) // BLOCK_SIZE + 1):
        if index == 0:
            block = _encode_appliance(snapshot, word_order)
        else:
            channel = snapshot.channels.get(get_args(Channel)[index - 1], _UNUSED_CHANNEL)
            block = _encode_channel(channel, word_order)
        registers += _pad_registers(block, BLOCK_SIZE)
    return registers[offset : offset + count]


def _encode_appliance(snapshot: Snapshot, word_order: WordOrder) -> list[int]:
    condition = int(snapshot.condition.value or 0)
    flags = [
        snapshot.is_running,
        snapshot.is_healthy,
        condition >= ConditionCode.WATCH,
        condition == ConditionCode.ACT,
        snapshot.is_simulated,
    ]
    return [
        MAP_VERSION,
        snapshot.heartbeat % 2**16,
        *_encode_float(TEST_FLOAT, word_order),
        condition,
        snapshot.condition.reason,
        _pack_bits(flags),
        _pack_bits([name in snapshot.channels for name in get_args(Channel)]),
        *_encode_faults(snapshot.faults),
    ]


def _encode_channel(channel: ChannelSnapshot, word_order: WordOrder) -> list[int]:
    registers = [_INVALID_UNSIGNED]
    if reading := channel.reading:
        time_s = int(reading.time.timestamp()) if reading.time else 0
        registers = [
            min(int(channel.signals["condition"].age_s or 0), _INVALID_UNSIGNED),
            _UNIT_CODES.get(reading.unit, 0),
            _CONDUCTOR_CODES.get(reading.conductor, 0),
            int(reading.origin == "simulated"),
            *_split_words(reading.seq, word_order),
            *_split_words(time_s, word_order),
            *_encode_faults(reading.faults),
        ]
    registers = _pad_registers(registers, SIGNALS_OFFSET)
    for signal in SIGNALS:
        value, reason, *_ = channel.signals[signal.name]
        scaled = _encode_integer(value, get_integer_scale(signal, reading))
        registers += [*_encode_float(value, word_order), scaled, reason]
    return registers


def _encode_float(value: float | None, word_order: WordOrder) -> list[int]:
    if value is None:
        return _split_words(_INVALID_FLOAT, word_order)
    content = struct.pack(">f", max(-_MAX_FLOAT, min(value, _MAX_FLOAT)))
    return _split_words(int.from_bytes(content), word_order)


def _encode_integer(value: float | None, scale: int) -> int:
    """Return `value` × `scale` in two's complement. It saturates, so that it cannot wrap to 0."""
    if value is None:
        return _INVALID_SIGNED
    return round(max(-_MAX_SIGNED, min(value * scale, _MAX_SIGNED))) % 2**16


def _encode_faults(faults: Collection[Fault]) -> list[int]:
    """Return two bit fields. They are separate words, which the word order does not swap."""
    return _split_words(_pack_bits([fault in faults for fault in get_args(Fault)]), "CDAB")


def _split_words(value: int, word_order: WordOrder) -> list[int]:
    high, low = divmod(value % 2**32, 2**16)
    return [high, low] if word_order == "ABCD" else [low, high]


def _pack_bits(bits: Sequence[bool]) -> int:
    return sum(1 << index for index, is_set in enumerate(bits) if is_set)


def _pad_registers(registers: list[int], count: int) -> list[int]:
    return registers + [0] * (count - len(registers))
