"""Writing NetCDF files for tests."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

import netCDF4
import numpy as np

HOURS = "hours since 2010-01-01"
CUBE = ("time", "y", "x")
ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


@dataclass
class Var:
    """Stored values. `create` goes to createVariable; `written` limits what is written."""

    dims: tuple
    values: object
    attrs: dict = field(default_factory=dict)
    create: dict = field(default_factory=dict)
    written: object = Ellipsis


def write(path, variables, attrs=None, format="NETCDF4", unlimited="time"):
    """Names with slashes go into groups."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.setncatts(attrs or {})
        for full_name, var in variables.items():
            folder, _, name = full_name.rpartition("/")
            group = file.createGroup(folder) if folder else file
            values = np.asarray(var.values)
            for dim, size in zip(var.dims, values.shape, strict=True):
                if not _sees(group, dim):
                    group.createDimension(dim, None if dim == unlimited else size)
            own = dict(var.attrs)
            dtype = str if values.dtype.kind in "OU" else values.dtype
            create = {"fill_value": own.pop("_FillValue", None), **var.create}
            if values.dtype.byteorder == ">":
                create["endian"] = "big"
            created = group.createVariable(name, dtype, var.dims, **create)
            created.set_auto_maskandscale(False)
            created.set_auto_chartostring(False)
            created.setncatts(own)
            if values.size and var.written is not None:
                whole = tuple(slice(0, size) for size in values.shape) or ...
                part = whole if var.written is ... else var.written
                created[part] = values[part]
    return path


def _sees(group, dim):
    return group is not None and (dim in group.dimensions or _sees(group.parent, dim))


def noise(seed, shape, dtype="f4"):
    rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    if np.dtype(dtype).kind == "f":
        return rng.uniform(-50, 50, shape).astype(dtype)
    return rng.integers(0, 120, shape).astype(dtype)


def axes(times, shape=(4, 5), units=HOURS, **time_attrs):
    return {
        "time": Var(("time",), times, {"units": units, **time_attrs}),
        "y": Var(("y",), np.arange(shape[0]) * 0.1 + 47),
        "x": Var(("x",), np.arange(shape[1]) * 0.1 + 5),
    }


def cube(path, times, *, dtype="f4", attrs=None, create=None, extra=None, shape=(4, 5), **file):
    """A file with `v(time, y, x)` at these hours; `extra` adds or replaces variables."""
    times = np.asarray(times, "f8")
    values = noise((path.name, times.tolist()), (len(times), *shape), dtype)
    variables = axes(times, shape) | {"v": Var(CUBE, values, attrs or {}, create or {})}
    variables |= extra or {}
    return write(path, {k: v for k, v in variables.items() if v is not None}, **file)


def deflated(*chunks, **more):
    return {"compression": "zlib", "chunksizes": chunks, **more}


def rain_file(folder, day, *, steps=24, shape=(12, 10), version=0, chunks=None, compress=True):
    """One day in RADKLIM's layout. Another `version` has other values."""
    rain = np.maximum(noise((day, version), (steps, *shape)), 0).round(1)
    rain[:, :3, :4] = 999
    lon, lat = np.meshgrid(np.linspace(5, 15, shape[1]), np.linspace(47, 55, shape[0]))
    attrs = {
        "_FillValue": 999.0,
        "units": "kg m-2",
        "coordinates": "lat lon",
        "grid_mapping": "crs",
    }
    create = deflated(*(chunks or (1, *shape))) if compress else {}
    variables = axes(24.0 * day + np.arange(steps), shape) | {
        "lat": Var(("y", "x"), lat, {"units": "degrees_north"}),
        "lon": Var(("y", "x"), lon, {"units": "degrees_east"}),
        "height": Var(("y", "x"), noise("height", shape), {"units": "m"}),
        "crs": Var((), 0.0, {"grid_mapping_name": "polar_stereographic"}, written=None),
        "RR": Var(CUBE, rain, attrs, create),
    }
    return write(folder / f"rain_{day:03}.nc", variables, {"history": f"made on day {day}"})


def tree(folder):
    """Every file's bytes, to show that nothing was written."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mixed_files(source):
    """Referenced and copied chunks, packing, integers with zeros, text and a scalar."""
    for n in range(3):
        extra = {
            "count": Var(CUBE, noise(n, (3, 4, 5), "i4") % 3),
            "packed": Var(CUBE, noise(n, (3, 4, 5), "i2"), {"scale_factor": 0.1, "_FillValue": 4}),
            "label": Var(("time",), np.array([f"step {n}.{i}" for i in range(3)], object)),
            "height": Var((), 2.0),
        }
        attrs = {"_FillValue": -1.0, "coordinates": "height"}
        cube(
            source / f"{n} ä.nc",
            np.arange(3) + 3 * n,
            attrs=attrs,
            create=deflated(2, 4, 3),
            extra=extra,
        )
