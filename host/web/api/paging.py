"""Keyset pagination: an item is neither skipped nor repeated when others come and go."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from itertools import islice
from urllib.parse import urlencode

from flask import abort, request
from pydantic import TypeAdapter
from pydantic_core import to_json


def parse_cursor[Key](cursor: str | None, adapter: TypeAdapter[Key]) -> Key | None:
    """Return the key in the parameter `after`, or abort the request with status 400."""
    try:
        return None if cursor is None else adapter.validate_json(urlsafe_b64decode(cursor))
    except ValueError:
        abort(400, "The parameter `after` is not a position in this list. Use the URL in `next`.")


def select_page[Item, Key: tuple[object, ...]](
    items: Iterable[Item], get_key: Callable[[Item], Key], after: Key | None, limit: int
) -> tuple[list[Item], str | None]:
    """Return the first `limit` of the sorted `items` after a key, and the next page's URL."""
    remaining = (item for item in items if after is None or get_key(item) > after)
    return split_page(list(islice(remaining, limit + 1)), get_key, limit)


def split_page[Item](
    items: list[Item], get_key: Callable[[Item], object], limit: int
) -> tuple[list[Item], str | None]:
    """Return the first `limit` of the sorted `items`, and the next page's URL if there are more."""
    if len(items) <= limit:
        return items, None
    cursor = urlsafe_b64encode(to_json(get_key(items[limit - 1]))).decode()
    query = urlencode(request.args.to_dict() | {"after": cursor})
    return items[:limit], f"{request.script_root}{request.path}?{query}"
