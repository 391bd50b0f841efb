"""The OPC UA endpoint, with asyncua's permissive defaults replaced."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple

from asyncua import Server, ua
from asyncua.common.connection import TransportLimits
from asyncua.server.binary_server_asyncio import BinaryServer, OPCUAProtocol

from edge.errors import InputError
from host.opcua.identity import ServerIdentity
from host.opcua.sessions import SessionServer

_SECURE_POLICIES = [
    ua.SecurityPolicyType.Aes256Sha256RsaPss_SignAndEncrypt,
    ua.SecurityPolicyType.Aes128Sha256RsaOaep_SignAndEncrypt,
    ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt,
]
_MAX_CHUNK_BYTES = 65_535
_MIN_CHUNK_BYTES = 8192
_MAX_REQUEST_BYTES = 4_000_000
"""Fits a request for 10,000 nodes, which is the limit that the server advertises."""


def limit_library_logging() -> None:
    """Log only asyncua's unexpected exceptions. It would log each refused request as an error."""
    logging.getLogger("asyncua").setLevel(logging.CRITICAL)
    for module in ("uaprocessor", "internal_subscription"):
        logger = logging.getLogger(f"asyncua.server.{module}")
        logger.setLevel(logging.ERROR)
        logger.addFilter(lambda record: bool(record.exc_info))


class EndpointConfig(NamedTuple):
    """Where and how the server listens. Port 0 selects a free port."""

    address: str = "127.0.0.1"
    port: int = 0
    allow_unencrypted: bool = False

    @property
    def hostname(self) -> str:
        """The name in the server's URL and certificate."""
        return socket.gethostname() if self.address in ("0.0.0.0", "::") else self.address

    def format_url(self, port: int) -> str:
        """Return the endpoint's URL at `port`."""
        host = f"[{self.hostname}]" if ":" in self.hostname else self.hostname
        return f"opc.tcp://{host}:{port}"


class _BoundedProtocol(OPCUAProtocol):
    """Limits what a peer without a session can hold."""

    async def _activation_watchdog(self) -> None:
        """Repeat asyncua's check, or each vanished client would occupy a connection forever."""
        while self.transport and not self.transport.is_closing():
            await super()._activation_watchdog()

    def data_received(self, data: bytes) -> None:
        """Limit the buffer, in which asyncua collects a chunk of any declared size."""
        super().data_received(data)
        if len(self._buffer) > _MAX_CHUNK_BYTES and self.transport:
            self.transport.abort()


class _BoundedListener(BinaryServer):
    def _make_protocol(self) -> OPCUAProtocol:
        return _BoundedProtocol(
            self.iserver, self._policies, self.clients, self.closing_tasks, self.limits
        )


class FleetServer(Server):
    """A server that signs and encrypts, and whose sessions are `ClientSession` objects."""

    iserver: SessionServer

    def __init__(self, config: EndpointConfig, identity: ServerIdentity) -> None:
        super().__init__(SessionServer())
        self._config, self._application_uri = config, identity.application_uri
        self.name = self.manufacturer_name = "pdwatch"
        self.product_uri, self.application_type = "urn:pdwatch", ua.ApplicationType.Server
        self.iserver.certificate, self.iserver.private_key = identity.certificate, identity.key
        self.set_endpoint(config.format_url(config.port))
        unencrypted = [ua.SecurityPolicyType.NoSecurity] if config.allow_unencrypted else []
        self.set_security_policy([*_SECURE_POLICIES, *unencrypted])

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[str]:
        """Accept connections until the context exits, and yield the URL. Call `init` first.

        This replaces `start`, which cannot use another protocol class.
        """
        config, name = self._config, self.name
        now = datetime.now(UTC)
        await self.set_build_info(self.product_uri, name, name, version("pdwatch"), "", now)
        await self._setup_server_nodes()
        for endpoint in self.iserver.endpoints:
            if endpoint.SecurityMode == ua.MessageSecurityMode.None_:
                endpoint.UserIdentityTokens = [
                    policy
                    for policy in endpoint.UserIdentityTokens
                    if policy.TokenType == ua.UserTokenType.Anonymous
                ]
        chunk_count = _MAX_REQUEST_BYTES // _MIN_CHUNK_BYTES
        limits = TransportLimits(
            _MAX_CHUNK_BYTES, _MAX_CHUNK_BYTES, chunk_count, _MAX_REQUEST_BYTES
        )
        self.bserver = listener = _BoundedListener(
            self.iserver, config.address, config.port, limits
        )
        listener.set_policies(self._policies)
        await self.iserver.start()
        try:
            try:
                await listener.start()
            except OSError as error:
                raise InputError(
                    f"cannot listen on {config.address} port {config.port}: {error.strerror}. "
                    "Check --listen and --port."
                ) from None
            assert isinstance(listener._server, asyncio.Server)
            yield config.format_url(listener._server.sockets[0].getsockname()[1])
        finally:
            await self.stop()
