"""API tokens, with which a program reads `/metrics` and the JSON API. Only hashes are stored."""

import hashlib
import re
import secrets
from datetime import UTC, datetime

from pydantic import TypeAdapter, ValidationError

from edge.common.files import write_atomically
from edge.config.appliance import get_host_directory
from edge.errors import InputError
from edge.formats.message_base import FrozenModel
from host.config import lock_host_directory

_FILE_NAME = "tokens.json"
TOKEN_PREFIX = "pdwatch_"
"""Distinguishes a token from the one that a reverse proxy may add to a request."""


class StoredToken(FrozenModel):
    """What the host retains of a token."""

    sha256: str
    """A token has 256 random bits, so it needs neither a salt nor a slow hash."""
    created: datetime


_TOKENS_ADAPTER = TypeAdapter(dict[str, StoredToken])


def read_tokens() -> dict[str, StoredToken]:
    """Return all tokens by name."""
    path = get_host_directory() / _FILE_NAME
    try:
        return _TOKENS_ADAPTER.validate_json(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValidationError:
        raise InputError(f"{path} is corrupt. Delete it, and add each token again.") from None


def create_token(name: str) -> str:
    """Store a new token as `name`, and return its secret text."""
    if not re.fullmatch(r"[\w.@-]{1,64}", name):
        raise InputError(f"token name {name!r} must be 1 to 64 letters, digits or any of . @ - _")
    token = TOKEN_PREFIX + secrets.token_urlsafe(32)
    with lock_host_directory():
        if name in (tokens := read_tokens()):
            raise InputError(f"token {name} already exists. Choose another name, or remove it.")
        tokens[name] = StoredToken(sha256=_hash_token(token), created=datetime.now(UTC))
        _write_tokens(tokens)
    return token


def remove_token(name: str) -> None:
    """Revoke the token `name`."""
    with lock_host_directory():
        if (tokens := read_tokens()).pop(name, None) is None:
            raise InputError(f"token {name} does not exist. Tokens: {', '.join(tokens) or 'none'}.")
        _write_tokens(tokens)


def is_valid_token(token: str) -> bool:
    """Return whether `token` is the text of a stored token."""
    return _hash_token(token) in {stored.sha256 for stored in read_tokens().values()}


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _write_tokens(tokens: dict[str, StoredToken]) -> None:
    content = _TOKENS_ADAPTER.dump_json(tokens, indent=1)
    write_atomically(get_host_directory() / _FILE_NAME, content, 0o600)
