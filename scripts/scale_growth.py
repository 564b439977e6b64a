"""What a first build and an update cost, for an archive and for one ten times as large."""

import argparse
import itertools
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import bench_archives as archives
import eccodes
import h5py
import netCDF4
import numpy as np

import vstore

FILES, RUNS, LEADS, MEMBERS = 100_000, 2000, 20, 5
STEPS, GRID, CADENCE_SECONDS = 288, (16, 16), 300
FRAMES = 17
"""A prime, so that a step that is misplaced by a day or a page has other values."""
UPDATES, COMPARED_FILES = 3, 40
# A child's `ru_maxrss` starts at its parent's, so the command reports its own peak.
BUILD = """
import atexit, runpy, time
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(time.process_time(), peak()))
runpy.run_module("vstore", run_name="__main__")
"""


def _write_frame(path: Path, seed: int, shuffle: bool) -> None:
    """With few variables, since scanning them takes most of a run and is no part of the table."""
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in {"time": None, "ends": 2, "y": GRID[0], "x": GRID[1]}.items():
            file.createDimension(dim, size)
        stamps = file.createVariable("time", "f8", ("time",))
        stamps.setncatts({"units": "seconds since 2001-01-01", "bounds": "time_bnds"})
        stamps[0] = file.createVariable("time_bnds", "f8", ("time", "ends"))[0] = 0
        storage = {"compression": "zlib", "shuffle": shuffle, "chunksizes": (1, *GRID)}
        rain = file.createVariable("RR", "f4", ("time", "y", "x"), **storage)
        rain[0] = np.random.default_rng(seed).random(GRID)


def one_step_files(folder: Path, steps: range, shuffle: bool = True) -> None:
    """Five-minute files with time bounds: a few frames in turn, with the times set in place."""
    templates = []
    with tempfile.TemporaryDirectory() as name:
        for frame in range(FRAMES):
            path = Path(name, f"{frame}.nc")
            _write_frame(path, frame, shuffle)
            with h5py.File(path) as file:
                places = [file[v].id.get_chunk_info(0).byte_offset for v in ("time", "time_bnds")]
            templates.append((bytearray(path.read_bytes()), *places))
    for step in steps:
        content, time_at, bounds_at = templates[step % FRAMES]
        end = step * CADENCE_SECONDS
        struct.pack_into("<d", content, time_at, end)
        struct.pack_into("<2d", content, bounds_at, end - CADENCE_SECONDS, end)
        path = folder / f"{step // STEPS:04}" / f"step_{step:07}.nc"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def ensemble_files(folder: Path, runs: range, leads: int = LEADS) -> None:
    """A GRIB file for each six-hourly run and member, with the dates and values set in place."""
    templates = [[message(6 * lead, member) for lead in range(leads)] for member in range(MEMBERS)]
    for run, (member, own) in itertools.product(runs, enumerate(templates)):
        for lead, (content, value_at) in enumerate(own):
            value = (run * MEMBERS + member) * (LEADS + 1) + lead
            struct.pack_into(">f", content, value_at, value)
        messages = [content for content, _ in own]
        (dated(messages, folder, run) / f"member{member}.grib2").write_bytes(b"".join(messages))


def dated(messages: list[bytearray], archive: Path, run: int) -> Path:
    """Give the messages the start of a six-hourly run, and make that run's folder."""
    start = datetime(2020, 1, 1) + timedelta(hours=6 * run)
    for content in messages:
        # The reference time begins at byte 12 of section 1, which follows 16 bytes.
        struct.pack_into(">HBBB", content, 28, start.year, start.month, start.day, start.hour)
    (folder := archive / f"{start:%Y%m%d%H}").mkdir(parents=True, exist_ok=True)
    return folder


def message(lead: int, member: int, **parameter: int) -> tuple[bytearray, int]:
    """A constant field, by default of the temperature at 2 m, and the place of its value."""
    handle = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
    what = parameter or {"shortName": "2t"}
    keys = {"productDefinitionTemplateNumber": 1, "number": member, **what, "step": lead}
    for key, value in keys.items():
        eccodes.codes_set(handle, key, value)
    size = eccodes.codes_get(handle, "numberOfDataPoints")
    eccodes.codes_set_values(handle, np.ones(size))
    content = bytearray(eccodes.codes_get_message(handle))
    value_at = eccodes.codes_get_offset(handle, "referenceValue")
    eccodes.codes_release(handle)
    return content, value_at


def _fields_of(path: Path) -> Iterator[tuple[str, dict, np.ndarray]]:
    """Read without vstore: each field's variable, its labels in a store, and its values."""
    if path.suffix == ".nc":
        with netCDF4.Dataset(path) as file:
            stamp = netCDF4.num2date(file["time"][0], file["time"].units)
            yield "RR", {"time": np.datetime64(stamp.isoformat())}, file["RR"][0].filled(np.nan)
        return
    with path.open("rb") as file:
        while handle := eccodes.codes_grib_new_from_file(file):
            keys = ("dataDate", "dataTime", "step", "number")
            date, clock, lead, member = (eccodes.codes_get(handle, key, int) for key in keys)
            start = np.datetime64(datetime.strptime(f"{date}{clock:04}", "%Y%m%d%H%M"))
            labels = {"time": start, "step": np.timedelta64(lead, "h"), "number": member}
            yield "t2m", labels, eccodes.codes_get_values(handle)
            eccodes.codes_release(handle)


def _compare(source: Path, store: Path, steps: int) -> None:
    """Exit unless the store has all new files' values, and those of old ones from end to end."""
    dataset = vstore.open_dataset(store)
    if dataset.sizes["time"] != steps:
        sys.exit(f"The store of {source.name} has {dataset.sizes['time']:,} steps.")
    if dataset.sizes.get("step", 0) > LEADS and dataset.t2m[[0, steps // 2, -2], -1].count():
        sys.exit(f"An old run of {source.name} has values at the new lead.")
    new = sorted(source.glob("new/*/*"))
    old = sorted(source.glob("[0-9]*/*"))
    for path in [
        *(old[at] for at in np.linspace(0, len(old) - 1, COMPARED_FILES, dtype=int)),
        *new,
    ]:
        for name, labels, values in _fields_of(path):
            if not np.array_equal(dataset[name].sel(labels).values.ravel(), values.ravel()):
                sys.exit(f"The store differs from {path} at {labels}.")


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    own_seconds: float
    """The CPU time of the process that builds, without its helpers or a cluster's workers."""
    megabytes: float
    written_kilobytes: float


@dataclass(frozen=True)
class Costs:
    first: Cost
    update: Cost
    """The median of a few."""
    unusual: Cost
    """Of adding a run with one more lead, or a file after one that is compressed in another way."""


def _size(store: Path) -> int:
    return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def build(source: Path, store: Path, *options: str) -> Cost:
    before, started = _size(store), time.perf_counter()
    command = [sys.executable, "-c", BUILD, "build", source, store, *options]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds, (own_seconds, peak) = time.perf_counter() - started, output.split()[-2:]
    return Cost(seconds, float(own_seconds), int(peak) * 1024 / 1e6, (_size(store) - before) / 1e3)


def _archive(write: Callable[[Path, range], None], count: int, kept: Path) -> Path:
    source = archives.kept(kept / f"{write.__name__}-{count}", lambda at: write(at, range(count)))
    # An interrupted run may have left what it added.
    shutil.rmtree(source / "new", ignore_errors=True)
    return source


def _counts(size: float) -> list[int]:
    return [max(10, round(full * size)) for full in (FILES, RUNS)]


def inputs(folder: Path, arguments: argparse.Namespace) -> None:
    """Write the archives and measure nothing, so that the disk has settled by the real run."""
    for write, count in zip((one_step_files, ensemble_files), _counts(arguments.size), strict=True):
        for own in (count // 10, count):
            _archive(write, own, arguments.kept)


def _costs(
    write: Callable[[Path, range], None], count: int, kept: Path, store: Path, *options: str
) -> Costs:
    source = _archive(write, count, kept)
    shutil.rmtree(store, ignore_errors=True)
    first, updates = build(source, store, *options), []
    nothing = build(source, store)
    for step in range(count, count + UPDATES):
        write(source / "new", range(step, step + 1))
        updates.append(build(source, store))
    steps = (range(step, step + 1) for step in itertools.count(count + UPDATES))
    if write is one_step_files:
        one_step_files(source / "new", next(steps), shuffle=False)
        print(f"  the odd file: {build(source, store).seconds:.2f} s", flush=True)
        one_step_files(source / "new", next(steps))
    else:
        ensemble_files(source / "new", next(steps), LEADS + 1)
    unusual = build(source, store)
    _compare(source, store, next(steps).start)
    shutil.rmtree(source / "new")
    costs = Costs(first, sorted(updates)[UPDATES // 2], unusual)
    measured = {"first build": first, "nothing new": nothing, "one more": costs.update}
    words = (f"{what} {c.seconds:.2f} s, {c.megabytes:.0f} MB" for what, c in measured.items())
    print(f"{source.name}: {'; '.join(words)}", flush=True)
    return costs


def _line(label: str, small: float, large: float, unit: str, target: float | None) -> str:
    figures = [f"{value:.{2 if unit == 's' else 0}f} {unit}" for value in (small, large)]
    verdict = f"{target:g} | {'met' if large <= target * small else 'MISSED'}" if target else " |"
    return f"| {label} | {' | '.join(figures)} | {large / small:.2f} | {verdict} |"


def growth(folder: Path, arguments: argparse.Namespace) -> None:
    files, runs = _counts(arguments.size)
    place = arguments.kept, folder / "store"
    few, many = (_costs(one_step_files, count, *place) for count in (files // 10, files))
    young, old = (_costs(ensemble_files, n, *place, "--forecasts") for n in (runs // 10, runs))
    of_files = f"{files // 10:,} and {files:,} one-step files"
    of_runs = f"{runs // 10:,} and {runs:,} runs of {LEADS} leads and {MEMBERS} members"
    lines = [
        (f"Adding a file to {of_files}: time", few.update.seconds, many.update.seconds, "s", 2),
        ("The same: peak memory", few.update.megabytes, many.update.megabytes, "MB", 1.3),
        (f"Adding a run to {of_runs}: time", young.update.seconds, old.update.seconds, "s", 2),
        ("First build of the files: memory", few.first.megabytes, many.first.megabytes, "MB", 1.5),
        ("First build of the runs: memory", young.first.megabytes, old.first.megabytes, "MB", 1.5),
        (
            "Adding a file: bytes written",
            few.update.written_kilobytes,
            many.update.written_kilobytes,
            "kB",
            None,
        ),
        (
            "Adding a file after an odd one: time",
            few.unusual.seconds,
            many.unusual.seconds,
            "s",
            None,
        ),
        (
            "Adding a run with a new lead: time",
            young.unusual.seconds,
            old.unusual.seconds,
            "s",
            None,
        ),
    ]
    print("\n| | Small | Ten times as large | Ratio | At most | |\n|---|---|---|---|---|---|")
    print("\n".join(_line(*line) for line in lines))


def on_cluster(folder: Path, arguments: argparse.Namespace) -> None:
    """What is left to the process that builds, when two workers on this machine do the rest."""
    from distributed import LocalCluster

    files, runs = _counts(arguments.size)
    cases = (one_step_files, files // 10, []), (ensemble_files, runs, ["--forecasts"])
    print("| First build | Where | Seconds | Own CPU, s | Own memory, MB |\n|---|---|---|---|---|")
    where = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **where) as cluster:
        for write, count, options in cases:
            source = _archive(write, count, arguments.kept)
            for place in ([], ["--scheduler", cluster.scheduler_address]):
                shutil.rmtree(folder / "store", ignore_errors=True)
                cost = build(source, folder / "store", *options, *place)
                _compare(source, folder / "store", count)
                figures = f"{cost.seconds:.1f} | {cost.own_seconds:.1f} | {cost.megabytes:.0f}"
                print(f"| {source.name} | {'cluster' if place else 'here'} | {figures} |")
