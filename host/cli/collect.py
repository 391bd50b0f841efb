"""`host collect`: annotate what the appliances recorded, and export it as a dataset."""

from pathlib import Path
from typing import Annotated

import typer

from edge.errors import InputError
from host.cli.fleet import DatabaseUrl
from host.cli.models import Task
from host.cli.store_connection import open_fleet_store

commands = typer.Typer(
    description="Annotate campaigns and confirmed sources, and export a dataset.",
    no_args_is_help=True,
)

Specimen = Annotated[
    str, typer.Argument(description="Your name for the lab specimen or the winding.")
]
Device = Annotated[
    str, typer.Option(metavar="NAME", description="The appliance that monitored it.")
]
Channel = Annotated[
    str | None, typer.Option(metavar="A", description="Required if there are several.")
]
_TIME_HELP = "Such as 2027-01-31T14:00Z."
Time = Annotated[
    str | None, typer.Option(metavar="TIME", description=f"{_TIME_HELP} [default: now]")
]


@commands.command("start")
def record_start(
    specimen: Specimen,
    device: Device,
    channel: Channel = None,
    at: Time = None,
    database: DatabaseUrl = None,
) -> None:
    """Start a campaign at a specimen's first discharge."""
    from host.annotations.intervals import format_annotation, parse_time, start_campaign

    with open_fleet_store(database) as store:
        campaign = start_campaign(store, specimen, device, channel, parse_time(at, "--at"))
    print(f"Recorded {format_annotation(campaign)}")


@commands.command("breakdown")
def record_breakdown(specimen: Specimen, at: Time = None, database: DatabaseUrl = None) -> None:
    """End a campaign at breakdown. Repeat the command to correct the time."""
    _record_end(specimen, at, database, broke_down=True)


@commands.command("stop")
def record_stop(specimen: Specimen, at: Time = None, database: DatabaseUrl = None) -> None:
    """End a campaign whose specimen has not broken down."""
    _record_end(specimen, at, database, broke_down=False)


def _record_end(specimen: str, at: str | None, database: str | None, *, broke_down: bool) -> None:
    from host.annotations.intervals import end_campaign, format_annotation, parse_time

    with open_fleet_store(database) as store:
        campaign = end_campaign(store, specimen, parse_time(at, "--at"), broke_down=broke_down)
    print(f"Recorded {format_annotation(campaign)}")


@commands.command("label")
def record_label(
    source: Annotated[str, typer.Argument(description="The source that an inspection confirmed.")],
    device: Device,
    start: Annotated[str, typer.Option("--from", metavar="TIME", description=_TIME_HELP)],
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", description="[default: now]")
    ] = None,
    channel: Channel = None,
    database: DatabaseUrl = None,
) -> None:
    """Label an interval of readings with its discharge source, such as slot."""
    from host.annotations.intervals import add_label, format_annotation, parse_time

    start_ms, end_ms = parse_time(start, "--from"), parse_time(end, "--to")
    with open_fleet_store(database) as store:
        label = add_label(store, source, device, channel, start_ms, end_ms)
    print(f"Recorded {format_annotation(label)}")


@commands.command("list")
def list_annotations(database: DatabaseUrl = None) -> None:
    """List all campaigns and labels."""
    from host.annotations.intervals import format_annotation
    from host.store.annotations import list_campaigns, list_labels

    with open_fleet_store(database) as store:
        lines = [format_annotation(campaign) for campaign in list_campaigns(store)]
        lines += map(format_annotation, list_labels(store))
    print("\n".join(lines) or "No annotations. Add one with `host collect start` or `label`.")


@commands.command("forget")
def remove_annotations(
    name: Annotated[str, typer.Argument(description="A specimen, or with --device a source.")],
    device: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    database: DatabaseUrl = None,
) -> None:
    """Remove a campaign, or the labels of a source. The readings are retained."""
    from host.store.annotations import delete_annotations

    with open_fleet_store(database) as store:
        if not (count := delete_annotations(store, name, device)):
            raise InputError(f"no annotation is named {name}. A label also requires its --device.")
    print(f"Removed {count} {'annotation' if count == 1 else 'annotations'}.")


@commands.command("import")
def import_readings(
    directory: Annotated[
        Path, typer.Argument(description="An appliance's history directory, or a copy.")
    ],
    database: DatabaseUrl = None,
) -> None:
    """Import the history of an appliance that has no broker."""
    from host.collector.history_import import import_history

    with open_fleet_store(database) as store:
        device, count = import_history(store, directory)
    print(f"Imported {count:,} new readings of {device}.")


@commands.command("write")
def write_dataset(
    output_directory: Annotated[Path, typer.Argument(description="A new or empty directory.")],
    task: Annotated[
        Task, typer.Option(description="Export campaigns, or source labels.")
    ] = Task.AGING,
    patterns: Annotated[
        int, typer.Option(min=2, max=10_000, description="Maximum PRPD patterns per annotation.")
    ] = 100,
    database: DatabaseUrl = None,
) -> None:
    """Export the annotated intervals as a dataset for `host train`."""
    from host.annotations.export import export_dataset
    from host.store.annotations import list_campaigns, list_labels

    with open_fleet_store(database) as store:
        annotations = list_campaigns(store) if task is Task.AGING else list_labels(store)
        if not annotations:
            command = "start" if task is Task.AGING else "label"
            raise InputError(f"--task {task} has no annotations. Run `host collect {command}`.")
        rows = export_dataset(store, annotations, output_directory, patterns)
    specimen_count = len({row.specimen for row in rows})
    print(f"Wrote {len(rows)} patterns of {specimen_count} specimens. Train on them with:")
    print(f"  host train --task {task} --data {output_directory}")
