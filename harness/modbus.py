"""Modbus clients for an appliance on loopback."""

import itertools
import re
import socket
import subprocess
import time
from threading import Event

from pymodbus.client import ModbusTcpClient

from edge.common.threads import Worker

_MAX_READ_COUNT = 125


def find_unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_mbpoll(port, *options, values=()):
    """Run one request of mbpoll, which is built on libmodbus. With `values`, it is a write."""
    command = ["mbpoll", "-0", "-1", "-o", 10, "-p", port, *options, "127.0.0.1", *values]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def read_with_mbpoll(port, address, count=1, *options):
    """Return `count` values from `address`, or None if the request fails."""
    result = run_mbpoll(port, "-r", address, "-c", count, *options)
    values = re.findall(r"^\[\d+\]:\s+(\S+)", result.stdout, re.MULTILINE)
    return None if result.returncode else list(map(float, values))


class ModbusPoller:
    """Reads 125 registers at `rate_hz` during a `with` block, which raises if a read has failed."""

    def __init__(self, port, rate_hz):
        self._port, self._rate_hz, self._stop_event = port, rate_hz, Event()
        self.latencies_s = []

    def __enter__(self):
        self._worker = Worker("poller", self._poll_registers)
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._worker.join()
        self._worker.raise_if_failed()

    def _poll_registers(self):
        with ModbusTcpClient("127.0.0.1", port=self._port, retries=0) as client:
            for due_s in itertools.count(time.monotonic(), 1 / self._rate_hz):
                if self._stop_event.wait(due_s - time.monotonic()):
                    return
                start_s = time.monotonic()
                response = client.read_input_registers(200, count=_MAX_READ_COUNT)
                assert len(response.registers) == _MAX_READ_COUNT, response
                self.latencies_s.append(time.monotonic() - start_s)
