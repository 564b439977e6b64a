"""The archives that the benchmarks read. Each is written once and kept."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import h5py
import netCDF4
import numpy as np

from vstore.commands import synthetic

MAKE_ARCHIVE = Path(__file__).parents[2] / "shared" / "radklim" / "make_archive.py"
REAL_RAIN = MAKE_ARCHIVE.with_name("frames.npz")
RAIN = "real" if REAL_RAIN.exists() else "made-up"
FOLDER = Path(__file__).parents[1] / ".bench"
FULL_SIZE = (1100, 900)


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        unfinished = path.with_name(f"unfinished-{path.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(unfinished)
        unfinished.rename(path)
    return path


def command(*words: object) -> str:
    """Run `vstore` in a process of its own, and return what it prints."""
    line = [sys.executable, "-m", "vstore", *map(str, words)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_into_page_cache(folder: Path) -> None:
    # Twice, because a system may drop pages that were used only once within a minute.
    for path in 2 * [path for path in folder.rglob("*") if path.is_file()]:
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 16):
                pass


def radklim(folder: Path) -> None:
    """1,416 hourly steps: real radar rain where ../shared is present, else made-up rain."""
    if MAKE_ARCHIVE.exists():
        command = [sys.executable, MAKE_ARCHIVE, folder, "--files", "2"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    else:
        synthetic.write_archive(folder, range(59), FULL_SIZE)


def days_of(template: Path, folder: Path, days: range) -> None:
    """Daily files that differ from the template in their times only."""
    for day in days:
        path = folder / f"{day // 365:02}" / f"day_{day:05}.nc"
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(template, path)
        with h5py.File(path, "r+") as file:
            file["time"][:] += 86_400 * day


def five_minute_files(folder: Path, count: int) -> None:
    """Full-size files of 288 steps."""
    first = folder / "template"
    if MAKE_ARCHIVE.exists():
        command = [sys.executable, MAKE_ARCHIVE, first, "--product", "YW", "--files", "1"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    else:
        synthetic.write_archive(first, range(1), FULL_SIZE, steps_per_day=288)
    days_of(next(first.rglob("*.nc")), folder, range(count))
    shutil.rmtree(first)


def _smooth_files(
    folder: Path, names: list[str], shape: tuple, chunks: tuple, packed: bool
) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    y, x = np.ogrid[: shape[1], : shape[2]]
    for number in range(2):
        with netCDF4.Dataset(folder / f"{number}.nc", "w") as file:
            for dim, size in zip(("time", "y", "x"), shape, strict=True):
                file.createVariable(dim, "f8", (file.createDimension(dim, size),))[:] = range(size)
            file["time"].units = "hours since 2010-01-01"
            file["time"][:] += number * shape[0]
            t = file["time"][:].data[:, None, None]
            for phase, name in enumerate(names):
                dtype, fill = ("i2", -32767) if packed else ("f4", -999)
                variable = file.createVariable(
                    name, dtype, ("time", "y", "x"), "zlib", chunksizes=chunks, fill_value=fill
                )
                if packed:
                    variable.scale_factor, variable.add_offset = 0.0013, 270.0
                waves = np.sin(x / 40 + t / 9 + phase) * np.cos(y / 55 - t / 17)
                variable[:] = (270 + 30 * waves + rng.normal(0, 0.05, shape)).round(2)


def era5_like(folder: Path) -> None:
    """Three packed int16 variables in tiles of 24 steps."""
    _smooth_files(folder, ["t2m", "u10", "v10"], (240, 361, 720), (24, 91, 180), packed=True)


def tiny_chunks(folder: Path) -> None:
    """Chunks of 1 kB."""
    _smooth_files(folder, ["t2m"], (240, 128, 128), (1, 16, 16), packed=False)
