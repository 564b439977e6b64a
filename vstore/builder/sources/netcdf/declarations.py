"""What the header of one HDF5 dataset says: its attributes, its type and how it is stored."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5s, h5t

from vstore.builder.sources.view import Span
from vstore.schema.values import Attrs, decode_text

SCALE, SCALE_NAME = "CLASS", "NAME"
DIMENSION_ID, DIMENSION_IDS = "_Netcdf4Dimid", "_Netcdf4Coordinates"
_RESERVED = {
    *(SCALE, SCALE_NAME, DIMENSION_ID, DIMENSION_IDS),
    *("_ARRAY_DIMENSIONS", "_Codecs", "_Format", "_IsNetcdf4", "_SuperblockVersion"),
}
_NEVER_READ = {b"DIMENSION_LIST", b"REFERENCE_LIST", b"_NCProperties", b"_nc3_strict"}

type Filter = tuple[int, int, tuple[int, ...], bytes]
"""Its number, flags, settings and name."""


@dataclass(frozen=True)
class Attributes:
    shown: Attrs
    reserved: Attrs
    """Those that netCDF-C keeps to itself."""
    is_plain: bool
    """All are numbers or UTF-8 text."""
    is_self_contained: bool
    """None has a value or a type in a part of the file that other objects share."""


@dataclass(frozen=True)
class Storage:
    dtype: np.dtype[Any] | None
    """None for a user-defined type."""
    is_raw: bool
    """Whether its stored bytes are values of `dtype` as they are."""
    is_enum: bool
    shape: tuple[int, ...]
    unlimited_axes: tuple[bool, ...]
    layout: int
    chunk_shape: tuple[int, ...]
    filters: tuple[Filter, ...]
    span: Span | None
    """Of a contiguous dataset that was written."""
    is_elsewhere: bool
    """Its data is in other files."""


@dataclass(frozen=True)
class Declaration:
    storage: Storage
    attributes: Attributes
    is_self_contained: bool


@dataclass(frozen=True)
class _Type:
    dtype: np.dtype[Any] | None
    is_raw: bool


@lru_cache(maxsize=1024)
def _decoded_type(encoded: bytes) -> _Type:
    kind = h5t.decode(encoded)
    if isinstance(kind, h5t.TypeStringID):
        if kind.is_variable_str():
            return _Type(h5py.string_dtype(), is_raw=False)
        return _Type(np.dtype(f"S{kind.get_size()}"), is_raw=True)
    if isinstance(kind, h5t.TypeEnumID):
        kind = kind.get_super()
    if isinstance(kind, h5t.TypeIntegerID | h5t.TypeFloatID) and kind.get_size() in (1, 2, 4, 8):
        dtype = np.dtype(kind.dtype.str)
        return _Type(dtype, is_raw=kind == h5t.py_create(dtype))
    return _Type(None, is_raw=False)


def _text(raw: bytes) -> str:
    return decode_text(raw.replace(b"\0", b""))


def _value(attribute: h5a.AttrID, kind: h5t.TypeID, known: _Type) -> Any:
    """Numbers, bytes or a list of bytes; None for a user-defined type, which decodes nothing."""
    if known.dtype is None:
        return None
    shape = attribute.shape
    values = np.empty(0 if shape is None else shape, known.dtype)
    if values.size:
        attribute.read(values, mtype=kind if known.is_raw else None)
    if known.dtype.kind in "SO":
        return values.ravel().tolist() if values.size > 1 else b"".join(values.flat)
    return values.flat[0] if values.size == 1 else values.ravel().astype(known.dtype.str[1:])


def attributes_of(owner: Any) -> Attributes:
    names: list[bytes] = []
    h5a.iterate(owner, names.append, index_type=h5.INDEX_CRT_ORDER)
    unread = _NEVER_READ if SCALE.encode() in names else {*_NEVER_READ, DIMENSION_ID.encode()}
    attrs, is_plain, is_self_contained = {}, True, True
    for name in names:
        if name in unread:
            continue
        attribute = h5a.open(owner, name)
        kind = attribute.get_type()
        known = _decoded_type(kind.encode())
        is_self_contained &= known.is_raw and not kind.committed()
        value = _value(attribute, kind, known)
        if isinstance(value, bytes):
            raw, value = value, _text(value)
            is_plain &= value.encode() == raw
        elif isinstance(value, list):
            value, is_plain = [_text(item) for item in value], False
        if value is None or not name.isascii():
            is_plain = False
        if value is not None:
            attrs[decode_text(name)] = value
    reserved = {key: attrs.pop(key) for key in attrs.keys() & _RESERVED}
    is_plain &= isinstance(attrs.get("coordinates", ""), str)
    return Attributes(attrs, reserved, is_plain, is_self_contained)


def storage_of(dataset: h5d.DatasetID) -> Storage:
    kind, space, properties = dataset.get_type(), dataset.get_space(), dataset.get_create_plist()
    known, layout = _decoded_type(kind.encode()), properties.get_layout()
    is_long_text = known.dtype is not None and known.dtype.kind in "SO" and known.dtype != "S1"
    is_elsewhere = layout == h5d.VIRTUAL or properties.get_external_count() > 0
    size = dataset.get_storage_size() if layout == h5d.CONTIGUOUS and not is_elsewhere else 0
    limits = space.get_simple_extent_dims(maxdims=True)
    return Storage(
        dtype=np.dtype(object) if is_long_text else known.dtype,
        is_raw=known.is_raw,
        is_enum=isinstance(kind, h5t.TypeEnumID),
        shape=space.shape,
        unlimited_axes=tuple(limit == h5s.UNLIMITED for limit in limits),
        layout=layout,
        chunk_shape=properties.get_chunk() if layout == h5d.CHUNKED else space.shape,
        filters=tuple(map(properties.get_filter, range(properties.get_nfilters()))),
        span=(dataset.get_offset(), size) if size else None,
        is_elsewhere=is_elsewhere,
    )


def declaration_of(dataset: h5d.DatasetID) -> Declaration | None:
    """None for a dataset that netCDF-C does not show."""
    kind = dataset.get_type()
    if dataset.shape is None or isinstance(kind, h5t.TypeReferenceID):
        return None
    storage, attributes = storage_of(dataset), attributes_of(dataset)
    is_shared = kind.committed() or storage.is_elsewhere
    return Declaration(storage, attributes, attributes.is_self_contained and not is_shared)
