"""The command line: parsing and printing only. Each command imports its work when it runs."""

import io
import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import vstore
from vstore.commands import flags
from vstore.commands.printing import print_json, show
from vstore.errors import BuildError, UsageError, VstoreError, counted, log, printable
from vstore.storage.location import Location

app = typer.Typer(
    help="Train on NetCDF, GRIB and radar archives in place.",
    epilog="A bucket that fails is tried again for VSTORE_RETRY_SECONDS (120). A connection counts "
    "as failed after VSTORE_TIMEOUT_SECONDS (20) of silence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    KERCHUNK = "kerchunk"
    KERCHUNK_PARQUET = "kerchunk-parquet"
    ZARR = "zarr"
    ZARR2 = "zarr2"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"vstore {vstore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="A new or empty folder.")] = Path(
        "vstore-demo"
    ),
) -> None:
    """Write a small archive, build it, serve windows and plot one."""
    from vstore.commands.demo import run_demo

    for text in run_demo(folder):
        print(printable(*text.split("\n")), flush=True)


@app.command()
def build(
    source: Annotated[
        str | None,
        Argument(
            metavar="SOURCE",
            help="A folder, glob, file or URL (a bucket's, or http): NetCDF, GRIB, GeoTIFF, "
            "RADOLAN, ODIM or KNMI files, also in a plain tar; Zarr; or Kerchunk references.",
        ),
    ] = None,
    store: Annotated[str | None, Argument(metavar="STORE", help=flags.STORE_HELP)] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML file of options; flags win over it.")
    ] = None,
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Only files that match; may be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="No files that match; may be repeated.")
    ] = None,
    variables: flags.Variables = None,
    group: Annotated[
        str | None, Option(metavar="PATH", help="Only this group, as the store's root.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds time.")
    ] = None,
    time_units: Annotated[
        str | None, Option(metavar="UNITS", help="Its CF units, where they are missing or wrong.")
    ] = None,
    time_from_name: Annotated[
        str | None,
        Option(metavar="PATTERN", help="A strptime pattern in the names of one-step files."),
    ] = None,
    time_from_attr: Annotated[
        str | None, Option(metavar="NAME", help="The global attribute with a one-step file's time.")
    ] = None,
    on_overlap: Annotated[
        str | None,
        Option(metavar="error|first|last", help="Which file, in path order, owns a repeated step."),
    ] = None,
    misfits: Annotated[
        str | None,
        Option(
            metavar="auto|copy|segment", help="What to do with chunks that do not fit their array."
        ),
    ] = None,
    static: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Variables to take as fixed, despite their one time step."),
    ] = None,
    stack: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES", help="Also join files along these coordinates, such as a member's."
        ),
    ] = None,
    accumulated: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SINCE",
            help="Its fields are sums since run, step, or the last multiple of a duration: tp=24h.",
        ),
    ] = None,
    forecasts: Annotated[
        bool | None,
        Option(
            "--forecasts/--no-forecasts", help="Keep every lead: time is then the start of a run."
        ),
    ] = None,
    checksum: Annotated[
        bool | None,
        Option(
            "--checksum/--no-checksum",
            help="Download and hash a bucket's files, so that any copy can be recognised.",
        ),
    ] = None,
    prune: Annotated[
        bool | None, Option("--prune/--no-prune", help="Drop the steps of files that are gone.")
    ] = None,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    tag: Annotated[
        str | None, Option(metavar="NAME", help="Name the snapshot, which then never expires.")
    ] = None,
    dry_run: flags.DryRun = False,
    as_json: flags.AsJson = False,
) -> None:
    """Create the store, or bring it up to date."""
    keywords: dict[str, Any] = {name: value for name, value in locals().items() if value != []}
    del keywords["as_json"]
    report = vstore.build(**keywords)
    show(report, as_json)
    if report.problems:
        print(
            f"A build would be refused for {counted(len(report.problems), 'problem')}.",
            file=sys.stderr,
        )
        raise typer.Exit(1)


@app.command()
def info(
    store: flags.Store,
    ref: flags.Ref = "main",
    window: Annotated[
        str | None,
        Option(metavar="LENGTH", help="Show the overhead of reading 12h, say, or 12 steps."),
    ] = None,
    crop: Annotated[
        str | None,
        Option(metavar="SIZES", help="Show the overhead of a crop, such as y=256,x=256."),
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show variables, times, gaps, files, bytes and history."""
    from vstore.commands.info import info as describe

    length = int(window) if window and window.isdecimal() else window
    show(describe(store, ref, length, flags.parse_sizes(crop, "--crop")), as_json)


@app.command()
def verify(
    store: flags.Store,
    deep: Annotated[
        bool,
        Option("--deep", help="Also hash the files, and compare every value with a direct read."),
    ] = False,
    ref: flags.Ref = "main",
    source_root: Annotated[
        str | None, Option(metavar="PLACE", help="Check the files in this place instead.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Check that the source files are still the indexed ones."""
    from vstore.commands.verify import verify as check

    verdict = check(Location.parse(store), ref, source_root, deep)
    show(verdict, as_json)
    if not verdict.ok:
        raise typer.Exit(1)


@app.command()
def relocate(
    store: flags.Store,
    new_source: Annotated[
        str, Argument(metavar="NEW_SOURCE", help="The folder or URL that holds the files now.")
    ],
    as_json: flags.AsJson = False,
) -> None:
    """Check a moved archive, and point the store at it."""
    from vstore.commands.relocate import relocate as move

    show(move(Location.parse(store), new_source), as_json)


@app.command()
def expire(
    store: flags.Store,
    older_than: Annotated[
        str,
        Option(
            metavar="AGE",
            help="Drop snapshots that a newer one replaced longer ago than this. "
            "Keep it above the length of your longest job.",
        ),
    ] = "7d",
    dry_run: flags.DryRun = False,
    as_json: flags.AsJson = False,
) -> None:
    """Drop old snapshots and give their space back. Tags stay."""
    from vstore.commands.expire import expire as drop

    show(drop(Location.parse(store), older_than, dry_run=dry_run), as_json)


@app.command()
def stats(
    store: flags.Store,
    variables: flags.Variables = None,
    group: flags.Group = None,
    start: flags.Start = None,
    end: flags.End = None,
    weathergen: Annotated[
        Path | None, Option(metavar="FILE", help="Also write WeatherGenerator's JSON.")
    ] = None,
    refresh: Annotated[
        bool,
        Option(
            "--refresh",
            help="Read again what an older version summarised. Crops are then drawn faster.",
        ),
    ] = False,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show a period's statistics; compute and store those lacking."""
    from vstore.commands.stats import report_stats

    names, period = flags.parse_names(variables), (start, end)
    report = report_stats(store, names, group, period, weathergen, jobs, scheduler, refresh)
    show(report, as_json)


@app.command()
def plot(
    store: flags.Store,
    out: Annotated[
        Path | None,
        Option(
            "--out", "--output", "-o", metavar="FILE", help="By default window.png or coverage.png."
        ),
    ] = None,
    variable: Annotated[
        str | None,
        Option(
            metavar="NAME", help="A field, or a channel such as t_850. By default the first map."
        ),
    ] = None,
    start: flags.Start = None,
    end: flags.End = None,
    frames: Annotated[int, Option(min=1, max=24, metavar="N", help="The most maps to draw.")] = 6,
    coverage: Annotated[
        bool, Option("--coverage", help="Draw stored and missing steps instead.")
    ] = False,
    group: flags.Group = None,
    ref: flags.Ref = "main",
    as_json: flags.AsJson = False,
) -> None:
    """Draw a window as a row of maps, or the coverage over time."""
    from vstore.commands.plot import plot_coverage, plot_window
    from vstore.read.archive import Archive

    fields = Archive.open(store, ref, group)
    out = out or Path("coverage.png" if coverage else "window.png")
    if coverage:
        plot_coverage(fields, out)
    else:
        plot_window(fields, out, variable, start, end, frames)
    show({"out": str(out)}, as_json, out)


@app.command()
def export(
    store: flags.Store,
    out: Annotated[str, Argument(metavar="OUT", help="The file or folder to write.")],
    kind: Annotated[Format, Option("--format", help="References, or a real copy.")],
    chunks: Annotated[
        str | None, Option(metavar="SIZES", help="A copy's chunks, such as time=24,y=256,x=256.")
    ] = None,
    variables: flags.Variables = None,
    start: flags.Start = None,
    end: flags.End = None,
    region: Annotated[
        str | None, Option(metavar="RANGES", help="Index ranges, such as y=0:256,x=300:556.")
    ] = None,
    compress: Annotated[
        bool | None,
        Option("--compress/--no-compress", help="By default on for zarr, and off for zarr2."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    ref: flags.Ref = "main",
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write Kerchunk references, or a rechunked Zarr copy."""
    from vstore.export.copy import Choice
    from vstore.export.formats import export as write

    slices, sizes = flags.parse_ranges(region, "--region"), flags.parse_sizes(chunks, "--chunks")
    choice = Choice(tuple(flags.parse_names(variables)), start, end, slices, sizes)
    write(
        store,
        out,
        kind.value,
        choice,
        ref=ref,
        compress=compress,
        overwrite=overwrite,
        jobs=jobs,
        scheduler=scheduler,
    )
    show({"out": out, "format": kind.value}, as_json, f"Wrote {out}.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    messages, level = logging.StreamHandler(), log.level
    log.addHandler(messages)
    log.setLevel(logging.INFO)
    try:
        app(prog_name="vstore")
    except VstoreError as error:
        if "--json" in sys.argv:
            problems = error.problems if isinstance(error, BuildError) else []
            print_json({"error": str(error), "problems": problems})
        print(printable(error), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        log.removeHandler(messages)
        log.setLevel(level)
