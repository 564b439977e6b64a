"""The size of a store after many appends and after `vstore expire`, against a fresh one."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr

import vstore
from vstore.commands.expire import expire
from vstore.storage.location import Location


def write_day(folder: Path, day: int) -> None:
    rain = np.random.default_rng(day).random((24, 16, 16), "f4")
    hours = ("time", 24 * day + np.arange(24), {"units": "hours since 2010-01-01"})
    xr.Dataset({"rain": (("time", "y", "x"), rain)}, {"time": hours}).to_netcdf(
        folder / f"{day:05}.nc", encoding={"rain": {"chunksizes": (1, 16, 16), "zlib": True}}
    )


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--appends", type=int, default=150)
    appends = parser.parse_args().appends
    with tempfile.TemporaryDirectory() as name:
        source, store, fresh = (Path(name, part) for part in ("source", "store", "fresh"))
        source.mkdir()
        for day in range(appends):
            write_day(source, day)
            vstore.build(source, store, jobs=1)
        vstore.build(source, fresh)
        sizes = {"a fresh store": size(fresh), f"after {appends} appends": size(store)}
        start = time.perf_counter()
        expire(Location.parse(store), "0s", dry_run=False)
        sizes[f"after expire ({time.perf_counter() - start:.1f} s)"] = size(store)
        np.testing.assert_array_equal(*(vstore.Reader(s).read()["rain"] for s in (store, fresh)))
        for label, total in sizes.items():
            print(f"{label:24}{total / 1e3:10,.0f} kB{total / size(fresh):8.2f}x")


if __name__ == "__main__":
    main()
