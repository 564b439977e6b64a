"""Forecast archives whose values say where they belong. Runs and leads count hours from 2020."""

import itertools

import numpy as np
import xarray as xr

import vstore
from support.files import Var, write
from support.oracle import open_plain, same

EPOCH = np.datetime64("2020-01-01", "ns")
HOUR = np.timedelta64(3600 * 10**9, "ns")
SINCE = "hours since 2020-01-01"
SHAPE = (4, 6)
START = {"standard_name": "forecast_reference_time"}
LEAD = {"standard_name": "forecast_period"}
VALID = {"standard_name": "time"}
MEMBER = {"standard_name": "realization"}
GRID = {
    "y": Var(("y",), 50.0 - np.arange(SHAPE[0]), {"units": "degrees_north"}),
    "x": Var(("x",), 10.0 + np.arange(SHAPE[1]), {"units": "degrees_east"}),
}


def field(run, lead, member=0):
    """Whole numbers that float32 holds. Arrays broadcast, and the grid follows their axes."""
    place = ((np.asarray(run) * 100 + lead) * 16 + member) * 32
    return np.add.outer(place, np.arange(np.prod(SHAPE)).reshape(SHAPE)).astype("f4")


def fields(dims, run, lead, member=0, attrs=None, **create):
    """A variable along `dims` and the grid. Each part is a number or (dimension, numbers)."""
    given = (part if isinstance(part, tuple) else ((), part) for part in (run, lead, member))
    parts = xr.broadcast(*(xr.DataArray(numbers, dims=dim) for dim, numbers in given))
    lacking = [dim for dim in dims if dim not in parts[0].dims]
    values = field(*(part.expand_dims(lacking).transpose(*dims).values for part in parts))
    return Var((*dims, *GRID), values, attrs or {}, create)


def write_run(path, variables, attrs=None, **file):
    return write(path, variables | GRID, attrs, **file)


def places(runs, leads, members=(0,)):
    return set(itertools.product(runs, leads, members))


def assert_runs(store, held, *, plain=True):
    """The store has cfgrib's layout, and each variable its `held` places and no others."""
    runs, leads, members = (
        sorted({p[at] for own in held.values() for p in own}) for at in range(3)
    )
    dims = ["time", "step", "number"][: 2 + (len(members) > 1)]
    dataset = vstore.open_dataset(store).load()
    window = vstore.Reader(store, list(held)).read()
    same(window.times, EPOCH + np.array(runs) * HOUR)
    for found in (dataset, open_plain(store)) if plain else (dataset,):
        same(found.time, window.times)
        same(found.step, np.array(leads) * HOUR)
        same(found.valid_time, EPOCH + np.add.outer(runs, leads) * HOUR)
        assert found.valid_time.dims == ("time", "step")
        if len(members) > 1:
            same(found.number, members)
        for name, own in held.items():
            expected = np.full((len(runs), len(leads), len(members), *SHAPE), np.nan)
            for run, lead, member in own:
                at = runs.index(run), leads.index(lead), members.index(member)
                expected[at] = field(run, lead, member)
            same(found[name].transpose(*dims, ...).values.reshape(expected.shape), expected, name)
            same(window[name], found[name].transpose("time", ...), name)
    return dataset
