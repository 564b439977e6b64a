"""Selections, concatenations, tiles and streams that are left out, against plain enumeration."""

import json
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from support.loading import count_decodes
from support.streams import (
    EAST,
    GLOBE,
    NORTH,
    at_hours,
    in_hours,
    random_field,
    reader_of,
    store_of,
)

import vstore

DAYS = random_field("v", [24 * day for day in range(800) if day != 400], y=2, x=2)
RAIN = random_field("rain", list(range(40)), y=7, x=10)
SOUTH = random_field("rain", list(range(10, 22)), y=5, x=5) + 100
CROP = {"y": 3, "x": 4}


@pytest.fixture(scope="module")
def daily(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("daily"), DAYS)


@pytest.fixture(scope="module")
def radar(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("radar"), RAIN, stats=True)


@pytest.fixture(scope="module")
def south(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("south"), SOUTH)


def nowcasts(reader, **options):
    streams = {"past": reader.stream(at=["-1h", "0h"]), "future": reader.stream(at=["1h", "3h"])}
    return vstore.samples(streams, **{"crop": CROP} | options)


def keys_of(samples, epoch=0):
    """What tells each item from the others."""
    items = (samples.get(index, epoch) for index in range(len(samples)))
    return [(in_hours(item["past_times"])[-1], *item["corner"].tolist()) for item in items]


def travelled(samples):
    """The samples after a pickle, and after a config that a YAML writer has sorted."""
    config = yaml.safe_load(yaml.safe_dump(json.loads(json.dumps(samples.to_config()))))
    return pickle.loads(pickle.dumps(samples)), vstore.from_config(config)


@pytest.mark.parametrize(
    ("choice", "holds"),
    [
        ({"years": [2010, 2012]}, lambda t: t.year != 2011),
        ({"months": (12, 1, 2)}, lambda t: t.month in (12, 1, 2)),
        ({"years": 2011, "months": np.array([2, 3, 5])}, lambda t: f"{t:%y%m}" in "1102 1103 1105"),
        (
            {"periods": [("2011-03-01", None), (None, "2010-05-01"), ("2010-05-01", "2010-06-09")]},
            lambda t: not pd.Timestamp("2010-06-09") <= t < pd.Timestamp("2011-03-01"),
        ),
    ],
    ids=["years", "winters", "both", "periods"],
)
@pytest.mark.parametrize("days", [[-2, 0, 1], [3], [-365, -61, 0]], ids=str)
def test_every_frame_lies_in_what_is_selected(daily, choice, holds, days):
    streams = {
        "v": daily.stream(at=[f"{day}d" for day in days]),
        "sum": daily.stream(at=f"{days[-1]}d", over="3d", reduce="sum"),
    }
    samples, read = vstore.samples(streams), [*days, days[-1] - 1, days[-1] - 2]
    expected = [
        anchor
        for anchor in pd.DatetimeIndex(samples.times)
        if all(holds(anchor + pd.Timedelta(days=day)) for day in read)
    ]
    assert in_hours(samples.select(**choice).times) == in_hours(expected)
    assert in_hours(samples[::-1].select(**choice).times) == in_hours(expected[::-1])


def test_months_of_thirty_days(tmp_path):
    times = xr.date_range("2000-01-01", periods=80, freq="10D", calendar="360_day", use_cftime=True)
    reader = reader_of(
        tmp_path, xr.DataArray(np.ones((80, 2)), {"time": times}, ["time", "x"], "v")
    )
    samples = vstore.samples({"v": reader.stream(at=[0, 1])})
    februaries = samples.select(months=2)
    assert list(februaries.times) == [t for t in times if t.month == 2 and t.day < 21]
    assert list(februaries.select(periods=("2001-01-01", "2001-02-30")).times) == list(times[39:41])


def test_selections_keep_their_items_and_travel(radar):
    samples = nowcasts(radar, crops_per_window=2)
    keys = keys_of(samples, epoch=3)
    mask = np.arange(len(samples)) % 3 == 0
    early, late = samples[5:].split(at_hours(20))
    for chosen, expected in [
        (samples[[7, -1, 7, 0]], [keys[7], keys[-1], keys[7], keys[0]]),
        (samples[mask][2:][::-2], keys[::3][2:][::-2]),
        (samples[[]], []),
        (samples.select(hours=[3, 12]), [key for key in keys if key[0] % 24 in (3, 12)]),
        (samples.select(times=at_hours([30, 4])), [key for key in keys if key[0] in (4, 30)]),
        (early, [key for key in keys[5:] if key[0] + 3 < 20]),
        (late[:4], [key for key in keys if key[0] - 1 >= 20][:4]),
    ]:
        for same in (chosen, *travelled(chosen)):
            assert keys_of(same, epoch=3) == expected


def test_indices_keep_their_order_when_options_change(radar):
    events = nowcasts(radar)[[30, 4, 9]]
    assert in_hours(events.replace(crops_per_window=2).times) == [31, 31, 5, 5, 10, 10]
    assert keys_of(events.without("future")) == keys_of(events)


@pytest.mark.parametrize("index", [slice(None, 9), slice(30, 3, -4), [20, 2, 2, 11]], ids=str)
def test_a_part_of_weighted_samples_draws_within_itself(radar, index):
    part = nowcasts(radar, weight_by="rain")[index]
    drawn = {key[0] for epoch in range(6) for key in keys_of(part, epoch)}
    assert drawn == set(in_hours(part.times))
    for same in travelled(part):
        assert keys_of(same, 1) == keys_of(part, 1)


@pytest.mark.parametrize(
    ("choose", "error", "message"),
    [
        (lambda s: s[[36]], IndexError, "36 is outside the 36"),
        (lambda s: s[[True, False]], IndexError, "mask has 2 values"),
        (lambda s: s[[0.5]], IndexError, "sequence of integers"),
        (lambda s: s["past"], IndexError, "use select"),
        (lambda s: s.select(times=["2010-01-01T00"]), vstore.UsageError, "01T00:00 is no anchor"),
        (lambda s: s.select(months=[0]), vstore.UsageError, "from 1 to 12"),
        (lambda s: s.select(years="2010"), vstore.UsageError, "whole numbers"),
        (lambda s: s.select(periods=["2010"]), vstore.UsageError, "pair of a start and an end"),
        (lambda s: s.tiles(overlap=3), vstore.UsageError, "less than the crop"),
        (lambda s: s.tiles().replace(min_valid=1), vstore.UsageError, "not drawn"),
        (lambda s: s.without("futur"), vstore.UsageError, "Did you mean 'future'"),
        (lambda s: s.without("past", "future"), vstore.UsageError, "every stream"),
        (lambda s: vstore.concat(s), vstore.UsageError, "list of Samples"),
        (lambda s: vstore.concat([s, s], [1]), vstore.UsageError, "each of the 2 parts"),
        (lambda s: vstore.concat([s, s.replace(crop=None)]), vstore.UsageError, "shape of 'past'"),
        (lambda s: vstore.concat([s, s.without("past")]), vstore.UsageError, "in the streams"),
    ],
)
def test_a_bad_choice_is_refused(radar, choose, error, message):
    with pytest.raises(error, match=message):
        choose(nowcasts(radar))


@pytest.mark.parametrize("overlap", [0, 2])
def test_tiles_cover_the_region_of_every_anchor(radar, overlap):
    stream = radar.stream(region={"x": slice(1, 10)})
    drawn = vstore.samples({"v": stream}, crop=CROP, weight_by="rain", crops_per_window=3)
    tiles, stitched = drawn[-4:].tiles(overlap), np.full(RAIN.shape, np.nan)
    for item in tiles:
        (y, x), (hour,) = item["corner"], in_hours(item["v_times"])
        stitched[int(hour), y : y + 3, x : x + 4] = item["v"][0, 0]
    assert_array_equal(stitched[-2:, :, 1:], RAIN[-2:, :, 1:])
    assert np.isnan(stitched[:-2]).all()
    assert len(tiles) == 2 * (5 * 4 if overlap else 3 * 3)


@pytest.fixture(scope="module")
def ending_badly(tmp_path_factory):
    """The last three frames have no rain, and half of their cells no value."""
    end = xr.zeros_like(RAIN).where(RAIN.x % 2 == 0)
    field = RAIN.where(RAIN.time < at_hours(37), end)
    return reader_of(tmp_path_factory.mktemp("ending"), field, stats=True)


def tiled_hours(samples):
    return sorted(set(in_hours(samples.tiles().times)))


@pytest.mark.parametrize(
    "options", [{"weight_by": "rain", "crops_per_window": 2}, {"min_valid": 0.9}], ids=str
)
def test_tiles_of_the_last_weighted_samples_are_the_newest(ending_badly, options):
    drawn = nowcasts(ending_badly, **options).without("future")
    assert in_hours(drawn.times)[-1] < 39
    for last in (drawn[-1:], drawn[5:][-1:], vstore.concat([drawn, drawn])[-1:]):
        for same in (last, *travelled(last)):
            assert tiled_hours(same) == [39]
            assert len(same.tiles()) == 9
    assert tiled_hours(drawn.split(at_hours(38))[0][-1:]) == [37]


@pytest.mark.parametrize("at", [-20, -1, 10, 32])
def test_tiles_of_weighted_slices_stay_on_their_side(ending_badly, at):
    drawn = nowcasts(ending_badly, min_valid=0.9).without("future")
    training, validation = drawn[:at], drawn[at:]
    last = in_hours(training.times)[-1]
    assert tiled_hours(training[-1:]) == [last]
    assert min(tiled_hours(validation) + tiled_hours(validation[-100:])) > last


def test_a_forecast_from_a_training_split_says_that_it_is_not_the_newest(radar, caplog):
    assert tiled_hours(nowcasts(radar).without("future")[-1:]) == [39]
    assert not caplog.text
    assert tiled_hours(nowcasts(radar).split(at_hours(20))[0].without("future")[-1:]) == [19]
    assert "up to 2010-01-02T15:00" in caplog.text


def test_small_integers_index_many_samples(radar):
    samples = nowcasts(radar, crops_per_window=10)
    assert in_hours(samples[np.array([-1, 20], np.int8)].times) == [36, 3]


def test_a_rank_gets_all_tiles_of_its_anchors(radar):
    tiles = nowcasts(radar)[:5].tiles()
    counts = [
        Counter(
            hour
            for batch in vstore.Loader(tiles, 4, shuffle=False, rank=rank, world_size=3)
            for hour in in_hours(batch["past_times"][:, -1])
        )
        for rank in range(3)
    ]
    assert sorted(pair for own in counts for pair in own.items()) == [(h, 9) for h in range(1, 6)]


def test_a_stream_that_is_left_out_rules_nothing_out(radar, south):
    newest = nowcasts(radar).without("future")[-1:]
    assert (in_hours(newest.times), set(newest[0])) == ([39], {"past", "past_times", "corner"})
    assert_array_equal(newest.denormalize("future", newest[0]["past"]), newest[0]["past"])
    # The first stream's store ends long before the other one.
    both = vstore.samples({"target": south.stream(), "past": radar.stream(at=[-1, 0])}, every=2)
    assert in_hours(both.times) == list(range(10, 22, 2))
    for same in (alone := both.without("target"), *travelled(alone)):
        assert in_hours(same.times) == list(range(2, 40, 2))


def negated(item):
    return item | {"past": -item["past"]}


def test_a_concatenation_serves_the_items_of_its_parts(radar, south):
    parts = [nowcasts(radar)[:9], nowcasts(south).map(negated)]
    both, items = vstore.concat(parts), [*parts[0], *parts[1]]
    mixed = [12, 3, 16, 3, 0]
    for samples, order in [(both, range(17)), (both[mixed], mixed), (both[mixed][1:3], mixed[1:3])]:
        served = []
        for rank in range(2):
            loader = vstore.Loader(samples, 4, shuffle=False, rank=rank, world_size=2)
            for batch in pickle.loads(pickle.dumps(loader)):
                for row, index in enumerate(batch["index"]):
                    served.append(order[index])
                    assert batch["part"][row] == (order[index] >= 9)
                    assert_array_equal(batch["past"][row], items[order[index]]["past"])
        assert served == list(order)


def test_a_concatenation_is_split_selected_and_resumed(radar, south):
    both = vstore.concat([nowcasts(radar), nowcasts(south)])
    keys, order = keys_of(both), [40, 12, 39, 30, 2]
    late = both[order].split(at_hours(12))[1]
    for same in (late, *travelled(late)):
        assert keys_of(same) == [keys[index] for index in order[:4]]
    assert [item["part"] for item in both.select(times=at_hours([2, 12]))] == [0, 0, 1]
    loader, resumed = vstore.Loader(both, 8, seed=1), vstore.Loader(travelled(both)[1], 5, seed=1)
    batches = [next(iter(loader))]
    resumed.load_state_dict(loader.state_dict())
    batches += resumed
    assert sorted(np.concatenate([batch["index"] for batch in batches])) == list(range(44))
    for batch in batches:
        assert_array_equal(batch["past"], [both[index]["past"] for index in batch["index"]])


def test_weights_set_the_proportions_of_an_epoch(radar, south):
    both, seen = vstore.concat([nowcasts(radar), nowcasts(south)], weights=[1, 3]), set()
    for epoch in range(24):
        loader = vstore.Loader(both, 44)
        loader.set_epoch(epoch)
        (batch,) = loader
        hours = np.array(in_hours(batch["past_times"][:, -1]))
        rare, common = (Counter(hours[batch["part"] == part]) for part in (0, 1))
        assert (rare.total(), set(rare.values()), set(common.values())) == (11, {1}, {4, 5})
        seen |= set(rare)
    assert seen == set(range(1, 37))
    assert len(set(keys_of(both)[11:])) > 2 * 8, "an item that comes again has the same crop"
    assert {key[0] for key in keys_of(both[[0, 1, 36, 37]], 2)} <= {1, 2, 11, 12}
    assert keys_of(both.replace(weights=None)) == keys_of(nowcasts(radar)) + keys_of(
        nowcasts(south)
    )


def test_parts_with_other_statistics_are_denormalized_by_part(radar, south):
    parts = [
        vstore.samples({"v": reader.stream(normalize={"rain": (mean, 2)})}, crop=CROP)[:3]
        for reader, mean in ((radar, 5), (south, 105))
    ]
    both = vstore.concat(parts)
    (batch,) = vstore.Loader(both, 6)
    with pytest.raises(vstore.UsageError, match="normalised differently"):
        both.denormalize("v", batch["v"])
    physical = both.denormalize("v", batch["v"], part=batch["part"])
    for values, index, (y, x) in zip(physical, batch["index"], batch["corner"], strict=True):
        field = (RAIN, SOUTH)[index // 3][index % 3]
        assert_allclose(values[0, 0], field[y : y + 3, x : x + 4], rtol=1e-6)


def test_each_member_and_each_station_once(tmp_path):
    places = {"lat": ("station", [50.0, 51, 52], NORTH), "lon": ("station", [7.0, 8, 9], EAST)}
    members = ("number", [3, 5], {"standard_name": "realization"})
    field = random_field("v", [0, 1, 2], number=members, station=3).assign_coords(places)
    reader = reader_of(tmp_path, field)
    streams = {"a": reader.stream(member="each"), "b": reader.stream(at="1h", member="random")}
    samples = vstore.samples(streams, crop={"station": 1})
    for tiles, count in [(samples.tiles(), 12), (samples[[3, 0]].tiles(), 6)]:
        for same in (tiles, *travelled(tiles)):
            served = set()
            for item in same:
                (hour,), (station,) = in_hours(item["a_times"]), item["corner"]
                expected = field.sel(number=item["a_member"])[int(hour) :, station]
                assert [item["a"].item(), item["b"].item()] == expected[:2].values.tolist()
                served.add((hour, station, int(item["b_member"])))
            assert len(served) == len(same) == count
    assert {(hour, member) for hour, _, member in served} == {(1, 5), (0, 3)}


def test_replace_on_the_short_form_counts_anchors(radar):
    samples = radar.samples(3, 2, step="4h", end=at_hours(30))
    assert in_hours(samples.times) == list(range(2, 28, 4))
    assert in_hours(samples.replace(crop=CROP).times) == in_hours(samples.times)
    assert in_hours(samples.replace(every="6h").times) == [6, 12, 18, 24]
    assert in_hours(samples.replace(start=at_hours(9), end=at_hours(34)).times) == [
        *range(9, 34, 4)
    ]
    for same in travelled(samples):
        assert in_hours(same.times) == in_hours(samples.times)


def test_windows_take_indices_and_masks(radar):
    windows = radar.windows(3)
    chosen = windows[np.arange(38) % 2 == 0][[-1, 2, 2, 9]].split(at_hours(7))
    assert [[in_hours(w.times)[0] for w in part] for part in chosen] == [[4, 4], [36, 18]]


def test_the_notebook_table_escapes_names(tmp_path):
    reader = reader_of(tmp_path, random_field("a<b>", [0, 1], **GLOBE))
    samples = vstore.samples({"<script>": reader.stream(), "next": reader.stream(at="1h")})
    for shown in (samples, vstore.concat([samples, samples], [1, 2])):
        text = shown._repr_html_()
        assert [tag in text for tag in ("&lt;script&gt;", "a&lt;b&gt;", "<script>")] == [1, 1, 0]
        assert "step: 1, channel: 1, lat: 6, lon: 8" in text


def test_a_mixed_concatenation_still_shares_decoded_chunks(tmp_path, monkeypatch):
    parts = []
    for name, count in (("a", 150), ("b", 100)):
        field = random_field("v", list(range(count)), y=48, x=48)
        field.encoding = {"zlib": True, "chunksizes": (1, 48, 48)}
        reader = vstore.Reader(store_of(tmp_path / name, field), cache_bytes=60 * 48 * 48 * 4)
        parts.append(vstore.samples({"v": reader.stream(at=range(6))}))
    both = vstore.concat(parts)[np.random.default_rng(0).permutation(240)]
    counts, totals = count_decodes(monkeypatch), {}
    for mixing in ("cache", "full"):
        counts.clear()
        assert sum(1 for _ in pickle.loads(pickle.dumps(both)).shuffled(mixing=mixing)) == 240
        totals[mixing] = counts.total()
    assert totals["cache"] < 1.8 * 250 < 2.5 * 250 < totals["full"]
