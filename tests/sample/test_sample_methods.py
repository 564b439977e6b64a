"""What can be done with `Samples`, and what bad input gets."""

import multiprocessing
import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support.streams import GLOBE, at_hours, in_hours, random_field, reader_of, store_of

import vstore
from vstore.read import decode

RAIN = random_field("rain", list(range(48)))
RAIN[30:36] = 0
AIR = random_field("t", list(range(0, 48, 6)), level=("level", [850, 500]), **GLOBE)[..., ::2, ::2]


@pytest.fixture(scope="module")
def radar(tmp_path_factory):
    file = xr.merge([RAIN, random_field("height"), random_field("zonal", lat=GLOBE["lat"])])
    return reader_of(tmp_path_factory.mktemp("radar"), file, stats=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("model"), AIR)


@pytest.fixture(scope="module")
def samples(radar, model):
    streams = {
        "rain": radar.stream(at=["0h", "1h"]),
        "air": model.stream(["t", "cos_local_time"], match="previous", crop={"lat": 2, "lon": 2}),
    }
    return vstore.samples(streams, crop={"lat": 4, "lon": 4})


def doubled(item):
    return item | {"twice": 2 * item["rain"]}


def assert_same(items, others):
    for item, other in zip(items, others, strict=True):
        assert item.keys() == other.keys()
        for key in item:
            assert_array_equal(item[key], other[key])


@pytest.mark.parametrize("part", [slice(5, 9), slice(-3, None), slice(30, 2, -9), slice(4, 4)])
def test_a_slice_has_the_same_items(samples, part):
    assert_same(samples[part], [samples[index] for index in range(47)[part]])
    assert_array_equal(samples[part].times, samples.times[part])
    assert_same(samples[part][1:], list(samples[part])[1:])
    assert f"Samples: {len(range(47)[part])}" in repr(samples[part])


def test_a_slice_stays_one_when_it_is_split_or_changed(samples):
    early, late = samples[10:30:4].replace(crop={"lat": 1, "lon": 2}, seed=1).split(at_hours(20))
    assert (in_hours(early.times), in_hours(late.times)) == ([10, 14, 18], [26])
    y, x = late[0]["corner"]
    assert_array_equal(late[0]["rain"][:, 0], RAIN[26:28, y : y + 1, x : x + 2])


def test_mapped_samples_are_shuffled_split_batched_and_resumed(samples):
    mapped = samples.map(doubled).map(lambda item: {"sum": item["twice"] + item["rain"]})
    _, later = mapped.split("2010-01-02")
    plain, loader = samples.split("2010-01-02")[1], vstore.Loader(later, 5, seed=1)
    batches = [next(iter(loader))]
    resumed = vstore.Loader(later, 7, seed=1)
    resumed.load_state_dict(loader.state_dict())
    batches += resumed
    indices = np.concatenate([batch["index"] for batch in batches]).tolist()
    assert sorted(indices) == list(range(23)) != indices
    expected = [2 * plain[index]["rain"] + plain[index]["rain"] for index in indices]
    assert_array_equal(np.concatenate([batch["sum"] for batch in batches]), expected)


def test_batches_are_the_items(samples):
    for batch in vstore.Loader(samples, 8):
        items = [samples[index] for index in batch.pop("index")]
        assert_same([batch], [{key: np.stack([item[key] for item in items]) for key in batch}])


def test_validation_is_not_drawn_by_weight(radar):
    samples = vstore.samples({"rain": radar.stream(at=["0h", "1h"])}, crop={"lat": 4, "lon": 4})
    _, drawn = samples.replace(weight_by="rain").map(doubled).split("2010-01-02")
    assert not {30, 31, 32, 33, 34} & {in_hours(item["rain_times"])[0] for item in drawn}
    validation = drawn.replace(weight_by=None, crop=None, every="2h")
    assert in_hours(validation.times) == list(range(24, 47, 2))
    assert_array_equal([item["twice"][0, 0] for item in validation], 2 * RAIN[24::2])


def test_they_pickle_small(samples):
    for some in (samples, samples.replace(weight_by="rain")[3:].map(doubled)):
        first = [some.get(index, epoch=2) for index in range(5)]
        pickled = pickle.dumps(some)
        assert len(pickled) < 5000
        assert_same([pickle.loads(pickled).get(index, epoch=2) for index in range(5)], first)


@pytest.mark.timeout(60)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_serves_the_same(samples):
    judged = samples.replace(min_valid=0.5)
    expected, context = list(judged[:2]), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=lambda: theirs.send([*judged[:2], judged[40]]), daemon=True)
    worker.start()
    assert ours.poll(50)
    assert_same(ours.recv(), [*expected, judged[40]])
    worker.join()


def test_the_default_order_shares_the_chunks_of_a_later_stream(tmp_path, monkeypatch):
    hours = list(range(200))
    large = random_field("v", hours, y=48, x=48)
    large.encoding = {"zlib": True, "chunksizes": (1, 48, 48)}
    small = reader_of(tmp_path / "small", random_field("v", hours, station=2))
    store, decoded, original = store_of(tmp_path / "large", large), [], decode.decode_into
    monkeypatch.setattr(decode, "decode_into", lambda *a: (decoded.extend(a[2]), original(*a)))
    counts = {}
    for mixing in ("cache", "full"):
        frames = vstore.Reader(store, cache_bytes=70 * 48 * 48 * 4).stream(at=range(6))
        samples = vstore.samples({"small": small.stream(), "large": frames})
        decoded.clear()
        assert sum(1 for _ in samples.shuffled(mixing=mixing)) == 195
        counts[mixing] = len(decoded)
    assert counts["cache"] < 1.7 * 200 < 3 * 200 < counts["full"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": "t_700"}, "Unknown channel 't_700'.*t_500, t_850"),
        ({"variables": "cos_solar_zenith"}, "Did you mean 'cos_solar_zenith_angle'"),
        ({"variables": ["t", "t_500"]}, "t_500 comes twice"),
        ({"variables": []}, "at least one"),
        ({"variables": 5}, "names"),
        ({"variables": [["t"]]}, "names"),
        ({"at": None}, "t varies in time"),
        ({"at": []}, "from 1 to"),
        ({"at": range(10**12)}, "from 1 to"),
        ({"at": "soon"}, "Cannot read at='soon'"),
        ({"at": 1.5}, "Cannot read at=1.5"),
        ({"at": f"{10**15}h"}, "longer than any archive"),
        ({"match": "before"}, "exact, nearest, previous"),
        ({"tolerance": "1h"}, "needs match="),
        ({"over": "6h"}, "over needs reduce"),
        ({"reduce": "sum"}, "needs a duration"),
        ({"reduce": "median", "over": "6h"}, "diff, max, mean, sum"),
        ({"reduce": "sum", "over": "-6h"}, "positive"),
        ({"reduce": {"t_850": "sum"}, "over": {"t": "6h"}}, "reduce must name it too"),
        ({"valid": (5, 1)}, r"valid takes \(low, high\)"),
        ({"valid": "declared"}, "declare no one valid range"),
        ({"transform": np.log}, "log, log1p, sqrt"),
        ({"fill": {"q": 0}}, "Unknown channel in fill 'q'"),
        ({"fill": "zero"}, "fill is the number"),
        ({"normalize": (0.5, 2.0)}, "normalize takes"),
        ({"normalize": {"t_850": (np.nan, 1)}}, "cannot be normalised"),
        ({"crop": {"lat": 10**12}}, "larger than the grid"),
        ({"crop": {"level": 1}}, "dimension to crop"),
        ({"delay": "3h"}, "--forecasts"),
        ({"member": 0}, "no member 0"),
    ],
    ids=str,
)
def test_a_bad_stream_is_named_with_the_way_out(model, options, message):
    with pytest.raises(vstore.UsageError, match=f"In the stream .*store: .*{message}"):
        model.stream(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "1ms"}, "'rain'.*would make .* samples"),
        ({"every": "0h"}, "every must be a positive"),
        ({"every": "1h", "start": "2010-01-01T00:30"}, "'rain' lacks a frame for .*match="),
        ({"start": "2011-01-01"}, "'rain', which gives the candidates, covers 2010-01-01"),
        ({"start": "2010-01-02", "end": "2010-01-01"}, "is empty"),
        ({"crop": 64}, "'rain'.*crop maps dimensions"),
        ({"crops_per_window": 10**12}, "Choose fewer"),
        ({"min_valid": 90}, "a share from 0 to 1"),
        ({"weight_by": "t"}, "weight_by.*Available: rain"),
        ({"seed": -1}, "seed must be"),
        ({"evry": "1h"}, "Did you mean 'every'"),
    ],
    ids=str,
)
def test_bad_options_of_samples(samples, options, message):
    with pytest.raises(vstore.UsageError, match=f"(?s){message}"):
        samples.replace(**options)


def test_bad_streams_for_samples(radar, model, samples):
    for streams, message in [
        ([radar.stream()], "by name"),
        ({"x": radar}, "'x' must be a reader.stream"),
        ({"x": radar.stream(), "x_times": radar.stream()}, "'x_times' has a key"),
        ({"x": radar.stream(), "far": model.stream(at="9000d")}, "'far' lacks a frame for 48"),
        ({"long": radar.stream(at=range(50_000))}, "'long' lacks a frame for 48"),
        ({"sum": radar.stream(over="9000d", reduce="sum")}, "'sum' lacks a frame for 48"),
    ]:
        with pytest.raises(vstore.UsageError, match=message):
            vstore.samples(streams)
    with pytest.raises(vstore.VstoreError, match="vstore stats"):
        vstore.samples({"x": model.stream()}, min_valid=0.5)
    with pytest.raises(vstore.UsageError, match=r"'air'.*with 3 channels"):
        samples.denormalize("air", samples[0]["rain"])
