"""What the numbers of a TIFF's bands mean, by the tags that GDAL defined for that."""

import html
import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np

from vstore.schema.layout import Coding
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs

_METADATA, _NO_DATA = 42112, 42113
_SIX_DIGITS = 1e-5
_ATTRIBUTE_NAME = r"(?!coordinates$)[A-Za-z][\w ]*"
"""Not those that xarray acts on, nor the copies of other variables' that GDAL marks with "#"."""


@dataclass(frozen=True)
class Band:
    description: str
    units: str
    coding: Coding


def _number(text: str, name: str) -> float:
    try:
        # Programs in some locales write a decimal comma.
        return float(text.replace(",", "."))
    except ValueError:
        raise unreadable(f"damaged: its {name} is {text[:40]!r}, not a number") from None


def no_data(page: Any) -> float | None:
    """The stored number of a cell without a value, if a cell can hold it."""
    text = str(page.tags.valueof(_NO_DATA, "")).strip("\0 ")
    if not text:
        return None
    number = _number(text, "no-data value")
    if page.dtype.kind == "f":
        largest = float(np.finfo(page.dtype).max)
        if abs(abs(number) / largest - 1) < _SIX_DIGITS:
            number = math.copysign(largest, number)
        fits = not math.isfinite(number) or abs(number) <= largest
        return float(page.dtype.type(number)) if fits else None
    if not number.is_integer():
        return None
    # A float does not hold every 64-bit integer.
    whole = int(text) if text.lstrip("-").isdecimal() else int(number)
    limits = np.iinfo("u1" if page.dtype.kind == "b" else page.dtype)
    return whole if limits.min <= whole <= limits.max else None


def _fills(page: Any) -> tuple[float | str, ...]:
    number = no_data(page)
    if number is None or math.isnan(number):
        return ()
    if math.isinf(number):
        return (str(number),)
    # Where the text is float32's limit cut short, writers fill with either of the two numbers.
    stated = _number(str(page.tags.valueof(_NO_DATA)).strip("\0 "), "no-data value")
    if page.dtype.kind == "f" and abs(stated) < abs(number):
        return tuple(dict.fromkeys([number, float(page.dtype.type(stated))]))
    return (number,)


def _items(page: Any) -> list[tuple[dict[str, str], str]]:
    """The attributes and the text of each item of GDAL's metadata."""
    try:
        root = ElementTree.fromstring(page.tags.valueof(_METADATA) or "<none/>")
    except ElementTree.ParseError as error:
        raise unreadable(f"damaged: its GDAL metadata is no XML ({error})") from None
    return [(item.attrib, html.unescape(item.text or "").strip()) for item in root.iter("Item")]


def file_attributes(page: Any) -> Attrs:
    """What the producer notes of the whole image, as text. GDAL applies none of it either."""
    return {
        attrs["name"]: text
        for attrs, text in _items(page)
        if re.fullmatch(_ATTRIBUTE_NAME, attrs.get("name", ""))
        and attrs.keys().isdisjoint(("sample", "domain"))
    }


def bands_of(page: Any) -> list[Band]:
    items = {
        (attrs.get("sample"), attrs.get("role") or f"named {attrs.get('name')}"): text
        for attrs, text in _items(page)
    }
    fills, bands = _fills(page), []
    for sample in map(str, range(page.samplesperpixel)):
        scale = _number(items.get((sample, "scale"), "1"), "scale")
        offset = _number(items.get((sample, "offset"), "0"), "offset")
        if not scale or not math.isfinite(scale + offset):
            raise unreadable(f"damaged: its scale is {scale} and its offset {offset}")
        is_packed = (scale, offset) != (1, 0)
        coding = Coding(fills, scale, offset, "float64") if is_packed else Coding(fills)
        units = items.get((sample, "unittype")) or items.get((sample, "named units"), "")
        bands.append(Band(items.get((sample, "description"), ""), units, coding))
    return bands
