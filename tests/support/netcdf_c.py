"""A NetCDF source, against netCDF-C."""

import netCDF4
import numpy as np

from vstore.builder.sources.formats import open_source
from vstore.builder.sources.source import read_whole
from vstore.builder.sources.view import View
from vstore.schema.codecs import decode_bytes


def opened(path):
    return open_source(View.of_bytes(path.read_bytes()))


def groups_of(group):
    yield group
    for child in group.groups.values():
        yield from groups_of(child)


def assert_same_attributes(ours, owner):
    assert list(ours) == owner.ncattrs()
    for name, value in ours.items():
        theirs = owner.getncattr(name)
        if isinstance(theirs, str) and "\ufffd" in theirs:
            theirs = owner.getncattr(name, encoding="latin-1")
        theirs = theirs.decode() if isinstance(theirs, bytes) else theirs
        assert type(value) is type(theirs), name
        np.testing.assert_array_equal(value, theirs, strict=True)


def assert_addresses_hold(values, chunks, content):
    for position in np.ndindex(chunks.table.shape[:-1]):
        file, offset, length = chunks.table[position]
        if file == 0:
            data = decode_bytes(chunks.codecs, values.itemsize, content[offset : offset + length])
            box = (slice(i * n, (i + 1) * n) for i, n in zip(position, chunks.shape, strict=True))
            wanted = values[*box, ...]
            found = np.frombuffer(data, values.dtype).reshape(chunks.shape)
            np.testing.assert_array_equal(found[*map(slice, wanted.shape), ...], wanted)


def assert_as_netcdf_c(path):
    """Returns the chunks of the numeric variables."""
    with opened(path) as source, netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        groups = {group.path.strip("/"): group for group in groups_of(file)}
        assert list(source.groups) == list(groups)
        names = [(name, own) for name, group in groups.items() for own in group.variables]
        assert [(v.group, v.name) for v in source.variables.values()] == names
        dims = [dim for group in groups.values() for dim in group.dimensions.values()]
        assert source.record_dims == {dim.name for dim in dims if dim.isunlimited()}
        for name, group in groups.items():
            assert_same_attributes(source.groups[name], group)
        chunks = source.chunks([v for v in source.variables.values() if v.is_number and v.nbytes])
        for variable in source.variables.values():
            theirs = groups[variable.group][variable.name]
            assert (variable.dims, variable.shape) == (theirs.dimensions, theirs.shape)
            assert_same_attributes(variable.attrs, theirs)
            values = read_whole(source, variable)
            np.testing.assert_array_equal(values, theirs[...])
            inner = tuple(slice(size // 3, size - size // 4) for size in variable.shape)
            np.testing.assert_array_equal(source.read(variable.path, inner), values[inner])
            if variable.path in chunks and chunks[variable.path].table is not None:
                assert_addresses_hold(values, chunks[variable.path], path.read_bytes())
        return chunks
