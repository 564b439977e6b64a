"""vstore's Loader against the best converted copy, on the work that training jobs do.

A is nowcasting on crops of radar, B a global model of 82 channels, and C many small patches. Name
parts of rows to run only those: `python scripts/bench_workloads.py "A 64" CCSDS`.
docs/performance.md explains the method and holds the current figures.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
from bench_gil import GilMeter, compile_meter
from bench_jobs import Box, Forecasting, Job, Nowcasting, Patches

import vstore

MB = 10**6
# With this many ticks, a share near 10% has a standard error of 1.3 points.
GIL_TICKS = 500
COPY_BATCHES = 4
FAR_BEHIND = 2


@dataclass(frozen=True)
class Row:
    label: str
    job: Job
    target: float | None
    """The most CPU time for a sample, as a multiple of the best copy's."""
    cache_bytes: int | None
    """None is the default cache, which an earlier epoch fills. Any other starts empty."""
    every: int = 1
    """An epoch takes only one in so many samples, to stay short."""
    mixing: str = "cache"
    on_disk: bool = False


def _nowcasting(side: int, warm: float, small: float, full: float, disk: float) -> list[Row]:
    # The 8 MB take a few frames, so they seldom hit, as any cache does on a real archive.
    job, name = Nowcasting(side), f"A {side}"
    return [
        Row(f"{name}, warm cache", job, warm, None, 4),
        Row(f"{name}, small cache", job, small, 30 * MB),
        Row(f"{name}, full shuffle", job, full, 8 * MB, 18, "full"),
        Row(f"{name}, full shuffle, disk cache", job, disk, 8 * MB, 3, "full", on_disk=True),
    ]


def _forecasting(layout: str, target: float | None, every: int = 1) -> Row:
    return Row(f"B {layout}", Forecasting(layout), target, 0, every)


ROWS = [
    *_nowcasting(256, warm=1.0, small=2, full=4, disk=1.1),
    *_nowcasting(64, warm=1.2, small=7, full=20, disk=1.3),
    _forecasting("old CDS", 0.8),
    _forecasting("GRIB simple", 0.8),
    _forecasting("GRIB CCSDS", 3.3),
    _forecasting("GRIB complex", 4),
    _forecasting("GRIB JPEG2000", None, every=36),
    _forecasting("new CDS", None, every=18),
    Row("B new CDS, warm cache", Forecasting("new CDS"), None, None),
    *(
        Row(f"B {layout}, disk cache", Forecasting(layout), 0.6, 0, on_disk=True)
        for layout in ("GRIB CCSDS", "GRIB complex", "GRIB JPEG2000", "new CDS")
    ),
    Row("C 32, warm cache", Patches(32), 0.5, None),
    Row("C 16, warm cache", Patches(16), 0.5, None),
    Row("C point, warm cache", Patches(1), 0.7, None),
]


class Training:
    """vstore's side of a row. It runs in a new process, whose peak memory is the row's."""

    def __init__(self, row: Row, store: Path, cache_dir: Path, gil_library: Path | None) -> None:
        self._row, self._store, self._epochs = row, store, count()
        self._options = {"cache_dir": cache_dir} if row.on_disk else {}
        self._meter = GilMeter(gil_library) if gil_library else None
        self._warm = self._samples() if row.cache_bytes is None else None
        if self._warm or row.on_disk:
            for _ in self._loader():
                pass

    def _samples(self) -> vstore.Samples:
        reader = vstore.Reader(self._store, cache_bytes=self._row.cache_bytes, **self._options)
        return self._row.job.samples(reader)[:: self._row.every]

    def _loader(self) -> vstore.Loader:
        samples = self._warm or self._samples()
        loader = vstore.Loader(samples, self._row.job.batch_size, mixing=self._row.mixing)
        loader.set_epoch(next(self._epochs))
        return loader

    def epoch(self) -> tuple[float, list[list[Box]]]:
        """Return the CPU seconds for a sample, and where the samples of each batch lie."""
        loader, places = self._loader(), []
        with self._meter.counting() if self._meter else nullcontext():
            started = time.process_time()
            for batch in loader:
                places.append({key: own for key, own in batch.items() if own.dtype.kind == "i"})
            seconds = time.process_time() - started
        boxes = [self._row.job.boxes(batch) for batch in places]
        return seconds / sum(map(len, boxes)), boxes

    def gil_share(self) -> float | None:
        while self._meter and self._meter.ticks < GIL_TICKS:
            self.epoch()
        return self._meter.share if self._meter else None

    def peak_bytes(self) -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def one_batch(self) -> tuple[list[Box], np.ndarray]:
        batch = next(iter(self._loader()))
        return self._row.job.boxes(batch), self._row.job.values(batch)


_training = cache(Training)


def _call(method: Callable, arguments: tuple) -> object:
    return method(_training(*arguments))


class Copy:
    """A Zarr copy, and the ways to read a batch from it. None of them opens anything again."""

    def __init__(self, path: Path, job: Job) -> None:
        import tensorstore
        import zarr
        from zarr.buffer.cpu import NDBuffer

        self._job, self._wrap = job, tensorstore.array
        self._buffer = NDBuffer.from_numpy_array
        self._tensorstore = tensorstore.open({"driver": "zarr3", "kvstore": path.as_uri()}).result()
        with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
            self._zarrs = zarr.open_array(path, mode="r")
        self._out: np.ndarray | None = None
        self.ways = {
            "zarrs": lambda boxes, _: [self._zarrs[box] for box in boxes],
            "zarrs, in place": self._zarrs_in_place,
            "tensorstore": lambda boxes, _: [self._tensorstore[b].read().result() for b in boxes],
            "tensorstore, in place": self._tensorstore_in_place,
        }

    def _zarrs_in_place(self, boxes: list[Box], out: np.ndarray) -> np.ndarray:
        for box, sample in zip(boxes, out, strict=True):
            self._zarrs.get_basic_selection(box, out=self._buffer(sample))
        return out

    def _tensorstore_in_place(self, boxes: list[Box], out: np.ndarray) -> np.ndarray:
        writes = [
            self._wrap(sample, copy=False, write=True).write(self._tensorstore[box].translate_to[0])
            for box, sample in zip(boxes, out, strict=True)
        ]
        for write in writes:
            write.result()
        return out

    def batch(self, way: str, boxes: list[Box]) -> np.ndarray:
        """Every batch overwrites the last one, which spares the copy fresh memory."""
        if self._out is None:
            self._out = np.ones((self._job.batch_size, *self._tensorstore[boxes[0]].shape), "f4")
        out = self._out[: len(boxes)]
        self._job.finish(self.ways[way](boxes, out), out)
        return out

    def seconds(self, way: str, batches: list[list[Box]]) -> float:
        """Return the CPU time for a sample. The copy has no cache, so a few batches tell it."""
        some = [batches[at * len(batches) // COPY_BATCHES] for at in range(COPY_BATCHES)]
        self.batch(way, some[-1])
        started = time.process_time()
        served = sum(len(self.batch(way, boxes)) for boxes in some)
        return (time.process_time() - started) / served


def measure(row: Row, store: Path, copy: Copy, rounds: int, gil_library: Path | None) -> str:
    """Return the row of the table. vstore and the ways to read the copy take turns."""
    ours, theirs = [], {way: [] for way in copy.ways}
    with (
        tempfile.TemporaryDirectory(dir=store.parent) as cache_dir,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):

        def ask(method: Callable) -> object:
            return process.submit(_call, method, (row, store, cache_dir, gil_library)).result()

        for _ in range(rounds):
            seconds, batches = ask(Training.epoch)
            ours.append(seconds)
            for way, own in theirs.items():
                own.append(copy.seconds(way, batches))
            limit = FAR_BEHIND * min(map(min, theirs.values()))
            theirs = {way: own for way, own in theirs.items() if min(own) <= limit}
        share, peak = ask(Training.gil_share), ask(Training.peak_bytes)
        boxes, values = ask(Training.one_batch)
    for way in theirs:
        if not np.allclose(copy.batch(way, boxes), values, rtol=0, atol=1e-4):
            sys.exit(f"{row.label}: vstore and {way} give different values.")
    best = min(theirs, key=lambda way: median(theirs[way]))
    ratios = np.divide(ours, theirs[best])
    ratio = round(float(median(ratios)), 2)
    cells = [
        row.label,
        _milliseconds(median(ours)),
        _milliseconds(median(theirs[best])),
        best,
        f"**{ratio:.2f}**",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        "" if row.target is None else f"{row.target:g}{', missed' * (ratio > row.target)}",
        "no `cc`" if share is None else f"{share:.0%}",
        f"{peak / MB:,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):,g}"


def main() -> None:
    # The measured processes import this module too, and must not load the writers' libraries.
    import bench_archives as archives
    import bench_workload_data as data

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="A, B, C, or words of a row; by default all")
    parser.add_argument("--folder", type=Path, default=archives.FOLDER, help="keeps 1.3 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepare", action="store_true", help="only write the archives")
    arguments = parser.parse_args()
    chosen = set() if arguments.parts else set(ROWS)
    for part in arguments.parts:
        found = [r for r in ROWS if (part == r.job.workload if len(part) == 1 else part in r.label)]
        if not found:
            parser.error(f"no row has {part!r}. The rows are: {'; '.join(r.label for r in ROWS)}")
        chosen.update(found)
    rows, folder = [row for row in ROWS if row in chosen], arguments.folder.resolve()
    sources, copies = {}, {}
    for job in (row.job for row in rows):
        own = folder / (f"A-{archives.RAIN}" if job.workload == "A" else job.workload)
        name = job.archive.replace(" ", "-")
        sources[job.archive] = archives.kept(own / name, data.ARCHIVES[job.archive])
        copies[job.workload] = archives.kept(own / "copy.zarr", data.COPIES[job.workload])
    if arguments.prepare:
        return
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        gil_library = compile_meter(Path(scratch))
        print(f"### CPU time for a sample (median of {arguments.rounds}, {archives.RAIN} rain)\n")
        print(
            "| | vstore, ms | Copy, ms | Its best reader | Ratio | Range | Target | GIL held "
            "| Peak, MB |"
        )
        print("|---|--:|--:|---|--:|--:|--:|--:|--:|", flush=True)
        for row in rows:
            source, store = sources[row.job.archive], Path(scratch, row.job.archive)
            if not store.exists():
                archives.command("build", source, store)
                if row.job.workload == "A":
                    archives.command("stats", store)
            copy = Copy(copies[row.job.workload], row.job)
            for path in (source, copies[row.job.workload]):
                archives.read_into_page_cache(path)
            print(measure(row, store, copy, arguments.rounds, gil_library), flush=True)


if __name__ == "__main__":
    main()
