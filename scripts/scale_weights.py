"""What `min_valid` and `weight_by` cost on a radar archive of RADKLIM YW's length and grid."""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import vstore

STEPS, CROP, MIN_VALID, DRAWS, ROUNDS = 2_400_000, 256, 0.9, 30, 3
PAST, FUTURE = ([f"{5 * step}min" for step in steps] for steps in (range(-3, 1), range(1, 19)))
REGION = {"y": slice(100, 700), "x": slice(250, 750)}
CASES = {
    "Rain": ("RR", None, True),
    "Rain in a region of 600 x 500": ("RR", REGION, True),
    "dBZ": ("DBZ", None, True),
    "`min_valid` alone": ("RR", None, False),
}
"""The variable, the region, and whether it is `weight_by`."""


def make_samples(store: Path, name: str, region: dict | None, is_weighed: bool) -> vstore.Samples:
    stream = partial(vstore.Reader(store).stream, name, region=region)
    streams = {"past": stream(at=PAST), "future": stream(at=FUTURE)}
    crop, weight_by = {"y": CROP, "x": CROP}, name if is_weighed else None
    return vstore.samples(streams, crop=crop, min_valid=MIN_VALID, weight_by=weight_by)


def measure(store: Path, case: str) -> dict[str, float]:
    """For a fresh process. Every item that is read must be valid, and wet if it is weighed."""
    started = time.perf_counter()
    samples = make_samples(store, *CASES[case])
    samples[len(samples) // 2]
    seconds = time.perf_counter() - started
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    drawn, read = np.random.default_rng(0).integers(len(samples), size=(2, DRAWS))
    started = time.process_time()
    for index in drawn:
        samples._plan(index[None], 0)  # noqa: SLF001
    drawing, reading = time.process_time() - started, 0.0
    for index in read.tolist():
        started = time.process_time()
        item = samples[index]
        reading += time.process_time() - started
        crops = item["past"], item["future"]
        is_dry = CASES[case][2] and not any((own > 0).any() for own in crops)
        if is_dry or any(np.isfinite(own).mean() < MIN_VALID for own in crops):
            sys.exit(f"The item {index} of {store} is dry or below min_valid: {case}.")
    each = {"draw": 1e3 * drawing / DRAWS, "item": 1e3 * reading / DRAWS}
    return {"seconds": seconds, "megabytes": peak / 1e6, **each}


def weights(folder: Path, arguments: argparse.Namespace) -> None:
    """Prints a table. The layouts take turns, and each figure is the median of the rounds."""
    # Not in the processes whose memory is measured.
    import bench_archives as archives
    import scale_radar

    count = round(STEPS * arguments.size)
    write = partial(scale_radar.write_stores, count=count)
    stores = archives.kept(arguments.kept / f"radar-{count}", write)
    print(f"\n| {count:,} steps of {archives.RAIN} rain | Files | Making, s | Range, s ", end="")
    print("| Peak, MB | Draw, ms | Item, ms | Under 10 s |\n|---|---|--:|--:|--:|--:|--:|---|")
    for case in CASES:
        rounds = {layout: [] for layout in scale_radar.LAYOUTS}
        for layout in ROUNDS * [*rounds]:
            command = [sys.executable, __file__, stores / layout, case]
            rounds[layout].append(json.loads(subprocess.check_output(command)))
        for layout, found in rounds.items():
            middle = {key: np.median([own[key] for own in found]) for key in found[0]}
            low, *_, high = sorted(own["seconds"] for own in found)
            verdict = "met" if middle["seconds"] < 10 else "MISSED"
            figures = f"{middle['seconds']:.1f} | {low:.1f}-{high:.1f} | {middle['megabytes']:.0f}"
            figures += f" | {middle['draw']:.1f} | {middle['item']:.0f}"
            print(f"| {case} | {layout} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), sys.argv[2])))
