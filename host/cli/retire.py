"""`host retire`: remove an appliance from the overview and from deployments."""

from typing import Annotated

import typer

from host.cli.dependencies import require_extra
from host.cli.fleet import DatabaseUrl

commands = typer.Typer()


@commands.command("retire")
def retire_appliance(
    device: str,
    undo: Annotated[bool, typer.Option("--undo", description="End the retirement.")] = False,
    database: DatabaseUrl = None,
) -> None:
    """Remove an appliance from the overview and from deployments. Its data stays."""
    require_extra("host retire", "fleet")
    from contextlib import closing

    from edge.common.progress import log_message
    from edge.errors import BrokerError
    from edge.formats.messages import build_topic
    from edge.uplink.connection import BrokerConnection
    from host import config
    from host.fleet.loader import load_motor
    from host.rollout.changes import get_person
    from host.rollout.publisher import RetainedPublisher
    from host.store import devices, retirements
    from host.store.database import get_time_ms, open_store

    with open_store(config.resolve_database_url(database)) as store:
        if undo:
            is_changed = retirements.reactivate_device(store, device, get_person())
            print(f"{device} is {'no longer' if is_changed else 'not'} retired.")
            payload = devices.find_last_will(store, device) if is_changed else None
        else:
            is_changed = retirements.retire_device(store, device, get_person())
            print(f"{device} is {'' if is_changed else 'already '}retired. Its data stays.")
            payload, motor = "", load_motor(store, get_time_ms(), device)
            if motor and motor.online:
                print("It is still online, and returns as soon as it reports again.")
            if motor and (alarms := motor.unacknowledged_alarms):
                print(f"{motor.name} stays in the overview until these are acknowledged there:")
                for alarm in alarms:
                    print(f"  {alarm.severity}, channel {alarm.channel}: {alarm.message}")
    # Deployments find appliances by their retained status.
    if payload is not None and (broker := config.read_host_config().broker):
        try:
            with closing(RetainedPublisher(broker, BrokerConnection(broker))) as publisher:
                publisher.publish_messages({build_topic(device, "status"): payload})
        except BrokerError as error:
            log_message(f"{error} Deployments follow once `host fleet` reaches the broker.")
