"""What the headers of a message share with those of the same product at other times.

Octets are numbered from 1, as in the tables of GRIB.
"""

from collections.abc import Hashable
from datetime import datetime, timedelta
from typing import NamedTuple

import xxhash

from vstore.codecs.grib.framing import Frame, octets

_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)
_YEARS = range(1600, 9000)
_UNIT_SECONDS = {0: 60, 1: 3600}
_LONGEST = 1 << 20
_INSTANT_TEMPLATES = (0, 1, 2, 5, 6)
_PERIOD_TEMPLATES = {8: 35, 9: 48, 10: 36, 11: 38, 12: 37}
"""By product template, the octet at which the end of its period is stated."""
_LEAD_GROWS = 2
_FIXED_PACKINGS = (0, 2, 3, 4, 40, 41, 42)
"""Data templates whose numbers change neither their layout nor what ecCodes calls them."""
_P1_IS_THE_LEAD, _P1_AND_P2_ARE_THE_LEAD, _PLAIN_RANGES = 0, 10, (1, 2, 3, 4, 5)


class Heading(NamedTuple):
    """Two messages with one `key` differ only in their values and in these instants."""

    key: Hashable
    run: int = 0
    start: int = 0
    """The run's start plus the lead that the key leaves out. Both are 0 if it keeps the times."""


def heading_of(frame: Frame, message: memoryview) -> Heading:
    """`message` is the field's own. Times stay in the key unless they are plain arithmetic."""
    at, sections = 8 * frame.edition, []
    for section in frame.sections:
        sections.append(message[at : at + section.length])
        at += section.length
    if frame.edition == 2:
        return _edition_2(message[6], sections)
    return _edition_1(sections, is_simple=frame.sections[-1].is_bulk)


def _instant(year: int, rest: memoryview) -> int | None:
    """From a year and the octets of month, day, hour and minute."""
    try:
        return (datetime(year, *rest[:4]) - _EPOCH) // _SECOND if year in _YEARS else None  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return None


def _without(section: memoryview, *spans: tuple[int, int]) -> bytes:
    kept = bytearray(section)
    for first, last in spans:
        kept[first - 1 : last] = bytes(last - first + 1)
    return bytes(kept)


def _edition_2(discipline: int, sections: list[memoryview]) -> Heading:
    origin, *between, product, packing, bitmap, _ = sections
    is_fixed = octets(packing, 10, 11) in _FIXED_PACKINGS
    common = (
        discipline,
        *map(xxhash.xxh3_128_intdigest, between),
        len(packing),
        bytes(packing[9:11] if is_fixed else packing),
        octets(bitmap, 6),
    )
    run, template = _instant(octets(origin, 13, 14), origin[14:18]), octets(product, 8, 9)
    unit, lead = _UNIT_SECONDS.get(octets(product, 18)), octets(product, 19, 22)
    if run is not None and unit and lead < _LONGEST and len(origin) > 18 and len(product) > 22:
        start, at = run + lead * unit, _PERIOD_TEMPLATES.get(template)
        if template in _INSTANT_TEMPLATES or (at and _is_plain_period(product[at - 1 :], start)):
            times = [(19, 22), (at, at + 5)] if at else [(19, 22)]
            key = common, _without(origin, (13, 18)), _without(product, *times), lead == 0
            return Heading(key, run, start)
    return Heading((common, bytes(origin), bytes(product)))


def _is_plain_period(period: memoryview, start: int) -> bool:
    """Whether it is one range of minutes or hours, which ends when its message says."""
    unit, length = _UNIT_SECONDS.get(octets(period, 15)), octets(period, 16, 19)
    if not (unit and 0 < length < _LONGEST):
        return False
    is_plain = octets(period, 8) == 1 and octets(period, 14) == _LEAD_GROWS
    return is_plain and _instant(octets(period, 1, 2), period[2:6]) == start + length * unit


def _edition_1(sections: list[memoryview], *, is_simple: bool) -> Heading:
    product, *between, data = sections
    bitmap = between.pop() if octets(product, 8) & 0x40 else None
    if not is_simple:
        values: Hashable = xxhash.xxh3_128_intdigest(data)
    elif bitmap is not None:
        values = octets(data, 4) >> 4
    else:
        values = len(data), octets(data, 4), octets(data, 11)  # These give the number of values.
    common = (*map(xxhash.xxh3_128_intdigest, between), bitmap and bytes(bitmap[:6]), values)
    year, indicator = octets(product, 13), octets(product, 21)
    run = _instant(100 * octets(product, 25) - 100 + year, product[13:17])
    unit = _UNIT_SECONDS.get(octets(product, 18))
    last = {_P1_IS_THE_LEAD: 19, _P1_AND_P2_ARE_THE_LEAD: 20}.get(indicator)
    if run is None or not unit or year > 100 or not (last or indicator in _PLAIN_RANGES):
        return Heading((common, bytes(product)))
    lead = octets(product, 19, last) if last else 0
    times = [(13, 17), (25, 25), *([(19, last)] if last else [])]
    return Heading((common, _without(product, *times), lead == 0), run, run + lead * unit)
