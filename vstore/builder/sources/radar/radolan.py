"""RADOLAN, the binary format of the Deutscher Wetterdienst: a line of text, then the cells."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from vstore.builder.sources.arrays import referenced
from vstore.builder.sources.manifests import ParsedStore, view_at
from vstore.builder.sources.radar import composite, grids
from vstore.builder.sources.radar.composite import Frame, all_refused
from vstore.builder.sources.view import View
from vstore.codecs.radolan import END_OF_HEADER, LONGEST_HEADER, NO_DATA
from vstore.schema.layout import Coding, FieldCodec, Layout
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs

_START = re.compile(r"(..)(\d\d)(\d\d)(\d\d)(\d{5})(\d\d)(\d\d)BY *(\d+)", re.ASCII)
# Nothing separates the entries. They are read in turn, so that none is found within another,
# and a damaged one cannot pass for one that is absent. Free text follows the last.
_ENTRY = re.compile(
    r"VS *(?P<VS>\d+)|SW(?P<SW>.{1,12}?)(?=PR)|PR *E(?P<PR>[-+]\d\d)|INT *(?P<INT>\d{1,5})"
    r"|U(?P<U>[01])|GP *(?P<GP>\d{1,5}x *\d{1,5})|VV *(?P<VV>-?\d{1,4})|MF *(?P<MF>\d+)"
    r"|QN *(?P<QN>\d+)|VR *(?P<VR>[\d.]+)",
    re.ASCII,
)
_NATIONAL = "10000"

_REFLECTIVITIES = {"RX", "WX", "EX", "WN", "FX", "FZ", "CX", "TX", "HX", "EA"}
_RAIN_AMOUNTS = re.compile(r"R[A-DF-WYZ]|E[BCHMWYZ]|S[23FHJMQYZ]|D[23]|W[1-4]|T[BHWZ]|YW|CH")
_WEEKLY_SUMS = re.compile(r"W[1-4]")
_FOUR_BYTE_PRODUCTS = {"HG", "WW"}
_SCAN_MINUTES = 5
"""Rain from one scan, such as RY and YW, gets no period. The header does not say whether its stamp
starts or ends these minutes, and those who use it disagree."""

_STEREOGRAPHIC = "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=10 +units=m"
_FIRST_VERSION_ON_WGS84 = 5
_ANCHOR_LON, _ANCHOR_LAT = 9, 51
_GRIDS = {
    (450, 450): (450, 450, 2),
    (900, 900): (450, 450, 1),
    (1100, 900): (550, 370, 1),
    (1200, 1100): (600, 470, 1),
    (1500, 1400): (800, 600, 1),
    (4800, 4400): (600, 470, 0.25),
}
"""By rows and columns: the kilometres that a grid reaches south and west of the anchor, and
those of a cell."""


@dataclass(frozen=True)
class _Header:
    product: str
    site: str
    time: datetime
    length: int
    declared_size: int
    entries: dict[str, str]

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.entries["GP"].split("x")
        return int(rows), int(columns)


def _header_text(view: View) -> str:
    head, end, _ = view.read(0, LONGEST_HEADER).partition(END_OF_HEADER)
    text = head.decode("latin-1")
    if not end or not _START.match(text):
        raise unreadable("truncated or damaged: its RADOLAN header is not complete")
    return text


def _refusal(text: str) -> str:
    if text[:2] == "DX":
        return "a polar scan of one radar"
    if re.search(r"LV *\d", text.partition("MS")[0]):
        return "a run-length product of classes"
    return "a product of four-byte codes" if text[:2] in _FOUR_BYTE_PRODUCTS else ""


def _parse_header(text: str) -> _Header:
    start = _START.match(text)
    assert start
    product, day, hour, minute, site, month, year, size = start.groups()
    try:
        time = datetime(2000 + int(year), int(month), int(day), int(hour), int(minute))
    except ValueError as error:
        raise unreadable(f"damaged: in its RADOLAN header, {error}") from None
    return _Header(product, site, time, len(text) + 1, int(size), _entries(text, start.end()))


def _entries(text: str, position: int) -> dict[str, str]:
    entries: dict[str, str] = {}
    while (entry := _ENTRY.match(text, position)) and entry.lastgroup not in entries:
        entries[str(entry.lastgroup)] = entry[str(entry.lastgroup)].strip()
        position = entry.end()
    if (rest := text[position:].strip()) and not re.match(r"MS *\d+ *(<|$)", rest):
        raise unreadable(f"damaged: its RADOLAN header has the unknown entry {rest[:12]!r}")
    if lacking := {"PR", "GP"} - entries.keys():
        raise unreadable(f"damaged: its RADOLAN header lacks {' and '.join(sorted(lacking))}")
    return entries


def _cell_bytes(header: _Header, size: int) -> int:
    """One or two. A file of any other size is damaged, as by a transfer in text mode."""
    rows, columns = header.shape
    if not 0 < rows * columns <= grids.MAX_CELLS:
        raise unreadable(f"damaged: its RADOLAN header claims {rows} x {columns} cells")
    declares_bytes = header.declared_size == header.length + rows * columns
    cell_bytes = 1 if declares_bytes and header.product in _REFLECTIVITIES else 2
    expected = header.length + rows * columns * cell_bytes
    if size != expected:
        raise unreadable(
            f"{'truncated' if size < expected else 'damaged'}: it has {size:,} bytes, but "
            f"{header.product} with {rows} x {columns} cells has {expected:,}"
        )
    return cell_bytes


def _grid(header: _Header) -> grids.Grid | None:
    """The header has no place, only a size, by which DWD's grids are known."""
    if header.site != _NATIONAL or header.shape not in _GRIDS:
        return None
    on_wgs84 = int(header.entries.get("VS", 0)) >= _FIRST_VERSION_ON_WGS84
    projection = f"{_STEREOGRAPHIC} {'+ellps=WGS84' if on_wgs84 else '+R=6370040'}"
    x, y = grids.project(projection, _ANCHOR_LON, _ANCHOR_LAT)
    south, west, spacing = (1000.0 * kilometres for kilometres in _GRIDS[header.shape])
    rows, columns = header.shape
    return grids.Grid(
        projection, grids.Axis(y - south, spacing, rows), grids.Axis(x - west, spacing, columns)
    )


def _coding(header: _Header) -> Coding:
    precision = float(f"1e{header.entries['PR']}")
    if header.product in _REFLECTIVITIES:
        # These count in the signal processor's half decibels.
        return Coding((NO_DATA,), scale=precision / 2, offset=-32.5, unpacked="float64")
    return Coding((NO_DATA,), scale=precision, unpacked="float64")


def _interval_minutes(header: _Header) -> int:
    count = int(header.entries["INT"])
    if header.entries.get("U") == "1":
        return count * 24 * 60
    # Before the entry U, weeks fitted the four digits only in tens of minutes.
    if "U" not in header.entries and _WEEKLY_SUMS.fullmatch(header.product):
        return count * 10
    return count


def _meaning(header: _Header, valid: datetime) -> Attrs:
    attrs: Attrs = {"long_name": f"RADOLAN {header.product}"}
    if header.product in _REFLECTIVITIES:
        return attrs | composite.REFLECTIVITY
    if header.product == "RE":
        return {"long_name": "solid share of the precipitation", "units": "1"}
    if header.product.startswith("%"):
        return {"long_name": "precipitation relative to its climate mean", "units": "%"}
    if _RAIN_AMOUNTS.fullmatch(header.product):
        attrs |= composite.RAIN_AMOUNT
        if "INT" in header.entries:
            minutes = attrs["accumulation_minutes"] = _interval_minutes(header)
            if minutes > _SCAN_MINUTES:
                attrs |= composite.accumulation(valid - timedelta(minutes=minutes), valid, valid)
    return attrs


class RadolanParser:
    """One field, named as the product is, in one chunk. Row 0 is in the south."""

    def __call__(self, url: str, registry: Any) -> ParsedStore:
        view = view_at(url, registry)
        text = _header_text(view)
        if reason := _refusal(text):
            return all_refused({text[:2]: reason}, registry)
        header = _parse_header(text)
        codec = FieldCodec.of("vstore.radolan", cell_bytes=_cell_bytes(header, view.size))
        valid = header.time + timedelta(minutes=int(header.entries.get("VV", 0)))
        frame = Frame(_grid(header), valid, run=header.time if "VV" in header.entries else None)
        field = referenced(
            url,
            spans=np.array([[[0, view.size]]]),
            layout=Layout("<i2", ("y", "x"), header.shape, None, time_chunk=1, codecs=(codec,)),
            shape=header.shape,
            coding=_coding(header),
            attrs=_meaning(header, valid) | frame.links(),
        )
        attrs = {"institution": "Deutscher Wetterdienst", "source": "RADOLAN"}
        if "VR" in header.entries:
            attrs["source"] = f"RADKLIM {header.entries['VR']}"
        return frame.store({header.product.replace("%", "percent_"): field}, attrs, registry)
