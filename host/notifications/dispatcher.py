"""Deliver the outbox, with a thread and a lease for each destination that has a message."""

import logging
import secrets
from dataclasses import dataclass, field

from edge.common.threads import Worker
from edge.errors import InputError
from host.notifications.encryption import decrypt_url, describe_missing_key
from host.notifications.flood_control import FLOOD_WINDOW_MS, Batch, select_batch
from host.notifications.messages import Outcome, format_message, format_summary
from host.notifications.notification import Notification
from host.store import destinations, outbox
from host.store.database import Store
from host.store.destinations import OUTBOX_LOCK, Destination

logger = logging.getLogger(__name__)

LEASE_DURATION_MS = 15_000
"""After a collector is killed during a delivery, another one repeats it after this time."""
_RENEWAL_INTERVAL_MS = 2000
SEND_TIMEOUT_MS = 180_000
"""Bounds a delivery to a service that responds too slowly to trigger a socket timeout."""
_MIN_BACKOFF_MS = 1000
_MAX_BACKOFF_MS = 60_000
_MAX_FAILURES_WITH_IMAGE = 3
"""After this many, each attempt falls back to text, in case the service rejects the image."""
_TIMEOUT_OUTCOME = Outcome(False, "the service did not respond in time.")


@dataclass
class _Delivery:
    destination: Destination
    batch: Batch
    lease_id: str
    start_ms: int
    renewed_ms: int
    outcome: Outcome = _TIMEOUT_OUTCOME
    """The worker replaces it when it ends."""
    worker: Worker = field(init=False)


class Dispatcher:
    """Sends what any collector has queued. Its state survives a reconnection to the store."""

    def __init__(self, store_url: str, web_url: str | None = None) -> None:
        self._store_url, self._web_url = store_url, web_url
        self._deliveries: dict[str, _Delivery] = {}
        self._urls: dict[str, str] = {}
        self._undecryptable_urls: set[str] = set()

    @property
    def is_sending(self) -> bool:
        return bool(self._deliveries)

    def run_round(self, store: Store, now_ms: int) -> None:
        """Record the deliveries that have ended, and start those that are due. It never waits."""
        self.update_deliveries(store, now_ms)
        pending_counts = outbox.count_pending(store)
        for destination in destinations.list_destinations(store):
            url, name = self._get_url(destination), destination.name
            if url and name in pending_counts and name not in self._deliveries:
                self._start_delivery(store, destination, url, now_ms)

    def update_deliveries(self, store: Store, now_ms: int) -> None:
        """Record the outcome of each delivery that has ended, and renew the other leases."""
        for name, delivery in list(self._deliveries.items()):
            if not delivery.worker.is_alive() or now_ms - delivery.start_ms > SEND_TIMEOUT_MS:
                _record_outcome(store, delivery, now_ms)
                del self._deliveries[name]
            elif abs(now_ms - delivery.renewed_ms) >= _RENEWAL_INTERVAL_MS:
                expiry_ms, delivery.renewed_ms = now_ms + LEASE_DURATION_MS, now_ms
                destinations.acquire_lease(store, name, delivery.lease_id, now_ms, expiry_ms)

    def _get_url(self, destination: Destination) -> str | None:
        """Return the URL, or None if the destination is left to a collector that has its key."""
        encrypted_url = destination.encrypted_url
        if url := self._urls.get(encrypted_url) or decrypt_url(encrypted_url):
            self._urls[encrypted_url] = url
        elif encrypted_url not in self._undecryptable_urls:
            self._undecryptable_urls.add(encrypted_url)
            logger.warning("cannot notify %s: %s", destination.name, describe_missing_key())
        return url

    def _start_delivery(
        self, store: Store, destination: Destination, url: str, now_ms: int
    ) -> None:
        name, lease_id = destination.name, secrets.token_hex(8)
        if not destination.is_available(now_ms) or not _load_batch(store, name, now_ms):
            return
        if not destinations.acquire_lease(
            store, name, lease_id, now_ms, now_ms + LEASE_DURATION_MS
        ):
            return
        # Another collector can have sent the batch before the lease was acquired.
        if (batch := _load_batch(store, name, now_ms)) is None:
            destinations.release_lease(store, name, lease_id)
            return
        delivery = self._deliveries[name] = _Delivery(destination, batch, lease_id, now_ms, now_ms)
        delivery.worker = Worker(f"notify {name}", lambda: self._run_delivery(delivery, url))

    def _run_delivery(self, delivery: _Delivery, url: str) -> None:
        try:
            outcome = self._send_batch(delivery.destination, delivery.batch, url)
        except InputError as error:
            outcome = Outcome(False, str(error))
        except ModuleNotFoundError as error:
            outcome = Outcome(False, describe_missing_module(error))
        except Exception as error:
            # Its message may quote the URL.
            outcome = Outcome(False, f"the delivery raised {type(error).__name__}.")
        delivery.outcome = outcome

    def _send_batch(self, destination: Destination, batch: Batch, url: str) -> Outcome:
        from host.notifications.transport import create_service, send_message

        web_url = destination.link_url or self._web_url or destination.web_url
        items = [Notification.model_validate_json(entry.json) for entry in batch.entries]
        first_entry, image_png = batch.entries[0], None
        if len(items) > 1:
            message = format_summary(items, destination, web_url)
        else:
            has_ended = first_entry.end_ms is not None
            message = format_message(items[0], destination, web_url, has_ended=has_ended)
        if (alarm := items[0].alarm) and create_service(url).attachment_support:
            try:
                from host.notifications.images import render_alarm_png

                image_png = render_alarm_png(self._store_url, alarm, first_entry.due_ms)
            except Exception as error:
                logger.warning("an alarm is sent without its PRPD pattern: %r", error)
        outcome = send_message(url, message._replace(image_png=image_png))
        is_image_suspect = image_png and destination.failure_count >= _MAX_FAILURES_WITH_IMAGE
        if is_image_suspect and not outcome.is_delivered:
            return send_message(url, message)
        return outcome


def describe_missing_module(error: ModuleNotFoundError) -> str:
    return f"notifications need {error.name}. In pdwatch's directory, run pip install '.[notify]'."


def _load_batch(store: Store, name: str, now_ms: int) -> Batch | None:
    sent = outbox.list_sent_messages(store, name, now_ms - FLOOD_WINDOW_MS)
    return select_batch(outbox.list_pending(store, name), sent, now_ms)


def _record_outcome(store: Store, delivery: _Delivery, now_ms: int) -> None:
    destination, batch, (is_delivered, error) = (
        delivery.destination,
        delivery.batch,
        delivery.outcome,
    )
    name, available_ms = destination.name, 0
    with store.transaction(lock=OUTBOX_LOCK):
        if is_delivered:
            keys = (entry.key for entry in batch.entries)
            outbox.update_entries(store, name, keys, sent_ms=now_ms, message_id=batch.message_id)
        else:
            backoff_ms = _MIN_BACKOFF_MS * 2**destination.failure_count
            available_ms = now_ms + min(backoff_ms, _MAX_BACKOFF_MS)
        destinations.record_attempt(store, name, error, now_ms if is_delivered else None)
        destinations.release_lease(store, name, delivery.lease_id, available_ms)
    if error and error != destination.last_error:
        remark = "" if is_delivered else ", and will be retried"
        logger.warning("the notification to %s has failed%s: %s", name, remark, error)
    elif not error and destination.last_error:
        logger.info("notifications to %s are delivered again.", name)
