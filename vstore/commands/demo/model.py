"""A made-up coarse model of the demo's weather, as a reanalysis and as forecast runs."""

from pathlib import Path

import numpy as np
import xarray as xr

from vstore.commands import synthetic

_START, _HOUR = np.datetime64("2010-01-01", "ns"), np.timedelta64(3600 * 10**9, "ns")
_RUNS_APART, _LONGEST_LEAD = 12, 24
_LAT, _LON = np.arange(58.0, 43, -1), np.arange(0.0, 20)
_GRID = ("latitude", "longitude")


def _rain(shape: tuple[int, int], hours: int) -> xr.DataArray:
    """The radar's rain, averaged over each cell."""
    weather, grid = synthetic.Weather(shape), synthetic.coordinates_of(shape)
    rows, columns = np.rint(_LAT[0] - grid["lat"][1]), np.rint(grid["lon"][1] - _LON[0])
    cells, size = (rows * len(_LON) + columns).astype(int).ravel(), len(_LAT) * len(_LON)
    frames = (weather.frame(hour).ravel() for hour in range(hours))
    totals = [np.bincount(cells, np.where(f == synthetic.FILL, 0, f), size) for f in frames]
    means = totals / np.maximum(np.bincount(cells, minlength=size), 1)
    return xr.DataArray(means.reshape(hours, len(_LAT), len(_LON)), dims=("time", *_GRID))


def _model(shape: tuple[int, int], hours: int) -> xr.Dataset:
    model = xr.Dataset(
        coords={
            "time": _START + np.arange(hours) * _HOUR,
            "level": ("level", [850, 700, 500], {"units": "hPa"}),
            "latitude": ("latitude", _LAT, {"units": "degrees_north"}),
            "longitude": ("longitude", _LON, {"units": "degrees_east"}),
        }
    )
    hour, lat, lon = (model.time - _START) / _HOUR, model.latitude, model.longitude
    front = np.sin(hour / 11 + lat / 5 - lon / 4)
    orography = 1500 * np.exp(-((lat - 46.5) ** 2) / 2 - (lon - 10) ** 2 / 30)
    fields = {
        "t": (265 - 0.07 * (850 - model.level) + 4 * front, "K"),
        "u": (8 + 0.03 * (850 - model.level) + 6 * np.cos(hour / 11 + lat / 5 - lon / 4), "m s-1"),
        "t2m": (275 + 4 * front - 3 * np.cos(np.pi * hour / 12) - orography / 150, "K"),
        "tp": (_rain(shape, hours), "mm"),
        "orography": (orography, "m"),
    }
    for name, (values, units) in fields.items():
        model[name] = values.dims, values.to_numpy().astype("f4"), {"units": units}
    return model.transpose("time", "level", *_GRID).assign_attrs(title="A made-up model")


def _run(model: xr.Dataset, start: int) -> xr.Dataset:
    """As cfgrib lays a run out, with rain that is accumulated from its start."""
    run = model[["t2m", "tp"]].isel(time=slice(start, start + _LONGEST_LEAD + 1))
    times = run.time.to_numpy()
    run["tp"] = run.tp.copy(data=run.tp.to_numpy().cumsum(axis=0) - run.tp.to_numpy()[0])
    return run.rename(time="step").assign_coords(
        step=("step", times - times[0], {"standard_name": "forecast_period"}),
        time=((), times[0], {"standard_name": "forecast_reference_time"}),
    )


def _write(file: xr.Dataset, path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        file.to_netcdf(unfinished := path.with_name(f".{path.name}"))
        unfinished.replace(path)


def write_model(reanalysis: Path, runs: Path, days: int, shape: tuple[int, int]) -> None:
    """For radar of this shape, from 2010-01-01. Files that exist are left as they are."""
    model = _model(shape, 24 * days + _LONGEST_LEAD)
    _write(model.isel(time=slice(24 * days)), reanalysis / "reanalysis_201001.nc")
    for start in range(0, 24 * days, _RUNS_APART):
        name = np.datetime_as_string(_START + start * _HOUR, "h").replace("-", "")
        _write(_run(model, start), runs / f"run_{name}.nc")
