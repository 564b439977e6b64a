"""Datasets whose values say where they belong: the hour, plus a thousandth for each cell."""

import numpy as np
import xarray as xr

import vstore

START = np.datetime64("2010-01-01", "ns")
HOUR = np.timedelta64(3600 * 10**9, "ns")
GLOBE = {
    "lat": ("lat", np.arange(60, -61, -30.0), {"units": "degrees_north"}),
    "lon": ("lon", np.arange(0, 360, 45.0), {"units": "degrees_east"}),
}


def stamps(hours):
    return START + np.round(np.asarray(hours) * 3600e3).astype("m8[ms]")


def hours_of(times):
    return ((np.asarray(times) - START) / HOUR).tolist()


def marked(hours, name="a", grid=GLOBE):
    hours, shape = np.asarray(hours), [len(values) for _, values, *_ in grid.values()]
    values = np.add.outer(hours, np.arange(np.prod(shape)).reshape(shape) / 1000).astype("f4")
    return xr.Dataset({name: (("time", *grid), values)}, {"time": stamps(hours), **grid})


def forecast(start, leads, member):
    """One member's run on two levels, which lie after the grid."""
    steps = np.array(leads) * HOUR
    by_level = marked(100 * start + np.array(leads) + member / 4).a.values[..., None] * [1, -2]
    coords = {
        "time": ((), stamps(start), {"standard_name": "forecast_reference_time"}),
        "step": ("step", steps, {"standard_name": "forecast_period"}),
        "valid_time": ("step", stamps(start) + steps, {"standard_name": "time"}),
        "number": ((), member, {"standard_name": "realization"}),
        "level": [850, 500],
    }
    return xr.Dataset({"a": (("step", *GLOBE, "level"), by_level.astype("f4"))}, coords | GLOBE)


def store_of(folder, *datasets, **options):
    """Adds the datasets to the folder's files, and builds or updates its store."""
    (source := folder / "source").mkdir(exist_ok=True)
    for number, dataset in enumerate(datasets, len(list(source.iterdir()))):
        dataset.to_netcdf(source / f"{number:03}.nc")
    vstore.build(source, folder / "store", **options)
    return folder / "store"
