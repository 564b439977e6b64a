"""Archives with very many files or chunks, on a small grid: `make scale`.

By default it shows how the cost of a build grows with the archive. `--only` chooses another part:
as many files and chunks as RADKLIM YW, a segment for each file, millions of samples, weighted ones
on RADKLIM's own grid, a Dask cluster, or scans. `--only inputs` writes the default part's files.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import bench_archives as archives
import netCDF4
import numpy as np
import psutil
import scale_growth
import scale_samples
import scale_scans
import scale_weights

from vstore.commands import synthetic

STEPS, GRID, SEGMENTS = 288, (16, 16), 1000
KEPT = Path(__file__).parents[1] / ".bench"
VSTORE, PYTHON = [sys.executable, "-m", "vstore"], [sys.executable, "-c"]
FIRST_WINDOW = "import sys, vstore; vstore.Reader(sys.argv[1]).windows(12)[-7]"
OPEN_DATASET = "import sys, vstore; vstore.open_dataset(sys.argv[1]).t2m[-12:].load()"
RANDOM_READS = """
import sys, time, numpy as np, psutil, vstore
windows = vstore.Reader(sys.argv[1], cache_bytes=int(sys.argv[2])).windows(12)
for part in np.random.default_rng(0).integers(len(windows), size=(4, int(sys.argv[3]) // 4)):
    started = time.perf_counter()
    for index in part.tolist():
        windows[index]
    each = (time.perf_counter() - started) / len(part)
    resident = psutil.Process().memory_info().rss
    print(f"{each * 1e3:.2f} ms a window at {resident / 1e6:.0f} MB", end="; ")
"""


def memory(top: psutil.Process) -> tuple[int, int]:
    """The peak of the largest process so far, and what all take now, shared pages counted once."""
    members = [top, *top.children(recursive=True)]
    statuses = [Path(f"/proc/{member.pid}/status").read_text() for member in members]
    peaks = [int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses]
    return max(peaks), sum(member.memory_full_info().pss for member in members)


def measure(label: str, *command: object) -> None:
    """Prints the time, and the peak memory of the largest process and of all together."""
    cpu_before = sum(os.times()[2:4])
    largest, together, started = 0, 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(list(map(str, command)), stdout=output) as process:
            while process.poll() is None:
                with suppress(psutil.Error, OSError, IndexError):
                    peak, now = memory(psutil.Process(process.pid))
                    largest, together = max(largest, peak), max(together, now)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
        if process.returncode:
            sys.exit(f"{label} failed with status {process.returncode}.")
        seconds = time.perf_counter() - started
        output.seek(0)
        said = output.read() if "-c" in command else ""
    peaks = f"peak {largest / 1e6:.0f} MB, {max(largest, together) / 1e6:.0f} MB with helpers"
    cpu = sum(os.times()[2:4]) - cpu_before
    print(f"{label}: {seconds:.1f} s ({cpu:.1f} s of CPU), {peaks}. {said.strip()}", flush=True)


def packed_files(folder: Path) -> None:
    """Each with its own scale factor, as in ERA5."""
    folder.mkdir()
    for number in range(SEGMENTS):
        with netCDF4.Dataset(folder / f"{number:04}.nc", "w") as file:
            for dim, size in (("time", 24), ("y", GRID[0]), ("x", GRID[1])):
                file.createVariable(dim, "f8", (file.createDimension(dim, size),))[:] = range(size)
            file["time"].units = f"hours since {np.datetime64(14_610 + number, 'D')}"
            variable = file.createVariable("t2m", "i2", ("time", "y", "x"), "zlib")
            variable.scale_factor = 0.01 + number / 1e6
            variable[:] = 280


def many_chunks(folder: Path, arguments: argparse.Namespace) -> None:
    source, store = folder / "source", folder / "store"
    (template,) = synthetic.write_archive(folder / "template", range(1), GRID, STEPS)
    written = 0
    for count in (arguments.files // 10, arguments.files):
        archives.days_of(template, source, range(written, written := count))
        shutil.rmtree(store, ignore_errors=True)
        measure(f"Build of {count:,} files", *VSTORE, "build", source, store)
        measure("  first window", *PYTHON, FIRST_WINDOW, store)
        measure("  8,000 random windows, no cache", *PYTHON, RANDOM_READS, store, 0, 8000)
    measure("  rerun with nothing new", *VSTORE, "build", source, store)
    archives.days_of(template, source, range(written, written + 1))
    measure("  rerun with one new file", *VSTORE, "build", source, store)
    label = f"  {arguments.reads:,} random windows, 100 MB of cache"
    measure(label, *PYTHON, RANDOM_READS, store, 10**8, arguments.reads)


def many_segments(folder: Path, arguments: argparse.Namespace) -> None:
    source, store = folder / "source", folder / "store"
    packed_files(source)
    measure(f"Build of {SEGMENTS:,} segments", *VSTORE, "build", source, store, "--misfits=segment")
    measure("  Reader and first window", *PYTHON, FIRST_WINDOW, store)
    measure("  open_dataset and 12 steps", *PYTHON, OPEN_DATASET, store)


def main() -> None:
    parts = {"growth": scale_growth.growth, "chunks": many_chunks, "segments": many_segments}
    parts |= {"samples": scale_samples.many_samples, "inputs": scale_growth.inputs}
    parts |= {"weights": scale_weights.weights, "cluster": scale_growth.on_cluster}
    parts |= {"scans": scale_scans.scans}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, default="growth")
    parser.add_argument("--size", type=float, default=1, help="as a share, for growth and weights")
    parser.add_argument("--kept", type=Path, default=KEPT, help="where their files stay")
    parser.add_argument("--files", type=int, default=8400, help="for --only chunks")
    parser.add_argument("--reads", type=int, default=100_000, help="for --only chunks")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        parts[arguments.only](Path(name), arguments)


if __name__ == "__main__":
    main()
