"""The range of valid values that a file declares. Like xarray, reading does not apply it."""

import math

import numpy as np

from vstore.read.archive import Archive
from vstore.stats.moments import Stats


def _numbers(value: object) -> list[float]:
    array = np.ravel(np.asarray(value))
    return list(array.tolist()) if array.dtype.kind in "iuf" else []


def declared_range(archive: Archive, name: str) -> tuple[float, float] | None:
    """In physical values, by `valid_range`, `valid_min` and `valid_max`; an end may be infinite."""
    variable = archive.variables[name]
    low, high = (_numbers(variable.attrs.get(key)) for key in ("valid_min", "valid_max"))
    if len(both := _numbers(variable.attrs.get("valid_range"))) == 2:
        low, high = both[:1], both[1:]
    if not low and not high:
        return None
    entry = archive.snapshot.catalog.entries(variable)[0]
    stored, coding = np.dtype(entry.layout.dtype), entry.coding
    ends = [low[0] if low else -math.inf, high[0] if high else math.inf]
    is_whole = all(isinstance(end, int) for end in (*low, *high))
    if stored.kind == "u" and is_whole:
        # With `_Unsigned`, the attributes have the signed type that the file declares.
        wrapped = [end % 256**stored.itemsize if math.isfinite(end) else end for end in ends]
        ends = wrapped if ends[1] < 0 else ends
    # CF gives the range in stored values. Floats beside packed integers are physical already.
    if not coding.unpacked or (stored.kind in "iu" and not is_whole):
        return ends[0], ends[1]
    # Half a count of room, so that the rounding of unpacking puts no valid value outside.
    room = 0.5 if stored.kind in "iu" else 0.0
    scale, offset = 1.0 if coding.scale is None else coding.scale, coding.offset or 0.0
    first, second = (ends[0] - room) * scale + offset, (ends[1] + room) * scale + offset
    return min(first, second), max(first, second)


def range_note(archive: Archive, name: str, stats: Stats) -> str | None:
    """What to tell the user if the statistics include values that the files call invalid."""
    declared = declared_range(archive, name)
    if declared is None or not stats.count:
        return None
    # A float32 value may be the nearest that its type has to a float64 limit.
    with np.errstate(over="ignore"):
        low, high = np.array(declared, np.promote_types(archive.dtype(name), "f4")).tolist()
    if low <= stats.min and stats.max <= high:
        return None
    return (
        f"{name} runs from {stats.min:.6g} to {stats.max:.6g}, outside its declared valid range "
        f"of {low:.6g} to {high:.6g}, and these statistics include such values. "
        f"reader.stream({name!r}, valid='declared') masks them."
    )
