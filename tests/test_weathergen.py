"""The reader inside a real WeatherGenerator checkout, which $WEATHERGENERATOR names."""

import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from support.files import CUBE, rain_file
from support.oracle import open_file, same, truth
from support.processes import cli, python

import vstore

CHECKOUT = os.environ.get("WEATHERGENERATOR")
CONFIG = Path(__file__).parents[1] / "configs" / "weathergen-radklim.yaml"


def test_without_a_checkout_the_import_says_what_it_needs():
    code = "import sys; sys.modules['weathergen'] = None; import vstore.weathergen"
    assert "needs a checkout" in python(code, status=1).stderr


@pytest.fixture
def host():
    if not CHECKOUT:
        pytest.skip("set WEATHERGENERATOR to a checkout of ecmwf/WeatherGenerator")
    sys.path.append(f"{CHECKOUT}/src")
    from weathergen.datasets import data_reader_base

    return data_reader_base


@pytest.fixture
def make(host, source, store):
    """Makes readers of three days of rain, of which the second is lacking."""
    from vstore.weathergen import DataReaderVstore

    rain_file(source, 0), rain_file(source, 2)
    vstore.build(source, store)
    cli("stats", store)

    def make(start="2009-12-31T12:00", end="2010-01-05T00:00", **stream):
        info = yaml.safe_load(CONFIG.read_text())["RADKLIM"] | stream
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
