"""An archive with as many files and chunks as RADKLIM YW, on a small grid: `make scale`.

Every figure is from a fresh process, imports included.
"""

import argparse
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

from vstore.commands import synthetic

STEPS, GRID, SEGMENTS = 288, (16, 16), 1000
VSTORE = [sys.executable, "-m", "vstore"]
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


def measure(label: str, *command: object) -> None:
    """Prints the seconds, and the peak memory of the largest process."""
    peak, started = 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(list(map(str, command)), stdout=output) as process:
            while process.poll() is None:
                with suppress(psutil.Error, OSError, IndexError):
                    top = psutil.Process(process.pid)
                    for member in (top, *top.children(recursive=True)):
                        status = Path(f"/proc/{member.pid}/status").read_text()
                        peak = max(peak, int(status.split("VmHWM:")[1].split()[0]) * 1024)
                time.sleep(0.1)
        if process.returncode:
            sys.exit(f"{label} failed with status {process.returncode}.")
        seconds = time.perf_counter() - started
        output.seek(0)
        said = output.read() if "-c" in command else ""
    print(f"{label}: {seconds:.1f} s, peak {peak / 1e6:.0f} MB. {said}", flush=True)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=8400)
    parser.add_argument("--reads", type=int, default=100_000)
    arguments = parser.parse_args()
    python = [sys.executable, "-c"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, store = folder / "source", folder / "store"
        (template,) = synthetic.write_archive(folder / "template", range(1), GRID, STEPS)
        written = 0
        for count in (arguments.files // 10, arguments.files):
            archives.days_of(template, source, range(written, written := count))
            shutil.rmtree(store, ignore_errors=True)
            measure(f"Build of {count:,} files", *VSTORE, "build", source, store)
            measure("  first window", *python, FIRST_WINDOW, store)
            measure("  8,000 random windows, no cache", *python, RANDOM_READS, store, 0, 8000)
        measure("  rerun with nothing new", *VSTORE, "build", source, store)
        archives.days_of(template, source, range(written, written + 1))
        measure("  rerun with one new file", *VSTORE, "build", source, store)
        label = f"  {arguments.reads:,} random windows, 100 MB of cache"
        measure(label, *python, RANDOM_READS, store, 10**8, arguments.reads)
        packed_files(folder / "packed")
        segmented = folder / "segmented"
        command = "build", folder / "packed", segmented, "--misfits", "segment"
        measure(f"Build of {SEGMENTS:,} segments", *VSTORE, *command)
        measure("  Reader and first window", *python, FIRST_WINDOW, segmented)
        measure("  open_dataset and 12 steps", *python, OPEN_DATASET, segmented)


if __name__ == "__main__":
    main()
