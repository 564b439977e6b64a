"""The groups, dimensions, variables and attributes of an HDF5 file, as netCDF-C shows them.

netCDF-C needs the whole file on a disk or in memory. h5netcdf and VirtualiZarr name some dimensions
otherwise, and take ten times as long as h5py's low-level interface, which is used here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5r

from vstore.builder.sources.netcdf.declarations import (
    DIMENSION_ID,
    DIMENSION_IDS,
    SCALE,
    SCALE_NAME,
    Declaration,
    Storage,
    attributes_of,
)
from vstore.builder.sources.netcdf.siblings import Declarations
from vstore.builder.sources.source import FileVariable
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs, decode_text, join_path

ELSEWHERE = "its data is in other files"

_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
_NOT_A_COORDINATE = "_nc4_non_coord_"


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
    storage: Storage
    open: Callable[[], h5d.DatasetID]
    is_plain: bool
    """It and its group have only numbers and UTF-8 text as attributes, and no links beside it."""

    @cached_property
    def id(self) -> h5d.DatasetID:
        return self.open()


@dataclass
class _Member:
    stored: Stored
    reserved: Attrs
    scale_of: _Dimension | None


@dataclass
class _Group:
    path: str
    handle: h5g.GroupID
    is_plain: bool
    dimensions: list[_Dimension] = field(default_factory=list)
    members: list[_Member] = field(default_factory=list)


def _links(group: h5g.GroupID) -> list[tuple[bytes, int, int | None]]:
    """Names, kinds and addresses, in the order of creation where the file tracks it."""
    found: list[tuple[int, bytes, int, int | None]] = []

    def note(name: bytes, link: Any) -> None:
        address = link.u if link.type == h5l.TYPE_HARD else None
        found.append((link.corder if link.corder_valid else 0, name, link.type, address))

    group.links.iterate(note, info=True)
    return [link[1:] for link in sorted(found)]


class Header:
    def __init__(self, file: h5py.File, declarations: Declarations) -> None:
        self.groups: dict[str, Attrs] = {}
        self.variables: dict[str, FileVariable] = {}
        self.stored: dict[str, Stored] = {}
        self._declarations = declarations
        self._by_number: dict[int, _Dimension] = {}
        self._scales: list[tuple[Stored, _Dimension]] = []
        self._children_first: list[_Group] = []
        self._collect("", h5g.open(file.id, b"/"), ())
        spans = [
            (member.stored, self._dimensions(group, member))
            for group in self._children_first
            for member in group.members
        ]
        for stored, dimensions in spans:
            for dimension, size in zip(dimensions, stored.storage.shape, strict=True):
                dimension.longest = max(dimension.longest, size)
        for stored, dimensions in spans:
            stored.variable.dims = tuple(dimension.name for dimension in dimensions)
            stored.variable.shape = tuple(dimension.size for dimension in dimensions)
        self.record_dims = {dim.name for dim in self._by_number.values() if dim.is_unlimited}

    def _collect(self, path: str, handle: h5g.GroupID, above: tuple[h5g.GroupID, ...]) -> None:
        if handle in above:
            raise unreadable(f"the group {path} holds itself")
        attributes, links, children = attributes_of(handle), _links(handle), []
        self.groups[path] = attributes.shown
        is_plain = attributes.is_plain and all(kind == h5l.TYPE_HARD for _, kind, _ in links)
        group = _Group(path, handle, is_plain)
        for name, kind, address in links:
            if address is not None and (known := self._declarations.known_at(address)):
                self._add_dataset(group, name, known)
            elif kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
                self._add_outside(group, name)
            elif kind == h5l.TYPE_HARD or h5o.exists_by_name(handle, name):
                member, declaration = self._declarations.read(handle, name, address)
                if kind == h5l.TYPE_SOFT and member.fileno != handle.fileno:
                    self._add_outside(group, name)
                elif declaration:
                    self._add_dataset(group, name, declaration, member)
                elif isinstance(member, h5g.GroupID):
                    children.append((decode_text(name), member))
        for child_name, child in children:
            self._collect(join_path(path, child_name), child, (*above, handle))
        self._children_first.append(group)

    def _add_outside(self, group: _Group, name: bytes) -> None:
        variable = FileVariable(group.path, decode_text(name), (), (), None, {}, refusal=ELSEWHERE)
        self.variables[variable.path] = variable

    def _add_dataset(
        self, group: _Group, link: bytes, declaration: Declaration, dataset: Any = None
    ) -> None:
        storage, attributes, name = declaration.storage, declaration.attributes, decode_text(link)
        shape, reserved, dimension = storage.shape, attributes.reserved, None
        variable = FileVariable(
            group.path,
            name.removeprefix(_NOT_A_COORDINATE),
            (),
            shape,
            storage.dtype,
            dict(attributes.shown),
            refusal=ELSEWHERE if storage.is_elsewhere else "",
        )
        opener = partial(h5d.open, group.handle, link) if dataset is None else lambda: dataset
        stored = Stored(variable, storage, opener, is_plain=attributes.is_plain and group.is_plain)
        if shape and str(reserved.get(SCALE)) == "DIMENSION_SCALE":
            dimension = _Dimension(name, shape[0], storage.unlimited_axes[0] or not shape[0])
            self._add_dimension(group, dimension, reserved.get(DIMENSION_ID))
            self._scales.append((stored, dimension))
            if str(reserved.get(SCALE_NAME)).startswith(_ONLY_A_DIMENSION):
                return
        self.variables[variable.path], self.stored[variable.path] = variable, stored
        group.members.append(_Member(stored, reserved, dimension))

    def _next_number(self) -> int:
        return max(self._by_number, default=-1) + 1

    def _add_dimension(self, group: _Group, dimension: _Dimension, number: Any = None) -> None:
        is_free = isinstance(number, np.integer) and int(number) not in self._by_number
        self._by_number[int(number) if is_free else self._next_number()] = dimension
        group.dimensions.append(dimension)

    def _dimensions(self, group: _Group, member: _Member) -> list[_Dimension]:
        storage, own = member.stored.storage, member.scale_of
        rank = len(storage.shape)
        if own and rank == 1:
            return [own]
        numbers = np.ravel(member.reserved.get(DIMENSION_IDS, ())).tolist()
        if len(numbers) == rank and all(number in self._by_number for number in numbers):
            return [self._by_number[number] for number in numbers]
        found = self._attached(member.stored)
        if own:
            found[0] = own
        for axis, is_unlimited in enumerate(storage.unlimited_axes):
            size = storage.shape[axis]
            found[axis] = found[axis] or self._phony(group, size, is_unlimited, found)
        return [dimension for dimension in found if dimension]

    @cached_property
    def _by_scale(self) -> dict[h5d.DatasetID, _Dimension]:
        return {stored.id: dimension for stored, dimension in self._scales}

    def _attached(self, stored: Stored) -> list[_Dimension | None]:
        if not h5a.exists(stored.id, b"DIMENSION_LIST"):
            return [None] * len(stored.storage.shape)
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
