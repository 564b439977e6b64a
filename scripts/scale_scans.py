"""What a scan costs for each GRIB message, and a build for each variable of a file."""

import argparse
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

RUNS, VARIABLES, ROUNDS = 40, (250, 1000), 3


def _grib(source: Path) -> None:
    scale_growth.ensemble_files(source, range(RUNS))
    root, seconds = Location.parse(source), []
    for file in sorted(byte_source(root).list(), key=lambda file: file.path):
        started = time.process_time()
        record = scan(ScanJob(root, file, Options(forecasts=True)))
        seconds.append(time.process_time() - started)
        if not isinstance(record, FileRecord):
            raise SystemExit(f"{file.path} was not scanned: {record}")
    # The first run shows every product for the first time, and its first file does the imports.
    members = scale_growth.MEMBERS
    for which, own in {"first run": seconds[1:members], "later runs": seconds[members:]}.items():
        each = 1000 * statistics.mean(own) / scale_growth.LEADS
        print(f"GRIB scan, {which}: {each:.2f} ms a message")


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
