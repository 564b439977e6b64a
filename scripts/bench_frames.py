"""Whole frames, against other ways to read them: `python scripts/bench_frames.py [PART ...]`.

The times are those of the clock, not of the CPU. docs/performance.md holds the current figures.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import bench_archives as archives
import bench_peers as peers
import numpy as np
from bench_contest import contest, epoch, random_reads
from bench_peers import BATCH, LENGTH, Setup

import vstore
from vstore.sample.epochs import shuffled_order
from vstore.sample.locality import cache_use

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.bucket import serve_bucket

RAIN_CACHE = 40 * 10**6
RADKLIM_RW_STEPS = 201_600
CACHED, FULL, RANDOM = "cache order, 40 MB", "full shuffle, no cache", "random, no cache"
RADKLIM, ERA5, TINY = "RADKLIM", "ERA5-like", "tiny-chunks"
ARCHIVES = {RADKLIM: archives.radklim, ERA5: archives.era5_like, TINY: archives.tiny_chunks}


@dataclass(frozen=True)
class Bench:
    folder: Path
    scratch: Path
    rounds: int

    def setup(self, archive: str) -> Setup:
        return prepared(self, archive)


def built(source: Path, store: Path, url: str | None = None) -> Setup:
    archives.command("build", url or source, store)
    reader = vstore.Reader(store)
    opening = json.loads(archives.command("info", store, "--json"))["open_without_vstore"]
    return Setup(source, str(store), tuple(reader.variables), len(reader.times), opening)


@cache
def prepared(bench: Bench, archive: str) -> Setup:
    """The files and their copy are kept. The store is new, so that it is this version's."""
    source = archives.kept(bench.folder / archive, ARCHIVES[archive])
    setup = built(source, bench.scratch / archive)
    archives.kept(setup.copy, partial(peers.write_zarr_copy, setup))
    return setup


def batches(bench: Bench) -> None:
    setup = bench.setup(RADKLIM)
    tensors = partial(peers.loader, setup, tensors=True)
    workers = partial(peers.vstore_dataloader, setup, RAIN_CACHE)
    contestants = {
        "`vstore.torch.Loader`": epoch(CACHED, partial(tensors, RAIN_CACHE), 150),
        "The same without a cache": epoch(FULL, partial(tensors, 0), 40),
        "`ShuffledDataset`, 2 workers": epoch(f"{CACHED} each", workers, 10),
        "An xarray dataset, 2 workers": epoch(FULL, partial(peers.xarray_dataloader, setup), 6),
        "Copy, zarrs into one batch": epoch(FULL, partial(peers.zarrs_batches, setup), 40),
    }
    contest(f"Batches of {BATCH}, for each window: {RADKLIM}", contestants, bench.rounds)


def model(bench: Bench) -> None:
    loader = epoch(FULL, partial(peers.loader, bench.setup(RADKLIM), 0), 80, 0.08)
    title = f"With a model that takes 80 ms a batch, for each window: {RADKLIM}"
    (score,) = contest(title, {"Loader": loader}, 1).values()
    print(f"\nThe model waits {score.waited:.1%} of its time.")


def bucket(bench: Bench) -> None:
    local = bench.setup(RADKLIM)
    shutil.copytree(local.source, bench.scratch / "bucket" / "source")
    with serve_bucket(bench.scratch / "bucket") as server:
        remote = built(local.source, bench.scratch / "remote", f"{server.url}/source")
        server.set(latency=0.1)
        contestants = {
            "Loader, local files": epoch(FULL, partial(peers.loader, local, 0), 60),
            "Loader, bucket": epoch(FULL, partial(peers.loader, remote, 0), 60),
        }
        title = f"From a bucket with 100 ms a request, for each window: {RADKLIM}"
        contest(title, contestants, bench.rounds)


def order(bench: Bench) -> None:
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
        pairs = close / (rows.size * (batch - 1))
        distance = np.abs(np.diff(indices)).mean() / (count / 3)
        print(f"| {name} | {distance:.2f} | {pairs:.2%} |")


def windows(bench: Bench) -> None:
    ways = {
        "vstore": peers.reader,
        "`xr.open_zarr`": peers.open_zarr,
        "netCDF4": peers.netcdf4,
        "Copy, zarrs into one array": peers.zarrs_in_place,
        "Copy, tensorstore": peers.tensorstore_copy,
    }
    for archive, count in ((RADKLIM, 10), (ERA5, 5), (TINY, 3)):
        setup = bench.setup(archive)
        reads = partial(random_reads, RANDOM, items=setup.windows, count=count)
        contestants = {name: reads(way, setup) for name, way in ways.items()}
        contest(f"One window of {LENGTH} steps: {archive}", contestants, bench.rounds)


def main() -> None:
    parts = {part.__name__: part for part in (batches, model, bucket, order, windows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--folder", type=Path, default=archives.FOLDER, help="keeps 3 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="only write the archives")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts: {', '.join(unknown)}")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", ICECHUNK_NO_LOGS="1")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.folder.resolve(), Path(scratch), arguments.rounds)
        if arguments.prepare:
            for archive in ARCHIVES:
                bench.setup(archive)
            return
        for name in arguments.parts or parts:
            parts[name](bench)


if __name__ == "__main__":
    main()
