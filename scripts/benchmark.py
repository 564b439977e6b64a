"""Reading and loading, against the peers in one run: `python scripts/benchmark.py [ROW ...]`.

It ends with a table of the targets that its rows bear on. docs/performance.md holds the current
figures and explains them.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import bench_archives as archives
import bench_peers as peers
import numpy as np
from bench_contest import Contestant, Score, contest, epoch, part_of_epoch, random_reads
from bench_peers import BATCH, LENGTH, Setup

import vstore
from vstore.sample.epochs import shuffled_order
from vstore.sample.locality import cache_use

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.bucket import serve_bucket

MB = 10**6
RAIN_CACHE, AIR_CACHE = 40 * MB, 200 * MB
BATCH_BYTES = BATCH * LENGTH * 1100 * 900 * 4
RADKLIM_RW_STEPS = 201_600
RANDOM, FULL = "random, no cache", "full shuffle, no cache"
IN_PLACE = "LZ4 copy, zarrs, one reused array"

RADKLIM, SHUFFLED_BYTES = "RADKLIM, deflate", "RADKLIM, shuffle + deflate"
ERA5, TINY = "ERA5-like", "tiny chunks"
ARCHIVES = {
    RADKLIM: partial(archives.radklim, shuffle=False),
    SHUFFLED_BYTES: partial(archives.radklim, shuffle=True),
    ERA5: archives.era5_like,
    TINY: archives.tiny_chunks,
}


@dataclass(frozen=True)
class Target:
    what: str
    figure: str
    target: str
    is_met: bool


@dataclass(frozen=True)
class Bench:
    folder: Path
    rounds: int

    def setup(self, archive: str) -> Setup:
        return prepared(self.folder, archive)

    def contest(self, title: str, contestants: dict[str, Contestant]) -> dict[str, Score]:
        return contest(title, contestants, self.rounds)


def command(*words: object) -> str:
    line = [sys.executable, "-m", "vstore", *map(str, words)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def described(source: Path, store: Path) -> Setup:
    reader = vstore.Reader(store)
    opening = json.loads(command("info", store, "--json"))["open_without_vstore"]
    return Setup(source, str(store), tuple(reader.variables), len(reader.times), opening)


@cache
def prepared(folder: Path, archive: str) -> Setup:
    source = archives.kept(folder / "".join(filter(str.isalnum, archive)), ARCHIVES[archive])
    store = archives.kept(
        source.with_name(f"{source.name}.icechunk"), partial(vstore.build, source)
    )
    setup = described(source, store)
    archives.kept(setup.beside("zarr"), partial(peers.write_zarr_copy, setup))
    archives.kept(
        setup.beside("json"), lambda path: command("export", store, path, "--format", "kerchunk")
    )
    stored, copied = (megabytes_in(path) for path in (source, setup.beside("zarr")))
    print(f"\n{archive}: {setup.steps:,} steps; files {stored:,} MB, LZ4 copy {copied:,} MB.")
    return setup


def megabytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) // MB


def cached(cache_bytes: int) -> str:
    return f"cache order, {cache_bytes // MB} MB"


def speedup(what: str, ours: Score, theirs: Score, target: float) -> Target:
    ratio = theirs.seconds / ours.seconds
    return Target(what, f"{ratio:.2f}x", f"{target:g}x", ratio >= target)


def memory(what: str, score: Score, cache_bytes: int) -> Target:
    limit = cache_bytes + 4 * BATCH_BYTES + 300 * MB
    figure, target = f"{score.peak_bytes / MB:,.0f} MB", f"at most {limit / MB:,.0f} MB"
    return Target(f"Peak memory, {what}", figure, target, score.peak_bytes <= limit)


def loader(bench: Bench) -> Iterator[Target]:
    setup = bench.setup(RADKLIM)
    serve = partial(peers.loader, setup, tensors=True)
    scores = bench.contest(
        f"Batches of {BATCH}, per window: {RADKLIM}",
        {
            "torch.Loader": epoch(cached(RAIN_CACHE), partial(serve, RAIN_CACHE)),
            "torch.Loader, no cache": epoch(FULL, partial(serve, 0), 60),
            "xarray, 2 workers": epoch(FULL, partial(peers.xarray_dataloader, setup), 8),
        },
    )
    ours, uncached, xarray = scores.values()
    against = "Against an xarray dataset in a DataLoader with 2 workers; 40 MB of cache"
    yield speedup(against, ours, xarray, 18)
    yield speedup("The same with a full shuffle and no cache", uncached, xarray, 9)


def batches(bench: Bench) -> Iterator[Target]:
    setup = bench.setup(RADKLIM)
    workers = partial(peers.vstore_dataloader, setup, RAIN_CACHE)
    scores = bench.contest(
        f"Other ways to batches of {BATCH}, per window: {RADKLIM}",
        {
            "Loader": epoch(cached(RAIN_CACHE), partial(peers.loader, setup, RAIN_CACHE), 150),
            "ShuffledDataset, 2 workers": epoch(f"{cached(RAIN_CACHE)} each", workers, 16),
            "LZ4 copy, zarrs, one reused batch": epoch(
                FULL, partial(peers.zarrs_batches, setup), 60
            ),
        },
    )
    yield memory("40 MB of cache", scores["Loader"], RAIN_CACHE)


def model(bench: Bench) -> Iterator[Target]:
    serve = partial(peers.loader, bench.setup(RADKLIM), 0)
    title = f"With a model that sleeps 80 ms a batch, per window: {RADKLIM}"
    (score,) = bench.contest(title, {"Loader": epoch(FULL, serve, 80, 0.08)}).values()
    what = "Time that a model with 80 ms steps waits, full shuffle, no cache"
    yield Target(what, f"{score.waited:.1%}", "under 10%", score.waited < 0.1)
    yield memory("no cache", score, 0)


def bucket(bench: Bench) -> Iterator[Target]:
    local = bench.setup(RADKLIM)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(local.source, Path(folder, "bucket", "source"))
        with serve_bucket(Path(folder, "bucket")) as server:
            vstore.build(f"{server.url}/source", Path(folder, "store"))
            remote = described(local.source, Path(folder, "store"))
            reads = partial(random_reads, RANDOM, items=remote.windows, count=5)
            bench.contest(
                f"A window from a bucket on loopback: {RADKLIM}",
                {"vstore": reads(peers.reader, remote), "xarray": reads(peers.open_zarr, remote)},
            )
            server.set(latency=0.1)
            near, far = bench.contest(
                f"Batches of {BATCH} from a bucket with 100 ms a request, per window: {RADKLIM}",
                {
                    "Loader, local files": epoch(FULL, partial(peers.loader, local, 0), 60),
                    "Loader, bucket": epoch(FULL, partial(peers.loader, remote, 0), 60),
                },
            ).values()
    ratio = far.seconds / near.seconds
    what = "From a bucket with 100 ms a request, against local; full shuffle, no cache"
    yield Target(what, f"{ratio:.2f}x the time", "at most 1.5x", ratio <= 1.5)


def _epochs(
    bench: Bench, archive: str, cache_bytes: int, limit: int | None, count: int
) -> dict[str, Score]:
    setup = bench.setup(archive)
    some = partial(part_of_epoch, "the same order, no cache")
    return bench.contest(
        f"`windows.shuffled()`, per window: {archive}",
        {
            "vstore": epoch(
                cached(cache_bytes),
                partial(peers.shuffled, setup, cache_bytes),
                limit,
                reads_ahead=False,
            ),
            "LZ4 copy, zarrs": some(peers.zarrs_copy, setup, count=count),
            IN_PLACE: some(peers.zarrs_in_place, setup, count=count),
            "LZ4 copy, tensorstore": some(peers.tensorstore_copy, setup, count=count // 2),
            "xr.open_zarr": some(peers.open_zarr, setup, count=5),
        },
    )


def shuffled(bench: Bench) -> Iterator[Target]:
    scores = _epochs(bench, RADKLIM, RAIN_CACHE, None, count=60)
    what = "`windows.shuffled()` with 40 MB of cache, against zarrs on an LZ4 Zarr copy"
    yield speedup(what, scores["vstore"], scores["LZ4 copy, zarrs"], 1.3)
    what = "The same if zarrs overwrites one array, so that no window can be kept"
    yield speedup(what, scores["vstore"], scores[IN_PLACE], 1.3)


def shuffled_era5(bench: Bench) -> None:
    _epochs(bench, ERA5, AIR_CACHE, 200, count=8)


def insitubatch(bench: Bench) -> None:
    """One whole epoch, since it decodes large blocks ahead, which a part would not pay back."""
    setup = bench.setup(RADKLIM)
    contestants = {
        "vstore": epoch(cached(RAIN_CACHE), partial(peers.shuffled, setup, RAIN_CACHE)),
        "insitubatch": epoch("its own order and cache", partial(peers.insitubatch_epoch, setup)),
    }
    bench.contest(f"One whole epoch, per window: {RADKLIM}", contestants)


def order(bench: Bench) -> Iterator[Target]:
    """The order of all of RADKLIM RW, if its frames compress as those of the archive do."""
    count, batch, setup = RADKLIM_RW_STEPS - LENGTH + 1, 32, bench.setup(RADKLIM)
    print(f"\n### Order of {count:,} windows, in batches of {batch}\n")
    print("| Order | Distance between neighbours | Pairs in a batch that share a step |")
    print("|---|--:|--:|")
    readers = {
        "40 MB of cache": vstore.Reader(setup.store, cache_bytes=RAIN_CACHE),
        "default cache": vstore.Reader(setup.store),
        "full shuffle": vstore.Reader(setup.store, cache_bytes=0),
    }
    pairs = {}
    for name, reader in readers.items():
        windows = reader.windows(LENGTH)
        grouping, _ = cache_use(
            count,
            windows._locality(),  # noqa: SLF001
            windows._archives(),  # noqa: SLF001
            lambda some, own=windows: own._plan(some % len(own), 0).chunks,  # noqa: SLF001
            "cache",
        )
        indices = shuffled_order(np.arange(count), grouping, np.random.default_rng(0))
        rows = indices[: count // batch * batch].reshape(-1, batch)
        close = (np.abs(rows[:, :, None] - rows[:, None]) < LENGTH).sum() - rows.size
        pairs[name] = close / (rows.size * (batch - 1))
        distance = np.abs(np.diff(indices)).mean() / (count / 3)
        print(f"| {name} | {distance:.2f} | {pairs[name]:.2%} |")
    what = "Pairs in a batch of 32 that share a step, all of RADKLIM RW, default cache"
    yield Target(what, f"{pairs['default cache']:.2%}", "under 1%", pairs["default cache"] < 0.01)


def float32(bench: Bench) -> Iterator[Target]:
    setup = bench.setup(ERA5)
    reads = partial(random_reads, RANDOM, items=setup.windows, count=12)
    ours, tuned, plain, _ = bench.contest(
        f"A window as float32: {ERA5}",
        {
            "vstore": reads(peers.reader, setup, "float32"),
            "netCDF4, unpacked by hand in float32": reads(
                peers.netcdf4, setup, "float32", exact=False
            ),
            "netCDF4, unpacked by itself": reads(peers.netcdf4_as_it_comes, setup),
            "floor": reads(peers.floor, setup),
        },
    ).values()
    best = min(tuned, plain, key=lambda score: score.seconds)
    yield speedup("ERA5-like packed window as float32, against netCDF4", ours, best, 3.5)


def _windows(bench: Bench, archive: str, count: int) -> None:
    setup = bench.setup(archive)
    reads = partial(random_reads, RANDOM, items=setup.windows, count=count)
    # These decode as xr.open_zarr does, so one archive is enough for them.
    through_zarr = {"Kerchunk": peers.kerchunk, "xbatcher": peers.xbatcher}
    through_zarr = through_zarr if archive == RADKLIM else {}
    bench.contest(
        f"A window of {LENGTH} steps: {archive}",
        {
            "vstore": reads(peers.reader, setup),
            "xr.open_zarr": reads(peers.open_zarr, setup),
            "netCDF4": reads(peers.netcdf4, setup),
            **{name: reads(way, setup) for name, way in through_zarr.items()},
            "LZ4 copy, zarrs": reads(peers.zarrs_copy, setup),
            IN_PLACE: reads(peers.zarrs_in_place, setup),
            "LZ4 copy, tensorstore": reads(peers.tensorstore_copy, setup),
            "LZ4 copy, zarr-python": reads(peers.zarr_copy, setup),
            "floor": reads(peers.floor, setup),
        },
    )


def crops(bench: Bench) -> None:
    setup = bench.setup(RADKLIM)
    some = partial(part_of_epoch, "the same order, no cache")
    bench.contest(
        f"Batches of 256 x 256 crops, per crop: {RADKLIM}",
        {
            "Loader": epoch(cached(RAIN_CACHE), partial(peers.crop_loader, setup, RAIN_CACHE), 200),
            "xr.open_zarr": some(peers.open_zarr, setup, count=8),
            "LZ4 copy, zarrs": some(peers.zarrs_copy, setup, count=60),
        },
    )


def two_stores(bench: Bench) -> None:
    setups = bench.setup(RADKLIM), bench.setup(ERA5)
    serve = partial(peers.two_store_loader, *setups, 15 * MB)
    bench.contest(
        f"Samples of two stores, per sample: {RADKLIM} and {ERA5}",
        {
            "Loader": epoch(f"{cached(15 * MB)} each", serve),
            "xarray by hand": part_of_epoch(
                "the same order, no cache", peers.two_store_xarray, *setups, count=10
            ),
        },
    )


def points(bench: Bench) -> None:
    setup = bench.setup(RADKLIM)
    reads = partial(random_reads, RANDOM, items=setup.windows, count=6)
    bench.contest(
        f"The rows of a 12-hour window, as WeatherGenerator takes them: {RADKLIM}",
        {"vstore": reads(peers.reader_points, setup), "xarray": reads(peers.xarray_points, setup)},
    )


TIMED_TARGETS = {row.__name__: row for row in (loader, model, bucket, shuffled, float32)}
TARGET_ROWS = TIMED_TARGETS | {"order": order, "batches": batches}
ROWS = TARGET_ROWS | {
    "windows": partial(_windows, archive=RADKLIM, count=16),
    "windows-shuffle": partial(_windows, archive=SHUFFLED_BYTES, count=12),
    "windows-era5": partial(_windows, archive=ERA5, count=8),
    "windows-tiny": partial(_windows, archive=TINY, count=4),
    "shuffled-era5": shuffled_era5,
    "insitubatch": insitubatch,
    "crops": crops,
    "two-stores": two_stores,
    "points": points,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"any of {', '.join(ROWS)}; `targets` (the first {len(TARGET_ROWS)}); by default all",
    )
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="keeps 3 GB of archives"
    )
    parser.add_argument("--rounds", type=int, help="by default 3 for a timed target, else 1")
    parser.add_argument("--prepare", action="store_true", help="only write what is lacking there")
    arguments = parser.parse_args()
    names = [
        n for row in arguments.rows or ROWS for n in (TARGET_ROWS if row == "targets" else [row])
    ]
    if unknown := set(names) - ROWS.keys():
        parser.error(f"unknown rows: {', '.join(unknown)}")
    folder = arguments.folder.resolve()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", ICECHUNK_NO_LOGS="1")
    if arguments.prepare:
        for archive in ARCHIVES:
            prepared(folder, archive)
        return
    rain = "real radar rain" if archives.MAKE_ARCHIVE.exists() else "made-up rain"
    print(f"{peers.CORES} cores, {rain}.")
    targets = []
    for name in names:
        rounds = arguments.rounds or (3 if name in TIMED_TARGETS else 1)
        targets += ROWS[name](Bench(folder, rounds)) or ()
    if targets:
        print("\n### Targets\n\n| | Measured | Target | |\n|---|--:|--:|---|")
    for target in targets:
        verdict = "met" if target.is_met else "MISSED"
        print(f"| {target.what} | {target.figure} | {target.target} | {verdict} |")


if __name__ == "__main__":
    main()
