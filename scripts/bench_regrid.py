"""What `onto` costs: 20 channels from 0.25 degrees global onto crops of RADKLIM's grid.

The cost of decoding is left out on both sides: vstore reads from a warm cache, and `xarray.interp`
gets the box around the crop in memory. The first sample is timed in a fresh process.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import vstore

CHANNELS, CROP, CROPS = 20, 256, 40
RADKLIM = "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=10 +R=6370040"


def write_stores(folder: Path) -> None:
    import pyproj  # Not in the process whose memory is measured.
    import xarray as xr

    now = {"time": [np.datetime64("2020-01-01", "ns")]}
    north, east = {"units": "degrees_north"}, {"units": "degrees_east"}
    x, y = np.meshgrid(-443_000 + 1000.0 * np.arange(900), -4_758_000 + 1000.0 * np.arange(1100))
    lon, lat = pyproj.Proj(RADKLIM)(x, y, inverse=True)
    places = {"lat": (("y", "x"), lat, north), "lon": (("y", "x"), lon, east)}
    radar = xr.Dataset({"RR": (("time", "y", "x"), np.zeros((1, *x.shape), "f4"))}, now | places)
    axes = {
        "level": ("level", 50 * np.arange(1, CHANNELS + 1), {"units": "hPa"}),
        "lat": ("lat", np.linspace(90, -90, 721), north),
        "lon": ("lon", np.arange(1440) / 4, east),
    }
    values = np.random.default_rng(0).random((1, CHANNELS, 721, 1440), "f4")
    model = xr.Dataset({"t": (("time", *axes), values)}, now | axes)
    model["t"].encoding = {"chunksizes": (1, 1, 721, 1440)}
    for name, dataset in (("radar", radar), ("model", model)):
        dataset.to_netcdf(folder / f"{name}.nc")
        vstore.build(folder / f"{name}.nc", folder / name, jobs=1)


def samples_of(folder: Path, crop: dict[str, int] | None) -> vstore.Samples:
    stream = vstore.Reader(folder / "model").stream("t", onto=vstore.Reader(folder / "radar"))
    return vstore.samples({"air": stream}, crop=crop, crops_per_window=CROPS)


def first_sample(folder: Path, side: int) -> None:
    start = time.process_time()
    samples_of(folder, {"y": side, "x": side} if side else None)[0]
    seconds = time.process_time() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    cells = f"{side} x {side}" if side else "the whole grid"
    print(f"| The first sample of {cells} | {seconds:.2f} s | a peak of {peak / 1e6:.0f} MB |")


def against_xarray(folder: Path) -> None:
    import xarray as xr

    samples = samples_of(folder, {"y": CROP, "x": CROP})
    radar, model = (xr.load_dataset(folder / f"{name}.nc") for name in ("radar", "model"))
    boxes = []
    for item in samples:
        y, x = item["corner"]
        crop = radar.isel(y=slice(y, y + CROP), x=slice(x, x + CROP))
        lat, lon = (xr.DataArray(crop[name].values, dims=("y", "x")) for name in ("lat", "lon"))
        around = {"lat": slice(lat.max() + 0.3, lat.min() - 0.3)}
        around["lon"] = slice(lon.min() - 0.3, lon.max() + 0.3)
        boxes.append((model["t"].sel(around).copy(), {"lat": lat, "lon": lon}))
    np.testing.assert_allclose(samples[0]["air"], boxes[0][0].interp(boxes[0][1]), atol=1e-3)
    ways = {
        "vstore": lambda: sum(1 for _ in samples),
        "xarray.interp": lambda: sum(box.interp(places).size for box, places in boxes),
    }
    taken: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(5):
        for name, way in ways.items():
            start = time.process_time()
            way()
            taken[name].append(1000 * (time.process_time() - start) / CROPS)
    ours, theirs = (np.median(own) for own in taken.values())
    against = f"`xarray.interp`: {theirs:.1f} ms, {theirs / ours:.1f} times as long"
    print(f"| A later crop of {CROP} x {CROP} | {ours:.1f} ms | {against} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_stores(Path(name))
        print(f"\n| {CHANNELS} channels from 0.25 degrees onto RADKLIM | CPU time | |")
        print("|---|--:|---|", flush=True)
        for side in (CROP, 0):
            subprocess.run([sys.executable, __file__, name, str(side)], check=True)
        against_xarray(Path(name))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        first_sample(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
