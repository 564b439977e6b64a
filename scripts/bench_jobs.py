"""What the three workloads train on: as vstore's samples, and by hand from a converted copy.

The processes whose memory is measured import this module, so it loads only what training does.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

import vstore


class Variable(NamedTuple):
    grib_id: int
    mean: float
    std: float
    """A power of two, so that packing loses nothing."""
    has_levels: bool = True


ORIGIN = np.datetime64("2010-01-01T00:00")
GLOBE, AIR_STEPS = (181, 360), 14
LEVELS = (1000, 925, 850, 700, 600, 500, 400, 300, 250, 200, 150, 100, 50)
AIR = {
    "t": Variable(130, 256, 16),
    "u": Variable(131, 8, 8),
    "v": Variable(132, 0, 8),
    "w": Variable(135, 0, 0.5),
    "q": Variable(133, 2**-8, 2**-11),
    "z": Variable(129, 54_000, 2048),
    "t2m": Variable(167, 278, 16, has_levels=False),
    "u10": Variable(165, 0, 4, has_levels=False),
    "v10": Variable(166, 0, 4, has_levels=False),
    "msl": Variable(151, 101_000, 1024, has_levels=False),
}
CHANNELS = [(n, level) for n, v in AIR.items() for level in (LEVELS if v.has_levels else [None])]
PATCH_NAMES = [f"band{number}" for number in range(10)]
RAIN_MEAN, RAIN_STD = 0.04, 0.25

type Box = tuple[int | slice, ...]
"""Where one sample lies in the copy."""


def _first_steps(stamps: np.ndarray, minutes: int) -> list[int]:
    return ((stamps[:, 0].astype("M8[us]") - ORIGIN) // np.timedelta64(minutes, "m")).tolist()


def _crops(batch: dict, side: int) -> list[tuple[slice, slice]]:
    return [(slice(y, y + side), slice(x, x + side)) for y, x in batch["corner"].tolist()]


@dataclass(frozen=True)
class Nowcasting:
    """4 radar frames in and 18 out, cropped where it rains, under log1p, normalised and filled."""

    side: int
    workload: ClassVar = "A"
    archive: ClassVar = "radar"
    batch_size: ClassVar = 8

    def samples(self, reader: vstore.Reader) -> vstore.Samples:
        steps = {"past": range(-3, 1), "future": range(1, 19)}
        options = {"transform": "log1p", "normalize": {"RR": (RAIN_MEAN, RAIN_STD)}, "fill": 0}
        streams = {name: reader.stream("RR", at=list(at), **options) for name, at in steps.items()}
        crop = dict.fromkeys("yx", self.side)
        return vstore.samples(streams, crop=crop, weight_by="RR", min_valid=0.8)

    def boxes(self, batch: dict) -> list[Box]:
        places = zip(_first_steps(batch["past_times"], 5), _crops(batch, self.side), strict=True)
        return [(slice(step, step + 22), *crop) for step, crop in places]

    def values(self, batch: dict) -> np.ndarray:
        return np.hstack([batch["past"], batch["future"]]).squeeze(2)

    def finish(self, read: Iterable[np.ndarray], out: np.ndarray) -> None:
        for values, sample in zip(read, out, strict=True):
            np.log1p(values, out=sample)
            sample -= RAIN_MEAN
            sample *= 1 / RAIN_STD
            np.putmask(sample, np.isnan(sample), 0)


@dataclass(frozen=True)
class Forecasting:
    """Two global states in and one out, of 82 normalised channels."""

    archive: str
    workload: ClassVar = "B"
    batch_size: ClassVar = 1

    def samples(self, reader: vstore.Reader) -> vstore.Samples:
        statistics = {
            name if level is None else f"{name}_{level}": (AIR[name].mean, AIR[name].std)
            for name, level in CHANNELS
        }
        streams = {
            name: reader.stream(list(AIR), at=at, normalize=statistics)
            for name, at in {"past": ["-6h", "0h"], "future": ["6h"]}.items()
        }
        # Each anchor comes three times, so that the first batches' fresh memory counts for little.
        return vstore.samples(streams)[np.tile(np.arange(AIR_STEPS - 2), 3)]

    def boxes(self, batch: dict) -> list[Box]:
        return [(slice(step, step + 3),) for step in _first_steps(batch["past_times"], 360)]

    def values(self, batch: dict) -> np.ndarray:
        return np.hstack([batch["past"], batch["future"]])

    def finish(self, read: Iterable[np.ndarray], out: np.ndarray) -> None:
        # One channel at a time stays in the processor's cache.
        for values, sample in zip(read, out, strict=True):
            for at, (name, _) in enumerate(CHANNELS):
                channel = np.subtract(values[:, at], AIR[name].mean, out=sample[:, at])
                channel *= 1 / AIR[name].std


@dataclass(frozen=True)
class Patches:
    """Small crops or points of 10 normalised channels, 32 from each step."""

    side: int
    workload: ClassVar = "C"
    archive: ClassVar = "patches"
    batch_size: ClassVar = 256

    def samples(self, reader: vstore.Reader) -> vstore.Samples:
        statistics = dict.fromkeys(PATCH_NAMES, (AIR["t"].mean, AIR["t"].std))
        streams = {"patch": reader.stream(PATCH_NAMES, normalize=statistics)}
        return vstore.samples(streams, crop=dict.fromkeys("yx", self.side), crops_per_window=32)

    def boxes(self, batch: dict) -> list[Box]:
        places = zip(_first_steps(batch["patch_times"], 60), _crops(batch, self.side), strict=True)
        return [(step, slice(None), *crop) for step, crop in places]

    def values(self, batch: dict) -> np.ndarray:
        return batch["patch"].squeeze(1)

    def finish(self, read: Iterable[np.ndarray], out: np.ndarray) -> None:
        np.subtract(read, AIR["t"].mean, out=out)
        out *= 1 / AIR["t"].std


type Job = Nowcasting | Forecasting | Patches
