"""Archives of GRIB files as stores: names, updates, and everything that reads them."""

import msgspec
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support.grib import LAMBERT, cells, from_sample, joined, message, write
from support.oracle import open_plain, plain_session
from support.processes import cli, cli_json
from support.radar import radolan

import vstore
from vstore.schema.catalog import decode_record, encode_record
from vstore.schema.layout import FieldCodec, Layout

START, HOUR = np.datetime64("2020-01-01"), np.timedelta64(1, "h")


def built(source, store, **options):
    """The dataset, after checking that nothing was copied and that plain xarray agrees."""
    assert vstore.build(source, store, **options).copied_bytes == 0
    dataset = vstore.open_dataset(store).load()
    xr.testing.assert_equal(open_plain(store), dataset)
    return dataset


def winds(lead):
    return joined(message(cells(lead), "u", lead=lead), message(-cells(lead), "v", lead=lead))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grib")
    for lead in range(6):
        write(folder / "source" / f"f{lead:03}", b"HEADER\r\r\n", winds(lead))
        write(folder / "source" / f"f{lead:03}.idx", b"1:0:d=2020010100:UGRD:500 mb:anl:\n")
    vstore.build(folder / "source", folder / "store")
    return folder / "store"


def test_the_reader_the_loader_and_statistics(archive):
    expected = np.array([cells(lead) for lead in range(6)])
    reader = vstore.Reader(archive)
    assert_array_equal(reader.read().times, START + np.arange(6) * HOUR)
    assert_array_equal(reader.read()["v"], -expected)
    (batch,) = vstore.Loader(reader.windows(2), 5, shuffle=False)
    assert_array_equal(batch["u"], [expected[at : at + 2] for at in range(5)])
    cli("stats", archive)
    assert vstore.Reader(archive).stats()["u"].mean == pytest.approx(expected.mean())


def test_the_commands(archive, tmp_path):
    cli("verify", archive, "--deep")
    cli("plot", archive, "--out", tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert "vstore.grib" in cli("info", archive).stdout
    assert cli_json("info", archive)["format_version"] == 3


def test_xarray_cannot_write_with_the_codec_and_is_told_the_way_out(archive, tmp_path):
    dataset = xr.open_zarr(plain_session(archive).store, chunks=None)
    with pytest.raises(vstore.VstoreError, match="drop_encoding"):
        dataset.to_zarr(tmp_path / "copy", consolidated=False)


def test_names_hold_over_files_that_hold_different_sets_and_an_update_is_a_fresh_build(
    source, store, tmp_path
):
    write(source / "0.grib2", message(cells(0), typeOfLevel="tropopause"))
    assert list(built(source, store).data_vars) == ["t"]
    write(source / "1.grib2", message(cells(1), lead=1))
    both = message(cells(2), lead=2), message(cells(3), lead=2, typeOfLevel="tropopause")
    write(source / "2.grib2", *both)
    updated, gap = built(source, store), np.full_like(cells(0), np.nan)
    assert_array_equal(updated.t, [gap, cells(1), cells(2)])
    assert_array_equal(updated.t_tropopause, [cells(0), gap, cells(3)])
    xr.testing.assert_identical(updated, built(source, tmp_path / "fresh"))
    chosen = built(source, tmp_path / "chosen", variables=["t_tropopause"])
    assert_array_equal(chosen.t_tropopause, [cells(0), cells(3)])
    assert list(chosen.data_vars) == ["t_tropopause"]


def test_a_file_a_variable_level_and_member_needs_no_option(source, store):
    for member in (0, 1):
        for level in (500, 850):
            data = message(cells(level + member), level=level, member=member)
            write(source / f"t_{level}_{member}.grib2", data)
    write(source / "2t.grib2", message(cells(2), "2t"))
    write(source / "10u.grib2", message(cells(3), "10u"))
    dataset = built(source, store)
    assert_array_equal(dataset.t.sel(number=1, isobaricInhPa=850)[0], cells(851))
    assert_array_equal([dataset.t2m[0], dataset.u10[0]], [cells(2), cells(3)])


def test_grids_of_different_variables_are_named_apart_but_a_change_of_grid_is_refused(
    source, store
):
    write(source / "t0.grib2", message(cells(0)))
    write(source / "u0.grib2", message(cells(1, (3, 5)), "u", grid=LAMBERT))
    dataset = built(source, store)
    assert dataset.t.dims == ("time", "latitude_4x6", "longitude_4x6")
    assert dataset.u.latitude_3x5.dims == dataset.u.dims[1:] == ("y_3x5", "x_3x5")
    write(source / "t1.grib2", message(cells(0), lead=1, latitudeOfFirstGridPointInDegrees=53))
    with pytest.raises(vstore.BuildError, match="Grids differ"):
        vstore.build(source, store)


def test_analyses_and_accumulations_of_other_runs_share_the_valid_time(source, store):
    """As in ERA5."""
    rain = {"name": "tp", "edition": 1, "stepType": "accum"}
    write(
        source / "era5.grib",
        *(message(cells(hour), "2t", run=hour, edition=1) for hour in (6, 7, 8)),
        *(message(cells(n), run=6, **rain, stepRange=f"{n - 1}-{n}") for n in (1, 2)),
    )
    dataset = built(source, store)
    assert_array_equal(dataset.t2m, [cells(hour) for hour in (6, 7, 8)])
    assert_array_equal(dataset.tp[1:], [cells(1), cells(2)])
    samples = vstore.samples({"tp": vstore.Reader(store).stream("tp")})
    assert_array_equal(samples.times, START + np.array([7, 8]) * HOUR)


def test_runs_in_different_files_that_overlap_need_forecasts(source, store, tmp_path):
    for run in (0, 6):
        for lead in (0, 6):
            write(
                source / f"{run}_{lead}.grib2", message(cells(10 * run + lead), run=run, lead=lead)
            )
    assert "--forecasts" in cli("build", source, store, status=1).stderr
    dataset = built(source, store, forecasts=True)
    assert_array_equal(dataset.t, [[cells(0), cells(6)], [cells(60), cells(66)]])
    write(source / "6_9.grib2", message(cells(69), run=6, lead=9))
    updated = built(source, store)
    assert_array_equal(updated.t[1, 2], cells(69))
    xr.testing.assert_identical(updated, built(source, tmp_path / "fresh", forecasts=True))
    cli("verify", store, "--deep")


def test_radar_meets_the_newest_run_that_had_arrived(tmp_path):
    for run in (0, 2):
        messages = (message(cells(10 * run + lead), run=run, lead=lead) for lead in range(4))
        write(tmp_path / "model" / f"{run}.grib2", *messages)
    for hour in range(5):
        time = (START + hour * HOUR).item()
        write(tmp_path / "radar" / str(hour), radolan(cells(hour).astype("u2"), time, exponent=0))
    vstore.build(tmp_path / "model", tmp_path / "runs", forecasts=True)
    vstore.build(tmp_path / "radar", tmp_path / "rain")
    streams = {
        "rain": vstore.Reader(tmp_path / "rain").stream("RW"),
        "model": vstore.Reader(tmp_path / "runs").stream("t", at="1h", delay="1h"),
    }
    (batch,) = vstore.Loader(vstore.samples(streams), 4, shuffle=False)
    assert_array_equal(batch["rain"][:, 0, 0], [cells(hour) for hour in (1, 2, 3, 4)])
    assert_array_equal(batch["model"][:, 0, 0], [cells(seed) for seed in (2, 3, 22, 23)])


def test_variables_gets_past_a_spectral_field(source, store):
    write(source / "a.grib2", from_sample("sh_ml_grib2"), message(cells(0), "u"))
    refusal = cli("build", source, store, status=1).stderr
    assert all(words in refusal for words in ("a.grib2", "t: ", "spectral", "--variables"))
    assert_array_equal(built(source, store, variables=["u"]).u, [cells(0)])


def test_a_store_cannot_name_a_foreign_codec():
    layout = Layout("<f4", (), (), 0, 1, (FieldCodec("vstore.grib"), "gzip"))
    assert decode_record(encode_record(layout), Layout) == layout
    for codecs in (["pickle"], [{"name": "vstore.fields"}], ["gzip", {"name": "vstore.grib"}]):
        record = encode_record(msgspec.to_builtins(layout) | {"codecs": codecs})
        with pytest.raises(vstore.VstoreError, match="none of vstore's"):
            decode_record(record, Layout)
