"""The groups, dimensions, variables and attributes of an HDF5 file, as netCDF-C shows them.

netCDF-C needs the whole file on a disk or in memory. h5netcdf and VirtualiZarr name some dimensions
otherwise, and take ten times as long as h5py's low-level interface, which is used here.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5r, h5s, h5t

from vstore.builder.sources.source import FileVariable
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs, decode_text, join_path

_SCALE, _SCALE_NAME = "CLASS", "NAME"
_DIMENSION_ID, _DIMENSION_IDS = "_Netcdf4Dimid", "_Netcdf4Coordinates"
_RESERVED = {
    *(_SCALE, _SCALE_NAME, _DIMENSION_ID, _DIMENSION_IDS),
    *("_ARRAY_DIMENSIONS", "_Codecs", "_Format", "_IsNetcdf4", "_SuperblockVersion"),
}
_NEVER_READ = {b"DIMENSION_LIST", b"REFERENCE_LIST", b"_NCProperties", b"_nc3_strict"}
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
_NOT_A_COORDINATE = "_nc4_non_coord_"
_ELSEWHERE = "its data is in other files"


@dataclass(eq=False)
class _Dimension:
    name: str
    declared: int
    is_unlimited: bool
    longest: int = 0
    """Among the variables along it."""

    @property
    def size(self) -> int:
        return self.longest if self.is_unlimited else self.declared


@dataclass
class Stored:
    """A variable with its dataset, which may be shorter than an unlimited dimension."""

    variable: FileVariable
    id: h5d.DatasetID
    shape: tuple[int, ...]
    properties: Any
    is_plain: bool
    """It and its group have only numbers and UTF-8 text as attributes, and no links beside it."""


@dataclass
class _Group:
    is_plain: bool
    dimensions: list[_Dimension] = field(default_factory=list)
    members: list[tuple[Stored, Attrs]] = field(default_factory=list)
    """Each with its reserved attributes."""


def _text(raw: bytes) -> str:
    return decode_text(raw.replace(b"\0", b""))


@dataclass(frozen=True)
class _Type:
    dtype: np.dtype[Any] | None
    """None for a user-defined type."""
    is_raw: bool
    """Whether its stored bytes are values of `dtype` as they are."""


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


def _value(attribute: h5a.AttrID) -> Any:
    """Numbers, bytes or a list of bytes; None for a user-defined type, which decodes nothing."""
    kind, shape = attribute.get_type(), attribute.shape
    known = _decoded_type(kind.encode())
    if known.dtype is None:
        return None
    values = np.empty(0 if shape is None else shape, known.dtype)
    if values.size:
        attribute.read(values, mtype=kind if known.is_raw else None)
    if known.dtype.kind in "SO":
        return values.ravel().tolist() if values.size > 1 else b"".join(values.flat)
    return values.flat[0] if values.size == 1 else values.ravel().astype(known.dtype.str[1:])


def _attributes(owner: Any) -> tuple[Attrs, bool]:
    """The attributes, and whether all are numbers or UTF-8 text."""
    names: list[bytes] = []
    h5a.iterate(owner, names.append, index_type=h5.INDEX_CRT_ORDER)
    attrs, is_plain = {}, True
    for name in names:
        if name in _NEVER_READ or (name == _DIMENSION_ID.encode() and _SCALE.encode() not in names):
            continue
        value = _value(h5a.open(owner, name))
        if isinstance(value, bytes):
            raw, value = value, _text(value)
            is_plain &= value.encode() == raw
        elif isinstance(value, list):
            value, is_plain = [_text(item) for item in value], False
        if value is None or not name.isascii():
            is_plain = False
        if value is not None:
            attrs[decode_text(name)] = value
    return attrs, is_plain and isinstance(attrs.get("coordinates", ""), str)


def _variable_dtype(known: _Type) -> np.dtype[Any] | None:
    if known.dtype is not None and known.dtype.kind in "SO" and known.dtype != "S1":
        return np.dtype(object)
    return known.dtype


def _links(group: h5g.GroupID) -> list[tuple[bytes, int]]:
    """Names and kinds, in the order of creation where the file tracks it."""
    found: list[tuple[int, bytes, int]] = []

    def note(name: bytes, link: Any) -> None:
        found.append((link.corder if link.corder_valid else 0, name, link.type))

    group.links.iterate(note, info=True)
    return [(name, kind) for _, name, kind in sorted(found)]


class Header:
    def __init__(self, file: h5py.File) -> None:
        self.groups: dict[str, Attrs] = {}
        self.variables: dict[str, FileVariable] = {}
        self.stored: dict[str, Stored] = {}
        self._by_number: dict[int, _Dimension] = {}
        self._by_scale: dict[h5d.DatasetID, _Dimension] = {}
        self._children_first: list[_Group] = []
        self._collect("", h5g.open(file.id, b"/"), ())
        spans = [
            (stored, self._dimensions(group, stored, reserved))
            for group in self._children_first
            for stored, reserved in group.members
        ]
        for stored, dimensions in spans:
            for dimension, size in zip(dimensions, stored.shape, strict=True):
                dimension.longest = max(dimension.longest, size)
        for stored, dimensions in spans:
            stored.variable.dims = tuple(dimension.name for dimension in dimensions)
            stored.variable.shape = tuple(dimension.size for dimension in dimensions)
        self.record_dims = {dim.name for dim in self._by_number.values() if dim.is_unlimited}

    def _collect(self, path: str, handle: h5g.GroupID, above: tuple[h5g.GroupID, ...]) -> None:
        if handle in above:
            raise unreadable(f"the group {path} holds itself")
        attrs, is_plain = _attributes(handle)
        self.groups[path] = {name: v for name, v in attrs.items() if name not in _RESERVED}
        links, children = _links(handle), []
        group = _Group(is_plain and all(link == h5l.TYPE_HARD for _, link in links))
        for raw_name, link in links:
            name = decode_text(raw_name)
            if link == h5l.TYPE_SOFT and not h5o.exists_by_name(handle, raw_name):
                continue
            member = None if link == h5l.TYPE_EXTERNAL else h5o.open(handle, raw_name)
            if member is None or (link == h5l.TYPE_SOFT and member.fileno != handle.fileno):
                variable = FileVariable(path, name, (), (), None, {}, refusal=_ELSEWHERE)
                self.variables[variable.path] = variable
            elif isinstance(member, h5d.DatasetID):
                self._add_dataset(group, path, name, member)
            elif isinstance(member, h5g.GroupID):
                children.append((name, member))
        for name, child in children:
            self._collect(join_path(path, name), child, (*above, handle))
        self._children_first.append(group)

    def _add_dataset(self, group: _Group, path: str, name: str, dataset: h5d.DatasetID) -> None:
        kind, shape = dataset.get_type(), dataset.shape
        if shape is None or isinstance(kind, h5t.TypeReferenceID):
            return
        attrs, is_plain = _attributes(dataset)
        reserved = {key: attrs.pop(key) for key in attrs.keys() & _RESERVED}
        if shape and str(reserved.get(_SCALE)) == "DIMENSION_SCALE":
            dimension = _Dimension(name, shape[0], _unlimited_axes(dataset)[0] or not shape[0])
            self._add_dimension(group, dimension, reserved.get(_DIMENSION_ID))
            self._by_scale[dataset] = dimension
            if str(reserved.get(_SCALE_NAME)).startswith(_ONLY_A_DIMENSION):
                return
        name = name.removeprefix(_NOT_A_COORDINATE)
        known = _decoded_type(kind.encode())
        variable = FileVariable(path, name, (), shape, _variable_dtype(known), attrs)
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
            variable.refusal = _ELSEWHERE
        is_plain &= group.is_plain
        stored = Stored(variable, dataset, shape, properties, is_plain=is_plain)
        self.variables[variable.path], self.stored[variable.path] = variable, stored
        group.members.append((stored, reserved))

    def _next_number(self) -> int:
        return max(self._by_number, default=-1) + 1

    def _add_dimension(self, group: _Group, dimension: _Dimension, number: Any = None) -> None:
        is_free = isinstance(number, np.integer) and int(number) not in self._by_number
        self._by_number[int(number) if is_free else self._next_number()] = dimension
        group.dimensions.append(dimension)

    def _dimensions(self, group: _Group, stored: Stored, reserved: Attrs) -> list[_Dimension]:
        rank = len(stored.shape)
        own = self._by_scale.get(stored.id) if _SCALE in reserved else None
        if own and rank == 1:
            return [own]
        numbers = np.ravel(reserved.get(_DIMENSION_IDS, ())).tolist()
        if len(numbers) == rank and all(number in self._by_number for number in numbers):
            return [self._by_number[number] for number in numbers]
        found = self._attached(stored)
        if own:
            found[0] = own
        for axis, is_unlimited in enumerate(_unlimited_axes(stored.id)):
            found[axis] = found[axis] or self._phony(group, stored.shape[axis], is_unlimited, found)
        return [dimension for dimension in found if dimension]

    def _attached(self, stored: Stored) -> list[_Dimension | None]:
        if not h5a.exists(stored.id, b"DIMENSION_LIST"):
            return [None] * len(stored.shape)
        return [
            self._by_scale.get(h5r.dereference(scales[-1], stored.id)) if len(scales) else None
            for scales in h5py.Dataset(stored.id).attrs["DIMENSION_LIST"]
        ]

    def _phony(
        self, group: _Group, size: int, is_unlimited: bool, taken: list[_Dimension | None]
    ) -> _Dimension:
        """For an axis without a name: the group's first dimension that fits, or a new one."""
        for dimension in group.dimensions:
            fits = (dimension.declared, dimension.is_unlimited) == (size, is_unlimited)
            if fits and dimension not in taken:
                return dimension
        dimension = _Dimension(f"phony_dim_{self._next_number()}", size, is_unlimited or not size)
        self._add_dimension(group, dimension)
        return dimension


def _unlimited_axes(dataset: h5d.DatasetID) -> list[bool]:
    limits = dataset.get_space().get_simple_extent_dims(maxdims=True)
    return [limit == h5s.UNLIMITED for limit in limits]
