"""The commands that analyze recordings and benchmark the board."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from edge.cli.options import AsJson, ConfigPath, Window, declare_option

commands = typer.Typer()


@commands.command("analyze")
def analyze_recordings(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            description="Samples, pulse lists or PRPD count matrices, "
            "as text or in an instrument's format.",
        ),
    ],
    sample_rate_hz: Annotated[
        float | None, declare_option("--sample-rate", "HZ", "For a file with no time column.")
    ] = None,
    supply_hz: Annotated[
        float | None,
        declare_option("--supply", "HZ", "A fixed supply frequency, with 0° at the first sample."),
    ] = None,
    signal: Annotated[
        str | None,
        declare_option("--signal", "COLUMN", "PD signal columns, by name or index, such as A,C."),
    ] = None,
    reference: Annotated[
        str | None, declare_option("--reference", "COLUMN", "The phase reference (supply voltage).")
    ] = None,
    columns: Annotated[
        str | None, declare_option("--columns", "A,B", "Headers, such as amplitude_V,phase_deg.")
    ] = None,
    dtype: Annotated[
        str | None, declare_option("--dtype", "TYPE", "A raw file's sample type, such as int16.")
    ] = None,
    skip_bytes: Annotated[
        int, declare_option("--skip-bytes", "N", "The length of a raw file's header.", min=0)
    ] = 0,
    layout: Annotated[
        str | None,
        declare_option("--layout", "WORDS", "A matrix's layout, such as segment-rows or unipolar."),
    ] = None,
    window_s: Window = None,
    live_s: Annotated[
        float | None, declare_option("--live-time", "S", "For a list or matrix that states none.")
    ] = None,
    floor: Annotated[
        float | None, declare_option("--floor", "LEVEL", "Noise threshold: ignore smaller pulses.")
    ] = None,
    full_scale: Annotated[
        float | None, declare_option("--full-scale", "LEVEL", "Full scale of the pattern and NQN.")
    ] = None,
    bundle_paths: Annotated[
        list[Path] | None, declare_option("--model", "BUNDLE", "An aging or source model, or both.")
    ] = None,
    as_json: AsJson = False,
    pulses_path: Annotated[
        Path | None, declare_option("--pulses", "OUT.csv", "Write the pulse list.")
    ] = None,
    plot_path: Annotated[
        Path | None, declare_option("--plot", "OUT.png", "Plot the PRPD patterns.")
    ] = None,
) -> None:
    """Analyze recordings, and print one reading for each window and channel."""
    from edge.acquisition.files.options import FileOptions
    from edge.config.meter import MeterSettings
    from edge.config.validation import validate_settings
    from edge.reporting.analyze import analyze_files

    overrides: dict[str, float] = {}
    for option, key, value in (
        ("--window", "window_s", window_s),
        ("--supply", "supply_hz", supply_hz),
    ):
        if value is not None:
            # Each is validated alone, so that an error names the option as it was typed.
            validate_settings(MeterSettings, {key: value}, option)
            overrides[key] = value
    analyze_files(
        paths,
        FileOptions(
            sample_rate_hz=sample_rate_hz,
            signal=signal,
            reference=reference,
            columns=columns,
            dtype=dtype,
            skip_bytes=skip_bytes,
            layout=layout,
            live_s=live_s,
            floor=floor,
            full_scale=full_scale,
        ),
        MeterSettings.model_validate(overrides),
        bundle_paths=bundle_paths or [],
        as_json=as_json,
        pulses_path=pulses_path,
        plot_path=plot_path,
    )


@commands.command("bench")
def run_benchmark(
    config_path: ConfigPath = None,
    sample_bits: Annotated[
        Literal[8, 16] | None,
        declare_option("--bits", "8|16", "The sample width. Default: the last scope's, or 8."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", description="Print the results as JSON.")
    ] = False,
) -> None:
    """Measure the sample rate that this board sustains on the configured channels."""
    from edge.config.appliance import load_config
    from edge.reporting.benchmark import benchmark_board, format_benchmark

    result = benchmark_board(load_config(config_path), sample_bits)
    print(result.model_dump_json() if as_json else format_benchmark(result))
