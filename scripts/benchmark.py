"""vstore against its peers in one run: `make bench`, or `python scripts/benchmark.py [WORK ...]`.

Each contestant has a process of its own, and they take turns in rounds. All must give the same
values. docs/performance.md holds the current figures and explains the rows.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import bench_archives as archives
import bench_peers as peers
import minio_server
import numpy as np
import psutil
import xxhash
from bench_peers import CROP, LENGTH, Setup

import vstore
from vstore.sample.epochs import CACHE_HEADROOM, Locality, shuffled_order

ROUNDS = 3
WINDOWS_A_ROUND = 15
LOADER_WINDOWS, SLOW_LOADER_WINDOWS = 300, 50
SAMPLED_CELLS = 997

type Key = tuple[int, ...]
"""A window's first step and, for a crop, its corner."""


@dataclass
class Round:
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: float = 0
    peak_bytes: int = 0
    digests: dict[Key, int] = field(default_factory=dict)


def digest(arrays: list, stride: int) -> int:
    """Of every `stride`-th cell. Epochs are sampled, or hashing would give prefetchers time."""
    cells = (array.reshape(-1)[::stride] for array in arrays)
    return xxhash.xxh3_64_intdigest(b"".join(np.where(c == c, c, -7).tobytes() for c in cells))


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    total = 0.0
    for child in family()[1:]:
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total + time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def peak_bytes() -> int:
    """Of the largest single process."""
    peaks = [resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024]
    for process in family():
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks.append(int(status.split("VmHWM:")[1].split()[0]) * 1024)
    return max(peaks)


def region_of(key: Key) -> tuple:
    return tuple(slice(corner, corner + CROP) for corner in key[1:])


@cache
def opened(name: str, setup: Setup) -> peers.Read:
    ways = peers.READS | {
        "vstore points": peers.reader_points,
        "xarray points": peers.xarray_points,
    }
    read = ways[name](setup)
    read(0, ())
    return read


def time_reads(name: str, setup: Setup, keys: list[Key], stride: int) -> Round:
    read, result = opened(name, setup), Round()
    for key in keys:
        started, cpu = time.perf_counter(), time.process_time()
        arrays = read(key[0], region_of(key))
        result.seconds.append(time.perf_counter() - started)
        result.cpu_seconds += (time.process_time() - cpu) / len(keys)
        if arrays:
            result.digests[key] = digest(arrays, stride)
        del arrays
    result.peak_bytes = peak_bytes()
    return result


def time_epoch(serve: Callable[..., Iterator], setup: Setup, seed: int, limit: int | None) -> Round:
    """From a cold cache. The clock starts with the first item, so opening counts for no one."""
    items, result = serve(setup, seed), Round()
    next(items)
    started, cpu = time.perf_counter(), cpu_seconds()
    for key, arrays in itertools.islice(items, limit):
        result.digests[key] = digest(arrays, SAMPLED_CELLS)
    result.seconds = [(time.perf_counter() - started) / len(result.digests)]
    result.cpu_seconds = (cpu_seconds() - cpu) / len(result.digests)
    result.peak_bytes = peak_bytes()
    return result


def time_build(build: Callable[[Path, Path], object], source: Path) -> Round:
    import icechunk
    import virtualizarr  # noqa: F401  Loaded before the clock starts, for all alike.
    import xarray as xr

    with tempfile.TemporaryDirectory() as folder:
        started, cpu = time.perf_counter(), cpu_seconds()
        build(source, Path(folder, "store"))
        result = Round([time.perf_counter() - started], cpu_seconds() - cpu, peak_bytes())
        access = {f"{source.as_uri()}/": icechunk.credentials.LocalFileSystemAccess}
        storage = icechunk.local_filesystem_storage(f"{folder}/store")
        session = icechunk.Repository.open(storage, None, access).readonly_session("main")
        rain = xr.open_zarr(session.store, chunks=None).RR
        result.digests[()] = digest([rain.time.values.view("i8"), rain[::5001].values], 1)
    return result


def quiet() -> None:
    warnings.simplefilter("ignore")


def contest(title: str, entries: dict[str, Callable[[dict[str, list[Round]]], Callable]]) -> None:
    """Each entry makes its next round's call from the rounds so far. The first is vstore."""
    rounds: dict[str, list[Round]] = {name: [] for name in entries}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {n: stack.enter_context(ProcessPoolExecutor(1, spawn, quiet)) for n in entries}
        for _, (name, call) in itertools.product(range(ROUNDS), entries.items()):
            rounds[name].append(pools[name].submit(call(rounds)).result())
    ours, *_ = rounds.values()
    expected = {key: value for one in ours for key, value in one.digests.items()}
    our_time = statistics.median(s for one in ours for s in one.seconds)
    print(f"\n### {title}\n")
    print("| | Median, ms | Quartiles, ms | CPU, ms | Peak, MB | Time over vstore's |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, own in rounds.items():
        found = {key: value for one in own for key, value in one.digests.items()}
        shared = found.keys() & expected.keys()
        if name != "floor" and (not shared or any(found[key] != expected[key] for key in shared)):
            sys.exit(f"{name} does not give the values that vstore gives.")
        low, middle, high = (
            np.percentile([s for one in own for s in one.seconds], [25, 50, 75]) * 1e3
        )
        cpu, peak = statistics.median(r.cpu_seconds for r in own), max(r.peak_bytes for r in own)
        print(
            f"| {name} | {middle:,.1f} | {low:,.1f}-{high:,.1f} | {cpu * 1e3:,.1f} "
            f"| {peak / 1e6:,.0f} | {middle / 1e3 / our_time:.2f} |",
            flush=True,
        )


def random_reads(name: str, setup: Setup) -> Callable:
    def call(rounds: dict[str, list[Round]]) -> Callable:
        rng = np.random.default_rng(min(map(len, rounds.values())))
        firsts = rng.integers(0, setup.steps - LENGTH, WINDOWS_A_ROUND).tolist()
        return partial(time_reads, name, setup, [(at,) for at in firsts], 1)

    return call


def epoch(serve: Callable, setup: Setup, limit: int | None = None) -> Callable:
    return lambda rounds: partial(time_epoch, serve, setup, min(map(len, rounds.values())), limit)


def part_of_epoch(name: str, setup: Setup) -> Callable:
    """A peer that keeps nothing between windows reads an even sample of vstore's last epoch."""

    def call(rounds: dict[str, list[Round]]) -> Callable:
        keys = list(rounds["vstore"][-1].digests)
        return partial(
            time_reads, name, setup, keys[:: len(keys) // WINDOWS_A_ROUND], SAMPLED_CELLS
        )

    return call


ARCHIVES = {
    "RADKLIM, deflate": partial(archives.radklim, shuffle=False),
    "RADKLIM, shuffle + deflate": partial(archives.radklim, shuffle=True),
    "ERA5-like": archives.era5_like,
    "tiny chunks": archives.tiny_chunks,
}
RADKLIM, OTHERS = list(ARCHIVES)[:2], list(ARCHIVES)[2:]


@cache
def prepared(folder: Path, archive: str) -> Setup:
    from vstore.cli import Format, export

    source = archives.kept(folder / "".join(filter(str.isalnum, archive)), ARCHIVES[archive])
    store = source.with_name(f"{source.name}.icechunk")
    shutil.rmtree(store, ignore_errors=True)
    vstore.build(source, store)
    reader = vstore.Reader(store)
    setup = Setup(source, str(store), tuple(reader.variables), len(reader.times))
    for shuffle in ("noshuffle", "shuffle"):
        archives.kept(setup.beside(shuffle), partial(peers.write_zarr_copy, setup, shuffle))
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        export(setup.store, str(setup.beside("json")), Format.KERCHUNK, overwrite=True)
    return setup


def windows(folder: Path, names: list[str] = RADKLIM) -> None:
    for archive in names:
        setup = prepared(folder, archive)
        entries = {name: random_reads(name, setup) for name in peers.READS}
        contest(f"Random 12-step window, cache off: {archive}", entries)


def epochs(folder: Path, names: list[str] = RADKLIM) -> None:
    for archive in names:
        setup = prepared(folder, archive)
        entries = {
            "vstore": epoch(peers.reader_epoch, setup),
            "insitubatch": epoch(peers.insitubatch_epoch, setup),
            "xr.open_zarr": part_of_epoch("xr.open_zarr", setup),
            "Zarr copy, LZ4": part_of_epoch("Zarr copy, LZ4", setup),
        }
        contest(f"Shuffled epoch, per window: {archive}", entries)


def layouts(folder: Path) -> None:
    windows(folder, OTHERS)
    epochs(folder, OTHERS[:1])


def loader(folder: Path) -> None:
    for archive in RADKLIM:
        setup = prepared(folder, archive)
        entries = {
            "vstore": epoch(partial(peers.loader_epoch, "vstore"), setup, LOADER_WINDOWS),
            "xarray dataset": epoch(
                partial(peers.loader_epoch, "xarray"), setup, SLOW_LOADER_WINDOWS
            ),
        }
        contest(
            f"Shuffled epoch through a DataLoader with 2 workers, per window: {archive}", entries
        )


def crops(folder: Path) -> None:
    for archive in RADKLIM:
        setup = prepared(folder, archive)
        others = {name: part_of_epoch(name, setup) for name in ("xr.open_zarr", "Zarr copy, LZ4")}
        entries = {"vstore": epoch(peers.crop_epoch, setup), **others}
        contest(f"Shuffled epoch of 256 x 256 crops, per crop: {archive}", entries)


def points(folder: Path) -> None:
    setup = prepared(folder, RADKLIM[0])
    entries = {name: random_reads(name, setup) for name in ("vstore points", "xarray points")}
    contest(f"The rows of a 12-hour window, as WeatherGenerator takes them: {RADKLIM[0]}", entries)


def s3(folder: Path) -> None:
    if not shutil.which(os.environ.get("MINIO", "minio")):
        print("\nS3 is not measured: MinIO is not installed. `make bench` installs it.")
        return
    local = prepared(folder, RADKLIM[0])
    with tempfile.TemporaryDirectory() as data, minio_server.serve(Path(data)) as endpoint:
        os.environ.update(minio_server.environment(endpoint))
        minio_server.upload(endpoint, local.source, "source")
        vstore.build("s3://bucket/source", "s3://bucket/store")
        setup = replace(local, store="s3://bucket/store")
        entries = {name: random_reads(name, setup) for name in ("vstore", "xr.open_zarr")}
        contest(f"Random 12-step window from MinIO on loopback, cache off: {RADKLIM[0]}", entries)


def build(folder: Path) -> None:
    source = archives.kept(folder / "YW", partial(archives.five_minute_files, count=200))
    ways = {
        "vstore": vstore.build,
        "VirtualiZarr by hand": partial(peers.build_by_hand, False),
        "the same, on all cores": partial(peers.build_by_hand, True),
    }
    entries = {
        name: lambda _, way=way: partial(time_build, way, source) for name, way in ways.items()
    }
    contest("Build of 200 files of 288 full-size steps", entries)


def shuffling(_: Path) -> None:
    """How the order of an epoch over all of RADKLIM RW compares with a uniform shuffle."""
    count, frame_bytes, batch = 201_600 - LENGTH + 1, 1100 * 900 * 4, 32
    print(f"\n### Order of {count:,} windows, in batches of {batch}\n")
    print("| Order | Distance between neighbours | Pairs in a batch that share a step |")
    print("|---|--:|--:|")
    caches = {"in time order": None, "0.8 GB of cache": 0.8e9, "8 GB of cache": 8e9, "full": 0}
    for name, size in caches.items():
        order = np.arange(count)
        if size is not None:
            runs = Locality(1, LENGTH, CACHE_HEADROOM * size / frame_bytes).runs(count)
            order = shuffled_order(count, *runs, np.random.default_rng(0))
        batches = order[: count // batch * batch].reshape(-1, batch)
        close = (np.abs(batches[:, :, None] - batches[:, None]) < LENGTH).sum() - batches.size
        distance = np.abs(np.diff(order)).mean() / (count / 3)
        print(f"| {name} | {distance:.2f} | {close / (batches.size * (batch - 1)):.2%} |")


def main() -> None:
    everything = windows, epochs, loader, crops, layouts, points, s3, build, shuffling
    works = {work.__name__: work for work in everything}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(works)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="needs about 12 GB")
    arguments = parser.parse_args()
    if unknown := set(arguments.work) - works.keys():
        parser.error(f"unknown work: {', '.join(unknown)}")
    rain = "real radar rain" if archives.MAKE_ARCHIVE.exists() else "made-up rain"
    print(f"{peers.CORES} cores, {rain}, {ROUNDS} rounds.")
    for name in arguments.work or works:
        works[name](arguments.folder.resolve())


if __name__ == "__main__":
    main()
