"""Login sessions, roles and protection against cross-site requests."""

import re
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta
from threading import Lock
from urllib.parse import urlsplit

from flask import Flask, Response, abort, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from werkzeug.urls import iri_to_uri

from edge.common.time_units import DAY_S
from edge.config.broker import is_loopback
from host.credentials.tokens import TOKEN_PREFIX, is_valid_token
from host.web.users import User, authenticate_user, read_users

_SESSION_IDLE_TIMEOUT_S = 7 * DAY_S
_COOKIE_LIFETIME = timedelta(days=365)
"""The cookie is set only at login, so it must outlast a session that is in continuous use."""
_MAX_FORM_BYTES = 32_000
"""Fits the longest note, in which one character can take 12 bytes."""
_READ_METHODS = ("GET", "HEAD", "OPTIONS")
_PUBLIC_ENDPOINTS = ("login", "logout", "static")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


@dataclass
class _Session:
    user_name: str
    password_hash: str
    """The hash at login. A change of password thus invalidates the session."""
    used_at_s: float

    @property
    def is_expired(self) -> bool:
        return time.monotonic() - self.used_at_s > _SESSION_IDLE_TIMEOUT_S


class _Authenticator:
    """Sets `g.user` and `g.is_operator` for each request, from the current accounts.

    The cookie holds only the key of a session in this object, so that a logout can revoke it.
    """

    def __init__(self, *, require_login: bool) -> None:
        self._require_login = require_login
        self._sessions: dict[str, _Session] = {}
        self._lock = Lock()

    def authorize_request(self) -> ResponseReturnValue | None:
        """Require a user once one exists, and an operator for every method that can write."""
        authorization = request.authorization
        if authorization and (token := authorization.token or "").startswith(TOKEN_PREFIX):
            return _authorize_token(token)
        users = read_users()
        # Removing the last user must not open the web UI to everyone.
        self._require_login |= bool(users)
        if not self._require_login:
            _require_loopback_host()
            g.is_operator = True
            return None
        if identity := self._identify_user(users):
            g.user, g.is_operator = identity[0], identity[1].role == "operator"
        if request.endpoint in _PUBLIC_ENDPOINTS:
            return None
        if not identity:
            return _request_login()
        if request.method not in _READ_METHODS:
            require_operator()
        return None

    def log_in(self) -> ResponseReturnValue:
        target = request.args.get("next", "")
        # Anything but a path on this server could redirect to another site.
        target = target if re.fullmatch(r"/(?![/\\])[!-~]*", target) else url_for("show_overview")
        if not self._require_login:
            return redirect(target, 303)
        if request.method != "POST":
            return render_template("login.html", rejected_name=None)
        name = request.form["name"].strip()
        if not (user := authenticate_user(name, request.form["password"])):
            return render_template("login.html", rejected_name=name), 403
        self._revoke_session()
        session.update(key=secrets.token_urlsafe(32))
        session.permanent = True
        with self._lock:
            self._sessions[session["key"]] = _Session(name, user.password_hash, time.monotonic())
        return redirect(target, 303)

    def log_out(self) -> ResponseReturnValue:
        self._revoke_session()
        session.clear()
        return redirect(url_for("login"), 303)

    def _identify_user(self, users: dict[str, User]) -> tuple[str, User] | None:
        if (current := self._sessions.get(session.get("key", ""))) and not current.is_expired:
            user = users.get(current.user_name)
            if user and user.password_hash == current.password_hash:
                current.used_at_s = time.monotonic()
                return current.user_name, user
        if (basic := request.authorization) and basic.type == "basic":
            name = basic.username or ""
            if user := authenticate_user(name, basic.password or ""):
                return name, user
        return None

    def _revoke_session(self) -> None:
        """Delete the session of the request, and all expired ones."""
        with self._lock:
            self._sessions = {
                key: value
                for key, value in self._sessions.items()
                if key != session.get("key") and not value.is_expired
            }


def install_access_control(app: Flask, *, require_login: bool, use_tls: bool) -> None:
    """Make `app` reject cross-site requests, and require either a login or a loopback host."""
    # A new key at each start invalidates all sessions, and no secret is stored on disk.
    app.secret_key = secrets.token_bytes(32)
    app.config.update(
        MAX_CONTENT_LENGTH=_MAX_FORM_BYTES,
        PERMANENT_SESSION_LIFETIME=_COOKIE_LIFETIME,
        SESSION_REFRESH_EACH_REQUEST=False,
        SESSION_COOKIE_NAME="pdwatch",
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_COOKIE_SECURE=use_tls,
    )
    authenticator = _Authenticator(require_login=require_login)
    app.before_request(_reject_cross_site_request)
    app.before_request(authenticator.authorize_request)
    app.after_request(_add_security_headers)
    app.add_url_rule("/login", "login", authenticator.log_in, methods=["GET", "POST"])
    app.add_url_rule("/logout", "logout", authenticator.log_out, methods=["POST"])


def require_operator() -> None:
    """Abort the request with status 403 if its user is a viewer."""
    if not g.is_operator:
        abort(403, f"This action requires the operator role, and {g.user} is a viewer.")


def is_api_request() -> bool:
    """Return whether the request is for a resource that programs read."""
    return request.path.startswith("/api/") or request.path == "/metrics"


def _authorize_token(token: str) -> ResponseReturnValue | None:
    """Let a valid API token read the API, and do nothing else."""
    if not is_valid_token(token):
        challenge = 'Bearer realm="pdwatch", error="invalid_token"'
        return {"error": "The token is wrong or revoked."}, 401, {"WWW-Authenticate": challenge}
    if request.method not in _READ_METHODS or not is_api_request():
        return {"error": "A token can only read /metrics and /api/."}, 403
    return None


def _reject_cross_site_request() -> ResponseReturnValue | None:
    """Reject every request from another origin, except navigation by a link."""
    headers = request.headers
    is_navigation = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    is_cross_site = headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
    origin_host = headers.get("Origin", f"://{request.host}").partition("://")[2]
    if (is_cross_site and not is_navigation) or origin_host != request.host:
        # The error page would display the other site's form as an unsaved note.
        return "Cross-site requests are not allowed.", 403
    return None


def _require_loopback_host() -> None:
    """Prevent DNS rebinding, in which another site's name resolves to this machine."""
    if not is_loopback(urlsplit(f"//{request.host}").hostname or ""):
        abort(403, "Without a login, the web UI is available only as localhost.")


def _request_login() -> ResponseReturnValue:
    """Redirect a browser to the login form. A script would take a redirect for success."""
    if is_api_request() or request.authorization:
        return {"error": "log in"}, 401, {"WWW-Authenticate": 'Basic realm="pdwatch"'}
    if request.method not in _READ_METHODS:
        abort(403, "You are not logged in, so nothing was changed.")
    url = urlsplit(request.url)
    target = iri_to_uri(url._replace(scheme="", netloc="").geturl())
    return redirect(url_for("login", next=None if target == "/" else target), 303)


def _add_security_headers(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
