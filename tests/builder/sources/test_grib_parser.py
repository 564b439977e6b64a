"""The GRIB parser and codec, against what was written and what ecCodes alone reads."""

import eccodes
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from support.grib import LAMBERT, cells, decoded, from_sample, joined, message, sections, write

from vstore.builder.sources.grib.parser import GribParser
from vstore.builder.sources.manifests import URL, registry_of
from vstore.builder.sources.view import View
from vstore.codecs.grib import decode_into
from vstore.schema.records import UnfitFileError

START, HOUR = np.datetime64("2020-01-01"), np.timedelta64(1, "h")
WINDS = (("u", (0, 2)), ("v", (1, 3)))


def parsed(*messages, **options):
    return GribParser(**options)(URL, registry_of(View.of_bytes(b"".join(messages))))


def opened(*messages, **options):
    store = parsed(*messages, **options)
    return xr.open_zarr(
        store, consolidated=False, zarr_format=3, chunks=None, decode_timedelta=True
    )


def with_holes(seed):
    values = cells(seed)
    values[1, 2] = values[3, 0] = np.nan
    values[0, 0] = 9999
    return values


def test_it_serves_virtualizarr_as_any_parser(tmp_path):
    from virtualizarr import open_virtual_dataset

    path = write(tmp_path / "a.grib", message(cells(0)), message(cells(1), lead=6))
    registry = ObjectStoreRegistry({"file://": LocalStore()})
    virtual = open_virtual_dataset(path.as_uri(), registry=registry, parser=GribParser())
    assert_array_equal(virtual.time, [START, START + 6 * HOUR])
    lengths = [entry["length"] for entry in virtual.t.data.manifest.values()]
    assert sum(lengths) == path.stat().st_size


@pytest.mark.parametrize(
    ("edition", "packing"),
    [(1, "simple"), (1, "second_order"), (2, "second_order")]
    + [(2, name) for name in ("simple", "ccsds", "jpeg", "png", "ieee", "complex")]
    + [(2, "complex_spatial_differencing")],
)
def test_each_packing_gives_eccodes_values_with_nan_for_missing(tmp_path, edition, packing):
    values = np.tile(with_holes(0), (5, 5)) + np.linspace(0, 0.7, 30) * (np.arange(30) > 0)
    if "complex" in packing and eccodes.codes_get_api_version(int) < 25000:
        # It writes wrong groups for a field with holes, and takes 9999 for one.
        values = np.nan_to_num(values) + 1
    data = message(values, edition=edition, packingType=f"grid_{packing}")
    (field,) = decoded(write(tmp_path / "a", data), "packingType")
    assert field.keys["packingType"] == f"grid_{packing}"
    found = opened(data).t.values
    assert_array_equal(found.ravel(), field.values)
    assert_allclose(found[0], values, atol=0.2)


@pytest.mark.parametrize(
    "sample",
    [
        *("reduced_gg_pl_32_grib1", "reduced_gg_pl_32_grib2", "reduced_ll_sfc_grib1"),
        *("regular_gg_ml_grib1", "regular_gg_sfc_grib2", "rotated_ll_pl_grib1"),
        *("rotated_gg_pl_grib2", "reduced_rotated_gg_pl_32_grib2", "GRIB1", "GRIB2"),
    ],
)
def test_cells_lie_where_eccodes_puts_them(tmp_path, sample):
    data = from_sample(sample)
    (field,) = decoded(write(tmp_path / "a", data), "latitudes", "longitudes")
    dataset = opened(data)
    (variable,) = dataset.data_vars.values()
    assert_array_equal(variable.values.ravel(), field.values)
    for name in ("latitude", "longitude"):
        places = dataset[name].broadcast_like(variable[0]).transpose(*variable.dims[1:])
        assert_allclose(places.values.ravel(), field.keys[f"{name}s"], atol=1e-6)


@pytest.mark.parametrize(("first", "last"), [(355, 5), (180, 120), (0, 360), (200, 210)])
def test_longitudes_pass_the_meridian_as_in_eccodes(tmp_path, first, last):
    keys = {"longitudeOfFirstGridPointInDegrees": first, "longitudeOfLastGridPointInDegrees": last}
    data = message(cells(0), **keys)
    (field,) = decoded(write(tmp_path / "a", data), "longitudes")
    assert_allclose(opened(data).longitude, field.keys["longitudes"][:6])


@pytest.mark.parametrize("by_column", [0, 1])
@pytest.mark.parametrize("alternating", [0, 1])
def test_cells_are_put_back_into_rows(by_column, alternating):
    values = cells(0)
    scanned = (values.T if by_column else values).copy()
    if alternating:
        scanned[1::2] = scanned[1::2, ::-1]
    keys = {"jPointsAreConsecutive": by_column, "alternativeRowScanning": alternating}
    for grid in (None, LAMBERT):
        found = opened(message(scanned.reshape(values.shape), grid=grid, **keys))
        xr.testing.assert_equal(found, opened(message(values, grid=grid)))


@pytest.mark.parametrize(
    "projection",
    [
        LAMBERT,
        {
            **{key: value for key, value in LAMBERT.items() if "Latin" not in key},
            "gridDefinitionTemplateNumber": 20,
            "LaDInDegrees": 60.0,
        },
    ],
    ids=["lambert", "polar"],
)
def test_a_projection_scanned_from_its_far_corner_has_the_same_places(projection):
    projection = dict(projection)
    if "Latin1InDegrees" not in projection:
        projection["orientationOfTheGridInDegrees"] = projection.pop("LoVInDegrees")
    usual = opened(message(cells(0), grid=projection))
    corner = {
        "latitudeOfFirstGridPointInDegrees": float(usual.latitude[-1, -1]),
        "longitudeOfFirstGridPointInDegrees": float(usual.longitude[-1, -1]),
        "jScansPositively": 0,
        "iScansNegatively": 1,
    }
    turned = opened(message(cells(0), grid=projection | corner))
    assert_allclose(turned.latitude[::-1, ::-1], usual.latitude, atol=1e-5)
    assert_allclose(turned.longitude[::-1, ::-1], usual.longitude, atol=1e-5)


def test_a_variable_may_be_any_field_of_its_messages():
    u, v = ([message(with_holes(s), name, lead=s // 2) for s in seeds] for name, seeds in WINDS)
    dataset = opened(joined(u[0], v[0], share_bitmap=True), joined(v[1], u[1]))
    for name, seeds in WINDS:
        assert_array_equal(dataset[name], [with_holes(seed) for seed in seeds])


def test_a_message_of_over_8_mib_in_edition_1():
    values = np.tile(cells(0, (7, 10)), (400, 300))
    grid = {"iDirectionIncrementInDegrees": 0.01, "jDirectionIncrementInDegrees": 0.01}
    grid |= {"latitudeOfLastGridPointInDegrees": 22.01, "longitudeOfLastGridPointInDegrees": 39.99}
    large = message(values, edition=1, **grid)
    assert len(large) > 2**24
    dataset = opened(large, message(cells(1), "2t", edition=1))
    assert_array_equal(dataset.t[0], values)
    assert_array_equal(dataset.t2m[0], cells(1))


def test_times_keep_their_seconds_and_minutes():
    steps = {"stepUnits": "m", "stepRange": "15m"}
    dataset = opened(message(cells(0), second=39), message(cells(1), second=5, **steps))
    assert_array_equal(dataset.time, START + np.array([39, 905], "m8[s]"))


def test_a_second_that_no_minute_has_is_refused():
    with pytest.raises(UnfitFileError, match="impossible second 100"):
        parsed(message(cells(0), second=100))


def test_unknown_parameters_are_named_by_their_numbers():
    local = {"discipline": 209, "parameterCategory": 6}
    dataset = opened(*(message(cells(n), None, **local, parameterNumber=n) for n in (1, 2)))
    assert_array_equal(dataset.p209_6_1[0], cells(1))
    assert_array_equal(dataset.p209_6_2[0], cells(2))


def rain(seed, window):
    keys = {"productDefinitionTemplateNumber": 8, "typeOfStatisticalProcessing": 1}
    return message(cells(seed), None, **keys, paramId=228228, stepRange=window)


def test_what_cfgrib_refuses_to_mix_is_named_apart():
    layer = {"typeOfLevel": "heightAboveGroundLayer", "topLevel": 0}
    percentile = {"productDefinitionTemplateNumber": 6}
    messages = {
        "t": message(cells(0), lead=9),
        "t_tropopause": message(cells(1), lead=9, typeOfLevel="tropopause"),
        "t_percentile90": message(cells(2), lead=9, **percentile, percentileValue=90),
        "tp": rain(3, "6-9"),
        "tp_total": rain(4, "0-9"),
        "tp_6h": rain(5, "3-9"),
        "v_to1000": message(cells(6), "v", lead=9, **layer, bottomLevel=1000),
        "v_to6000": message(cells(7), "v", lead=9, **layer, bottomLevel=6000),
        "u_4x6": message(cells(8), "u", lead=9),
        "u_3x3": message(cells(9, (3, 3)), "u", lead=9),
    }
    dataset = opened(*messages.values())
    assert set(dataset.data_vars) == set(messages)
    for seed, name in enumerate(messages):
        assert_array_equal(dataset[name][0], cells(seed, dataset[name].shape[1:]))
    assert dataset.u_3x3.dims == ("time", "latitude_3x3", "longitude_3x3")


def test_a_repeated_field_counts_once_if_it_agrees_and_is_refused_if_not():
    again = message(cells(0), packingType="grid_ccsds")
    assert_array_equal(opened(message(cells(0)), again).t, [cells(0)])
    assert "other values" in parsed(message(cells(0)), message(cells(1))).refused["t"]


def test_spectral_fields_are_refused_by_name_and_the_others_are_served():
    store = parsed(from_sample("sh_ml_grib2"), message(cells(0), "u"))
    assert "spectral" in store.refused["t"]
    assert "u" in store.root.arrays


@pytest.mark.parametrize(("section", "octet"), [(3, 13), (4, 8), (5, 10)])
def test_a_template_that_eccodes_lacks_is_refused_by_name(section, octet):
    data = bytearray(message(cells(0), None, parameterCategory=1, parameterNumber=201))
    at = data.index(sections(bytes(data))[section]) + octet - 1
    data[at : at + 2] = (40999).to_bytes(2)
    store = parsed(data, message(cells(1), "u"))
    assert "a template that it lacks" in store.refused["p0_1_201"]
    assert "u" in store.root.arrays


def test_local_statistics_and_open_limits_have_names():
    above = {"productDefinitionTemplateNumber": 5, "probabilityType": 1}
    above |= {"scaledValueOfLowerLimit": 255}
    above |= {"scaleFactorOfUpperLimit": 1, "scaledValueOfUpperLimit": 25}
    local = {"productDefinitionTemplateNumber": 8, "typeOfStatisticalProcessing": 196}
    data = bytearray(message(cells(1), "u", **above))
    data[data.index(sections(bytes(data))[4]) + 37] = 255
    dataset = opened(message(cells(0), "u"), data, message(cells(2), "u", **local))
    assert set(dataset.data_vars) == {"u", "u_probability1_upper2p5", "u_statistic196"}


def test_a_seasonal_ensemble_has_a_member_0_although_it_states_no_size():
    seasonal = {"edition": 1, "localDefinitionNumber": 16, "marsType": "fcmean"}
    dataset = opened(*(message(cells(n), **seasonal, number=n) for n in range(2)))
    assert_array_equal(dataset.t.sel(number=[0, 1])[0], [cells(0), cells(1)])


def test_an_ensemble_mean_and_spread_of_edition_1_are_named_apart():
    dataset = opened(
        *(message(cells(n), edition=1, marsType=t) for n, t in enumerate(["em", "es"]))
    )
    assert_array_equal([dataset.t_em[0], dataset.t_es[0]], [cells(0), cells(1)])


def test_runs_that_overlap_need_the_forecast_layout():
    messages = [message(cells(0), lead=6), message(cells(1), run=6)]
    with pytest.raises(UnfitFileError, match="both reach 2020-01-01T06:00"):
        parsed(*messages)
    dataset = opened(*messages, forecasts=True)
    assert_array_equal(dataset.t[:, :, 0, 0], [[np.nan, cells(0)[0, 0]], [cells(1)[0, 0], np.nan]])


PLACES = st.tuples(
    st.sampled_from(["t", "u"]),
    st.sampled_from([0, 12, 36]),
    st.sampled_from([0, 3, 12]),
    st.integers(0, 2),
    st.sampled_from([500, 850]),
)
GAPS = st.sampled_from([b"", b"\0" * 5000, b"****0000777712****\nYRAZ98 KWBN 021100\r\r\n"])


@settings(max_examples=15)
@given(st.lists(st.tuples(PLACES, GAPS, st.booleans()), min_size=1, unique_by=lambda x: x[0]))
def test_every_field_is_at_its_place_and_nothing_else_is_there(drawn):
    parts = []
    for seed, ((name, run, lead, member, level), gap, joins) in enumerate(drawn):
        data = message(cells(seed), name, run=run, lead=lead, member=member, level=level)
        if joins and parts and parts[-1][1] == run:
            parts[-1][2].append(data)
        else:
            parts.append((gap, run, [data]))
    dataset = opened(*(gap + joined(*fields) for gap, _, fields in parts), forecasts=True).load()
    for seed, ((name, run, lead, member, level), _, _) in enumerate(drawn):
        field = dataset[name].sel(time=START + run * HOUR, step=lead * HOUR)
        for dim, value in (("number", member), ("isobaricInhPa", level)):
            field = field.sel({dim: value}) if dim in field.dims else field
            assert field[dim] == value
        assert field.valid_time == START + (run + lead) * HOUR
        assert_array_equal(field, cells(seed))
    assert sum(dataset.count().values()) == len(drawn) * cells(0).size


@pytest.mark.parametrize("edition", [1, 2])
def test_a_file_cut_anywhere_within_a_message_is_refused(edition):
    first, second = (message(with_holes(n), edition=edition, lead=n) for n in (0, 1))
    if edition == 2:
        second = joined(second, message(cells(2), "u"))
    for length in range(4, len(second), 7):
        with pytest.raises(UnfitFileError, match="truncated"):
            parsed(first, second[:length])


@pytest.mark.parametrize(
    ("at", "found"), [(0, "lacks its start"), (7, "lacks its start"), (15, "damaged"), (-1, "end")]
)
def test_a_damaged_message_is_not_passed_over(at, found):
    damaged = bytearray(message(cells(1), lead=1))
    damaged[at] ^= 0x10
    with pytest.raises(UnfitFileError, match=found):
        parsed(message(cells(0)), damaged, message(cells(2), lead=2))


def test_counts_that_contradict_the_grid_are_refused():
    data = message(cells(0))
    packing = sections(data)[5]
    with pytest.raises(UnfitFileError, match="do not fit its grid"):
        parsed(data.replace(packing, packing[:5] + (25).to_bytes(4) + packing[9:]))


@pytest.mark.parametrize(
    ("packing", "section", "octet"),
    [("jpeg", 7, 16), ("png", 5, 20), *(("complex", 5, octet) for octet in (33, 36, 37, 47))],
)
def test_counts_that_would_crash_eccodes_are_an_error(packing, section, octet):
    data = message(np.tile(cells(0), (5, 5)), packingType=f"grid_{packing}")
    damaged = bytearray(data)
    damaged[data.index(sections(data)[section]) + octet - 1] = 64
    with pytest.raises(ValueError, match="not as its header describes"):
        decode_into(damaged, np.empty((20, 30), "f4"))


def test_the_codec_takes_one_message_of_the_right_size():
    data, out = message(cells(0)), np.empty((1, 4, 6), "f4")
    decode_into(b"header\n" + data + b"\0\0", out)
    assert_array_equal(out[0], cells(0))
    for wrong in (data + data, data[:-9], b"", message(cells(0, (3, 3)))):
        with pytest.raises(ValueError, match="GRIB"):
            decode_into(wrong, out)


def test_a_scale_beyond_float32_leaves_the_smallest_value_as_it_is():
    values = cells(0)
    data = bytearray(message(values))
    at = data.index(sections(bytes(data))[5]) + 15
    data[at : at + 2] = (512).to_bytes(2)
    out = np.empty(values.shape, "f4")
    decode_into(data, out)
    assert_array_equal(out, np.where(values == values.min(), values, np.inf))
