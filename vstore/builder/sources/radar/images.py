"""From HDF5 images of counts to arrays of physical values, in which no code looks measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from virtualizarr.manifests import ManifestArray

from vstore.builder.sources.arrays import UNCODED, inlined, referenced
from vstore.builder.sources.netcdf import references
from vstore.builder.sources.radar.hdf5 import RefusedFieldError
from vstore.builder.sources.view import View
from vstore.codecs.odim import NO_ECHO_DBZ, decode_into
from vstore.schema.layout import Coding, FieldCodec, Layout
from vstore.schema.values import Array, Attrs

_BELOW_ECHOES_DBZ = (-100, -30)
"""A file's own number for no echo is kept in this range. A lower one would swamp statistics."""


@dataclass(frozen=True)
class Calibration:
    """A cell is `gain * count + offset`, unless its count is one of `nodata`, or `undetect`."""

    gain: float
    offset: float
    nodata: tuple[float, ...]
    undetect: float | None = None
    no_echo: float = math.nan
    """The value of `undetect`, which is NaN in a quantity that exists only in an echo."""

    def __post_init__(self) -> None:
        if not self.gain or not math.isfinite(self.gain + self.offset):
            raise RefusedFieldError(f"its gain is {self.gain} and its offset {self.offset}")

    @property
    def needs_codec(self) -> bool:
        """CF attributes can mask a code, but cannot give it another number."""
        if self.undetect is None or self.undetect in self.nodata or math.isnan(self.no_echo):
            return False
        return self.undetect * self.gain + self.offset != self.no_echo

    def coding(self) -> Coding:
        masked = {*self.nodata, self.undetect if math.isnan(self.no_echo) else None}
        codes = [code for code in masked if code is not None and not math.isnan(code)]
        fills = tuple(map(_for_json, sorted(codes, key=abs, reverse=True)))
        if (self.gain, self.offset) == (1, 0):
            return Coding(fills)
        return Coding(fills, scale=self.gain, offset=self.offset, unpacked="float64")

    def codec_settings(self) -> Attrs:
        numbers = {"gain": self.gain, "offset": self.offset, "undetect": self.undetect}
        numbers |= dict(zip(("nodata", "outside"), self.nodata, strict=False))
        # Rain does without the setting, so that its stores need no newer format.
        numbers["no_echo"] = self.no_echo or None
        return {name: _for_json(n) for name, n in numbers.items() if n is not None}


def _for_json(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


def clear_sky(undetect: float | None, gain: float, offset: float) -> float:
    """The reflectivity of no echo: the code's own number if no echo is as weak, or -32 dBZ."""
    lowest, highest = _BELOW_ECHOES_DBZ
    own = math.nan if undetect is None else undetect * gain + offset
    return own if lowest < own <= highest else NO_ECHO_DBZ


def _locate(view: View, dataset: Any) -> tuple[Layout, Array] | None:
    """An image's layout and each chunk's offset and length; None if it has to be copied."""
    chunks = references.of_dataset(view, dataset)
    if chunks.table is None or (chunks.table[..., 0] < 0).any():
        return None
    layout = Layout(dataset.dtype.str, ("y", "x"), chunks.shape, None, 1, codecs=chunks.codecs)
    return layout, chunks.table[..., 1:]


def _locate_all(view: View, datasets: Sequence[Any]) -> tuple[Layout, Array] | None:
    located = [found for dataset in datasets if (found := _locate(view, dataset))]
    if len(located) < len(datasets) or len({layout for layout, _ in located}) > 1:
        return None
    if len(datasets) == 1:
        return located[0]
    layout = located[0][0]
    layout = replace(layout, dims=("time", *layout.dims), chunks=(1, *layout.chunks))
    return layout, np.stack([spans for _, spans in located])


def array_of(
    url: str, view: View, datasets: Sequence[Any], calibration: Calibration, attrs: Attrs
) -> ManifestArray:
    """From one image, or from several of one shape and type, which become steps of time."""
    stored = datasets[0].dtype
    shape = (len(datasets), *datasets[0].shape)[len(datasets) == 1 :]
    dims = ("time", "y", "x")[-len(shape) :]
    located = _locate_all(view, datasets)

    def counts() -> Array:
        return np.array([dataset[()] for dataset in datasets], stored).reshape(shape)

    if not calibration.needs_codec:
        if located is None:
            return inlined(counts(), dims, attrs, calibration.coding())
        return referenced(url, located[1], located[0], shape, calibration.coding(), attrs)
    settings = calibration.codec_settings() | {"stored": stored.str}
    is_packed = (calibration.gain, calibration.offset) != (1, 0)
    dtype = "<f4" if stored.str[1:] == "f4" and not is_packed else "<f8"
    if located is None or "shuffle" in located[0].codecs[1:]:
        values = np.empty(shape, dtype)
        decode_into(counts().tobytes(), values, **settings)
        return inlined(values, dims, attrs)
    layout, spans = located
    # Zarr would unshuffle by the size of the floats, which need not be that of the stored numbers.
    others = [name for name in layout.codecs if name != "shuffle"]
    codec = FieldCodec.of("vstore.odim", shuffled="shuffle" in layout.codecs, **settings)
    layout = replace(layout, dtype=dtype, codecs=(codec, *others))
    return referenced(url, spans, layout, shape, UNCODED, attrs)
