"""The Modbus server's settings, refusals and limits."""

import socket
import struct
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from edge.config.appliance import Config
from edge.config.managed import get_managed_keys
from edge.config.validation import validate_settings
from edge.doctor.outputs import check_outputs
from edge.errors import InputError
from edge.outputs import modbus, service
from edge.outputs.service import run_outputs
from edge.storage.lock import acquire_exclusive_lock
from harness.modbus import find_unused_port, read_with_mbpoll, run_mbpoll
from harness.mosquitto import wait_until

READ_VERSION = bytes.fromhex("03 0000 0001")
VERSION_RESPONSE = bytes.fromhex("03 02 0001")


def parse_config(**tables):
    return validate_settings(Config, tables, "edge.toml")


@contextmanager
def run_server(**settings):
    """Yield the port of a listening server."""
    port = find_unused_port()
    with run_outputs(parse_config(modbus={"allow": ["127.0.0.1"], "port": port} | settings)):
        wait_until(lambda: is_listening(port))
        yield port


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def connect_client(port, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", port), 30, (source, 0))


def build_frame(pdu):
    return struct.pack(">3HB", 7, 0, len(pdu) + 1, 1) + pdu


def send_request(client, pdu):
    """Return the PDU of the response, which is empty if the server has disconnected."""
    with suppress(ConnectionError):
        client.sendall(build_frame(pdu))
        return client.recv(300)[7:]
    return b""


def test_no_output_runs_by_default_and_none_is_managed_remotely():
    with run_outputs(Config()) as state:
        assert state is None
    assert not [key for key in get_managed_keys() if key.startswith(("modbus", "relays"))]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"allow": ["127.0.0.1"]}, "127.0.0.1"),
        ({"allow": ["127.0.0.1", "192.0.2.0/24"]}, "0.0.0.0"),
        ({"allow": ["192.0.2.9"], "address": "192.0.2.1"}, "192.0.2.1"),
        ({"allow": ["::1"]}, "::1"),
    ],
)
def test_listen_address_follows_the_allow_list(settings, expected):
    assert str(parse_config(modbus=settings).modbus.listen_address) == expected


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"modbus": {}}, "modbus.allow is missing"),
        ({"modbus": {"allow": []}}, "at least one client"),
        ({"modbus": {"allow": ["plc"]}}, "not a valid IPv4 or IPv6 network"),
        ({"modbus": {"allow": [1]}}, "modbus.allow"),
        ({"modbus": {"allow": ["::1", "127.0.0.1"]}}, "all IPv4 or all IPv6"),
        ({"relays": {"act": "GPIO1"}}, "relays.health is missing"),
        ({"relays": {"health": "GPIO1", "act": "GPIO1"}}, "its own line"),
        ({"relays": {"health": 17}}, "offset needs chip"),
    ],
)
def test_invalid_settings_are_rejected(tables, expected):
    with pytest.raises(InputError, match=expected):
        parse_config(**tables)


def test_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymodbus", None)
    with pytest.raises(InputError, match=r"pip install '\.\[modbus\]'"), run_server():
        pass


@pytest.mark.parametrize(("word_order", "options"), [("ABCD", ["-B"]), ("CDAB", [])])
def test_both_tables_and_any_unit_give_the_test_float(word_order, options):
    with run_server(word_order=word_order) as port:
        for table, unit in [("3:float", 1), ("4:float", 255)]:
            assert read_with_mbpoll(port, 2, 1, "-t", table, "-a", unit, *options) == [123.456]
        assert len(read_with_mbpoll(port, 875, 125)) == 125
        assert "Illegal data address" in run_mbpoll(port, "-r", 999, "-c", 2).stderr


def test_every_function_but_a_register_read_is_refused():
    with run_server() as port, connect_client(port) as client:
        for table, values in [(4, [9]), (4, [9, 9]), (0, [1]), (0, [1, 1]), (0, []), (1, [])]:
            result = run_mbpoll(port, "-t", table, "-r", 0, values=values)
            assert "Illegal function" in result.stderr
        mask_write, read_write = "16 0000 0000 0009", "17 0000 0001 0000 0001 02 0009"
        listen_only, file_write = "08 0004 0000", "15 09 06 0001 0000 0001 0009"
        for pdu in map(bytes.fromhex, [mask_write, read_write, listen_only, file_write, "63"]):
            assert send_request(client, pdu) == bytes([pdu[0] | 0x80, 1])
        assert send_request(client, READ_VERSION) == VERSION_RESPONSE


def test_client_outside_the_allow_list_gets_nothing_and_evicts_nobody(caplog):
    with run_server(allow=["127.0.0.2/31"]) as port, connect_client(port, "127.0.0.3") as allowed:
        for _ in range(modbus.MAX_CONNECTIONS + 1):
            with connect_client(port) as refused:
                assert send_request(refused, READ_VERSION) == b""
        assert send_request(allowed, READ_VERSION) == VERSION_RESPONSE
    assert caplog.text.count("refused the Modbus client 127.0.0.1") == 1


def test_new_client_replaces_the_longest_idle_one():
    with run_server() as port, ExitStack() as cleanup:
        clients = []
        for _ in range(modbus.MAX_CONNECTIONS + 1):
            clients.append(cleanup.enter_context(connect_client(port)))
            for client in (clients[-1], clients[0]):
                assert send_request(client, READ_VERSION) == VERSION_RESPONSE
        is_open = [bool(send_request(client, READ_VERSION)) for client in clients]
        assert is_open == [True, False] + [True] * (modbus.MAX_CONNECTIONS - 1)


def test_request_rate_and_burst_size_are_limited():
    with run_server() as port, connect_client(port) as client:
        start_s = time.monotonic()
        assert {send_request(client, READ_VERSION) for _ in range(41)} == {VERSION_RESPONSE}
        assert time.monotonic() - start_s > 0.19
        assert send_request(client, READ_VERSION + 200 * build_frame(READ_VERSION)) == b""
        assert read_with_mbpoll(port, 0) == [1]


def test_busy_port_is_reported_and_retried(monkeypatch):
    monkeypatch.setattr(service, "RETRY_INTERVAL_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = other_program.getsockname()[1]
        config = parse_config(modbus={"allow": ["127.0.0.1"], "port": port})
        assert check_outputs(config)[0].state == "not_evaluable"
        with acquire_exclusive_lock(config.directory), run_outputs(config):
            wait_until(lambda: check_outputs(config)[0].state == "failed")
            assert f"port {port}: Address already in use" in check_outputs(config)[0].detail
            other_program.close()
            wait_until(lambda: check_outputs(config)[0].state == "passed")
            assert read_with_mbpoll(port, 0) == [1]
