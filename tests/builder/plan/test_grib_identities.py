"""Which GRIB fields are one variable, and their periods, whatever files hold them."""

import os

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.grib import SHAPE, cells, message, sections, write
from support.processes import cli

import vstore
from vstore.builder.plan.grib.patterns import split_patterns
from vstore.builder.state import load_state
from vstore.schema.periods import UNKNOWN
from vstore.storage.location import Location

HOUR = 3600 * 10**6
START = np.datetime64("2020-01-01", "us").astype(int)


def constant(value):
    return np.full(SHAPE, float(value))


def rain(start, end, run=0, **keys):
    """Its value spells its period."""
    head = {"productDefinitionTemplateNumber": 8, "paramId": 228228, "stepType": "accum"}
    return message(
        constant(100 * start + end), None, run=run, **head, stepRange=f"{start}-{end}", **keys
    )


def patched(data, section=None, **octets):
    """With other octets, counted from 1, in a section of edition 2 or the first of edition 1."""
    data, at = bytearray(data), data.index(sections(data)[section]) if section else 8
    for name, value in octets.items():
        first = at + int(name[1:]) - 1
        data[first : first + len(value)] = value
    return bytes(data)


def built(source, store, *files, **options):
    for messages in files:
        write(source / f"{len(os.listdir(source)):02}.grib", *messages)
    vstore.build(source, store, jobs=1, **options)
    return vstore.open_dataset(store)


def values(dataset):
    """By variable, what one cell holds, without the gaps."""
    found = {name: field.values[..., 0, 0].ravel() for name, field in dataset.data_vars.items()}
    return {name: own[~np.isnan(own)].tolist() for name, own in found.items()}


def periods(store, name):
    group = load_state(Location.parse(store)).catalog.groups[""]
    table = group.variables[name].periods.table(group.axis.unpack(), group.leads)
    bounds = np.stack(table.all_bounds(), -1).reshape(-1, 2)
    return ((bounds[bounds[:, 0] != UNKNOWN] - START) / HOUR).tolist()


def patterns(*periods):
    found = split_patterns({(a * HOUR, b * HOUR) for a, b in periods}, set(), {})
    return [{(a // HOUR, b // HOUR) for a, b in pattern.periods} for pattern in found]


LEADS = [*range(1, 13), *range(15, 49, 3)]
LAYOUTS = {
    "buckets": {((lead - 1) // 6 * 6, lead) for lead in LEADS},
    "buckets, then half days": {((n - 1) // 6 * 6, n) for n in LEADS} | {(48, 60), (60, 72)},
    "back to back": set(zip([0, *LEADS], LEADS, strict=False)),
    "hours": {(lead - 1, lead) for lead in range(1, 49)},
    "moving": {(max(lead - 3, 0), lead) for lead in range(1, 13)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pattern_is_told_from_the_totals_beside_it(layout):
    own = LAYOUTS[layout]
    totals = {(0, end) for _, end in own}
    assert patterns(*own) == [own]
    assert patterns(*own, *totals) == [own, totals]


@settings(max_examples=60)
@given(st.sets(st.tuples(st.integers(0, 12), st.integers(1, 12)), min_size=1))
def test_no_period_is_lost_and_no_two_of_a_variable_end_together(drawn):
    given = {(start, start + length) for start, length in drawn}
    found = patterns(*given)
    assert set().union(*found) == given
    assert all(len({end for _, end in own}) == len(own) for own in found)


def test_a_later_run_adds_amounts_to_totals_and_the_update_is_a_fresh_build(
    source, store, tmp_path
):
    first = [rain(0, lead) for lead in (6, 12, 18)]
    assert values(built(source, store, first, forecasts=True)) == {"tp": [6, 12, 18]}
    later = (
        [[rain(n - 6, n, 24), rain(0, n, 24)] for n in (6, 12)],
        [[rain(0, 18, 24), rain(12, 18, 24)]],
    )
    updated = built(source, store, *later[0], *later[1])
    assert values(updated) == {"tp": [6, 6, 612, 1218], "tp_total": [6, 12, 18, 6, 12, 18]}
    assert periods(store, "tp") == [[0, 6], [24, 30], [30, 36], [36, 42]]
    assert "sum since the start of the run" in cli("info", store).stdout
    xr.testing.assert_identical(updated, built(source, tmp_path / "fresh", forecasts=True))
    cli("verify", store, "--deep")


def test_a_file_for_each_period_and_choosing_one_of_them(source, store, tmp_path):
    files = [[rain(start, end)] for end in (1, 2, 3) for start in (0, end - 1)]
    expected = {"tp": [1, 102, 203], "tp_total": [1, 2, 3]}
    assert values(built(source, store, *files)) == expected
    for name, own in expected.items():
        assert values(built(source, tmp_path / name, variables=name)) == {name: own}


def test_amounts_that_get_shorter_along_valid_time_stay_one_variable(source, store):
    files = [rain(0, 3), rain(3, 6)], [rain(n, n + 1, run=6) for n in range(3)]
    assert list(built(source, store, *files)) == ["tp"]
    assert periods(store, "tp") == [[0, 3], [3, 6], [6, 7], [7, 8], [8, 9]]


def test_periods_that_count_backwards_and_means_of_a_month(source, store, tmp_path):
    def analysis(hours):
        return patched(
            rain(0, hours, run=24), 4, _19=hours.to_bytes(4), _50=(2**32 - hours).to_bytes(4)
        )

    assert values(built(source, store, [analysis(6)], [analysis(24)])) == {
        "tp": [6],
        "tp_24h": [24],
    }
    assert (periods(store, "tp"), periods(store, "tp_24h")) == ([[18, 24]], [[0, 24]])
    hourly = patched(
        message(cells(0), "2t", edition=1), _20=b"\1", _21=b"\x7b", _22=(744).to_bytes(2)
    )
    vstore.build(write(tmp_path / "month.grib", hourly), tmp_path / "month", jobs=1)
    assert periods(tmp_path / "month", "t2m") == [[0, 744]]


def test_layers_of_one_file_are_parted_for_the_sake_of_another(source, store):
    def layer(top, bottom):
        keys = {"typeOfLevel": "heightAboveGroundLayer", "topLevel": top, "bottomLevel": bottom}
        return message(constant(top + bottom), "gh", **keys)

    assert values(built(source, store, [layer(0, 10), layer(10, 40)])) == {"gh": [10, 50]}
    expected = {"gh_to10": [10], "gh_to40": [40, 50]}
    assert values(built(source, store, [layer(0, 40)])) == expected


def test_an_error_is_not_its_analysis(source, store):
    error = message(constant(2), run=1, typeOfGeneratingProcess=7)
    assert values(built(source, store, [message(constant(9))], [error])) == {
        "t": [9],
        "t_error": [2],
    }


def test_a_forecast_without_a_number_is_the_control_unless_there_is_one(source, store):
    members = [message(constant(n), member=n) for n in (1, 2)]
    dataset = built(source, store, [message(constant(7)), members[0]], members[1:], forecasts=True)
    assert (dataset.number.values.tolist(), values(dataset)) == ([0, 1, 2], {"t": [7, 1, 2]})
    dataset = built(source, store, [message(constant(5), member=0)])
    assert values(dataset) == {"t": [5, 1, 2], "t_single": [7]}


def test_members_are_negative_only_where_numbers_are_shared(source, store):
    def member(kind, number):
        return [message(constant(10 * kind + number), member=number, typeOfEnsembleForecast=kind)]

    assert built(source, store, member(2, 1), member(3, 2)).number.values.tolist() == [1, 2]
    dataset = built(source, store, member(3, 1))
    assert (dataset.number.values.tolist(), values(dataset)) == ([-1, 1, 2], {"t": [21, 31, 32]})


def test_a_message_in_two_files_must_have_one_value(source, store):
    levels = [message(constant(level), level=level) for level in (850, 500, 7)]
    assert values(built(source, store, levels[::2], levels[1:])) == {"t": [850, 500, 7]}
    with pytest.raises(vstore.BuildError, match="other values for the same field"):
        built(source, store, [message(constant(8), level=7)])


def test_one_grid_in_both_editions_and_two_grids_at_one_time(source, store):
    def field(run, edition):
        west, east = (-100.0625, -95.0625) if edition == 1 else (259.9375, 264.9375)
        sides = {
            "longitudeOfFirstGridPointInDegrees": west,
            "longitudeOfLastGridPointInDegrees": east,
        }
        return message(constant(run), "t", run=run, edition=edition, **sides)

    dataset = built(source, store, [field(0, 1)], [field(1, 1), field(2, 2)])
    assert values(dataset) == {"t": [0, 1, 2]}
    assert_allclose(dataset.longitude, 259.9375 + np.arange(6))
    dataset = built(source, store, [message(np.full((2, 3), 9.0), "t", run=2)])
    assert values(dataset) == {"t_4x6": [0, 1, 2], "t_2x3": [9]}


@pytest.mark.parametrize("forecasts", [False, True])
def test_a_mask_without_a_date_beside_nudged_analyses(forecasts, source, store):
    mask = patched(message(cells(0), "lsm", edition=1), _13=b"\xff" * 3)
    nudged = [patched(message(cells(n), "2t", run=n, edition=1), _21=b"\x0d") for n in (1, 2)]
    dataset = built(source, store, [mask], [mask, nudged[0]], nudged[1:], forecasts=forecasts)
    assert_array_equal(dataset.lsm, cells(0))
    assert_array_equal(dataset.t2m.squeeze(), [cells(1), cells(2)])
    assert dataset.time.dt.hour.values.tolist() == [1, 2]
    cli("verify", store, "--deep")


@pytest.mark.parametrize("south", [False, True])
def test_a_stereographic_grid_on_an_ellipsoid(south, source, store):
    import pyproj

    sign = -1 if south else 1
    grid = {"gridDefinitionTemplateNumber": 20, "shapeOfTheEarth": 5, "jScansPositively": 1}
    grid |= {
        "projectionCentreFlag": 128 * south,
        "LaDInDegrees": 60 * sign,
        "Dx": 10**8,
        "Dy": 10**8,
    }
    grid |= {
        "latitudeOfFirstGridPointInDegrees": 50 * sign,
        "longitudeOfFirstGridPointInDegrees": 5,
    }
    dataset = built(
        source, store, [message(cells(0), grid=grid | {"orientationOfTheGridInDegrees": 10})]
    )
    plane = pyproj.Proj(proj="stere", lat_0=90 * sign, lat_ts=60 * sign, lon_0=10, ellps="WGS84")
    x, y = plane(dataset.longitude.values, dataset.latitude.values)
    assert_allclose([np.diff(x)[1:], np.diff(y, axis=0)[:, 1:]], 1e5, rtol=1e-6)
    assert_allclose([dataset.latitude[0, 0], dataset.longitude[0, 0]], [50 * sign, 5])


def test_a_parameter_that_only_the_code_table_knows(source, store):
    field = message(cells(0), None, tablesVersion=4, parameterCategory=0, parameterNumber=7)
    (variable,) = built(source, store, [field]).data_vars.values()
    assert (variable.units, variable.long_name[:20]) == ("K", "Dew point depression")


def test_a_period_without_a_length_and_one_of_nested_ranges(source, store, tmp_path):
    ends_at_run = (2020).to_bytes(2) + bytes([1, 2, 0, 0, 0])
    lacking = patched(rain(0, 6, run=24), 4, _19=(6).to_bytes(4), _35=ends_at_run, _50=b"\xff" * 4)
    built(source, store, [lacking])
    assert periods(store, "tp") == [[18, 24]]
    # A mean of 124 analyses, as NCEP counts them, up to the first of February.
    keys = {"productDefinitionTemplateNumber": 8, "stepType": "avg", "stepRange": "0-124"}
    mean = patched(message(cells(0), **keys), 4, _37=bytes([2, 1, 0]), _42=b"\2")
    parts = sections(mean)
    parts[4] = (len(parts[4]) + 12).to_bytes(4) + parts[4][4:] + parts[4][-12:]
    body = b"".join(parts.values())
    nested = mean[:8] + (len(body) + 20).to_bytes(8) + body + b"7777"
    vstore.build(write(tmp_path / "month.grib", nested), tmp_path / "month", jobs=1)
    (name,) = vstore.open_dataset(tmp_path / "month").data_vars
    assert periods(tmp_path / "month", name) == [[0, 744]]


def test_a_period_of_one_calendar_month(source, store):
    keys = {"productDefinitionTemplateNumber": 8, "stepType": "avg", "stepRange": "0-1"}
    months = (
        patched(message(cells(n), **keys, month=n), 4, _37=bytes([n + 1, 1, 0]), _49=b"\3")
        for n in (1, 2)
    )
    (name,) = built(source, store, months).data_vars
    assert periods(store, name) == [[0, 744], [744, 744 + 29 * 24]]


def test_a_pattern_that_is_chosen_by_name_has_its_shorter_periods_too(source, store):
    files = [[rain((end - 1) // 6 * 6, end), rain(0, end)] for end in (3, 6, 9, 12)]
    assert values(built(source, store, *files, variables="tp_6h")) == {"tp_6h": [3, 6, 609, 612]}
    with pytest.raises(vstore.BuildError, match="tp_9h"):
        built(source, store, variables="tp_9h")


def test_a_field_that_edition_1_puts_on_the_surface_goes_on_in_edition_2(source, store):
    files = ([message(constant(n), "2t", run=n, edition=n)] for n in (1, 2))
    dataset = built(source, store, *files)
    assert (values(dataset), dataset.heightAboveGround.item()) == ({"t2m": [1, 2]}, 2)
    cli("verify", store, "--deep")


def unmarked(lead, run=0, **keys):
    """Rain of 1 an hour since the start of the run, with the header of an instant."""
    return message(constant(lead), "tp", run=run, lead=lead, edition=1, stepType="instant", **keys)


@pytest.mark.parametrize("forecasts", [False, True])
def test_totals_of_ecmwf_that_look_like_instants(forecasts, source, store):
    days = ([unmarked(lead, run, marsClass="l5") for lead in (6, 12, 18, 24)] for run in (0, 24))
    built(source, store, *days, forecasts=forecasts)
    assert periods(store, "tp") == [[run, run + n] for run in (0, 24) for n in (6, 12, 18, 24)]
    stream = vstore.Reader(store).stream("tp", at="12h", over="12h", reduce="sum")
    assert {item["rain"].max() for item in vstore.samples({"rain": stream})} == {12}
    cli("verify", store, "--deep")


def test_the_amounts_of_era5_are_not_taken_for_totals(source, store):
    built(source, store, [unmarked(lead, marsClass="ea") for lead in (1, 2)])
    assert load_state(Location.parse(store)).catalog.groups[""].variables["tp"].periods is None


def test_modes_of_an_aerosol_that_arrive_one_by_one(source, store):
    def mode(number):
        keys = {"tablesVersion": 30, "productDefinitionTemplateNumber": 57, "modeNumber": number}
        return [message(constant(number), None, **keys, parameterCategory=20, parameterNumber=2)]

    built(source, store, mode(1))
    assert sorted(values(built(source, store, mode(2))).values()) == [[1], [2]]


def test_names_that_depend_on_the_version_of_a_table_are_those_of_a_fresh_build(
    source, store, tmp_path
):
    def field(run, version):
        codes = {"parameterCategory": 1, "parameterNumber": 193, "typeOfFirstFixedSurface": 1}
        head = {"localTablesVersion": version, "productDefinitionTemplateNumber": 8} | codes
        return [message(cells(run), None, run=run, **head, stepType="accum", stepRange="0-6")]

    built(source, store, field(0, 0))
    updated = built(source, store, field(6, 1))
    xr.testing.assert_identical(updated, built(source, tmp_path / "fresh"))


def test_analyses_of_two_lengths_get_advice_that_fits_them(source, store):
    with pytest.raises(vstore.BuildError, match="a store for each period"):
        built(source, store, [rain(0, 1, run=5)], [rain(0, 6)])


def test_two_long_amounts_take_no_short_totals():
    totals = {(0, lead) for lead in range(1, 13)}
    assert patterns((6, 12), *totals) == [{(0, 6), (6, 12)}, totals]
