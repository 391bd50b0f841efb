"""Open the fleet store for a command."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from host.store.database import Store


def open_fleet_store(database: str | None) -> Store:
    """Open the store that `--database` names, or else that of `host fleet`."""
    from host.config import resolve_database_url
    from host.store.database import open_store

    return open_store(resolve_database_url(database))
