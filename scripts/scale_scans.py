"""What a scan costs for each GRIB message, and a build for each variable of a file."""

import argparse
import itertools
import shutil
import statistics
import time
from pathlib import Path

import netCDF4
import scale_growth

from vstore.builder.options import Options
from vstore.builder.scan.job import ScanJob, scan
from vstore.schema.records import FileRecord
from vstore.storage.files import byte_source
from vstore.storage.location import Location

RUNS, MANY_RUNS, FIELDS, FEW_MEMBERS, FEW_LEADS = 40, 200, 30, 3, 5
VARIABLES, ROUNDS = (250, 1000), 3


def _scan_times(source: Path, label: str, files_a_run: int, messages: int) -> None:
    root, seconds = Location.parse(source), []
    for file in sorted(byte_source(root).list(), key=lambda file: file.path):
        started = time.process_time()
        record = scan(ScanJob(root, file, Options(forecasts=True)))
        seconds.append(time.process_time() - started)
        if not isinstance(record, FileRecord):
            raise SystemExit(f"{file.path} was not scanned: {record}")
    # The first run shows every product for the first time, and its first file does the imports.
    first, later = (
        1000 * statistics.mean(own) / messages
        for own in (seconds[1:files_a_run], seconds[files_a_run:])
    )
    print(f"GRIB scan, {label}: {first:.2f} ms a message in the first run, then {later:.2f} ms")


def _files_of_many_variables(folder: Path, runs: int) -> None:
    """A file for each run, member and lead, in which every message is another variable.

    Real messages vary in size. Here padding moves them to other places in every run.
    """
    for member, lead in itertools.product(range(FEW_MEMBERS), range(0, 6 * FEW_LEADS, 6)):
        messages = [
            scale_growth.message(lead, member, parameterCategory=n // 10, parameterNumber=n % 10)[0]
            for n in range(FIELDS)
        ]
        for run in range(runs):
            path = scale_growth.dated(messages, folder, run) / f"member{member}.f{lead:03}.grib2"
            path.write_bytes(bytes(run) + b"".join(messages))


def _grib(folder: Path) -> None:
    scale_growth.ensemble_files(folder / "leads", range(RUNS))
    leads, files_a_run = scale_growth.LEADS, FEW_MEMBERS * FEW_LEADS
    _scan_times(folder / "leads", f"files of {leads} leads", scale_growth.MEMBERS, leads)
    seconds = []
    for runs in (RUNS, MANY_RUNS):
        _files_of_many_variables(source := folder / f"runs-{runs}", runs)
        seconds.append(scale_growth.build(source, folder / f"store-{runs}", "--forecasts").seconds)
    _scan_times(folder / f"runs-{RUNS}", f"files of {FIELDS} variables", files_a_run, FIELDS)
    each = 1000 * (seconds[1] - seconds[0]) / ((MANY_RUNS - RUNS) * files_a_run * FIELDS)
    print(
        f"Builds of those: {seconds[0]:.1f} and {seconds[1]:.1f} s, {each:.2f} ms a further message"
    )


def _wide_file(source: Path, variables: int) -> None:
    source.mkdir()
    with netCDF4.Dataset(source / "wide.nc", "w") as file:
        for dim, size in {"time": 4, "y": 32, "x": 32}.items():
            file.createVariable(dim, "f8", (file.createDimension(dim, size),))[:] = range(size)
        file["time"].units = "hours since 2001-01-01"
        for number in range(variables):
            file.createVariable(f"v{number}", "f4", ("time", "y", "x"), "zlib")[:] = number


def scans(folder: Path, arguments: argparse.Namespace) -> None:
    _grib(folder / "grib")
    seconds: dict[int, list[float]] = {count: [] for count in VARIABLES}
    for count in VARIABLES:
        _wide_file(folder / str(count), count)
    for count in VARIABLES * ROUNDS:
        shutil.rmtree(folder / "store", ignore_errors=True)
        seconds[count].append(scale_growth.build(folder / str(count), folder / "store").seconds)
    few, many = (statistics.median(own) for own in seconds.values())
    counts = " and ".join(f"{count:,}" for count in VARIABLES)
    print(f"Build of a file of {counts} variables: {few:.2f} and {many:.2f} s, {many / few:.2f}x")
