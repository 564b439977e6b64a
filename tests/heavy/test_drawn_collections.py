"""Drawn collections must give exact values through plain xarray and through the Reader."""

import netCDF4
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import CUBE, Var, axes, noise, write
from support.oracle import assert_exact

import vstore

SHAPE = (3, 4)
UNITS = {
    "hours since 2010-01-01": (1, 0),
    "minutes since 2010-01-03 00:00:00": (60, 48),
    "seconds since 2009-12-31T12:00:00Z": (3600, -12),
}


@st.composite
def styles(draw):
    """How a producer writes the variable."""
    format = draw(st.sampled_from(["NETCDF4"] * 3 + ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"]))
    dtype = draw(st.sampled_from(["f4", "f8", "i1", "i2", "i4"]))
    attrs = {}
    if draw(st.booleans()):
        attrs["_FillValue"] = draw(st.sampled_from([3, 100, -1]))
    if draw(st.integers(0, 3)) == 0:
        attrs["missing_value"] = np.dtype(dtype).type(draw(st.sampled_from([3, 4])))
    if dtype[0] == "i" and draw(st.booleans()):
        attrs |= {"scale_factor": draw(st.sampled_from([0.5, 0.013])), "add_offset": 273.15}
    dims = draw(st.sampled_from([CUBE] * 4 + [("time", "x", "y"), ("y", "x", "time")]))
    create = {}
    if format == "NETCDF4":
        dtype = draw(st.sampled_from("<<>")) + dtype
        if draw(st.integers(0, 3)):
            create = {
                "chunksizes": draw(st.tuples(*[st.integers(1, 3)] * 3)),
                "compression": draw(st.sampled_from([None, "zlib", "zlib", "zstd"])),
                "shuffle": draw(st.booleans()),
                "fletcher32": draw(st.booleans()),
            }
    unlimited = dims[0] == "time" and draw(st.booleans())
    return format, dtype, attrs, dims, create, "time" if unlimited or create else None


@st.composite
def collections(draw):
    few = draw(st.lists(styles(), min_size=1, max_size=3))
    file = st.tuples(
        st.sampled_from(few),
        st.integers(1, 7),
        st.sampled_from([0, 0, 1, 5]),
        st.sampled_from(sorted(UNITS)),
        st.sampled_from([True, True, True, False]),
    )
    return draw(st.lists(file, min_size=1, max_size=5))


def write_collection(folder, files, calendar):
    hour = 0
    for number, (style, length, gap, units, has_v) in enumerate(files):
        format, dtype, attrs, dims, create, unlimited = style
        hours, hour = hour + gap + np.arange(length), hour + gap + length
        per_hour, epoch = UNITS[units]
        if calendar == "360_day":
            units, per_hour, epoch = "hours since 2010-01-01", 1, 0
        variables = axes(((hours - epoch) * per_hour).astype("i4"), SHAPE, units, calendar=calendar)
        sizes = dict(zip(CUBE, (length, *SHAPE), strict=True))
        values = (noise(number, [sizes[dim] for dim in dims], "i4") % 12 - 1).astype(dtype)
        if values.itemsize > 1 and number == 1 and "_FillValue" not in attrs:
            values.flat[0] = netCDF4.default_fillvals[dtype[-2:]]
        variables["always"] = Var(CUBE, noise(-number, (length, *SHAPE)))
        if has_v:
            variables["v"] = Var(dims, values, attrs, create)
        write(folder / f"{number * 7 % 5}.nc", variables, format=format, unlimited=unlimited)


@settings(max_examples=60)
@given(
    collections(), st.sampled_from(["copy", "segment"]), st.sampled_from(["standard", "360_day"])
)
def test_drawn_collections_are_exact(tmp_path_factory, files, misfits, calendar):
    folder = tmp_path_factory.mktemp("drawn")
    write_collection(folder / "source", files, calendar)
    vstore.build(folder / "source", folder / "store", misfits=misfits)
    assert_exact(folder / "store", folder / "source")
