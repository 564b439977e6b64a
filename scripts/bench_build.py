"""Builds against VirtualiZarr by hand: `python scripts/bench_build.py [WORK ...]`.

Every build is a new process, timed from its start to its end, so all pay for their imports. The
contestants take turns, and their stores must give the same values. docs/performance.md holds the
current figures.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

WAYS = {
    "vstore": "vstore, with all checks",
    "serial": "`open_virtual_mfdataset` + `to_icechunk`",
    "parallel": "the same, on all cores",
}


def build_by_hand(source: Path, store: Path, in_parallel: bool) -> None:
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
        parallel=Pool if in_parallel else False,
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
        build_by_hand(source, store, in_parallel=way == "parallel")


def sampled_values(source: Path, store: Path) -> bytes:
    import icechunk
    import xarray as xr

    icechunk.set_logs_filter("error")
    access = {f"{source.as_uri()}/": icechunk.credentials.LocalFileSystemAccess}
    repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)), None, access)
    rain = xr.open_zarr(repo.readonly_session("main").store, chunks=None).RR
    some = rain[:: len(rain) // 11].fillna(-1)
    return rain.time.values.astype("M8[s]").tobytes() + some.values.tobytes()


def contest(title: str, source: Path, rounds: int) -> None:
    for path in source.rglob("*.nc"):
        path.read_bytes()  # Into the page cache, for all alike.
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    values = set()
    for way in [*WAYS] * rounds:
        with tempfile.TemporaryDirectory() as folder:
            store, started = Path(folder, "store"), time.perf_counter()
            subprocess.run([sys.executable, __file__, "--once", way, source, store], check=True)
            seconds[way].append(time.perf_counter() - started)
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


def small(folder: Path, rounds: int) -> None:
    from bench_archives import kept

    contest("1,000 files of one step", kept(folder / "one-step", one_step_files), rounds)


def large(folder: Path, rounds: int) -> None:
    from bench_archives import five_minute_files, kept

    source = kept(folder / "YW", partial(five_minute_files, count=200))
    contest("200 files of 288 full-size steps", source, rounds)


def days(folder: Path, format: str = "NETCDF4", variables: int = 1, side: int = 180) -> None:
    """Six daily files with time bounds: 3 MB each, unless told otherwise."""
    import numpy as np
    import xarray as xr

    folder.mkdir()
    rng = np.random.default_rng(0)
    for day in range(6):
        hours = 24.0 * day + np.arange(24)
        about = {"units": "hours since 2010-01-01", "bounds": "time_bnds"}
        fields = {
            f"v{number}": (("time", "y", "x"), rng.random((24, side, side), "f4"), {"units": "K"})
            for number in range(variables)
        }
        file = xr.Dataset(
            fields | {"time_bnds": (("time", "ends"), np.c_[hours, hours + 1])},
            {"time": ("time", hours, about), "y": np.arange(side), "x": np.arange(side)},
        )
        file.to_netcdf(folder / f"{day}.nc", format=format, unlimited_dims="time")


def bucket(folder: Path, _: int) -> None:
    """What a build downloads, as counted by the tests' S3 server on loopback."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from bench_archives import kept
    from support.bucket import serve_bucket

    import vstore

    print("\n| From a bucket, files of 3 MB | Bytes read | Requests a file |\n|---|--:|--:|")
    for format in ("NETCDF4", "NETCDF3_64BIT"):
        source = kept(folder / f"days-{format}", partial(days, format=format))
        sizes = [path.stat().st_size for path in source.iterdir()]
        with serve_bucket(folder) as server, tempfile.TemporaryDirectory() as scratch:
            vstore.build(f"s3://bucket/{source.name}", Path(scratch, "store"))
            share, requests = server.bytes_sent / sum(sizes), len(server.log) / len(sizes)
        print(f"| {format} | {share:.1%} | {requests:.0f} |")


def variables(folder: Path, _: int) -> None:
    """The CPU time of a scan against the number of variables. The first file warms up."""
    from bench_archives import kept

    from vstore.builder.options import Options
    from vstore.builder.scan.job import ScanJob, scan
    from vstore.schema.records import FileRecord
    from vstore.storage import files
    from vstore.storage.location import Location

    print("\n| Variables in a file | Scan, ms of CPU | For each variable |\n|---|--:|--:|")
    for count in (70, 280, 1120):
        source = kept(folder / f"variables-{count}", partial(days, variables=count, side=4))
        root, spent = Location.parse(source), []
        for fingerprint in files.list_files(root):
            started = time.process_time()
            if not isinstance(found := scan(ScanJob(root, fingerprint, Options())), FileRecord):
                sys.exit(str(found))
            spent.append((time.process_time() - started) * 1e3)
        middle = statistics.median(spent[1:])
        print(f"| {count:,} | {middle:.0f} | {middle / count:.2f} |")


def main() -> None:
    works = {work.__name__: work for work in (small, large, variables, bucket)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(works)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="needs about 8 GB")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--once", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        way, source, store = arguments.once
        build(way, Path(source), Path(store))
        return
    if unknown := set(arguments.work) - works.keys():
        parser.error(f"unknown work: {', '.join(unknown)}")
    for name in arguments.work or works:
        works[name](arguments.folder.resolve(), arguments.rounds)


if __name__ == "__main__":
    main()
