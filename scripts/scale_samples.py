"""The time and memory that it takes to make samples over millions of steps.

`python scripts/scale_samples.py` writes 2.4 million five-minute steps with gaps and an hourly model
on another grid, and makes each kind of samples in a fresh process.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import vstore

STEPS, FILES, GAPS = 2_400_000, 24, 2000
PAST, FUTURE = ([f"{5 * step}min" for step in steps] for steps in (range(-11, 1), range(1, 13)))


def nowcasting(radar: vstore.Reader, model: vstore.Reader) -> vstore.Samples:
    return vstore.samples({"past": radar.stream(at=PAST), "future": radar.stream(at=FUTURE)})


def downscaling(radar: vstore.Reader, model: vstore.Reader) -> vstore.Samples:
    total = radar.stream(at="1h", over="1h", reduce="sum")
    return vstore.samples({"total": total, "air": model.stream(at=["0h", "1h"], match="previous")})


def short_form(radar: vstore.Reader, model: vstore.Reader) -> vstore.Samples:
    return radar.samples(12, 12)


KINDS = {kind.__name__: kind for kind in (nowcasting, downscaling, short_form)}


def write_store(folder: Path, minutes: np.ndarray, side: int) -> None:
    import netCDF4  # Not in the processes whose memory is measured.

    (folder / "source").mkdir(parents=True)
    for number, own in enumerate(np.array_split(minutes, FILES)):
        with netCDF4.Dataset(folder / "source" / f"{number:02}.nc", "w") as file:
            for dim, values in (("time", own), ("lat", range(side)), ("lon", range(side))):
                file.createDimension(dim, len(values))
                file.createVariable(dim, "f8", (dim,))[:] = values
            file["time"].units = "minutes since 2001-01-01"
            dims, chunks = ("time", "lat", "lon"), (len(own), side, side)
            file.createVariable("v", "f4", dims, "zlib", chunksizes=chunks)[:] = 1
    vstore.build(folder / "source", folder / "store")


def make(kind: str, folder: Path) -> None:
    readers = [vstore.Reader(folder / name / "store") for name in ("radar", "model")]
    started = time.perf_counter()
    samples = KINDS[kind](*readers)
    seconds = time.perf_counter() - started
    samples[-1]
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(
        f"  {kind}: {len(samples):,} samples in {seconds:.2f} s, peak {peak / 1e6:.0f} MB for the "
        f"whole process, {len(pickle.dumps(samples)) / 1e3:.1f} kB pickled"
    )


def many_samples(folder: Path, arguments: argparse.Namespace | None = None) -> None:
    """Prints a line for each kind of samples."""
    due = 5 * np.arange(STEPS + GAPS)
    lost = np.random.default_rng(0).choice(len(due), GAPS, replace=False)
    write_store(folder / "radar", np.delete(due, lost), 2)
    write_store(folder / "model", due[::12], 1)
    print(f"Two streams over {STEPS:,} steps with {GAPS:,} gaps", flush=True)
    for kind in KINDS:
        subprocess.run([sys.executable, __file__, kind, folder], check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        make(sys.argv[1], Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as name:
            many_samples(Path(name))
