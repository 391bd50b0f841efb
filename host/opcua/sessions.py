"""Client sessions: who may connect, and which services they may use."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncua import ua
from asyncua.common.utils import ServiceError
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.crypto.uacrypto import x509_from_der
from asyncua.crypto.validator import CertificateValidator
from asyncua.server.internal_server import InternalServer, SockName
from asyncua.server.internal_session import InternalSession
from cryptography import x509

from edge.errors import InputError
from host.opcua import trust
from host.opcua.subscriptions import Event, MonitoredItems
from host.web.users import authenticate_user, read_users

logger = logging.getLogger(__name__)

_MAX_SESSION_COUNT = 100
_MAX_SUBSCRIPTION_COUNT = 200
_MAX_UNACKNOWLEDGED_MESSAGE_COUNT = 100
_MIN_PUBLISHING_INTERVAL_MS = 100.0
"""asyncua accepts any interval, and a very short one would occupy the event loop."""

type MethodHandler = Callable[[ClientSession, ua.CallMethodRequest], Awaitable[None]]
"""Executes a method without output arguments, or raises `ua.UaStatusCodeError`."""


@dataclass
class _Login(User):
    password_hash: str | None = None
    """The hash at login. A change of password thus invalidates the session."""


class _UserManager:
    """Checks passwords against the web UI's accounts. No client gets asyncua's admin role."""

    async def get_user(
        self,
        iserver: InternalServer,
        username: str | None = None,
        password: str | None = None,
        certificate: Any = None,
    ) -> User | None:
        if username is None:
            return _Login(UserRole.User)
        if account := await asyncio.to_thread(authenticate_user, username, password or ""):
            return _Login(UserRole.User, username, account.password_hash)
        logger.warning("Rejected the OPC UA login of %.64r: wrong name or password.", username)
        return None


class ClientSession(InternalSession):
    """A session that requires a trusted certificate, and that cannot write."""

    iserver: SessionServer
    certificate: x509.Certificate | None = None
    """The trusted certificate of the secure channel. It is None on an unencrypted one."""

    async def create_session(
        self, parameters: ua.CreateSessionParameters, sockname: SockName | None = None
    ) -> ua.CreateSessionResult:
        try:
            await self._verify_certificate(parameters.ClientDescription)
            result = await super().create_session(parameters, sockname)
        except BaseException:
            # asyncua has registered the session already.
            await self.close_session()
            raise
        # asyncua starts the timeout only on activation.
        self._start_timeout_watchdog()
        return result

    async def _verify_certificate(self, client: ua.ApplicationDescription) -> None:
        channel = self.channel_security
        if channel and channel.mode == ua.MessageSecurityMode.None_:
            # asyncua permits this mode only if an endpoint offers it.
            return
        if not (certificate := x509_from_der(channel.certificate if channel else None)):
            raise ServiceError(ua.StatusCodes.BadCertificateInvalid)
        description = trust.describe_certificate(certificate)
        if certificate not in trust.read_trusted():
            if certificate not in trust.read_rejected():
                hint = f"To admit it, run `host opcua trust {trust.get_thumbprint(certificate)}`"
                logger.warning("Rejected the untrusted client %s. %s", description, hint)
                # A service may have a read-only configuration.
                with suppress(OSError):
                    trust.record_rejection(certificate)
            raise ServiceError(ua.StatusCodes.BadSecurityChecksFailed)
        try:
            await CertificateValidator().validate(certificate, client)
        except ServiceError as error:
            logger.warning("Rejected the client %s: %s", description, ua.StatusCode(error.code).doc)
            raise
        self.certificate = certificate

    async def activate_session(
        self, parameters: ua.ActivateSessionParameters, *args: Any, **kwargs: Any
    ) -> ua.ActivateSessionResult:
        is_login = isinstance(parameters.UserIdentityToken, ua.UserNameIdentityToken)
        if is_login and not self.certificate:
            raise ServiceError(ua.StatusCodes.BadIdentityTokenRejected)
        return await super().activate_session(parameters, *args, **kwargs)

    def require_operator(self) -> str:
        """Return the user's name, or raise `BadUserAccessDenied` unless it is an operator now."""
        account = read_users().get(name := self.user.name or "")
        if not (account and account.role == "operator" and self.has_login(account.password_hash)):
            raise ua.UaStatusCodeError(ua.StatusCodes.BadUserAccessDenied)
        return name

    def has_login(self, password_hash: str) -> bool:
        """Return whether the user logged in with the password that has `password_hash`."""
        return isinstance(self.user, _Login) and self.user.password_hash == password_hash

    async def write(self, parameters: ua.WriteParameters) -> list[ua.StatusCode]:
        # Some of the standard nodes are writable.
        return [ua.StatusCode(ua.StatusCodes.BadNotWritable) for _ in parameters.NodesToWrite]

    async def call(self, parameters: list[ua.CallMethodRequest]) -> list[ua.CallMethodResult]:
        """Bypass asyncua's method service, which does not tell a handler who is calling."""
        results = []
        for request in parameters:
            results.append(result := ua.CallMethodResult())
            try:
                await self.iserver.method_handler(self, request)
            except ua.UaStatusCodeError as error:
                result.StatusCode = ua.StatusCode(error.code)
        return results

    async def create_subscription(
        self, parameters: ua.CreateSubscriptionParameters, *args: Any, **kwargs: Any
    ) -> ua.CreateSubscriptionResult:
        _limit_publishing_interval(parameters)
        result = await super().create_subscription(parameters, *args, **kwargs)
        subscription = self.subscription_service.subscriptions[result.SubscriptionId]
        subscription.monitored_item_srv = MonitoredItems(subscription, self.aspace)
        return result

    def modify_subscription(
        self, parameters: ua.ModifySubscriptionParameters
    ) -> ua.ModifySubscriptionResult:
        _limit_publishing_interval(parameters)
        return super().modify_subscription(parameters)

    def get_monitored_items(self, subscription_id: int) -> MonitoredItems:
        """Return the items of a subscription, or raise an error unless this session owns it."""
        subscription = self.subscription_service.subscriptions.get(subscription_id)
        if not subscription or not isinstance(subscription.monitored_item_srv, MonitoredItems):
            raise ua.UaStatusCodeError(ua.StatusCodes.BadSubscriptionIdInvalid)
        if subscription.session_id != self.session_id:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadUserAccessDenied)
        return subscription.monitored_item_srv


def _limit_publishing_interval(
    parameters: ua.CreateSubscriptionParameters | ua.ModifySubscriptionParameters,
) -> None:
    # This order of arguments also replaces NaN.
    requested_ms = parameters.RequestedPublishingInterval
    parameters.RequestedPublishingInterval = max(_MIN_PUBLISHING_INTERVAL_MS, requested_ms)


class SessionServer(InternalServer):
    """The server side of `ClientSession`."""

    method_handler: MethodHandler

    def __init__(self) -> None:
        super().__init__(_UserManager())
        self.allow_remote_admin = False
        self.supported_tokens = (ua.AnonymousIdentityToken, ua.UserNameIdentityToken)
        self.max_connections = _MAX_SESSION_COUNT
        self.max_subscriptions = _MAX_SUBSCRIPTION_COUNT
        self.max_unacked_messages_per_subscription = _MAX_UNACKNOWLEDGED_MESSAGE_COUNT

    def create_session(
        self, name: str, user: User | None = None, external: bool = False
    ) -> InternalSession:
        if len(self._external_sessions) >= _MAX_SESSION_COUNT:
            raise ServiceError(ua.StatusCodes.BadTooManySessions)
        return ClientSession(self, self.aspace, self.subscription_service, name, external=external)

    def register_server(self, *_: Any, **__: Any) -> None:
        """Refuse the discovery registration that asyncua accepts without a session."""
        raise ServiceError(ua.StatusCodes.BadServiceUnsupported)

    async def publish_event(self, event: Event) -> None:
        """Queue `event` in every subscription."""
        for subscription in list(self.subscription_service.subscriptions.values()):
            if isinstance(items := subscription.monitored_item_srv, MonitoredItems):
                await items.send_event(event)

    async def close_revoked_sessions(self) -> None:
        """Close each session whose certificate, user or password has been removed."""
        for session in list(self._iter_revoked_sessions()):
            logger.warning("Closed the OPC UA session of %s: access was revoked.", session.name)
            await session.close_session()

    def _iter_revoked_sessions(self) -> Iterator[ClientSession]:
        try:
            trusted = set(trust.read_trusted())
        except InputError, OSError:
            trusted = set()
        try:
            users = read_users()
        except InputError, OSError:
            users = {}
        for session in self._external_sessions.values():
            if isinstance(session, ClientSession) and session.certificate:
                account = users.get(session.user.name or "")
                has_login = account is not None and session.has_login(account.password_hash)
                if session.certificate not in trusted or (session.user.name and not has_login):
                    yield session
