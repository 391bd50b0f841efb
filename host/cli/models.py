"""The commands that create datasets, and train and evaluate models."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from edge.errors import InputError
from host.cli.dependencies import require_extra

if TYPE_CHECKING:
    from host.datasets.dataset import Dataset

commands = typer.Typer()

SeedOption = Annotated[
    int,
    Option("--seed", min=0, max=2**31, description="Random seed. Equal seeds give equal results."),
]
DataOption = Annotated[
    Path | None, Option("--data", description="Dataset directory. [default: simulated specimens]")
]
ClusterOption = Annotated[
    str | None,
    Option("--cluster", metavar="ADDRESS", description="Dask scheduler for the paper's fits."),
]
EpochsOption = Annotated[
    int | None,
    Option("--epochs", min=1, description="Training epochs of the paper's fits. [default: 60]"),
]


class Task(StrEnum):
    """The quantity that a model predicts."""

    AGING = "aging"
    SOURCE = "source"


class Search(StrEnum):
    """The models among which training selects."""

    QUICK = "quick"
    PAPER = "paper"


@commands.command("simulate")
def simulate_campaign(
    output_directory: Annotated[
        Path, Argument(metavar="out", description="A new or empty directory.")
    ],
    specimen_count: Annotated[
        int, Option("--specimens", min=1, max=999, description="Number of specimens.")
    ] = 9,
    pattern_count: Annotated[
        int | None,
        Option(
            "--patterns", min=2, max=1000, description="Patterns per specimen. [default: 46 to 78]"
        ),
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Write a simulated aging campaign as a dataset."""
    from host.datasets.writer import write_dataset
    from host.simulation.campaign import simulate_dataset

    dataset = simulate_dataset(specimen_count, seed, pattern_count)
    write_dataset(output_directory, dataset.rows, dataset.load_pattern, "simulated")
    contents = f"{len(dataset.rows)} simulated patterns of {specimen_count} specimens"
    print(f"Wrote {contents} to {output_directory}")


@commands.command("train")
def train_model(
    data_directory: DataOption = None,
    task: Annotated[Task, Option("--task", description="Aging score or source type.")] = Task.AGING,
    search: Annotated[
        Search,
        Option("--search", description="Compact CNNs, or the paper's networks (hours for aging)."),
    ] = Search.QUICK,
    output_path: Annotated[
        Path | None,
        Option(
            "--out", metavar="BUNDLE", description="[default: in the directory of `host deploy`]"
        ),
    ] = None,
    name: Annotated[
        str | None, Option("--name", description="Prefix of the model's name. [default: the task]")
    ] = None,
    insulation: Annotated[
        str | None,
        Option("--insulation", description="The specimens' insulation. Others get no score."),
    ] = None,
    sensor_type: Annotated[
        str | None,
        Option("--sensor-type", description="The campaign's sensor type. Others get no score."),
    ] = None,
    seed: SeedOption = 0,
    cluster: ClusterOption = None,
    epochs: EpochsOption = None,
) -> None:
    """Train, select and quantize a model, and write its bundle, card and report."""
    require_extra("host train", "training")
    from host.bundles import check_destination

    if task is Task.SOURCE and (insulation or sensor_type or cluster or epochs):
        raise InputError(
            "--insulation, --sensor-type, --cluster and --epochs apply only to --task aging."
        )
    if task is Task.SOURCE and search is Search.PAPER and data_directory is None:
        raise InputError("`--task source --search paper` requires a labelled dataset in --data.")
    if search is Search.QUICK and (cluster or epochs):
        raise InputError("--cluster and --epochs require `--search paper`.")
    if task is Task.AGING and search is Search.PAPER:
        require_extra("host train --search paper", "research")
    name = task.value if name is None else name
    check_destination(name, output_path)
    if task is Task.SOURCE:
        from host.research.sources.train import create_pnn_trainer
        from host.sources.train import publish_source, train_source

        create_trainer = create_pnn_trainer if search is Search.PAPER else None
        print(publish_source(train_source(data_directory, name, seed, create_trainer), output_path))
        return

    # Open the dataset before the slow imports, so that an invalid index fails immediately.
    dataset = _open_campaign(data_directory, seed)
    from host.aging.report import write_training_outputs
    from host.aging.train import resolve_metadata, train_compact

    metadata = resolve_metadata(dataset, name, insulation, sensor_type)
    if search is Search.QUICK:
        training = train_compact(dataset, metadata, seed)
    else:
        from host.research.aging.train import train_paper

        training = train_paper(dataset, metadata, seed, epochs, cluster)
    print(write_training_outputs(training, output_path))


@commands.command("evaluate")
def evaluate_model(
    bundle_path: Annotated[
        Path, Argument(metavar="bundle", description="A bundle from `host train`.")
    ],
    data_directory: Annotated[Path, Option("--data", description="Dataset directory.")],
    csv_path: Annotated[
        Path | None,
        Option("--predictions", metavar="OUT.csv", description="Write each row's scores here."),
    ] = None,
    as_json: Annotated[bool, Option("--json", description="Print the summary as JSON.")] = False,
) -> None:
    """Score a dataset with the appliance's inference code."""
    from edge.common.files import write_atomically
    from edge.formats.aging_bundle import AgingBundle
    from edge.formats.bundle_loader import load_bundle
    from host.datasets.index import open_dataset
    from host.datasets.metadata import INDEX_FILENAME

    bundle = load_bundle(bundle_path)
    dataset = open_dataset(data_directory)
    if csv_path and csv_path.exists():
        root = Path(dataset.name)
        inputs = [bundle_path, root / INDEX_FILENAME, *(root / row.file for row in dataset.rows)]
        if any(map(csv_path.samefile, inputs)):
            raise InputError(f"--predictions {csv_path} is an input file. Specify a new file.")
    if isinstance(bundle, AgingBundle):
        from host.aging.evaluate import evaluate_aging

        table, summary = evaluate_aging(bundle, dataset, as_json)
    else:
        from host.sources.evaluate import evaluate_sources

        table, summary = evaluate_sources(bundle, dataset, as_json)
    if csv_path:
        write_atomically(csv_path, table.encode())
    print(summary)


@commands.command("reproduce")
def reproduce_results(
    output_directory: Annotated[
        Path, Argument(metavar="out", description="Directory for the results.")
    ],
    task: Annotated[Task, Option("--task", description="The paper to reproduce.")] = Task.AGING,
    data_directory: DataOption = None,
    seed: SeedOption = 0,
    cluster: ClusterOption = None,
    epochs: EpochsOption = None,
) -> None:
    """Reproduce a paper's tables and figures. The aging task takes hours, and is resumable."""
    require_extra("host reproduce", "research")
    if task is Task.SOURCE and (data_directory or cluster or epochs):
        raise InputError("--data, --cluster and --epochs apply only to --task aging.")
    output_directory.mkdir(parents=True, exist_ok=True)
    if task is Task.SOURCE:
        from host.research.sources.comparison import compare_networks

        tables = compare_networks(seed)
        (output_directory / "source-tables.md").write_text(tables, encoding="utf-8")
    else:
        from host.research.aging.reproduce import reproduce_paper

        dataset = _open_campaign(data_directory, seed)
        tables = reproduce_paper(dataset, output_directory, seed, epochs, cluster)
    print(tables)


def _open_campaign(directory: Path | None, seed: int) -> Dataset:
    from edge.common.progress import log_message
    from host.datasets.index import open_dataset
    from host.simulation.campaign import simulate_dataset

    if directory is not None:
        return open_dataset(directory, required_columns=("time_s", "breakdown_s"))
    log_message("No --data was given. Using a simulated campaign of 9 specimens.")
    return simulate_dataset(seed=seed)
