"""What only a variable's values can tell: its fill value, its digest, and the values to keep."""

import json
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from vstore.builder.sources import cf
from vstore.builder.sources.source import Chunks, FileVariable, Source, read_whole, slabs
from vstore.schema.catalog import MISSING
from vstore.schema.layout import Coding, FieldCodec
from vstore.schema.records import KeptValues
from vstore.schema.values import Array

_REMEMBERED_STATICS = 1000
_MOST_READ_TO_KEEP = 1 << 20
_KEPT_BYTES, _KEPT_BYTES_A_STEP = 512, 32
_BEST_COMPRESSION = 64


@dataclass(frozen=True)
class Findings:
    coding: Coding
    """With NetCDF's default fill settled."""
    spare: Any
    digest: str
    values: KeptValues | None
    holes_are_numbers: bool
    """Chunks that were never written do not read as missing."""


_statics: dict[object, Findings] = {}


def study(
    source: Source, variable: FileVariable, chunks: Chunks | None, *, steps: int | None
) -> Findings:
    """`chunks` is None for a variable that is always copied, and `steps` for a static one."""
    is_copied = chunks is None or bool(chunks.obstacle)
    is_few = variable.nbytes <= (_MOST_READ_TO_KEEP if is_copied else _KEPT_BYTES)
    whole = read_whole(source, variable) if is_few and (is_copied or steps is None) else None
    # Every file repeats its grid, and bytes that were seen before need no second look.
    stored = _stored_identity(chunks, whole) if steps is None else None
    if stored is None:
        return _study(source, variable, chunks, whole, steps)
    key = stored, pickle.dumps(variable)
    if key not in _statics:
        if len(_statics) > _REMEMBERED_STATICS:
            _statics.clear()
        _statics[key] = _study(source, variable, chunks, whole, steps)
    return _statics[key]


def _stored_identity(chunks: Chunks | None, whole: Array | None) -> object:
    """Equal for equal values; None where that is not cheap to tell."""
    if chunks is None:
        return None if whole is None else xxhash.xxh3_128_digest(_comparable(whole))
    digest = None if chunks.table is None else chunks.stored_digest()
    return None if digest is None else (digest, chunks.shape, chunks.codecs)


def _has_field_codec(chunks: Chunks) -> bool:
    return any(isinstance(codec, FieldCodec) for codec in chunks.codecs)


def _study(
    source: Source,
    variable: FileVariable,
    chunks: Chunks | None,
    whole: Array | None,
    steps: int | None,
) -> Findings:
    def stored_slabs() -> Any:
        return slabs(source, variable) if whole is None else [whole]

    coding = cf.declared_coding(variable)
    hole, hole_cells = _holes(source, variable, chunks)
    default = cf.default_fill(variable) if variable.is_number else None
    in_hole = default is not None and hole is not None and bool((hole == default).all())
    # In bytes, and in integers that are meant unsigned, the default is an ordinary number.
    if default is not None and (
        variable.itemsize == 1 or cf.stored_dtype(variable) != variable.dtype
    ):
        is_only_in_holes = in_hole and hole_cells == sum(
            int((slab.view(cf.stored_dtype(variable)) == default).sum()) for slab in stored_slabs()
        )
        default = default if is_only_in_holes else None
    if default in coding.fills:
        default = None
    # Declaring a fill turns integers into floats, and a second one makes xarray warn, so these
    # get it only if it occurs.
    is_free = not coding.fills and (coding.unpacked or np.dtype(variable.dtype).kind == "f")
    occurs = in_hole or bool(is_free and steps is not None and chunks is not None)
    digest = xxhash.xxh3_128()
    if steps is None or (default is not None and not occurs):
        for slab in stored_slabs():
            if steps is None:
                digest.update(_comparable(slab))
            if default is not None and not occurs:
                occurs = bool((slab.view(cf.stored_dtype(variable)) == default).any())
            if occurs and steps is not None:
                break
    if default is not None and occurs:
        coding, default = replace(coding, fills=(*coding.fills, default)), None
    if steps is None:
        digest.update(_form(variable, coding))
    return Findings(
        coding,
        default,
        digest.hexdigest() if steps is None else "",
        None if whole is None else _kept(whole, variable, steps or 0),
        hole is not None and not (coding.missing(hole) | np.isnan(hole)).all(),
    )


def _kept(values: Array, variable: FileVariable, steps: int) -> KeptValues | None:
    """The values, if they cost each file's record little."""
    limit = _KEPT_BYTES + steps * _KEPT_BYTES_A_STEP
    if values.nbytes > _BEST_COMPRESSION * limit:
        return None
    kept = KeptValues.pack(np.asarray(values, variable.dtype))
    return kept if len(kept.bits.data) <= limit else None


def _holes(
    source: Source, variable: FileVariable, chunks: Chunks | None
) -> tuple[Array | None, int]:
    """What the file gives for chunks that were never written, and how many cells they hold."""
    if chunks is None or chunks.table is None or _has_field_codec(chunks):
        return None, 0
    holes = chunks.table[..., 0] == MISSING
    if not holes.any():
        return None, 0
    corners = np.argwhere(holes) * chunks.shape
    sides = np.minimum(np.subtract(variable.shape, corners), chunks.shape)
    value = source.read(variable.path, [slice(at, at + 1) for at in corners[0].tolist()])
    return value.view(cf.stored_dtype(variable)), int(sides.prod(axis=1).sum())


def _form(variable: FileVariable, coding: Coding) -> bytes:
    """What gives stored values their meaning. Fields are named, so a new one changes no digest."""
    packing = coding.fills, coding.scale, coding.offset, coding.unpacked
    dates = coding.time_units, coding.calendar
    dtype = cf.stored_dtype(variable).str[1:]
    return json.dumps([dtype, variable.dims, variable.shape, packing, dates]).encode()


def _comparable(values: Array) -> Any:
    if values.dtype.kind == "O":
        return json.dumps(values.ravel().tolist()).encode()
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view("u1")
