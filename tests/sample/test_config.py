"""Samples as configs: from checkpoints, from Hydra and from files that people type."""

import json
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import EAST, NORTH, at_hours, in_hours, random_field, store_of

import vstore

RAIN = random_field("NO", list(range(48)), y=6, x=6)
TYPED = """
streams:
  past: &rain
    store: store      # beside this file
    variables: NO
    at: [-1h, 0h]
    region: {y: [2, 6]}
    normalize: {NO: [1, 5e-1]}
  future:
    <<: *rain
    at: 1h
every: 02:00:00
start: 2010-01-01
crop: {y: 2, x: 3}
select:
  hours: [06, 08, 010]
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("archive"), RAIN, stats=True)


def nowcasts(store, **options):
    reader = vstore.Reader(store, normalize=(None, "2010-01-02"))
    streams = {"past": reader.stream(at=["-1h", "0h"]), "future": reader.stream(at="2h")}
    return vstore.samples(streams, **options)


def assert_typed(samples):
    assert in_hours(samples.times) == [6, 8, 10, 30, 32, 34]
    (y, x), item = samples[1]["corner"], samples[1]
    assert y >= 2
    assert_allclose(item["future"][0, 0], (RAIN[9, y : y + 2, x : x + 3] - 1) * 2, rtol=1e-6)


def test_a_typed_file(store):
    (file := store.parent / "typed.yaml").write_text(TYPED)
    assert_typed(vstore.from_config(file))


def test_the_containers_of_hydra(store):
    omegaconf = pytest.importorskip("omegaconf")
    (file := store.parent / "for_hydra.yaml").write_text(TYPED)
    config = omegaconf.OmegaConf.create({"data": vstore.from_config(file).to_config(), "n": 3})
    config.data.crop.x = "${n}"
    assert_typed(vstore.from_config(config.data))
    given = omegaconf.OmegaConf.create({"period": [None, "2010-01-02"], "crop": {"y": 2}, "n": [1]})
    reader = vstore.Reader(store, omegaconf.ListConfig(["NO"]), normalize=given.period)
    samples = reader.samples(1, crop=given.crop).select(months=given.n, periods=[given.period])
    region = omegaconf.OmegaConf.create({"x": [1, 4]})
    assert_array_equal(reader.windows(2, region=region)[0]["NO"], reader.read()["NO"][:2, :, 1:4])
    assert b"omegaconf" not in pickle.dumps((reader, samples))
    assert vstore.concat([samples[given.n]], given.n)[0]["input"].shape == (1, 1, 2, 6)


def test_a_config_keeps_the_statistics_on_a_store_without_any(store, tmp_path):
    live = store_of(tmp_path, RAIN[-2:])
    config = json.loads(json.dumps(nowcasts(store, weight_by="NO").to_config(), allow_nan=False))
    newest = vstore.from_config(config, stores={store: live}).without("future").tiles()
    day = RAIN[:24].astype("f8")
    assert_allclose(newest[0]["past"][:, 0], (RAIN[-2:] - day.mean()) / day.std(), atol=1e-5)
    config["streams"]["past"]["normalize"] = [None, "2010-01-02"]
    typed = vstore.from_config(config, stores={store: live}).without("future").tiles()
    assert_array_equal(typed[0]["past"], newest[0]["past"])
    with pytest.raises(vstore.UsageError, match=r"Unknown store in `stores` 'elsewhere'"):
        vstore.from_config(config, stores={"elsewhere": live})


def test_a_config_is_pinned_until_ref_moves_it(tmp_path):
    store = store_of(tmp_path, RAIN[:10])
    config = vstore.Reader(store, cache_bytes=1e6).samples(2, 1).to_config()
    RAIN[10:].to_netcdf(tmp_path / "source" / "later.nc")
    vstore.build(tmp_path / "source", store)
    assert [len(vstore.from_config(config, ref=ref)) for ref in (None, "main")] == [8, 46]
    assert vstore.from_config(config).to_config() == config
    assert config["streams"]["input"]["cache_bytes"] == 10**6
    assert "source_root" not in config["streams"]["input"]


def test_the_newest_forecast_needs_no_statistics_of_new_steps(tmp_path):
    store = store_of(tmp_path, RAIN[:30], stats=True)
    config = nowcasts(store, weight_by="NO", min_valid=0.5, crop={"y": 3}).to_config()
    (RAIN[30:] * 0).to_netcdf(tmp_path / "source" / "dry.nc")
    vstore.build(tmp_path / "source", store)
    tiles = vstore.from_config(config, ref="main").without("future")[-1:].tiles()
    assert in_hours(tiles.times) == [47, 47]


def test_a_period_is_not_looked_up_in_a_store_that_has_only_part_of_it(store, tmp_path):
    def moved(period):
        config = {"streams": {"v": {"store": "gone", "normalize": period}}}
        return vstore.from_config(config, stores={"gone": store})

    day = RAIN[:24].astype("f8")
    served = moved(["2010-01-01", "2010-01-02"])[0]["v"][0, 0]
    assert_allclose(served, (RAIN[0] - day.mean()) / day.std(), atol=1e-5)
    for period in (["2009-01-01", "2010-01-02"], {"NO": ["2010-01-02", "2011-01-01"]}, True):
        with pytest.raises(vstore.UsageError, match="statistics of training"):
            moved(period)


def test_even_runs_of_a_selection_take_one_entry(store):
    indices = np.r_[3, 5:40:2, 40:9:-1, [7] * 12]
    chosen = nowcasts(store)[indices]
    rebased = nowcasts(store)[2:40].replace(seed=1)
    assert len(chosen.to_config()["select"][0]["indices"]) == 2 + 12
    assert rebased.to_config()["select"] == [
        {"among": [["2010-01-01T03:00", "2010-01-02T17:00", "1h"]]}
    ]
    for samples in (chosen, rebased):
        assert_array_equal(vstore.from_config(samples.to_config()).times, samples.times)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("every:", "evry:", "Unknown key 'evry'. Did you mean 'every'"),
        ("region:", "regoin:", "streams.past: Unknown key 'regoin'. Did you mean 'region'"),
        ("hours:", "hour:", "select: Unknown key 'hour'"),
        ("hours: [06, 08, 010]", "times: 2010-01-01T01", "01T01:00 is no anchor"),
        ("hours: [06, 08, 010]", "indices: [99]", "99 is outside"),
        ("every: 02:00:00", "version: 2", "version 2.*Upgrade"),
        ("every: 02:00:00", "crop: {}", "line 14: the key 'crop' is given twice"),
        ("every: 02:00:00", "seed: !!python/name:os.system", "line 12"),
        ("    store: store ", "    ", "needs a `store`"),
        ("\n  future", "\n\tfuture", "line 9.*plain spaces"),
    ],
)
def test_a_mistake_is_named(store, old, new, message):
    (file := store.parent / "wrong.yaml").write_text(TYPED.replace(old, new))
    with pytest.raises(vstore.UsageError, match=f"wrong.yaml: .*{message}"):
        vstore.from_config(file)


def test_code_is_refused(store):
    mapped = nowcasts(store).select(times=at_hours(5)).map(dict)
    for samples in (mapped, vstore.concat([mapped])):
        with pytest.raises(vstore.UsageError, match="before map"):
            samples.to_config()


def test_another_grid_moves_with_its_store(tmp_path):
    fine = {"lat": ("lat", [10.0, 20, 30], NORTH), "lon": ("lon", [50.0, 60, 70], EAST)}
    files = {"model": random_field("t", [0, 1]), "radar": random_field("v", [0, 1], **fine)}
    stores = {name: store_of(tmp_path / name, file) for name, file in files.items()}
    streams = {name: {"store": stores[name]} for name in ("radar", "model")}
    streams["model"] |= {"onto": "radar", "method": "nearest"}
    samples = vstore.from_config({"streams": streams, "crop": {"lon": 2}})
    config, state = samples.to_config(), vstore.Loader(samples, 1).state_dict()
    expected, moved = samples[1]["model"], shutil.move(stores["radar"], tmp_path / "moved")
    again = vstore.from_config(config, stores={stores["radar"]: moved})
    vstore.Loader(again, 1).load_state_dict(state)
    assert expected.shape == (1, 1, 3, 2)
    assert_array_equal(again[1]["model"], expected)
