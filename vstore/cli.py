"""The command line: parsing and printing only. Each command imports its work when it runs."""

import io
import json
import logging
import math
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

import vstore
from vstore.errors import BuildError, UsageError, VstoreError, counted, log, printable
from vstore.storage.location import Location

app = typer.Typer(
    help="Train on NetCDF, GRIB and radar archives in place.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Store = Annotated[
    str, Argument(metavar="STORE", help="A folder, or a URL such as s3://bucket/prefix.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only report what would happen.")]
Ref = Annotated[str, Option(help="A branch, tag or snapshot id.")]
Group = Annotated[str | None, Option(help="The group to read.")]
Start = Annotated[str | None, Option(help="The first time of the period.")]
End = Annotated[str | None, Option(help="The end of the period, which it excludes.")]
Variables = Annotated[list[str] | None, Option(help="Only these variables: a,b or repeated.")]
Jobs = Annotated[int | None, Option("--jobs", "-j", min=1, help="Local processes or threads.")]
Scheduler = Annotated[str | None, Option(help="The address of a Dask scheduler to run on.")]


class Format(StrEnum):
    KERCHUNK = "kerchunk"
    KERCHUNK_PARQUET = "kerchunk-parquet"
    ZARR = "zarr"
    ZARR2 = "zarr2"


def _for_json(value: Any) -> Any:
    """JSON has no NaN, and no way to spell bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {_for_json(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"[\ud800-\udfff]", lambda match: printable(match[0]), value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_json(result: object) -> None:
    print(json.dumps(_for_json(msgspec.to_builtins(result, enc_hook=str.__str__)), indent=2))


def _show(result: Any, as_json: bool, text: object = None) -> None:
    """Print a result: as JSON, as `text`, or as its own `lines()`."""
    if as_json:
        _print_json(result)
    else:
        print(printable(*result.lines()) if text is None else printable(text))


def _names(given: list[str] | None) -> list[str]:
    return [name.strip() for part in given or () for name in part.split(",") if name.strip()]


def _pairs(text: str | None, flag: str, value: str, example: str) -> dict[str, tuple[str, ...]]:
    pairs = {}
    for part in text.split(",") if text else ():
        match = re.fullmatch(rf"\s*([^=]+?)\s*=\s*{value}\s*", part)
        if not match:
            raise UsageError(f"Cannot read {part!r} in {flag}. Write it like {example}.")
        pairs[match[1]] = match.groups()[1:]
    return pairs


def _sizes(text: str | None, flag: str) -> dict[str, int]:
    pairs = _pairs(text, flag, r"([1-9]\d*)", "y=256,x=256, with sizes above zero")
    return {dim: int(size) for dim, (size,) in pairs.items()}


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
    """Write a small RADKLIM-like archive, build it, serve windows and plot one."""
    from vstore.commands.demo import run_demo

    for text in run_demo(folder):
        print(printable(*text.split("\n")), flush=True)


@app.command()
def build(
    source: Annotated[
        str | None,
        Argument(
            help="A folder, glob, file or URL: NetCDF, GRIB, RADOLAN, ODIM or KNMI files, "
            "also in a plain tar, or Kerchunk references."
        ),
    ] = None,
    store: Annotated[
        str | None, Argument(help="A folder, or a URL such as s3://bucket/prefix.")
    ] = None,
    config: Annotated[
        Path | None, Option(help="A YAML file of options; flags win over it.")
    ] = None,
    include: Annotated[
        list[str] | None, Option(help="Only files that match; may be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(help="No files that match; may be repeated.")
    ] = None,
    variables: Variables = None,
    group: Annotated[str | None, Option(help="Only this group, as the store's root.")] = None,
    time: Annotated[str | None, Option(help="The variable that holds time.")] = None,
    time_units: Annotated[
        str | None, Option(help="Its CF units, where they are missing or wrong.")
    ] = None,
    time_from_name: Annotated[
        str | None, Option(help="A strptime pattern in the names of one-step files.")
    ] = None,
    time_from_attr: Annotated[
        str | None, Option(help="The global attribute with a one-step file's time.")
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
        list[str] | None, Option(help="Variables to take as fixed, though they have one time step.")
    ] = None,
    stack: Annotated[
        list[str] | None, Option(help="Coordinates to join files along besides time: a,b.")
    ] = None,
    forecasts: Annotated[
        bool | None,
        Option("--forecasts/--no-forecasts", help="Lay forecast runs out by start and lead."),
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
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    tag: Annotated[str | None, Option(help="Give the resulting snapshot a name.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Create the store, or bring it up to date."""
    keywords: dict[str, Any] = {name: value for name, value in locals().items() if value != []}
    del keywords["as_json"]
    report = vstore.build(**keywords)
    _show(report, as_json)
    if report.problems:
        print(
            f"A build would be refused for {counted(len(report.problems), 'problem')}.",
            file=sys.stderr,
        )
        raise typer.Exit(1)


@app.command()
def info(
    store: Store,
    ref: Ref = "main",
    window: Annotated[
        str | None, Option(help="Show the overhead of reading this long, such as 12h or 12 steps.")
    ] = None,
    crop: Annotated[
        str | None, Option(help="Show the overhead of a crop, such as y=256,x=256.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show variables, time range, gaps, files, bytes and history."""
    from vstore.commands.info import info as describe

    length = int(window) if window and window.isdigit() else window
    found = describe(store, ref, length, _sizes(crop, "--crop"))
    _show(found, as_json)


@app.command()
def verify(
    store: Store,
    deep: Annotated[
        bool,
        Option("--deep", help="Also hash the files, and compare every value with a direct read."),
    ] = False,
    ref: Ref = "main",
    source_root: Annotated[
        str | None, Option(help="Check the files in this place instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that the source files are still the ones that were indexed."""
    from vstore.commands.verify import verify as check

    verdict = check(Location.parse(store), ref, source_root, deep)
    _show(verdict, as_json)
    if not verdict.ok:
        raise typer.Exit(1)


@app.command()
def relocate(
    store: Store,
    new_source: Annotated[
        str, Argument(metavar="NEW_SOURCE", help="The folder or URL that holds the files now.")
    ],
    as_json: AsJson = False,
) -> None:
    """Point the store at a moved archive, after checking that its files are the same."""
    from vstore.commands.relocate import relocate as move

    _show(move(Location.parse(store), new_source), as_json)


@app.command()
def expire(
    store: Store,
    older_than: Annotated[
        str,
        Option(
            metavar="AGE",
            help="Drop snapshots that a newer one replaced longer ago than this. "
            "Keep it above the length of your longest job.",
        ),
    ] = "7d",
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Drop old snapshots and give their space back. Tags stay."""
    from vstore.commands.expire import expire as drop

    _show(drop(Location.parse(store), older_than, dry_run=dry_run), as_json)


@app.command()
def stats(
    store: Store,
    variables: Variables = None,
    group: Group = None,
    start: Start = None,
    end: End = None,
    weathergen: Annotated[
        Path | None, Option(metavar="FILE", help="Also write WeatherGenerator's JSON.")
    ] = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Compute and store the statistics that are lacking, and show those of a period."""
    from vstore.commands.stats import report_stats

    report = report_stats(
        store, _names(variables), group, (start, end), weathergen, jobs, scheduler
    )
    _show(report, as_json)


@app.command()
def plot(
    store: Store,
    out: Annotated[
        Path | None,
        Option("--out", "--output", "-o", help="By default window.png or coverage.png."),
    ] = None,
    variable: Annotated[str | None, Option(help="By default the first 2-D field.")] = None,
    start: Start = None,
    end: End = None,
    frames: Annotated[int, Option(min=1, max=24, help="The most maps to draw.")] = 6,
    coverage: Annotated[
        bool, Option("--coverage", help="Draw stored and missing steps instead.")
    ] = False,
    group: Group = None,
    ref: Ref = "main",
    as_json: AsJson = False,
) -> None:
    """Draw a window as a row of maps, or the coverage over time."""
    from vstore.commands.plot import plot_coverage, plot_window
    from vstore.read.group import GroupReader

    fields = GroupReader.open(store, ref, group)
    out = out or Path("coverage.png" if coverage else "window.png")
    if coverage:
        plot_coverage(fields, out)
    else:
        plot_window(fields, out, variable, start, end, frames)
    _show({"out": str(out)}, as_json, out)


@app.command()
def export(
    store: Store,
    out: Annotated[str, Argument(metavar="OUT")],
    kind: Annotated[Format, Option("--format", help="References, or a real copy.")],
    chunks: Annotated[
        str | None, Option(help="A copy's chunks, such as time=24,y=256,x=256.")
    ] = None,
    variables: Variables = None,
    start: Start = None,
    end: End = None,
    region: Annotated[str | None, Option(help="Index ranges, such as y=0:256,x=300:556.")] = None,
    compress: Annotated[
        bool | None,
        Option("--compress/--no-compress", help="By default on for zarr, and off for zarr2."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    ref: Ref = "main",
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Write Kerchunk references, or a rechunked copy as Zarr 3 or Zarr 2."""
    from vstore.export.copy import Choice
    from vstore.export.formats import export as write

    ranges = _pairs(region, "--region", r"(-?\d+)?:(-?\d+)?", "y=0:256,x=300:556")
    slices = {dim: slice(*(end and int(end) for end in ends)) for dim, ends in ranges.items()}
    choice = Choice(tuple(_names(variables)), start, end, slices, _sizes(chunks, "--chunks"))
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
    _show({"out": out, "format": kind.value}, as_json, f"Wrote {out}.")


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
            _print_json({"error": str(error), "problems": problems})
        print(printable(error), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        log.removeHandler(messages)
        log.setLevel(level)
