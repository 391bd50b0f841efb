"""The registers agree with docs/modbus.md, on which PLC programs depend."""

import re
import struct
from pathlib import Path
from typing import get_args

import pytest

from edge.formats.faults import Fault
from edge.formats.reading import Context
from edge.formats.signals import SIGNALS, QualityReason
from edge.outputs import register_map
from edge.outputs.register_map import encode_registers, get_integer_scale
from harness.factories import make_reading
from tests.support.outputs import ScriptedOutputs

MANUAL = (Path(__file__).parents[3] / "docs/modbus.md").read_text()
BAD_VALUE = [0x7FC0, 0, 0x8000]


def get_signal_registers(registers, name, block_address=200):
    offset = int(re.search(rf"^\| (\d+) \| `{name}` \|", MANUAL, re.MULTILINE)[1])
    return registers[block_address + offset :][:4]


def test_manual_lists_each_signal_status_and_fault_at_its_position():
    assert f"## Register map, version {register_map.MAP_VERSION}\n" in MANUAL
    assert register_map.SIGNALS_OFFSET + 4 * len(SIGNALS) <= register_map.BLOCK_SIZE
    for index, signal in enumerate(SIGNALS):
        unit, scale = signal.unit or "", str(get_integer_scale(signal, None))
        if signal.kind == "magnitude":
            scale += f", or {get_integer_scale(signal, make_reading(unit='pC'))} in pC"
            unit = "mV or pC"
        offset = register_map.SIGNALS_OFFSET + 4 * index
        row = f"| {offset} | `{signal.name}` | {unit} | {scale} | {signal.description} |"
        assert row.replace("  ", " ") in MANUAL
    for reason in QualityReason:
        assert f"\n| {reason:d} | `{reason.label}` | {reason.quality} |" in MANUAL
    for bit, fault in enumerate(get_args(Fault)):
        assert f"| {bit} | `{fault}` |" in MANUAL, "append a new fault to `Fault` and to the manual"


@pytest.mark.parametrize(("word_order", "step"), [("ABCD", 1), ("CDAB", -1)])
def test_channel_block_has_its_reading(word_order, step):
    outputs = ScriptedOutputs("C", origin="simulated")
    faults = {"faults": ["noise"], "health_faults": ["broker_refusing"]}
    outputs.store_reading("watch", channel="C", conductor="L2", seq=0x12345, **faults)
    outputs.advance_loop(7.5)
    registers = encode_registers(outputs.state.take_snapshot(), word_order)
    assert len(registers) == 1000
    assert (
        encode_registers(outputs.state.take_snapshot(), word_order, 590, 99) == registers[590:689]
    )
    assert registers[:10] == [1, 2, *[0x42F6, 0xE979][::step], 2, 104, 0b10101, 0b100, 1024, 1]
    time_words = divmod(1_798_848_000, 2**16)[::step]
    assert registers[600:610] == [7, 1, 2, 1, *[1, 0x2345][::step], *time_words, 1024, 0]
    assert get_signal_registers(registers, "qm_neg", 600) == [*[0x4276, 0][::step], 615, 104]


def test_no_signal_is_zero_without_a_reading_or_a_channel():
    registers = encode_registers(ScriptedOutputs("A").state.take_snapshot(), "ABCD")
    assert registers[4:6] == [0, 0]
    assert registers[200] == registers[400] == 65535
    for signal in SIGNALS:
        assert get_signal_registers(registers, signal.name) == [*BAD_VALUE, 0]
        assert get_signal_registers(registers, signal.name, 400) == [*BAD_VALUE, 208]


@pytest.mark.parametrize(
    ("value", "expected"), [(-12.5, -125), (6553.6, 32767), (1e308, 32767), (-1e308, -32767)]
)
def test_value_beyond_a_register_saturates(value, expected):
    outputs = ScriptedOutputs()
    outputs.store_reading(context=Context(temperature={"value": value}))
    registers = encode_registers(outputs.state.take_snapshot(), "ABCD")
    content = struct.pack(">4H", *get_signal_registers(registers, "temperature"))
    expected_float = pytest.approx(max(-3.4e38, min(value, 3.4e38)))
    assert struct.unpack(">fhH", content) == (expected_float, expected, 1)
