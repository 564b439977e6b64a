"""Builds against VirtualiZarr by hand: `python scripts/bench_build.py [WORK ...]`.

Every build is a new process, timed from its start to its end, so all pay for their imports. The
contestants take turns, and their stores must give the same values. docs/performance.md holds the
current figures.
"""

import argparse
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

WAYS = {"vstore": "vstore, with all checks", "peer": "`open_virtual_mfdataset` + `to_icechunk`"}
IMPORTS = "Importing VirtualiZarr, Icechunk and h5py"


def build_by_hand(source: Path, store: Path) -> None:
    """At its best: nothing is compared, and the workers are forks that import nothing."""
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore
    from virtualizarr import open_virtual_mfdataset
    from virtualizarr.parsers import HDFParser

    class Pool(ProcessPoolExecutor):
        def __init__(self, **_: object) -> None:
            super().__init__(mp_context=multiprocessing.get_context("fork"))

    dataset = open_virtual_mfdataset(
        [path.as_uri() for path in sorted(source.rglob("*.nc"))],
        ObjectStoreRegistry({"file://": LocalStore()}),
        HDFParser(),
        combine="nested",
        concat_dim="time",
        data_vars="minimal",
        coords="minimal",
        compat="override",
        parallel=Pool,
    )
    import icechunk

    config, prefix = icechunk.RepositoryConfig(), f"{source.as_uri()}/"
    container = icechunk.VirtualChunkContainer(prefix, icechunk.local_filesystem_store(str(source)))
    config.set_virtual_chunk_container(container)
    icechunk.set_logs_filter("error")
    repo = icechunk.Repository.create(icechunk.local_filesystem_storage(str(store)), config)
    session = repo.writable_session("main")
    dataset.vz.to_icechunk(session.store)
    session.commit("By hand")


def build(way: str, source: Path, store: Path) -> None:
    warnings.simplefilter("ignore")
    if way == "vstore":
        import vstore

        vstore.build(source, store)
    else:
        build_by_hand(source, store)


def sampled_values(source: Path, store: Path) -> bytes:
    import icechunk
    import xarray as xr

    icechunk.set_logs_filter("error")
    access = {f"{source.as_uri()}/": icechunk.credentials.LocalFileSystemAccess}
    repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)), None, access)
    rain = xr.open_zarr(repo.readonly_session("main").store, chunks=None).RR
    some = rain[:: len(rain) // 11].fillna(-1)
    return rain.time.values.astype("M8[s]").tobytes() + some.values.tobytes()


def timed_build(way: str, source: Path, store: Path) -> float:
    from bench_archives import read_into_page_cache

    read_into_page_cache(source)
    started = time.perf_counter()
    subprocess.run([sys.executable, __file__, "--once", way, source, store], check=True)
    return time.perf_counter() - started


def contest(title: str, source: Path, rounds: int) -> None:
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    values = set()
    for _ in range(rounds):
        for way in WAYS:
            with tempfile.TemporaryDirectory() as folder:
                seconds[way].append(timed_build(way, source, store := Path(folder, "store")))
                values.add(sampled_values(source, store))
    if len(values) > 1:
        sys.exit("The stores do not give the same values.")
    print(f"\n| {title} | Median, s | Range, s | Time over vstore's |\n|---|--:|--:|--:|")
    for way, own in seconds.items():
        middle = statistics.median(own)
        ratio = middle / statistics.median(seconds["vstore"])
        print(f"| {WAYS[way]} | {middle:.1f} | {min(own):.1f}-{max(own):.1f} | {ratio:.1f}x |")


def one_step_files(folder: Path) -> None:
    """Five-minute images in RADKLIM's layout, each with its own rain and history."""
    import h5py
    import numpy as np

    from vstore.commands import synthetic

    weather = synthetic.Weather((200, 200))
    for step in range(1000):
        stamp = np.datetime64("2010-01-01T00:00") + np.timedelta64(5 * step, "m")
        synthetic.write_file(path := folder / f"{step:04}.nc", weather, np.array([stamp]), step)
        with h5py.File(path, "r+") as file:
            file.attrs["history"] = np.bytes_(f"Image {step}, made at {stamp}")


def small(arguments: argparse.Namespace) -> None:
    from bench_archives import kept

    source = kept(arguments.folder / "one-step", one_step_files)
    contest("1,000 files of one step", source, arguments.rounds)


def large(arguments: argparse.Namespace) -> None:
    from bench_archives import five_minute_files, kept

    source = kept(arguments.folder / "YW", partial(five_minute_files, count=200))
    contest("200 files of 288 full-size steps", source, arguments.rounds)


def few(arguments: argparse.Namespace) -> None:
    """What a build costs whatever its size, against a process that only imports the libraries."""
    from bench_archives import kept

    paths = sorted(kept(arguments.folder / "one-step", one_step_files).iterdir())
    seconds = defaultdict(list)
    for _ in range(arguments.rounds):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import virtualizarr, icechunk, h5py"], check=True)
        seconds[IMPORTS].append(time.perf_counter() - started)
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "source")).mkdir()
            for title, added in (("Build of 10 files", paths[:10]), ("One more", paths[10:11])):
                for path in added:
                    shutil.copy(path, source)
                seconds[title].append(timed_build("vstore", source, Path(folder, "store")))
    print("\n| Small jobs | Median, s | Time over the imports' |\n|---|--:|--:|")
    for title, own in seconds.items():
        middle = statistics.median(own)
        print(f"| {title} | {middle:.1f} | {middle / statistics.median(seconds[IMPORTS]):.1f}x |")


def days(folder: Path, format: str) -> None:
    """Six daily files with time bounds: 3 MB each."""
    import numpy as np
    import xarray as xr

    folder.mkdir()
    rng, side = np.random.default_rng(0), 180
    for day in range(6):
        hours = 24.0 * day + np.arange(24)
        about = {"units": "hours since 2010-01-01", "bounds": "time_bnds"}
        fields = {"v": (("time", "y", "x"), rng.random((24, side, side), "f4"), {"units": "K"})}
        file = xr.Dataset(
            fields | {"time_bnds": (("time", "ends"), np.c_[hours, hours + 1])},
            {"time": ("time", hours, about), "y": np.arange(side), "x": np.arange(side)},
        )
        file.to_netcdf(folder / f"{day}.nc", format=format, unlimited_dims="time")


def bucket(arguments: argparse.Namespace) -> None:
    """What a build downloads, as counted by the tests' S3 server on loopback."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from bench_archives import kept
    from support.bucket import serve_bucket

    import vstore

    print("\n| From a bucket, files of 3 MB | Bytes read | Requests a file |\n|---|--:|--:|")
    for format in ("NETCDF4", "NETCDF3_64BIT"):
        source = kept(arguments.folder / "bucket" / format, partial(days, format=format))
        sizes = [path.stat().st_size for path in source.iterdir()]
        with serve_bucket(source.parent) as server, tempfile.TemporaryDirectory() as scratch:
            vstore.build(f"s3://bucket/{source.name}", Path(scratch, "store"))
            share, requests = server.bytes_sent / sum(sizes), len(server.log) / len(sizes)
        print(f"| {format} | {share:.1%} | {requests:.0f} |")


def main() -> None:
    works = {work.__name__: work for work in (small, large, few, bucket)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(works)}; by default all")
    parser.add_argument("--folder", type=Path, default=".bench", help="keeps 7 GB of archives")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--once", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        way, source, store = arguments.once
        build(way, Path(source), Path(store))
        return
    if unknown := set(arguments.work) - works.keys():
        parser.error(f"unknown work: {', '.join(unknown)}")
    arguments.folder = arguments.folder.resolve()
    for name in arguments.work or works:
        works[name](arguments)


if __name__ == "__main__":
    main()
