"""Small stores for the tests of loading, and ways to watch a loader."""

import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

import vstore
from support.files import CUBE, Var, axes, deflated, rain_file, write
from support.oracle import truth
from vstore.read import decode

FRAME_BYTES = 12 * 10 * 4
SMALL_CACHE = 30 * (FRAME_BYTES + 512)
"""Room for 30 of the frames of `hourly_rain`."""
SPARSE_SHAPE = (760, 360)
"""More than one band of the cache's compression."""


class Archive(NamedTuple):
    source: Path
    store: Path
    values: xr.DataArray


def built_in(folder, name):
    vstore.build(folder / "source", folder / "store")
    return Archive(folder / "source", folder / "store", truth(folder / "source", name))


def hourly_rain(folder, days=4):
    for day in range(days):
        rain_file(folder / "source", day)
    return built_in(folder, "RR")


def sparse_rain(folder, steps=48):
    """A shower in each frame, which LZ4 shrinks about 60 times, and a corner that is missing."""
    rng, rain = np.random.default_rng(0), np.zeros((steps, *SPARSE_SHAPE), "f4")
    for frame in rain:
        y, x = rng.integers(0, 320, 2)
        frame[y : y + 40, x : x + 40] = rng.uniform(0, 9, (40, 40))
    rain[:, -30:, :50] = 999
    create = deflated(1, *SPARSE_SHAPE, shuffle=False, complevel=1)
    field = {"RR": Var(CUBE, rain, {"_FillValue": 999.0}, create)}
    write(folder / "source" / "rain.nc", axes(np.arange(steps, dtype="f8"), SPARSE_SHAPE) | field)
    return built_in(folder, "RR")


def served(batches):
    return [int(index) for batch in batches for index in batch["index"]]


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("vstore-")}


def count_decodes(monkeypatch):
    """How often each chunk is decoded from now on, by its stored bytes."""
    counts, lock, decode_into = Counter(), threading.Lock(), decode.decode_into

    def counting(layout, blank, chunks, out):
        with lock:
            counts.update(bytes(data) for data in chunks)
        decode_into(layout, blank, chunks, out)

    monkeypatch.setattr(decode, "decode_into", counting)
    return counts
