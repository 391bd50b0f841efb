"""The two threads that every collector runs for notifications."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from threading import Event

from edge.common.threads import Worker
from host.notifications.dispatcher import Dispatcher, describe_missing_module
from host.notifications.watcher import Watcher
from host.store.database import FleetStoreError, Store, get_time_ms
from host.store.destinations import list_destinations

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1
_RETRY_DELAY_S = 1.0
_SHUTDOWN_TIMEOUT_S = 5.0
"""A delivery in progress has this long to end, so that the next start does not repeat it."""


def run_watcher(store_url: str, web_url: str | None, stop_event: Event) -> None:
    """Queue notifications until `stop_event` is set."""

    def watch_store(store: Store) -> None:
        # The on-delays restart, because nothing is known about the time without a store.
        watcher = Watcher(store, web_url)
        while not stop_event.wait(_POLL_INTERVAL_S):
            watcher.run_round(get_time_ms())

    _run_with_retries(watch_store, store_url, stop_event)


def run_dispatcher(store_url: str, web_url: str | None, stop_event: Event) -> None:
    """Deliver notifications until `stop_event` is set."""
    dispatcher = Dispatcher(store_url, web_url)

    def dispatch_outbox(store: Store) -> None:
        is_preloaded = False
        while not stop_event.wait(_POLL_INTERVAL_S):
            if not is_preloaded and (is_preloaded := bool(list_destinations(store))):
                Worker("notify preload", _preload_modules)
            dispatcher.run_round(store, get_time_ms())
        deadline_s = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while dispatcher.is_sending and time.monotonic() < deadline_s:
            time.sleep(_POLL_INTERVAL_S)
            dispatcher.update_deliveries(store, get_time_ms())

    _run_with_retries(dispatch_outbox, store_url, stop_event)


def _preload_modules() -> None:
    """Load Apprise's plugins and Matplotlib, which would delay the first alarm by seconds."""
    try:
        from host.notifications.transport import load_plugins
    except ModuleNotFoundError as error:
        logger.warning(describe_missing_module(error))
    else:
        load_plugins()
        import_module("host.notifications.images")


def _run_with_retries(run: Callable[[Store], None], store_url: str, stop_event: Event) -> None:
    """Call `run` until `stop_event` is set. No failure of it may stop the collection."""
    last_error = None
    while not stop_event.is_set():
        try:
            # The collector reports a failure of the store.
            with suppress(FleetStoreError), Store(store_url) as store:
                run(store)
        except Exception as error:
            if last_error != (last_error := repr(error)):
                logger.exception("notifications have failed, and will be retried.")
        stop_event.wait(_RETRY_DELAY_S)
