"""Channels, dimension orders and the treatment of values, against plain xarray."""

import itertools

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import GLOBE, at_hours, random_field, reader_of, store_of

import vstore

HOURS = list(range(12))
LEVEL = ("level", [850, 700, 500], {"units": "hPa"})
TRAINING = ("2010-01-01", "2010-01-01T08")


def alone(stream, **options):
    return vstore.samples({"x": stream}, **options)


@pytest.fixture(scope="module")
def air():
    rain = random_field("rain", HOURS).assign_attrs(valid_range=[2.0, 8.0])
    rain[3, 1, 1] = np.nan
    temperature = random_field("t", HOURS, level=LEVEL, **GLOBE)
    temperature += xr.DataArray(np.float32([280, 270, 250]), dims="level")
    return xr.merge([temperature, rain, random_field("height")], combine_attrs="drop_conflicts")


@pytest.fixture(scope="module")
def path(tmp_path_factory, air):
    return store_of(tmp_path_factory.mktemp("values"), air, stats=True)


@pytest.fixture(scope="module")
def reader(path):
    return vstore.Reader(path)


def test_channels_come_in_the_order_given(reader, air):
    names = ["t_500", "lat", "rain", "t_850", "height", "lon"]
    samples = vstore.samples(
        {"x": reader.stream(names, at=["1h", "-1h"]), "fixed": reader.stream(names[4:], at=None)}
    )
    fields = [air.t.sel(level=500), air.lat, air.rain, air.t.sel(level=850), air.height, air.lon]
    expected = np.stack([field.broadcast_like(air.rain) for field in fields], axis=1)
    assert samples.channels == {"x": names, "fixed": ["height", "lon"]}
    assert set(samples[3]) == {"x", "x_times", "fixed", "corner"}
    assert_array_equal(samples[3]["x"], expected[[5, 3]])
    assert_array_equal(samples[3]["fixed"], expected[0, 4:])


def test_a_variable_has_a_channel_for_each_level_of_the_region(reader):
    assert reader.stream("t").channels == ["t_850", "t_700", "t_500"]
    assert reader.stream(region={"level": slice(1, 3)}).channels == ["t_700", "t_500", "rain"]


def test_every_order_of_dimensions(tmp_path):
    field = random_field("v", HOURS[:4], level=LEVEL, **GLOBE)
    orders = {f"v{n}": order for n, order in enumerate(itertools.permutations(field.dims))}
    file = xr.Dataset({name: field.transpose(*order) for name, order in orders.items()})
    reader = reader_of(tmp_path, file.assign(usual=field))
    for name, order in orders.items():
        grid = [dim for dim in order if dim in GLOBE]
        stream = reader.stream([name, "usual_700"], at=["0h", "2h"])
        item = alone(stream, crop={"lat": 3, "lon": 5})[1]
        cells = {
            d: slice(at, at + {"lat": 3, "lon": 5}[d])
            for d, at in zip(grid, item["corner"], strict=True)
        }
        expected = field.isel(time=[1, 3], level=[0, 1, 2, 1], **cells)
        assert_array_equal(item["x"], expected.transpose("time", "level", *grid), name)


@pytest.mark.parametrize("dims", [("level", "cell"), ("cell", "level")])
def test_levels_on_an_unstructured_grid(tmp_path, dims):
    field = random_field("v", HOURS[:3], level=LEVEL, cell=7)
    places = {
        name: ("cell", np.linspace(-1, 1, 7), {"units": "radian"}) for name in ("clat", "clon")
    }
    reader = reader_of(tmp_path, field.assign_coords(places).transpose("time", *dims))
    item = alone(reader.stream(["v", "sin_latitude"]))[2]
    assert_array_equal(item["x"][0, :3], field[2])
    assert_allclose(item["x"][0, 3], np.sin(np.linspace(-1, 1, 7)), atol=1e-6)


@pytest.mark.parametrize("transform", ["log1p", "log", "sqrt"])
@pytest.mark.parametrize("reduce", [None, "sum", "mean", "max"])
def test_valid_reduce_transform_normalize_and_fill_in_that_order(reader, air, reduce, transform):
    values = air.rain.astype("f8").where(air.rain <= 8.5)
    options = {"valid": (None, 8.5), "transform": transform}
    if reduce:
        values = getattr(values.rolling(time=3), reduce)()[2:]
        options |= {"over": "3h", "reduce": reduce}
    transformed = getattr(np, transform)(values)
    period = transformed.sel(time=slice("2010-01-01T03", "2010-01-01T07"))
    figures = reader.stream("rain", fill=99, **options).stats("2010-01-01T03", TRAINING[1])
    assert_allclose(figures["rain"], [period.mean(), period.std()], rtol=1e-5)
    samples = alone(reader.stream("rain", normalize=figures, fill=-9, **options))
    served = np.stack([item["x"] for item in samples])
    expected = ((transformed - period.mean()) / period.std()).fillna(-9)
    assert_allclose(served[:, 0, 0], expected, atol=1e-4)
    physical = samples.denormalize("x", served)[:, 0, 0]
    assert_allclose(np.where(values.notnull(), physical, np.nan), values, rtol=1e-4)


def test_each_option_takes_a_dictionary(reader, air):
    stream = reader.stream(
        ["t", "rain", "height"],
        valid={"rain": "declared"},
        over={"t": "2h", "rain": "3h"},
        reduce={"t": "diff", "t_500": "mean", "rain": "sum"},
        transform={"height": "sqrt"},
        normalize={"t_700": (1.0, 2.0)},
        fill={"rain": 0},
    )
    change, rain = air.t[5] - air.t[3], air.rain.where(abs(air.rain - 5) <= 3)
    expected = [
        change[0],
        (change[1] - 1) / 2,
        air.t[4:6, 2].mean("time"),
        rain[3:6].sum("time", skipna=False).fillna(0),
        np.sqrt(air.height),
    ]
    assert_allclose(alone(stream)[3]["x"][0], expected, rtol=1e-6)


def test_the_readers_period_normalises_by_level_and_is_undone_by_channel(path, air):
    reader = vstore.Reader(path, normalize=TRAINING)
    names = ["t_500", "rain", "t_850", "height"]
    samples = vstore.samples(
        {"x": reader.stream(names), "raw": reader.stream(names, normalize=False)}
    )
    fields = [air.t[:, 2], air.rain, air.t[:, 0]]
    scaled = [(f[9] - f[:8].astype("f8").mean()) / f[:8].astype("f8").std() for f in fields]
    item = samples[9]
    assert_allclose(item["x"][0], [*scaled, air.height], atol=1e-4)
    assert_array_equal(item["raw"][0], [*(f[9] for f in fields), air.height])
    kept = item["x"].copy()
    for lead in (0, slice(None), None):
        assert_allclose(samples.denormalize("x", item["x"][lead]), item["raw"][lead], rtol=1e-5)
    assert_array_equal(item["x"], kept)
    own = alone(vstore.Reader(path).stream(names, normalize=TRAINING))
    assert_array_equal(own[9]["x"], item["x"])


@pytest.mark.parametrize(
    "change", [{"valid": (0, 5)}, {"over": "2h", "reduce": "sum"}, {"transform": "log"}], ids=str
)
def test_stored_figures_never_serve_changed_values(path, reader, change):
    with pytest.raises(vstore.UsageError, match=r"stream\.stats"):
        reader.stream("rain", normalize=TRAINING, **change)
    scaled = vstore.Reader(path, normalize=TRAINING)
    with pytest.raises(vstore.UsageError, match=r"'x'.*stream\.stats"):
        alone(scaled.stream("rain", **change))
    assert scaled.stream("rain", **change).stats() == reader.stream("rain", **change).stats()


def test_statistics_of_an_even_spread_of_frames(reader, air):
    figures = reader.stream(["t", "height"], at=["-3h", "0h"]).stats(end=at_hours(11), frames=3)
    spread = air.t[[0, 5, 10]].astype("f8")
    expected = [(spread[:, n].mean(), spread[:, n].std()) for n in range(3)]
    assert list(figures) == ["t_850", "t_700", "t_500", "height"]
    assert_allclose(
        list(figures.values()), [*expected, (air.height.mean(), air.height.std())], 1e-6
    )


def test_large_values_keep_their_small_differences(tmp_path):
    pressure = 1e8 + random_field("p", HOURS[:3]).astype("f8")
    reader = reader_of(tmp_path, pressure)
    change = alone(reader.stream(over="1h", reduce="diff"))[0]["x"]
    assert_allclose(change[0, 0], pressure[1] - pressure[0], rtol=1e-6)
    assert_allclose(
        alone(reader.stream(normalize={"p": (1e8, 1)}))[0]["x"][0, 0], pressure[0] - 1e8
    )
