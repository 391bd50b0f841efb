"""Commands that deploy models and rotate the signing key."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

_BROKER_HELP = "mqtts://host:port, or mqtt:// on loopback. [default: the last URL used]"
BrokerUrl = Annotated[str | None, typer.Option("--broker", metavar="URL", description=_BROKER_HELP)]
CanaryCount = Annotated[
    int, typer.Option("--canary", metavar="N", min=0, description="Update N appliances first.")
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="NAME", description="Select this appliance. May be repeated."),
]
Groups = Annotated[
    list[str] | None,
    typer.Option("--group", metavar="NAME", description="A group of appliances. May be repeated."),
]


@commands.command("deploy")
def deploy_bundle(
    bundle: Annotated[
        Path | None,
        typer.Argument(description="A bundle file. [default: the most recently trained]"),
    ] = None,
    url: BrokerUrl = None,
    devices: Devices = None,
    groups: Groups = None,
    canary_count: CanaryCount = 1,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            description="Deploy a model that is no better than a constant, or let a "
            "simulation-only model replace a measured one.",
        ),
    ] = False,
    rollback: Annotated[
        bool,
        typer.Option("--rollback", description="Revert the last deployment, or that of BUNDLE."),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", description="Only print the plan.")] = False,
) -> None:
    """Roll out a model, canaries first. If an appliance fails, halt and exit with status 1."""
    from host.rollout import commands as rollout

    request = rollout.DeployRequest(
        bundle, devices or [], groups or [], canary_count, force, rollback, dry_run
    )
    raise typer.Exit(rollout.deploy_bundle(request, url))


@commands.command("configure")
def configure_devices(
    assignments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE...]",
            description="Keys of edge.toml, such as alarms.qm_act=300. [default: show them]",
        ),
    ] = None,
    url: BrokerUrl = None,
    devices: Devices = None,
    groups: Groups = None,
    unset_keys: Annotated[
        list[str] | None,
        typer.Option("--unset", metavar="KEY", description="Use the default. May be repeated."),
    ] = None,
    rebaseline: Annotated[
        bool, typer.Option("--rebaseline", description="Learn a new baseline.")
    ] = False,
    rollback: Annotated[
        bool, typer.Option("--rollback", description="Undo the values of the last change.")
    ] = False,
    note: Annotated[
        str | None,
        typer.Option("--note", metavar="TEXT", description="A reason for the event log."),
    ] = None,
    canary_count: CanaryCount = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", description="Only print the diff.")] = False,
    skip_prompt: Annotated[bool, typer.Option("--yes", "-y", description="Do not prompt.")] = False,
) -> None:
    """Change limits, gates and acquisition settings, or re-baseline. A bad change reverts."""
    from host.rollout import configure

    request = configure.ConfigureRequest(
        assignments or [],
        unset_keys or [],
        devices or [],
        groups or [],
        rebaseline=rebaseline,
        rollback=rollback,
        note=note,
        canary_count=canary_count,
        dry_run=dry_run,
        skip_prompt=skip_prompt,
    )
    raise typer.Exit(configure.configure_devices(request, url))


@commands.command("rotate-key")
def rotate_key(url: BrokerUrl = None) -> None:
    """Replace the model signing key, and retire the old key on every appliance."""
    from host.rollout import commands as rollout

    rollout.rotate_key(url)
