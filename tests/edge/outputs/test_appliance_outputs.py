"""A whole appliance on the stand-in scope, as mbpoll and the relays' lines show it."""

import math
import socket
from contextlib import closing, contextmanager
from threading import Event

import pytest

from edge.appliance.sources import open_scope
from edge.appliance.supervisor import Supervisor
from edge.common.threads import Worker
from edge.config.appliance import read_local_config
from edge.formats.signing import get_public_key_hex
from edge.outputs import relays
from harness.modbus import find_unused_port, read_with_mbpoll
from harness.mosquitto import wait_until
from host.credentials.keys import get_signing_key
from host.rollout.configure import ConfigureRequest, configure_devices
from tests.support.settings import edit_config

QM_POS_ADDRESS, PULSE_RATE_ADDRESS = 232, 248


class RunningAppliance:
    def __init__(self, directory, scope, chip):
        self.path, self.port, self.readings = directory / "edge.toml", find_unused_port(), []
        self.loop_event, self._chip = Event(), chip
        self.loop_event.set()
        scope.control.disable_overrun = 1
        values = {
            "device": "box",
            "alarms": {"rated_voltage_v": 6600, "qm_watch": 120, "qm_act": 150},
            "meter": {"window_s": 0.12, "sensors": {"A": {"floor": 20, "full_scale": 200}}},
            "scope": {"sample_rate_hz": 62.5e6, "range_mv": 500},
            "scope.driver_dir": str(scope.driver_directory),
            "modbus": {"allow": ["127.0.0.1"], "port": self.port},
            "relays": {"chip": str(chip), "health": 0, "watch": 1, "act": 2},
        }
        edit_config(self.path, values)

    @contextmanager
    def run(self):
        supervisor = Supervisor(read_local_config(self.path), self._open, self.readings.append)
        worker = Worker("appliance", supervisor.run)
        try:
            yield
        finally:
            supervisor.stop()
            self.loop_event.set()
            worker.join()
            worker.raise_if_failed()

    def _open(self, config):
        def generate_chunks():
            with closing(open_scope(config)[1]) as chunks:
                for chunk in chunks:
                    self.loop_event.wait()
                    yield chunk

        return config, generate_chunks()

    def read_float(self, address):
        return read_with_mbpoll(self.port, address, 1, "-t", "3:float", "-B")[0]

    def wait_for_outputs(self, levels, condition, status, flags):
        """Wait for the lines health, watch and act, and then for registers 4 to 6."""
        wait_until(lambda: self._chip.read_text() == levels)
        wait_until(lambda: read_with_mbpoll(self.port, 4, 3) == [condition, status, flags])


@pytest.fixture
def appliance(tmp_path, scope, chip, monkeypatch):
    monkeypatch.setattr(relays, "UPDATE_INTERVAL_S", 0.05)
    return RunningAppliance(tmp_path, scope, chip)


def test_healthy_dead_sensor_alarming_hung_and_stopped(appliance, scope, chip, monkeypatch):
    control = scope.control
    with appliance.run():
        appliance.wait_for_outputs("111", 1, 1, 0b0011)
        healthy_qm = appliance.read_float(QM_POS_ADDRESS)
        assert healthy_qm == pytest.approx(appliance.readings[-1].pulses.qm_pos, rel=0.1)
        assert appliance.read_float(PULSE_RATE_ADDRESS) == pytest.approx(100, rel=0.1)

        control.pulse_mv = 0
        appliance.wait_for_outputs("011", 0, 203, 0b0001)
        assert math.isnan(appliance.read_float(PULSE_RATE_ADDRESS))
        assert read_with_mbpoll(appliance.port, PULSE_RATE_ADDRESS + 2, 2) == [0x8000, 203]

        control.pulse_mv = 240
        appliance.wait_for_outputs("100", 3, 1, 0b1111)
        assert appliance.read_float(QM_POS_ADDRESS) == pytest.approx(3 * healthy_qm, rel=0.1)
        assert read_with_mbpoll(appliance.port, 1)[0] > 1

        appliance.loop_event.clear()
        monkeypatch.setattr("edge.outputs.state.LOOP_TIMEOUT_S", 1)
        appliance.wait_for_outputs("000", 0, 200, 0)
        heartbeat = read_with_mbpoll(appliance.port, 1)
        assert math.isnan(appliance.read_float(QM_POS_ADDRESS))
        age_s = read_with_mbpoll(appliance.port, 200)
        wait_until(lambda: read_with_mbpoll(appliance.port, 200) > age_s)
        assert read_with_mbpoll(appliance.port, 1) == heartbeat

        appliance.loop_event.set()
        appliance.wait_for_outputs("100", 3, 1, 0b1111)
    assert (chip.read_text(), read_with_mbpoll(appliance.port, 4)) == ("000", None)


def test_remote_change_moves_no_relay_and_keeps_clients_connected(appliance, broker, monkeypatch):
    monkeypatch.setattr("host.rollout.discovery.DISCOVERY_TIMEOUT_S", 1)
    trust_keys = [get_public_key_hex(get_signing_key())]
    values = {"alarms.qm_watch": 30, "broker.url": broker.url, "trust_keys": trust_keys}
    edit_config(appliance.path, values)
    states, energize_relays = [], relays.RelayDriver.energize_relays

    def record_state(driver, names):
        states.append(tuple(names))
        energize_relays(driver, names)

    monkeypatch.setattr(relays.RelayDriver, "energize_relays", record_state)
    with appliance.run():
        appliance.wait_for_outputs("101", 2, 1, 0b0111)
        wait_until(lambda: appliance.readings[-1].alarms)
        with socket.create_connection(("127.0.0.1", appliance.port), 30) as client:
            states.clear()
            request = ConfigureRequest(["alarms.qm_act=160"], devices=["box"], skip_prompt=True)
            assert configure_devices(request, broker.url) == 0
            assert len({reading.run for reading in appliance.readings}) == 2
            assert set(states) == {("health", "act")}
            client.sendall(bytes.fromhex("0001 0000 0006 01 03 0004 0001"))
            assert client.recv(100).endswith(bytes.fromhex("03 02 0002"))
