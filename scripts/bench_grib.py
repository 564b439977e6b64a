"""Random 12-step windows of a GRIB archive: vstore, cfgrib, and bare ecCodes as the floor.

The archive is one file of 48 global fields of 721 x 1440 cells with 16 bits each, once for each
packing. All ways read the same windows in turns, from the page cache and with no other cache.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import eccodes
import numpy as np
import xarray as xr

import vstore
from vstore.processes.parallel import core_count

SHAPE, STEPS, LENGTH = (721, 1440), 48, 12
PACKINGS = {"CCSDS": "grid_ccsds", "simple": "grid_simple"}
TARGET = 2.5
GRID = {
    "Nj": SHAPE[0],
    "Ni": SHAPE[1],
    "latitudeOfFirstGridPointInDegrees": 90,
    "latitudeOfLastGridPointInDegrees": -90,
    "longitudeOfFirstGridPointInDegrees": 0,
    "longitudeOfLastGridPointInDegrees": 359.75,
    "iDirectionIncrementInDegrees": 0.25,
    "jDirectionIncrementInDegrees": 0.25,
}


def write_archive(path: Path, packing: str) -> None:
    """Temperatures with drifting waves, and noise in the last bits."""
    noise = np.random.default_rng(0)
    latitude = np.linspace(np.pi / 2, -np.pi / 2, SHAPE[0])[:, None]
    longitude = np.linspace(0, 2 * np.pi, SHAPE[1], endpoint=False)
    handle = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
    eccodes.codes_set_key_vals(handle, GRID | {"packingType": packing})
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        for step in range(STEPS):
            waves = np.sin(5 * longitude + step / 8) * np.cos(7 * latitude)
            values = 245 + 45 * np.cos(latitude) + 6 * waves + noise.normal(0, 0.05, SHAPE)
            keys = {"dataDate": 20200101 + step // 24, "dataTime": step % 24 * 100}
            eccodes.codes_set_key_vals(handle, keys | {"bitsPerValue": 16})
            eccodes.codes_set_values(handle, values.ravel())
            eccodes.codes_write(handle, file)
    eccodes.codes_release(handle)
    unfinished.rename(path)


def with_vstore(path: Path):
    windows = vstore.Reader(path.with_suffix(".icechunk"), ["t"], cache_bytes=0).windows(LENGTH)
    return lambda at: windows[at]["t"]


def with_cfgrib(path: Path):
    variable = xr.open_dataset(path, engine="cfgrib", cache=False)["t"].variable
    return lambda at: variable[at : at + LENGTH].values


def with_cfgrib_and_dask(path: Path):
    variable = xr.open_dataset(path, engine="cfgrib", chunks={"time": 1})["t"].variable
    return lambda at: variable[at : at + LENGTH].compute(num_workers=core_count()).values


def with_eccodes(path: Path):
    """Known offsets, a thread a core, and no check or mask."""
    spans = list(eccodes.codes_extract_offsets_sizes(str(path), eccodes.CODES_PRODUCT_GRIB))
    descriptor, pool = os.open(path, os.O_RDONLY), ThreadPoolExecutor(core_count())

    def decode(span: tuple[int, int], out: np.ndarray) -> None:
        handle = eccodes.codes_new_from_message(os.pread(descriptor, span[1], span[0]))
        out[...] = eccodes.codes_get_float_array(handle, "values").reshape(SHAPE)
        eccodes.codes_release(handle)

    def read(at: int) -> np.ndarray:
        window = np.empty((LENGTH, *SHAPE), "f4")
        list(pool.map(decode, spans[at : at + LENGTH], window))
        return window

    return read


WAYS = {
    "cfgrib": with_cfgrib,
    "cfgrib on Dask threads": with_cfgrib_and_dask,
    "bare ecCodes": with_eccodes,
    "vstore": with_vstore,
}


def measure(path: Path, windows: int) -> dict[str, float]:
    """Median milliseconds a window. The first window warms each way up and must agree."""
    reads = {name: way(path) for name, way in WAYS.items()}
    expected = reads["cfgrib"](0)
    for read in reads.values():
        np.testing.assert_array_equal(read(0), expected)
    times = {name: [] for name in reads}
    for at in np.random.default_rng(1).integers(STEPS - LENGTH + 1, size=windows).tolist():
        for name, read in reads.items():
            start = time.perf_counter()
            read(at)
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(taken) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".bench/grib"))
    parser.add_argument("--windows", type=int, default=15, help="0 only prepares the archives")
    arguments = parser.parse_args()
    paths = {name: arguments.folder / f"{name}.grib2" for name in PACKINGS}
    for name, path in paths.items():
        if not path.exists():
            write_archive(path, PACKINGS[name])
        vstore.build(path, path.with_suffix(".icechunk"))
    if not arguments.windows:
        return
    print(f"| Packing | Way, on {core_count()} cores | ms a window | Times as fast as cfgrib |")
    print("|---|---|--:|--:|")
    for name, path in paths.items():
        figures = measure(path, arguments.windows)
        for way, taken in figures.items():
            ratio = figures["cfgrib"] / taken
            missed = f" (target {TARGET}: missed)" if way == "vstore" and ratio < TARGET else ""
            print(f"| {name} | {way} | {taken:.0f} | {ratio:.1f}{missed} |")


if __name__ == "__main__":
    main()
