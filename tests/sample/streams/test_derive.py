"""Derived channels against the same arithmetic in xarray, and streams as plain configurations."""

import json
import pickle
from collections import UserDict, UserList

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import GLOBE, random_field, store_of

import vstore
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.stream import Stream

HOURS = list(range(8))
LEVEL = ("level", [850, 700, 500], {"units": "hPa"})


@pytest.fixture(scope="module")
def air():
    fields = [random_field(name, HOURS, level=LEVEL, **GLOBE) - 5 for name in "uv"]
    fields += [random_field(name, HOURS).assign_attrs(units="m") for name in ("tp", "2t")]
    fields += [random_field("depth", HOURS, layer=("layer", [1, 2]), **GLOBE)]
    return xr.merge([*fields, random_field("height")], combine_attrs="drop_conflicts")


@pytest.fixture(scope="module")
def path(tmp_path_factory, air):
    return store_of(tmp_path_factory.mktemp("derive"), air, stats=True)


@pytest.fixture(scope="module")
def reader(path):
    return vstore.Reader(path)


def whole(stream):
    samples = vstore.samples({"x": stream})
    (batch,) = vstore.Loader(samples, len(samples), shuffle=False)
    return batch["x"][:, 0]


FORMULAS = {
    "hypot(u, v)": lambda d: np.hypot(d.u, d.v),
    "u * tp - height / 2": lambda d: d.u * d.tp - d.height / 2,
    "u - u_500": lambda d: d.u - d.u.sel(level=500, drop=True),
    "-tp ** 2 % 3 + 7 // 2": lambda d: -(d.tp**2) % 3 + 3,
    "where((u > 0) & ~(v >= 1), u, nan)": lambda d: d.u.where((d.u > 0) & (d.v < 1)),
    "(tp > 3) + (2 < tp <= 6 or not tp > 8)": lambda d: 1.0 * (d.tp > 3) + (d.tp <= 8),
    "clip(u, 0, None) + np.clip(v, -1, 1e0)": lambda d: d.u.clip(0) + d.v.clip(-1, 1),
    "arctan2(u_850, v_850) * 180 / pi * np.pi / pi": lambda d: np.degrees(
        np.arctan2(d.u, d.v)[:, 0]
    ),
    "`2t` *\n sin_latitude": lambda d: d["2t"] * np.sin(np.radians(d.lat)),
    "maximum(mm, 4000) / abs(u)": lambda d: np.maximum(1000 * d.tp, 4000) / abs(d.u),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_gives_what_xarray_computes(reader, air, formula):
    expected = FORMULAS[formula](air).transpose("time", ..., "lat", "lon")
    stream = reader.stream("d", derive={"d": formula, "mm": "1000 * tp"})
    assert stream.channels == (["d_850", "d_700", "d_500"] if "level" in expected.dims else ["d"])
    assert_allclose(whole(stream).reshape(expected.shape), expected, rtol=1e-5, atol=1e-5)


def test_derive_comes_after_valid_and_reduce_and_before_the_rest(reader, air):
    options = {"derive": {"wind": "hypot(u, v)", "tp": "1000 * tp"}, "valid": {"u": (-3, None)}}
    options |= {"over": "2h", "reduce": {"u": "mean", "v": "max", "tp": "sum"}}
    options |= {"transform": {"wind": "sqrt"}}
    names, rolling = (
        ["wind_500", "tp", "wind_850"],
        air.assign(u=air.u.where(air.u >= -3)).rolling(time=2),
    )
    wind = np.hypot(rolling.mean().u, rolling.max().v)[1:]
    physical = np.stack([wind[:, 2], 1000 * rolling.sum().tp[1:], wind[:, 0]], axis=1)
    changed = physical ** np.reshape([0.5, 1, 0.5], (3, 1, 1))
    mean, std = (how(changed, axis=(0, 2, 3), keepdims=True) for how in (np.nanmean, np.nanstd))
    statistics = reader.stream(names, **options).stats()
    assert_allclose(list(statistics.values()), np.c_[mean.ravel(), std.ravel()], rtol=1e-5)
    stream = reader.stream(names, normalize=statistics, **options)
    assert_allclose(whole(stream), (changed - mean) / std, atol=1e-4)
    assert_allclose(
        vstore.samples({"x": stream}).denormalize("x", whole(stream)), physical, rtol=1e-4
    )


def test_derived_channels_follow_the_readers_variables(path):
    stream = vstore.Reader(path, "tp").stream(derive={"mm": "1000 * tp"})
    assert stream.channels == ["tp", "mm"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("hypot(u, w)", "'w'.*Available: .*tp"),
        ("u_925", "'u_925'.*u_500, u_700, u_850"),
        ("hypott(u, v)", "'hypott'.*'hypot'"),
        ("hypot(u)", "hypot takes 2 arguments"),
        ("sqrt(u, v)", "sqrt takes 1 argument"),
        ("sqrt(u, out=v)", "not allowed"),
        ("u.T", "'u.T' is not allowed"),
        ("u[0]", "not allowed"),
        ("(lambda: u)()", "not allowed"),
        ("'u' * 3", "not allowed"),
        ("u ^ 2", r"Write '\*\*'"),
        ("2t - 273", "backticks"),
        ("hypot(u, v", "cannot be read"),
        ("-" * 500 + "u", "nests over"),
        ("u[" + "-" * 1500 + "u]", "cannot be read"),
        ("0 < (" * 40 + "u" + ") < 2" * 40, "not allowed"),
        ("u  # the wind\n + v", "hide the rest"),
        ("tp + e", "'e'.*Available: .*tp"),
        ("3 * pi", "uses no variable"),
        ("other", "d is derived from itself"),
        ("u + depth", "share no level"),
        (5, "A formula is a text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_in_a_formula_is_named(reader, formula, message):
    with pytest.raises(vstore.UsageError, match=f"In the stream of d in .*formula d = .*{message}"):
        reader.stream("d", derive={"d": formula, "other": "d + 1"})


@pytest.mark.timeout(30)
@pytest.mark.parametrize(("count", "message"), [(29, "1,000 operands"), (2000, "Over 30 formulas")])
def test_formulas_that_use_each_other_too_often_are_refused(reader, count, message):
    derive = {f"{name}{at + 1}": f"a{at} + b{at}" for name in "ab" for at in range(count)}
    with pytest.raises(vstore.UsageError, match=message):
        reader.stream(f"a{count}", derive=derive | {"a0": "u", "b0": "v"})


def test_options_that_cannot_hold_for_a_derived_channel(path, reader):
    derive = {"mm": "1000 * tp"}
    with pytest.raises(vstore.UsageError, match=r"reduce comes before derive.*among tp"):
        reader.stream("mm", derive=derive, over="2h", reduce={"mm": "sum"})
    with pytest.raises(vstore.UsageError, match="tp is both stored and derived"):
        reader.stream("wet", derive={"tp": "1000 * tp", "wet": "tp > 1"})
    with pytest.raises(vstore.UsageError, match=r"stream\.stats"):
        vstore.samples({"x": vstore.Reader(path, normalize=True).stream("mm", derive=derive)})


@pytest.mark.parametrize(
    "keywords",
    [
        {
            "variables": ["u", "height"],
            "at": ["-90min", "1h"],
            "match": "nearest",
            "tolerance": "30min",
        },
        {
            "variables": "tp",
            "at": [-1, 0],
            "over": 2,
            "reduce": "max",
            "valid": (2, None),
            "normalize": False,
        },
        {"variables": "insolation", "region": {"lon": slice(-2, 2)}, "coarsen": 2},
        {"variables": "height", "at": None, "normalize": {"height": (1, 2)}, "fill": np.nan},
        {
            "variables": "v",
            "onto": {"lat": [10, 20], "lon": [-5, 5]},
            "method": {"v_700": "nearest"},
        },
        {"variables": "w_700", "derive": {"w": "u * v"}, "normalize": False, "crop": {"lat": 2}},
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_a_spec_goes_through_json_and_pickle(path, reader, keywords):
    stream = vstore.Reader(path, normalize=True).stream(**keywords)
    config = json.loads(json.dumps(stream.spec.to_config(), allow_nan=False))
    again = Stream(reader.stream().archive, StreamSpec.parse(**config))
    assert again.spec.to_config() == config
    for other in (again, pickle.loads(pickle.dumps(stream))):
        assert_array_equal(whole(other), whole(stream))


def test_a_grid_of_a_store_goes_through_json(reader):
    stream = reader.stream("tp", onto=reader.stream("u", region={"lat": slice(1, 3)}))
    again = Stream(
        stream.archive, StreamSpec.parse(**json.loads(json.dumps(stream.spec.to_config())))
    )
    assert_array_equal(whole(again), whole(reader.stream("tp"))[..., 1:3, :])


def test_any_sequence_and_mapping_will_do(reader):
    plain = {"variables": ["tp", "u_500"], "at": ["0h", "1h"], "valid": {"tp": [2, None]}}
    plain |= {"normalize": {"tp": [1, 1e-3], "u": ["2010-01-01", None]}, "region": {"lat": [1, 4]}}

    def foreign(value):
        if isinstance(value, dict):
            return UserDict({key: foreign(own) for key, own in value.items()})
        return (
            UserList(map(foreign, value))
            if isinstance(value, list)
            else "1e-3"
            if value == 1e-3
            else value
        )

    assert_array_equal(whole(reader.stream(**foreign(plain))), whole(reader.stream(**plain)))


def test_names_may_be_an_array(reader):
    stream = reader.stream(np.array(["tp", "u_500"]))
    assert_array_equal(whole(stream), whole(reader.stream(["tp", "u_500"])))
    assert [type(name) for name in stream.spec.to_config()["variables"]] == [str, str]


def test_a_stream_describes_its_channels_and_cells(reader):
    stream = reader.stream(["tp", "w_700"], derive={"w": "u * v"}, coarsen=2)
    rain, product = stream.channel_info
    assert (stream.attrs(rain)["units"], product.variable) == ("m", "w")
    assert stream.labels(product) == {"level": ((), 700, {"units": "hPa"})}
    coordinates = stream.coordinates({"lat": (2, 6), "lon": (-2, 2)})
    assert coordinates["lat"].values.tolist() == [0, -60]
    assert coordinates["lon"].values.tolist() == [-67.5, 22.5]


def test_a_prediction_below_zero_is_no_square(reader):
    samples = vstore.samples(
        {"x": reader.stream("tp", transform="sqrt", normalize={"tp": (1, 400)})}
    )
    physical = samples.denormalize("x", np.float16([-1, 0, 1, np.nan]).reshape(1, 2, 2))
    assert_array_equal(physical.ravel(), [0, 1, 401**2, np.nan])
