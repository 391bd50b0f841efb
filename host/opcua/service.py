"""Run the OPC UA server, and keep it equal to the fleet store."""

import asyncio
import gc
import logging
from collections.abc import Callable, Iterable

from edge.common.threads import Worker
from host.opcua.condition_table import ConditionTable
from host.opcua.conditions import derive_conditions
from host.opcua.identity import ServerIdentity
from host.opcua.methods import MethodDispatcher
from host.opcua.nodes import NAMESPACE_URI
from host.opcua.server import EndpointConfig, FleetServer
from host.opcua.snapshot import Snapshot, SnapshotPoller, arrange_assets
from host.opcua.variables import VariableTree

logger = logging.getLogger(__name__)

_TICK_INTERVAL_S = 0.1


async def serve_fleet(
    store_url: str,
    config: EndpointConfig,
    identity: ServerIdentity,
    ticks: Iterable[None],
    on_listening: Callable[[str], None],
) -> None:
    """Serve until `ticks`, which must not block, is exhausted. `on_listening` gets the URL."""
    poller, server = SnapshotPoller(store_url), FleetServer(config, identity)
    await server.init()
    await server.register_namespace(NAMESPACE_URI)
    tree, table = VariableTree(server.iserver.aspace), ConditionTable(server.iserver.publish_event)
    dispatcher = MethodDispatcher(table, store_url, poller.request_poll)
    server.iserver.method_handler = dispatcher.call_method

    async def apply_snapshot(snapshot: Snapshot) -> Snapshot:
        assets = arrange_assets(snapshot.rows)
        await table.update(derive_conditions(snapshot, assets))
        await tree.update(assets)
        await server.iserver.close_revoked_sessions()
        return snapshot

    # A client that reconnects must find its nodes, so they are built before listening.
    applied = await apply_snapshot(poller.get_snapshot())
    # Each full collection would otherwise scan every node.
    gc.freeze()
    worker = Worker("opcua-poller", poller.run)
    try:
        async with server.listen() as url:
            on_listening(url)
            logged_error = None
            for _ in ticks:
                worker.raise_if_failed()
                if (snapshot := poller.get_snapshot()) is not applied:
                    applied = await apply_snapshot(snapshot)
                if (error := applied.collector.error) != logged_error:
                    state = f"have bad quality: {error}" if error else "are current again."
                    logger.warning("The values %s", state)
                    logged_error = error
                await asyncio.sleep(_TICK_INTERVAL_S)
    finally:
        poller.stop()
