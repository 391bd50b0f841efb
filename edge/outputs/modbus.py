"""The read-only Modbus TCP server. It runs in one thread, and never blocks the pipeline."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable
from ipaddress import ip_address
from threading import Event
from typing import Any, cast

from pymodbus.constants import ExcCodes
from pymodbus.pdu import ModbusPdu
from pymodbus.server import ModbusTcpServer
from pymodbus.server.requesthandler import ServerRequestHandler
from pymodbus.simulator import DataType, SimData, SimDevice

from edge.config.outputs import ModbusSettings
from edge.errors import InputError
from edge.outputs.register_map import REGISTER_COUNT, encode_registers
from edge.outputs.state import OutputState

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 8
"""A further client replaces the longest idle one, which a rebooted PLC may have left behind."""
MAX_PIPELINED_BYTES = 1200
"""This is 100 read requests. A client that sends more without waiting is disconnected."""
_REQUEST_BYTES = 12
_MAX_REQUESTS_PER_S = 200
"""The limit over all clients, which leaves the interpreter to acquisition."""
_READ_FUNCTION_CODES = (3, 4)
_ALL_UNITS = 0
_MAX_LOGGED_CLIENTS = 20
_STOP_POLL_INTERVAL_S = 0.2
_BIND_REMEDIES: dict[int | None, str] = {
    errno.EADDRINUSE: "Stop the program that uses the port, or change modbus.port.",
    errno.EACCES: "A port below 1024 needs privileges. Use the service, or change modbus.port.",
    errno.EPERM: "The service may bind only port 502, unless SocketBindAllow= adds another.",
}


def serve_modbus(
    settings: ModbusSettings, state: OutputState, stop_event: Event, on_ready: Callable[[], None]
) -> None:
    """Serve until `stop_event` is set. Raise `InputError` if the port cannot be opened."""
    # The library logs each malformed frame, with which a client could fill the journal.
    logging.getLogger("pymodbus").setLevel(logging.CRITICAL)

    async def serve_clients() -> None:
        server = _Server(settings, state)
        address = f"{settings.listen_address} port {settings.port}"
        try:
            # The library's `listen` would discard the cause of a failure.
            listener = await server.call_create()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else "the address is not assigned"
            remedy = _BIND_REMEDIES.get(error.errno, "Check modbus.address and the network.")
            raise InputError(f"Modbus cannot listen on {address}: {cause}. {remedy}") from None
        async with listener:
            log.info("Modbus TCP listens on %s", address)
            on_ready()
            while not stop_event.is_set():
                await asyncio.sleep(_STOP_POLL_INTERVAL_S)
            listener.close()
            listener.abort_clients()

    asyncio.run(serve_clients())


class _Server(ModbusTcpServer):
    """Encodes a new snapshot for each request, so that every response is consistent."""

    def __init__(self, settings: ModbusSettings, state: OutputState) -> None:
        async def refresh_registers(*arguments: Any) -> None:
            _, _, address, count, registers, _ = arguments
            values = encode_registers(state.take_snapshot(), settings.word_order, address, count)
            registers[address : address + count] = values

        block = SimData(0, count=REGISTER_COUNT, datatype=DataType.REGISTERS, readonly=True)
        device = SimDevice(_ALL_UNITS, simdata=[block], action=refresh_registers)
        super().__init__(device, address=(str(settings.listen_address), settings.port))
        self._allowed_networks = settings.allow
        self._logged_clients: set[str] = set()
        self._next_request_s = 0.0

    def callback_new_connection(self) -> ServerRequestHandler:
        return _Connection(self, None, None, None)

    def admit_client(self, address: str) -> bool:
        """Return whether the allow-list has `address`, and if so, free a connection for it."""
        if not any(ip_address(address) in network for network in self._allowed_networks):
            logged = self._logged_clients
            if address not in logged and len(logged) < _MAX_LOGGED_CLIENTS:
                logged.add(address)
                log.warning("refused the Modbus client %s, which is not in modbus.allow", address)
            return False
        connections = cast(list[_Connection], list(self.active_connections.values()))
        if len(connections) >= MAX_CONNECTIONS:
            min(connections, key=lambda connection: connection.last_request).abort()
        return True

    def reserve_requests(self, count: int) -> float:
        """Charge `count` requests to the rate limit, and return when their client may continue."""
        start_s = max(self._next_request_s, self.loop.time())
        self._next_request_s = start_s + count / _MAX_REQUESTS_PER_S
        return self._next_request_s


class _Connection(ServerRequestHandler):
    """One client's connection, with the limits that the library lacks."""

    server: _Server
    transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        peer = transport.get_extra_info("peername")
        if peer and self.server.admit_client(peer[0]):
            self.last_request = self.loop.time()
            super().connection_made(transport)
        else:
            cast(asyncio.Transport, transport).abort()

    def abort(self) -> None:
        """Close the connection, and discard the responses that the client has not read."""
        if self.transport:
            self.transport.abort()
            self.close()

    def pause_writing(self) -> None:
        # The client does not read its responses, which would otherwise accumulate in memory.
        self.abort()

    def data_received(self, data: bytes) -> None:
        if len(data) > MAX_PIPELINED_BYTES:
            self.abort()
        elif transport := self.transport:
            transport.pause_reading()
            resume_s = self.server.reserve_requests(max(len(data) // _REQUEST_BYTES, 1))
            self.loop.call_at(resume_s, transport.resume_reading)
            super().data_received(data)

    async def handle_request(self, pdu: ModbusPdu, addr: tuple[Any, ...] | None = None) -> None:
        # The library would also serve coils, file records and diagnostics that change its state.
        if pdu.function_code in _READ_FUNCTION_CODES:
            await super().handle_request(pdu, addr)
        else:
            self.server_send(pdu.respondExp(ExcCodes.ILLEGAL_FUNCTION), addr)
