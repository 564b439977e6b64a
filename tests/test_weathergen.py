"""The reader inside the checkout that $WEATHERGENERATOR names, or else inside a stand-in."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from support.files import CUBE, HOURS, Var, rain_file, write
from support.oracle import open_file, same, truth
from support.processes import cli, python

import vstore

CHECKOUT = os.environ.get("WEATHERGENERATOR")
STAND_IN = Path(__file__).parent / "support" / "weathergen_stand_in"
CONFIG = Path(__file__).parents[1] / "configs" / "weathergen-radklim.yaml"


def test_without_a_checkout_the_import_says_what_it_needs():
    code = "import sys; sys.modules['weathergen'] = None; import vstore.weathergen"
    assert "needs a checkout" in python(code, status=1).stderr


@pytest.fixture
def host(monkeypatch):
    monkeypatch.syspath_prepend(f"{CHECKOUT}/src" if CHECKOUT else STAND_IN)
    from weathergen.datasets import data_reader_base

    return data_reader_base


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Three days of rain, of which the second is lacking."""
    folder = tmp_path_factory.mktemp("source")
    rain_file(folder, 0), rain_file(folder, 2)
    return folder


def store_of(source, tmp_path_factory):
    store = tmp_path_factory.mktemp("built") / "store"
    vstore.build(source, store)
    cli("stats", store)
    return store


@pytest.fixture(scope="module")
def store(source, tmp_path_factory):
    return store_of(source, tmp_path_factory)


@pytest.fixture
def make(host, store):
    from vstore.weathergen import DataReaderVstore

    def make(start="2009-12-31T12:00", end="2010-01-05T00:00", **stream):
        info = yaml.safe_load(CONFIG.read_text())["RADKLIM"] | {"thin": 1} | stream
        handler = host.TimeWindowHandler(start, end, 12, 6)
        return DataReaderVstore(tw_handler=handler, filename=store, stream_info=info, stage="train")

    return make


def test_every_window_meets_the_contract(host, make, source):
    reader = make(geoinfo_channels=["height"], channel_weights={"RR": 0.5})
    rows = truth(source).assign_coords(height=open_file(source / "rain_000.nc").height)
    rows = rows.stack(row=CUBE).dropna("row")
    assert isinstance(reader, host.DataReaderTimestep)
    assert (len(reader), reader.source_channels, reader.target_channel_weights) == (
        18,
        ["RR"],
        [0.5],
    )
    for index in range(len(reader)):
        window, data = reader.time_window_handler.window(index), reader.get_source(index)
        host.check_reader_data(data, window)
        expected = rows[((rows.time >= window.start) & (rows.time < window.end)).values]
        assert isinstance(data, host.ReaderData)
        assert data.coords.dtype == data.data.dtype == data.geoinfos.dtype == np.float32
        same(data.data[:, 0], expected)
        same(data.geoinfos[:, 0], expected.height)
        same(data.coords, np.stack([expected.lat, expected.lon], 1).astype("f4"))
        assert data.datetimes.astype("M8[ns]").tolist() == expected.time.values.tolist()


def test_statistics(make, source, store, tmp_path):
    first_day = truth(source)[:24].astype("f8")
    cli("stats", store, "--end", "2010-01-02", "--weathergen", tmp_path / "stats.json")
    for reader in (
        make(stats_period=[None, 201001020000]),
        make(stats_path=tmp_path / "stats.json"),
    ):
        np.testing.assert_allclose(
            [*reader.mean, *reader.stdev], [first_day.mean(), first_day.std()]
        )
    (tmp_path / "flat.json").write_text('{"mean": [2], "std": [0]}')
    assert make(stats_path=tmp_path / "flat.json").stdev.tolist() == [1]


def test_no_overlap_and_excluded_channels(make):
    reader = make("2020-01-01T00:00", "2020-02-01T00:00")
    assert (len(reader), reader.source_channels) == (0, [])
    assert reader.get_source(0).is_empty()
    assert make(target_exclude=["RR"]).get_target(3).data.shape == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork(make):
    reader = make()
    expected = reader.get_target(2).data
    with multiprocessing.get_context("fork").Pool(1) as pool:
        same(pool.apply_async(reader.get_target, [2]).get(120).data, expected)


def stamps_of(data):
    return sorted({str(time)[5:13] for time in data.datetimes})


@pytest.mark.parametrize("start", ["2010-01-01T00:00", "2009-12-31T13:00"])
@pytest.mark.parametrize("frequency", ["5h", "05:00:00"])
def test_frequency_keeps_its_phase_across_gaps_and_stages(make, start, frequency):
    reader = make(start, frequency=frequency)
    served = {
        stamp for index in range(len(reader)) for stamp in stamps_of(reader.get_source(index))
    }
    hours = [hour for hour in range(0, 72, 5) if hour // 24 != 1]
    assert sorted(served) == [f"01-{hour // 24 + 1:02}T{hour % 24:02}" for hour in hours]
    assert reader.period == np.timedelta64(5, "h")


@pytest.mark.parametrize(
    ("keys", "rows", "columns"),
    [
        ({"thin": 3}, slice(0, 12, 3), slice(0, 10, 3)),
        ({"region": {"y": [2, 9]}, "thin": 2}, slice(2, 9, 2), slice(0, 10, 2)),
        ({"region": {"lat": [50, 52], "lon": [8, 11]}}, slice(5, 7), slice(3, 6)),
        ({"region": {"latitude": [54, 90]}}, slice(10, 12), slice(0, 10)),
    ],
)
def test_region_and_thin(make, source, keys, rows, columns):
    data = make("2010-01-01T00:00", drop_missing="none", **keys).get_source(0)
    expected = truth(source)[:12, rows, columns].stack(row=CUBE)
    same(data.data[:, 0], expected)
    same(data.coords, np.stack([expected.lat, expected.lon], 1).astype("f4"))


@pytest.fixture(scope="module")
def coast_store(tmp_path_factory):
    """Four cells: air and sea, air alone, sea alone, and nothing."""
    source, nan = tmp_path_factory.mktemp("coast"), np.nan
    variables = {
        "time": Var(("time",), [0.0], {"units": HOURS}),
        "lat": Var(("lat",), [50.0], {"units": "degrees_north"}),
        "lon": Var(("lon",), [1.0, 2, 3, 4], {"units": "degrees_east"}),
        "air": Var(("time", "lat", "lon"), [[[1, 2, nan, nan]]]),
        "sea": Var(("time", "lat", "lon"), [[[5, nan, 7, nan]]]),
        "depth": Var(("lat", "lon"), [[10, nan, 30, nan]]),
    }
    write(source / "coast.nc", variables)
    return store_of(source, tmp_path_factory)


@pytest.fixture
def coast(host, coast_store):
    from vstore.weathergen import DataReaderVstore

    handler = host.TimeWindowHandler("2010-01-01T00:00", "2010-01-02T00:00", 6, 6)
    return lambda **keys: DataReaderVstore(handler, coast_store, {"name": "coast", **keys})


@pytest.mark.parametrize(
    ("keys", "longitudes"),
    [
        ({}, [1]),
        ({"drop_missing": "all"}, [1, 2, 3]),
        ({"drop_missing": "none"}, [1, 2, 3, 4]),
        ({"source": ["air"]}, [1, 2]),
    ],
)
def test_drop_missing(coast, keys, longitudes):
    assert coast(**keys).get_source(0).coords[:, 1].tolist() == longitudes


def test_geoinfo_is_never_missing(coast):
    reader = coast(drop_missing="none", geoinfo_channels=["depth"])
    assert reader.get_source(0).geoinfos[:, 0].tolist() == [10, 20, 30, 20]
    assert (reader.mean_geoinfo.tolist(), reader.stdev_geoinfo.tolist()) == ([20], [10])


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("drop_mising", "drop_missing"),
        ("freq", "frequency"),
        ("regoin", "region"),
        ("Thin", "thin"),
    ],
)
def test_a_misspelt_key_of_ours_warns(coast, key, ours):
    with pytest.warns(UserWarning, match=f"{key}.*{ours}"):
        coast(**{key: 1})


@pytest.mark.filterwarnings("error:The stream key")
def test_the_keys_of_the_host_do_not_warn(coast):
    shipped = yaml.safe_load(CONFIG.read_text())["RADKLIM"]
    others = ["stream_id", "source_include", "train_source_channels", "target_channel_weights"]
    keys = dict.fromkeys([*shipped, *others]) | {"drop_missing": "any"}
    assert len(coast(**keys)) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frequency": "90min"}, "multiple of the data's cadence"),
        ({"frequency": 21600}, "in quotes"),
        ({"drop_missing": "some"}, "drop_missing"),
        ({"drop_missing": True}, "drop_missing"),
        ({"region": [50, 52]}, "Give degrees"),
        ({"region": {"row": [0, 2]}}, "row"),
        ({"thin": 0}, "thin"),
    ],
)
def test_bad_keys_are_refused_at_once(make, keys, message):
    with pytest.raises(vstore.UsageError, match=message):
        make(**keys)
