"""Run the collector, the notifications and the web server in background threads."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from edge.common.threads import Worker
from edge.config.broker import BrokerSettings
from host.collector.collector import Collector
from host.collector.retention_worker import run_retention
from host.notifications.workers import run_dispatcher, run_watcher
from host.rollout.changes import queue_change
from host.store.database import open_store
from host.store.event_backfill import backfill_events
from host.web.server import ListenConfig, bind_server, create_server


class FleetService(NamedTuple):
    """The URL of the web UI, if it is served, and the service's threads."""

    url: str | None
    workers: list[Worker]

    def raise_if_failed(self) -> None:
        """Raise the exception that terminated a thread, if any."""
        for worker in self.workers:
            worker.raise_if_failed()


@contextmanager
def run_fleet_service(
    broker: BrokerSettings, store_url: str, listen: ListenConfig | None, *, shared: bool = False
) -> Iterator[FleetService]:
    """Run a `Collector` until the context exits, and the web UI unless `listen` is None."""
    collector = Collector(
        broker, store_url, shared=shared, queue_change=partial(queue_change, broker)
    )
    # Invalid web server settings are rejected before the store is created.
    server = listen and create_server(listen, store_url, lambda: collector.last_error, broker)
    with open_store(store_url) as store:
        backfill_events(store)
    url, workers = None, []
    with ExitStack() as cleanup:
        if listen and server:
            url = bind_server(server, listen)
            cleanup.callback(server.stop)
            workers.append(Worker("web", server.serve))
        targets: dict[str, Callable[[], None]] = {
            "collector": collector.run,
            "retention": partial(run_retention, store_url, collector.stop_event),
            "watcher": partial(run_watcher, store_url, url, collector.stop_event),
            "dispatcher": partial(run_dispatcher, store_url, url, collector.stop_event),
        }
        for name, target in targets.items():
            workers.append(worker := Worker(name, target))
            cleanup.callback(worker.join)
        cleanup.callback(collector.stop_event.set)
        yield FleetService(url, workers)
