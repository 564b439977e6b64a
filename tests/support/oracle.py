"""The truth: each file read on its own by netCDF4 and xarray."""

import warnings
from pathlib import Path

import icechunk
import netCDF4
import numpy as np
import xarray as xr

import vstore


def netcdf_files(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def open_file(path, group=None):
    """As xarray reads it, with NetCDF's default fill taken for missing."""
    with warnings.catch_warnings(action="ignore"):
        with xr.open_dataset(path, engine="netcdf4", group=group, decode_cf=False) as raw:
            raw.load()
        unfilled = {}
        for name, variable in raw.variables.items():
            default = netCDF4.default_fillvals.get(variable.dtype.str[1:])
            exempt = variable.attrs.keys() & {"_FillValue", "_Unsigned"}
            if default and variable.dtype.itemsize > 1 and not exempt:
                unfilled[name] = variable.values == variable.dtype.type(default)
        dataset = xr.decode_cf(raw).load()
    for name, mask in unfilled.items():
        if mask.any():
            dataset[name] = dataset[name].where(~mask)
    return dataset


def truth(folder, name="RR"):
    """One variable of all files, in time order."""
    parts = [open_file(path)[name] for path in netcdf_files(folder)]
    return xr.concat(parts, "time", coords="minimal", compat="override", join="exact").sortby(
        "time"
    )


def plain_session(store, ref="main"):
    """With Icechunk alone."""
    storage = icechunk.local_filesystem_storage(str(store))
    containers = icechunk.Repository.fetch_config(storage).virtual_chunk_containers
    access = dict.fromkeys(containers, icechunk.credentials.LocalFileSystemAccess)
    repo = icechunk.Repository.open(storage, authorize_virtual_chunk_access=access)
    return repo.readonly_session(ref)


def open_plain(store, group=None):
    with warnings.catch_warnings(action="ignore"):
        return xr.open_zarr(plain_session(store).store, group=group, chunks=None).load()


def open_segments(store, group=None, root=None):
    """The plain dataset, with the variables of segment groups joined in by xarray."""
    import zarr

    root = open_plain(store, group) if root is None else root.copy()
    top = zarr.open_group(plain_session(store).store, path=group, mode="r")
    if "_segments" not in top:
        return root
    parts = [open_plain(store, g.path) for _, g in top["_segments"].groups()]
    for name in {name for part in parts for name in part.data_vars}:
        assert name not in root
        joined = xr.concat([part[name] for part in parts if name in part], "time", join="exact")
        root[name] = joined.reindex(time=root["time"])
    return root


def same(found, expected, what="", *, single_precision=False):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape, what
    if expected.dtype.kind in "OTU":
        assert list(map(str, found.ravel())) == list(map(str, expected.ravel())), what
    elif single_precision:
        # Zarr's attributes have no float32, so plain xarray unpacks in float64.
        scale = np.nanmax(np.abs(expected), initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=scale * 2e-7, err_msg=what)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=what)


def _time_dim(dataset):
    return next(
        dim
        for dim, index in dataset.indexes.items()
        if isinstance(index, xr.CFTimeIndex) or index.dtype.kind == "M"
        if dim != "reference_time"
    )


def _stamps(times):
    """Comparable between datetime64 and cftime, which xarray chooses file by file."""
    texts = (str(t) if isinstance(t, np.datetime64) else t.isoformat() for t in np.ravel(times))
    return [text.rstrip("0").rstrip(".") if "." in text else text for text in texts]


def assert_matches(dataset, files, *, group=None, times=None, plain=False, skip=()):
    """Every variable of every file is in `dataset`, and nothing else is. Later files win.

    `times` gives the time stamps from a file's path and dataset.
    """
    dim = _time_dim(dataset)
    position = {stamp: at for at, stamp in enumerate(_stamps(dataset[dim].values))}
    assert dataset.indexes[dim].is_monotonic_increasing
    steps, seen = {}, set()
    for path in files:
        file = open_file(path, group)
        stamps = _stamps(times(path, file) if times else file[dim].values)
        seen.update(stamps)
        for name, variable in file.variables.items():
            if name == dim or name in skip or "grid_mapping_name" in variable.attrs or not stamps:
                continue
            stored = dataset.variables[name]
            rough = plain and isinstance(variable.encoding.get("scale_factor"), np.float32)
            if dim not in stored.dims:
                same(stored.transpose(*variable.dims), variable, name, single_precision=rough)
                continue
            ordered = variable.set_dims({dim: len(stamps), **variable.sizes}).transpose(dim, ...)
            ordered = ordered.transpose(dim, *(d for d in stored.dims if d != dim)).values
            own = steps.setdefault(name, ({}, []))
            own[0].update(zip((position[stamp] for stamp in stamps), ordered, strict=True))
            own[1].append(rough)
    assert seen == position.keys()
    assert steps
    for name, (expected, rough) in steps.items():
        stored = dataset.variables[name].transpose(dim, ...).values
        same(stored[list(expected)], list(expected.values()), name, single_precision=any(rough))
        absent = np.delete(stored, list(expected), axis=0)
        if absent.size:
            assert (xr.Variable("n", absent.ravel()).isnull() | (absent.ravel() == "")).all(), name


def assert_exact(store, files, *, group=None, plain=True, **how):
    """Through the engine and the Reader and, with `plain`, plain xarray and vstore's Store."""
    files = netcdf_files(files) if isinstance(files, Path) else files
    if plain:
        root = open_plain(store, group)
        assert_matches(open_segments(store, group, root), files, group=group, plain=True, **how)
        with warnings.catch_warnings(action="ignore"):
            through_store = xr.open_zarr(vstore.open_store(store), group=group, chunks=None).load()
        xr.testing.assert_identical(through_store, root)
    dataset = vstore.open_dataset(store, group=group).load()
    assert_matches(dataset, files, group=group, **how)
    dim = _time_dim(dataset)
    names = [name for name, variable in dataset.variables.items() if dim in variable.dims]
    for cache_bytes in (0, 10**8):
        reader = vstore.Reader(store, names, group=group, cache_bytes=cache_bytes)
        for window in (reader.read(), reader.read()):
            same(window.times, dataset[dim])
            for name in names:
                same(window[name], dataset.variables[name].transpose(dim, ...), name)
    return dataset
