"""Writing forecasts that are known to be right."""

import xarray as xr

import vstore


def write(samples, name, path, predict=None, batch_size=5, **loading):
    """By default the stream's own values, which make a perfect forecast. Returns the file."""
    with samples.writer(name, path) as writer:
        for batch in vstore.Loader(samples, batch_size, **{"shuffle": False} | loading):
            writer.add(batch, predict(batch) if predict else batch[name])
    return xr.load_dataset(path)


def assert_true(forecast, truth, rtol=1e-5):
    """Each value is the source's at its own valid time, level, member and place."""
    labels = {dim: forecast[dim].values for dim in truth.dims if dim in forecast.indexes}
    labels["time"] = xr.DataArray(forecast.valid_time.variable)
    if "lon" in forecast.indexes:
        labels["lon"] = labels["lon"] % 360
    expected = truth.sel(labels).variable.transpose(*forecast.dims)
    xr.testing.assert_allclose(forecast.variable, expected, rtol=rtol)
